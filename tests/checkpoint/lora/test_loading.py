"""Finding an adapter and its base, refusing what cannot be applied, and keeping packed files apart."""

import json
import random
import shutil

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

import unspool
from tests.backends.native.checkpoints import write
from tests.backends.native.configs import GPT2, LLAMA
from tests.checkpoint.lora.adapters import our_logprobs, read_base, write_adapter
from tests.support.models import ToyBackend
from unspool.batch.job import plan_job
from unspool.cli import main

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("models") / "base")
    write_adapter(read_base(folder), folder.with_name("lora"), target_modules=["q_proj", "v_proj"])
    write_tokenizer(folder, "a", "b")
    return folder


@pytest.fixture
def lora(base, tmp_path):
    return shutil.copytree(base.with_name("lora"), tmp_path / "lora")


def write_tokenizer(folder, *words):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id_ for id_, word in enumerate(words)}, words[0]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.save(str(folder / "tokenizer.json"))


def set_config(lora, **values):
    path = lora / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def set_tensors(lora, changed):
    tensors = load_file(lora / "adapter_model.safetensors") | changed
    save_file({name: value for name, value in tensors.items() if value is not None}, lora / "adapter_model.safetensors")


def assert_refused(cause, model, **arguments):
    for backend in ("auto", "torch"):
        with pytest.raises(unspool.InputError, match=cause):
            unspool.load(model, backend=backend, **arguments)


def run(capsys, *words):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, words)))
    assert exit.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*changes the base weights"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"use_dora": True}, "use_dora does not agree"),
        ({"r": 4}, "but the rank 4"),
        ({"lora_alpha": "16"}, "lora_alpha is '16'"),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
        ({"base_model_name_or_path": None}, "does not name its base model.*adapter="),
        ({"base_model_name_or_path": "/gone/model"}, "/gone/model.*adapter="),
        ({"base_model_name_or_path": "lora"}, "an adapter too"),
    ],
)
def test_a_config_is_refused_by_name(lora, values, cause):
    set_config(lora, **values)
    assert_refused(cause, lora)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{Q}.lora_B.weight": None}, "q_proj does not have both"),
        ({f"{Q}.lora_A.weight": np.zeros((0,), "f")}, "is empty"),
        ({f"{Q}.lora_A.weight": np.full((3, 72), np.nan, "f")}, "NaN"),
        ({f"{Q}.lora_A.weight": np.zeros((3, 72), "i")}, "is I32"),
        ({f"{Q}.lora_B.bias": np.zeros(72, "f")}, r"q_proj\.bias, which the model does not have"),
        ({f"{Q}.lora_E": np.zeros(3, "f")}, "lora_E"),
        ({"base_model.model.score.weight": np.zeros((2, 72), "f")}, "score.weight"),
        ({"base_model.model.lm_head.weight": np.zeros((210, 72), "f")}, "vocabulary, but lacks .*embed_tokens"),
    ],
)
def test_no_tensor_is_ignored(lora, tensors, cause):
    set_tensors(lora, tensors)
    assert_refused(cause, lora)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | {"hidden_size": 48}, r"q_proj is \[72, 72\], and the model's is \[48, 48\]"),
        (LLAMA | {"num_hidden_layers": 1}, r"layers\.1\.self_attn\.q_proj\.weight, which the model does not have"),
        (LLAMA | {"num_hidden_layers": 3}, r"layers\.2\.self_attn\.q_proj\.weight, but it has nothing"),
        (GPT2, "which the model does not have"),
    ],
)
def test_an_adapter_for_another_model(base, lora, tmp_path, config, cause):
    assert_refused(f"does not fit .*other.*{cause}.*load {base}", write(tmp_path / "other", config), adapter=lora)


def test_what_is_no_adapter(base, lora, tmp_path):
    assert_refused("not an adapter", base, adapter=base)
    assert_refused("cannot find the adapter", base, adapter=tmp_path / "nothing")
    assert_refused("one folder or Hub id", base, adapter=[lora, lora])
    assert_refused("an adapter of its own", base.with_name("lora"), adapter=lora)
    with pytest.raises(unspool.InputError, match="Backend"):
        unspool.load(ToyBackend(5), adapter=lora)
    (lora / "adapter_model.safetensors").rename(lora / "adapter_model.bin")
    assert_refused("adapter_model.bin.*save it again", lora)


