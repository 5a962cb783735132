"""Less usual sentence-transformers files: each is followed, or refused by name."""

import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose
from safetensors.numpy import save_file
from tokenizers import normalizers

import unspool
from tests.backends.native.encoders import add_modules, save, states, write_json
from tests.backends.native.test_embeddings import CLASSIFIER, unit
from tests.checkpoint.lora.adapters import write_adapter
from unspool.errors import InputError

SETTINGS = "config_sentence_transformers.json"


def test_lower_casing_spares_control_tokens_and_holds_for_the_prompt_too(tmp_path):
    model, tokenizer = save(tmp_path)
    tokenizer.add_tokens(["qr", "\N{GREEK SMALL LETTER SIGMA}"])  # "QRS" is one token, and "qrs" is two.
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model.resize_token_embeddings(tokenizer.get_vocab_size(), mean_resizing=False)
    model.save_pretrained(tmp_path)
    add_modules(tmp_path, {"pooling_mode": "mean", "include_prompt": False})
    write_json(tmp_path / SETTINGS, {"prompts": {"x": "QRS "}, "default_prompt_name": "x"})
    write_json(tmp_path / "sentence_bert_config.json", {"do_lower_case": True})
    tokenizer.normalizer = normalizers.Lowercase()  # This is how sentence-transformers does it.
    texts = ["A b", "A [SEP] B", "A\N{GREEK CAPITAL LETTER SIGMA}"]
    expected = [states(model, tokenizer.encode("QRS " + text).ids)[3:].mean(0) for text in texts]
    with unspool.load(tmp_path, precision="exact") as engine:
        assert_allclose(engine.embed(texts), expected, atol=1e-4)


def test_a_rerankers_prompt_is_never_cut_off(tmp_path):
    save(tmp_path, auto=CLASSIFIER, num_labels=1)
    write_json(tmp_path / SETTINGS, {"prompts": {"x": "q r "}, "default_prompt_name": "x"})
    with unspool.load(tmp_path, precision="exact") as engine, pytest.raises(InputError, match="cut the prompt off"):
        engine.rerank("a " * 400, ["b"], truncate="keep_end")


def test_a_pooled_decoder_may_be_saved_with_its_head(tmp_path):
    model, tokenizer = save(tmp_path, "qwen3", transformers.AutoModelForCausalLM, tie_word_embeddings=False)
    add_modules(tmp_path, {"pooling_mode": "lasttoken"})
    with unspool.load(tmp_path, precision="exact") as engine:
        assert_allclose(engine.embed(["a b"])[0], states(model.model, tokenizer.encode("a b").ids)[-1], atol=1e-4)


def test_an_adapters_own_files_come_before_its_base_models(tmp_path):
    model, tokenizer = save(tmp_path / "base", "qwen3")
    add_modules(tmp_path / "base", {"pooling_mode": "lasttoken"})
    adapted = write_adapter(model, tmp_path / "lora", target_modules=["q_proj"])
    add_modules(tmp_path / "lora", {"pooling_mode": "mean"}, "Normalize")
    with unspool.load(tmp_path / "base", adapter=tmp_path / "lora", precision="exact") as engine:
        assert_allclose(engine.embed(["a b"])[0], unit(states(adapted, tokenizer.encode("a b").ids).mean(0)), atol=1e-4)


def test_a_saved_width_and_an_older_name_of_the_settings(tmp_path):
    model, tokenizer = save(tmp_path, "xlm-roberta")
    add_modules(tmp_path, {"pooling_mode": "mean"})
    write_json(tmp_path / SETTINGS, {"truncate_dim": 9})
    write_json(tmp_path / "sentence_xlm-roberta_config.json", {"max_seq_length": 5})
    with unspool.load(tmp_path, precision="exact") as engine:
        assert engine.info.context_length == 5
        assert_allclose(engine.embed(["a b"])[0], states(model, tokenizer.encode("a b").ids).mean(0)[:9], atol=1e-4)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", [{"path": "", "type": kind} for kind in ("MLMTransformer", "SpladePooling")], "SpladePooling"),
        ("modules.json", [{"path": "", "type": kind} for kind in ("Transformer", "Dense")], "are Transformer, Dense"),
        ("2_Dense/config.json", {"module_output_name": "scores"}, "module_output_name 'scores'"),
        ("sentence_bert_config.json", {"modality_config": {"text": {}, "message": {}}}, "chat template"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 9}}}, "processing_kwargs"),
    ],
)
def test_a_model_of_another_kind_is_not_taken_for_a_plain_embedder(tmp_path, file, content, message):
    save(tmp_path)
    add_modules(tmp_path, {"pooling_mode": "mean"}, "Dense")
    write_json(tmp_path / "2_Dense" / "config.json", {})
    save_file({"linear.weight": np.ones((1, 72), np.float32)}, tmp_path / "2_Dense" / "model.safetensors")
    write_json(tmp_path / file, content)
    with pytest.raises(InputError, match=message):
        unspool.load(tmp_path, precision="exact")
