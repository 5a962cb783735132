"""What a checkpoint's small files say has the effect that it has in transformers."""

import json

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer

import unspool
from tests.backends.native.checkpoints import random_tokens, write
from tests.backends.native.configs import GEMMA3, LLAMA
from tests.support.models import ToyBackend
from unspool.text.tokenizer import load_tokenizer

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
TEXTS = ["a<|turn|>b", "ab a", " a b", "<s>a</s>b <|turn|> b", "a <tag>b<|more|>", "\nab"]


def byte_level():
    vocab = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "ab"]
    core = Tokenizer(models.BPE({text: token for token, text in enumerate(vocab)}, [("Ġ", "a"), ("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return core


def sentencepiece(prepends=True):
    vocab = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab", "▁a"]
    core = Tokenizer(models.BPE({text: token for token, text in enumerate(vocab)}, [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prepends + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prepends)
    return core


def save(folder, core, files=None, **config):
    core.add_special_tokens(["<s>", "</s>"])
    core.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    for name, values in {"tokenizer_config.json": named | config, **(files or {})}.items():
        (folder / name).write_text(json.dumps(values))
    return folder


def generated(folder, prompt, count):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, eos_token_id=None)[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("core", "settings"),
    [
        (byte_level, {"added_tokens_decoder": {"260": {"content": "<|turn|>", "special": True}}}),
        (
            byte_level,
            {"added_tokens_decoder": {"261": {"content": "<tag>", "lstrip": True}, "260": {"content": "<|turn|>"}}},
        ),
        (byte_level, {"added_tokens_decoder": {"1": {"content": "</s>", "special": True, "rstrip": True}}}),
        (byte_level, {"files": {"added_tokens.json": {"<tag>": 261, "<|turn|>": 260}}, "pad_token": "<|turn|>"}),
        (byte_level, {"files": {"special_tokens_map.json": {"eos_token": {"content": "<|turn|>"}}}}),
        (byte_level, {"additional_special_tokens": ["<|turn|>", "<|more|>"]}),
        (byte_level, {"extra_special_tokens": {"image_token": "<|more|>"}}),
        (byte_level, {"eot_token": "<|turn|>", "add_bos_token": True}),
        (byte_level, {"add_prefix_space": True}),
        (byte_level, {"add_prefix_space": True, "tokenizer_class": "GPT2Tokenizer"}),
        (sentencepiece, {"add_prefix_space": False, "tokenizer_class": "LlamaTokenizer"}),
        (lambda: sentencepiece(False), {"add_prefix_space": True, "tokenizer_class": "LlamaTokenizerFast"}),
    ],
)
def test_the_files_beside_a_tokenizer(tmp_path, core, settings):
    folder = save(tmp_path, core(), **settings)
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    again = Tokenizer.from_str(ours.to_json())  # This is what constraints read.
    assert (ours.vocab_size, ours.eos_token) == (len(theirs), theirs.eos_token_id)
    for text in TEXTS:
        tokens = theirs.encode(text)
        assert ours.encode(text, control=True, framed=True) == again.encode(text).ids == tokens
        assert ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)


def test_a_template_sees_every_named_token(tmp_path):
    folder = save(tmp_path, byte_level(), eot_token="<|turn|>", chat_template="{{messages[0].content}}{{eot_token}}")
    chat = [{"role": "user", "content": "ab"}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, return_dict=False)
    with unspool.load(ToyBackend(261), tokenizer=folder) as engine:
        assert engine.encode(chat) == expected == [259, 260]


def test_text_that_is_continued_gets_no_end_token(tmp_path):
    core = byte_level()
    core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    folder = save(tmp_path, core)
    with unspool.load(ToyBackend(260), tokenizer=folder) as engine:
        assert [engine.encode(text) for text in ("ab", "ab</s>", "")] == [[0, 259], [0, 259, 1], [0]]
        assert engine.score("ab", [" a"])[0].tokens == [258]
    with unspool.load(ToyBackend(260, encoder_decoder=True), tokenizer=folder) as engine:
        assert engine.encode("ab") == [0, 259, 1]


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    ("config", "length"),
    [
        (LLAMA | {"rope_scaling": YARN}, 256),
        (LLAMA | {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 500.0}}, 128),
        (LLAMA | {"rope_scaling": YARN, "max_position_embeddings": 300}, 300),
        (GEMMA3 | {"rope_parameters": {"full_attention": YARN | {"rope_type": "yarn"}, "sliding_attention": {}}}, 256),
    ],
)
def test_yarn_extends_the_context(tmp_path, backend, config, length):
    config = config | {"max_position_embeddings": 300 if length == 300 else 64}
    folder, prompt = write(tmp_path / "model", config), random_tokens(80)
    with unspool.load(folder, backend=backend, precision="exact") as engine:
        assert engine.backend.context_length == length
        assert engine.generate(prompt, max_tokens=8, ignore_eos=True).tokens == generated(folder, prompt, 8)


@pytest.mark.parametrize(
    "keys",
    [{"repetition_penalty": 5.0}, {"no_repeat_ngram_size": 1, "max_length": 20}, {"encoder_no_repeat_ngram_size": 1}],
)
def test_generation_keys_in_the_models_config(tmp_path, keys):
    folder = write(tmp_path / "model", LLAMA | keys | {"tie_word_embeddings": True})

    def tokens():
        with unspool.load(folder, backend="native", precision="exact") as engine:
            return engine.generate([5, 6, 7], max_tokens=40, ignore_eos=True).tokens

    penalised = tokens()
    assert penalised == generated(folder, [5, 6, 7], 40)
    (folder / "generation_config.json").write_text("{}")
    assert tokens() == generated(folder, [5, 6, 7], 40) != penalised


@pytest.mark.parametrize(("keys", "is_cut"), [({}, True), ({"top_k": 0}, False)])
def test_inherited_sampling_keeps_the_best_fifty(keys, is_cut):
    backend = ToyBackend(512, generation_config={"do_sample": True, "temperature": 2.0} | keys)
    best = set(backend.logits([1]).argsort()[-50:].tolist())
    with unspool.load(backend) as engine:
        results = engine.generate_batch([unspool.Request([1], max_tokens=1, seed=seed) for seed in range(200)])
    drawn = {result.tokens[0] for result in results}
    assert len(drawn) > 30 and (drawn <= best) == is_cut


@pytest.mark.parametrize("settings", [{}, {"beams": 3}, {"speculate": 3}])
def test_bad_words_of_any_length(tmp_path, settings):
    folder, prompt = write(tmp_path / "model", LLAMA), [5, 6, 7]
    model, words = AutoModelForCausalLM.from_pretrained(folder), []

    def expected():
        theirs = {"bad_words_ids": words or None, "num_beams": settings.get("beams", 1), "eos_token_id": None}
        return model.generate(torch.tensor([prompt]), max_new_tokens=12, **theirs)[0].tolist()

    for start, stop in (1, 4), (5, 6), (6, 8), (8, 12):  # The first word begins in the prompt.
        words.append(expected()[start:stop])
    (folder / "generation_config.json").write_text(json.dumps({"bad_words_ids": words}))
    with unspool.load(folder, precision="exact") as engine:
        assert prompt + engine.generate(prompt, max_tokens=12, ignore_eos=True, **settings).tokens == expected()