@pytest.mark.slow
def test_damaged_files_give_our_own_errors(base, lora):
    chance, refused = random.Random(0), 0
    odd = [None, True, -1, 0.5, 10**30, "", "x", [], [[]], [-1], {}, {"q_proj": []}, {"(": 1}]
    config, weights = lora / "adapter_config.json", lora / "adapter_model.safetensors"
    whole = {path: path.read_bytes() for path in (config, weights)}
    header = 8 + int.from_bytes(whole[weights][:8], "little")
    for _ in range(150):
        for path, data in whole.items():
            path.write_bytes(data)
        place, kind = chance.randrange(header), chance.randrange(4)
        if kind == 0:
            weights.write_bytes(whole[weights][: chance.randrange(len(whole[weights]))])
        elif kind == 1:
            weights.write_bytes(
                whole[weights][:place] + bytes([chance.choice(b"019.,A")]) + whole[weights][place + 1 :]
            )
        else:
            set_config(lora, **{chance.choice(list(json.loads(whole[config]))): chance.choice(odd)})
        try:
            unspool.load(base, adapter=lora, precision="exact", threads=1).close()
        except unspool.UnspoolError:
            refused += 1
    assert 75 < refused < 150


def test_a_base_path_that_was_relative_to_where_training_ran(base, lora):
    expected = our_logprobs(lora)
    shutil.copytree(base, lora.with_name("copy"))
    set_config(lora, base_model_name_or_path="./copy")
    assert np.array_equal(our_logprobs(lora), expected)


def test_both_from_the_hub(base, lora, monkeypatch):
    def download(repository, revision, allow_patterns, **_):
        asked[repository] = revision
        snapshot = lora.with_name("snapshots") / repository
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in (file for pattern in allow_patterns for file in folders[repository].glob(pattern)):
            shutil.copy(file, snapshot)
        return snapshot

    expected, asked, folders = our_logprobs(lora), {}, {"someone/base": base, "someone/lora": lora}
    set_config(lora, base_model_name_or_path="someone/base", revision="v2")
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert np.array_equal(our_logprobs("someone/lora", revision="v7"), expected)
    assert asked == {"someone/lora": "v7", "someone/base": "v2"}
    assert np.array_equal(our_logprobs(base, adapter="someone/lora"), expected)


def test_its_own_tokenizer_template_and_end_token(base, lora):
    def read(**arguments):
        with unspool.load(base, adapter=lora, precision="exact", **arguments) as engine:
            return engine.encode([{"role": "user", "content": "a"}]), engine.info.eos_tokens

    (lora / "chat_template.jinja").write_text("b {{ messages[0].content }}")
    (lora / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert read() == ([1, 0], (9,))
    write_tokenizer(lora, "c", "b", "a")
    assert read() == ([1, 2], (9,))


def test_the_base_models_template_serves_an_adapters_tokenizer(base, lora, tmp_path):
    base = shutil.copytree(base, tmp_path / "base")
    (base / "chat_template.jinja").write_text("b {{ messages[0].content }}")
    write_tokenizer(lora, "c", "b", "a")
    with unspool.load(base, adapter=lora, precision="exact") as engine:
        assert engine.encode([{"role": "user", "content": "a"}]) == [1, 2]


def test_a_message_stays_text_under_an_adapters_template(base, lora, tmp_path):
    base = shutil.copytree(base, tmp_path / "base")
    core = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json"))
    core.add_tokens(["<think>"])
    core.save(str(base / "tokenizer.json"))
    (lora / "chat_template.jinja").write_text("<think> {{ messages[0].content }}")
    with unspool.load(base, adapter=lora, precision="exact") as engine:
        assert engine.encode([{"role": "user", "content": "b <think> b"}]).count(core.token_to_id("<think>")) == 1


def test_packed_files_follow_the_adapter(base, lora, cache, capsys):
    plain, first = our_logprobs(base), our_logprobs(lora)
    set_config(lora, lora_alpha=20)
    second = our_logprobs(lora)
    set_tensors(lora, {f"{Q}.lora_A.weight": np.ones((3, 72), "f")})
    assert len({values.tobytes() for values in (plain, first, second, our_logprobs(lora))}) == 4
    assert np.array_equal(our_logprobs(base), plain)
    assert len(list(cache.iterdir())) == 2
    assert f"{base} + {lora}\n" in run(capsys, "cache")
    run(capsys, "cache", "remove", lora)
    assert len(list(cache.iterdir())) == 1


def test_the_flag(base, lora, capsys):
    with unspool.load(lora) as engine:
        expected = engine.generate("a b", max_tokens=8).tokens
    words = ["generate", "a b", "--model", base, "--max-tokens", 8, "--json"]
    assert json.loads(run(capsys, *words, "--adapter", lora))["tokens"] == expected
    assert json.loads(run(capsys, *words))["tokens"] != expected


def test_a_batch_job_does_not_resume_with_an_adapter_that_has_changed(base, lora):
    def digest(adapter):
        return plan_job({"model": str(base), "adapter": str(adapter)}, {}, 1).model_digest

    before = digest(lora)
    assert digest(base.with_name("lora")) == before
    set_config(lora, lora_alpha=20)
    assert digest(lora) != before
