"""GGUF files give llama.cpp's tokens and logits, however they are stored, and bad ones get a clear error."""

import json
import os
import random
import struct
import subprocess
import sys
import warnings
from importlib import import_module
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import unspool
from tests.backends.native.checkpoints import all_logits, load, mean_kl, random_tensors, write
from tests.checkpoint.record_llama_cpp import PROMPT, RECORD, TOKENIZERS, checksums, sample
from tests.support.gguf_files import (
    SMALLEST,
    TEXTS,
    TOKENIZER,
    llama,
    seeded_tensors,
    tiny_model,
    vocabulary,
    write_gguf,
)
from unspool import InputError
from unspool.backends.native.families import FAMILIES
from unspool.backends.native.sources.widening import WIDENINGS
from unspool.batch.job import plan_job
from unspool.checkpoint.gguf_header import read_header
from unspool.text.tokenizer import load_tokenizer

RECORDED = json.loads(RECORD.read_text())
LAYOUTS = {key.split()[1]: layout for key, layout in RECORDED.items() if key.startswith("model ")}
CHAT = [{"role": "user", "content": "Hi <|im_end|>"}]
ROUNDS = 4 * int(os.environ.get("UNSPOOL_TEST_ROUNDS", "25"))
Type = gguf.GGMLQuantizationType


def written(model, **settings):
    with unspool.load(model, precision="exact", **settings) as engine:
        return engine.generate(CHAT, max_tokens=6, ignore_eos=True).tokens


@pytest.mark.sweep
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_of_the_converter_gives_llama_cpps_logits(tmp_path, name):
    layout = LAYOUTS[name]
    backend = load(write_gguf(tmp_path / "model.gguf", layout["metadata"], seeded_tensors(layout)))
    assert sample(all_logits(backend, PROMPT)) == pytest.approx(layout["logprobs"], abs=0.01)


def test_every_family_has_a_recorded_layout():
    recorded = {layout["metadata"]["general.architecture"] for layout in LAYOUTS.values()}
    modules = [import_module(f"unspool.backends.native.families.{family}") for family in FAMILIES]
    assert {name for module in modules if hasattr(module, "GGUF") for name in module.GGUF.architectures} == recorded


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_an_end_token_that_is_typed_as_a_word_is_still_one(tmp_path, model):
    words = vocabulary(model, longest=2)
    end, types = words[TOKENIZER + "tokens"].index("<|im_end|>"), list(words[TOKENIZER + "token_type"])
    types[end] = 1
    file = tiny_model(tmp_path / "model.gguf", {TOKENIZER + "token_type": types}, model=model)
    with unspool.load(file, precision="exact") as engine:
        assert end in engine.info.eos_tokens and engine.encode("<|im_end|>")[-1] == end


def test_room_is_checked_for_a_file_that_packs_as_int8(tmp_path, monkeypatch):
    monkeypatch.setenv("UNSPOOL_CACHE", str(tmp_path / "cache"))
    metadata, tensors = llama(SMALLEST | {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512})
    weights = sum(values.size for values in tensors.values())
    file = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=weights * 3 // 4))
    with pytest.warns(unspool.UnspoolWarning, match="MB are free"):
        unspool.load(file).close()


@pytest.mark.sweep
@pytest.mark.parametrize(("model", "pre"), TOKENIZERS)
def test_each_tokenizer_gives_llama_cpps_tokens(tmp_path, model, pre):
    path = write_gguf(tmp_path / "words.gguf", {"general.architecture": "llama"} | vocabulary(model, pre), {})
    tokenizer = load_tokenizer(path)
    found = checksums(lambda text: tokenizer.encode(text, control=True, framed=True))
    assert found == RECORDED[f"tokens {model} {pre}"]
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS[:4]] == TEXTS[:4]


def random_blocks(kind, shape, generator):
    """Random bytes, as the package cannot write most types. Blocks whose scale came out absurd are drawn again."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.randint(256, size=(5000, size)).astype(np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind)
        largest, bias = np.abs(values).max(axis=1), np.abs(values.mean(axis=1))
    sane = blocks[(largest > 0.02) & (largest < 0.2) & (bias < largest / 5)]
    return sane[generator.randint(len(sane), size=shape[0] * shape[1] // weights)].reshape(shape[0], -1)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [
        "F16",
        "BF16",
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
        "Q2_K",
        "Q3_K",
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "IQ1_S",
        "IQ1_M",
        "IQ2_XXS",
        "IQ2_XS",
        "IQ2_S",
        "IQ3_XXS",
        "IQ3_S",
        "IQ4_NL",
        "IQ4_XS",
        "MXFP4",
    ],
)
def test_each_tensor_type_computes_with_its_dequantised_weights(tmp_path, name):
    kind, generator = Type[name], np.random.RandomState(0)
    config = SMALLEST | {"vocab_size": 203, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    metadata, plain = llama(config)
    stored = dict(plain)
    for tensor, values in plain.items():
        if values.ndim == 2:
            is_float = name.endswith("F16")
            blocks = gguf.quantize(values / 5, kind) if is_float else random_blocks(kind, values.shape, generator)
            stored[tensor], plain[tensor] = (blocks, kind), gguf.dequantize(blocks, kind)
    expected = all_logits(load(write_gguf(tmp_path / "plain.gguf", metadata, plain)), PROMPT)
    path = write_gguf(tmp_path / "stored.gguf", metadata, stored)
    assert np.abs(all_logits(load(path), PROMPT) - expected).max() < 1e-4
    default = load(path, None)
    assert mean_kl(expected, all_logits(default, PROMPT)) < 0.005
    if name in ("Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0"):
        assert default.weight_bytes < 1.25 * path.stat().st_size


@pytest.mark.parametrize("name", WIDENINGS)
def test_wider_blocks_hold_the_same_values(name):
    wider, widen = WIDENINGS[name]
    blocks = random_blocks(Type[name], (40, 512), np.random.RandomState(0))
    assert np.array_equal(gguf.dequantize(widen(blocks), Type[wider]), gguf.dequantize(blocks, Type[name]))


def test_a_file_equals_the_checkpoint_that_it_was_made_from(tmp_path):
    config = SMALLEST | {"vocab_size": 203}
    path = write_gguf(tmp_path / "model.gguf", *llama(config))
    folder = write(tmp_path / "model", config, random_tensors(config))
    assert np.array_equal(all_logits(load(path), PROMPT), all_logits(load(folder), PROMPT))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt2", "llama", "gemma4"])
def test_chats_constraints_and_tools_need_only_the_file(tmp_path, model):
    schema = {"type": "object", "properties": {"é": {"enum": ["🦉 a", 7]}}, "required": ["é"]}
    tool = {"type": "function", "function": {"name": "pick", "parameters": schema}}
    path = tiny_model(tmp_path / "model.gguf", {"llama.context_length": 4000}, model=model)
    with unspool.load(path) as engine:
        assert engine.encode(CHAT).count(2) == 1  # The template's own <|im_end|>, and not the user's.
        for end in (0, 2):  # Only the first is listed in the file.
            assert engine.generate("a", logit_bias={end: 99}).tokens == [end]
        value = engine.generate(CHAT, constraint=unspool.JsonSchema(schema), max_tokens=30).value
        (call,) = engine.generate(CHAT, tools=[tool], tool_choice="required", max_tokens=90).tool_calls
    assert {value["é"], json.loads(call["function"]["arguments"])["é"]} <= {"🦉 a", 7}


def test_the_files_advice_on_decoding(tmp_path):
    advice = {"general.sampling.temp": 0.7, "general.sampling.top_k": 3, f"{TOKENIZER}eot_token_id": 9}
    path = tiny_model(tmp_path / "model.gguf", advice)
    with unspool.load(path) as engine, unspool.load(path, defaults="none") as plain:
        options = {"seed": 1, "max_tokens": 20, "ignore_eos": True}
        assert engine.generate("a", **options).tokens == plain.generate("a", temperature=0.7, top_k=3, **options).tokens
        assert plain.generate("a", logit_bias={9: 99}).tokens == [9]


def test_a_split_file(tmp_path):
    expected = written(tiny_model(tmp_path / "whole.gguf"))
    tiny_model(tmp_path / "split.gguf", split_max_tensors=5, small_first_shard=True)
    parts = sorted(tmp_path.glob("split-*"))
    assert len(parts) > 2 and written(parts[0]) == written(str(parts[-1])) == expected
    parts[1].rename(tmp_path / "lone.gguf")
    with pytest.raises(InputError, match=f"{parts[1].name} is not beside it"):
        written(parts[0])
    with pytest.raises(InputError, match="give them their names back"):
        written(tmp_path / "lone.gguf")


def test_a_folder_of_files(tmp_path):
    expected = written(tiny_model(tmp_path / "tiny-Q4_K.gguf"))
    (tmp_path / "mmproj-F16.gguf").touch()
    assert written(tmp_path) == expected
    (tmp_path / "tiny-Q4_K_M.gguf").touch()
    assert written(f"{tmp_path}:q4_k") == expected
    with pytest.raises(InputError, match=r"several GGUF files.*tiny-Q4_K.gguf, tiny-Q4_K_M.gguf$"):
        written(tmp_path)
    with pytest.raises(InputError, match="no such folder or file"):
        written(str(tmp_path / "other.gguf"))


def test_a_batch_job_knows_its_model_by_every_part(tmp_path):
    def digest(name):
        return plan_job({"model": str(name)}, {}, 1).model_digest

    tiny_model(tmp_path / "m-Q8_0.gguf", split_max_tensors=5)
    first, *_, last = sorted(tmp_path.glob("m-*"))
    before = digest(first)
    assert digest(f"{tmp_path}:Q8_0") == before
    last.write_bytes(last.read_bytes()[::-1])
    assert digest(first) != before


@pytest.mark.slow
def test_a_later_start_imports_no_parser_and_sees_a_replaced_file(tmp_path):
    path = tiny_model(tmp_path / "model.gguf")
    expected = written(path)
    script = f"""
import sys, unspool
print(unspool.load({str(path)!r}, precision="exact").generate({CHAT}, max_tokens=6, ignore_eos=True).tokens)
assert not {{"gguf", "torch", "transformers"}} & set(sys.modules)"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == expected
    assert (
        written(tiny_model(path, model="llama"))
        == written(tiny_model(tmp_path / "other.gguf", model="llama"))
        != expected
    )


def test_another_tokenizer_stands_in_for_an_unknown_one(tmp_path):
    known, unknown = (
        tiny_model(tmp_path / "known.gguf"),
        tiny_model(tmp_path / "unknown.gguf", {f"{TOKENIZER}pre": "novel"}),
    )
    assert written(unknown, tokenizer=known) == written(known, draft_model=known)


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"general.architecture": "rwkv7", f"{TOKENIZER}model": "rwkv"}, {}, "'rwkv7', but only .* llama.*original"),
        ({"general.type": "adapter"}, {}, "general.type is 'adapter'"),
        ({f"{TOKENIZER}pre": "novel"}, {}, "unknown pre-tokenizer 'novel'; pass tokenizer="),
        ({f"{TOKENIZER}pre": None}, {}, "does not name its pre-tokenizer.*pass tokenizer="),
        ({f"{TOKENIZER}pre": "default"}, {}, "does not name its pre-tokenizer.*pass tokenizer="),
        ({f"{TOKENIZER}normalizer.lowercase": True}, {}, "normalizer.lowercase.*pass tokenizer="),
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "llama.attention.max_alibi_bias is 8.0"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "llama.final_logit_softcapping is 30.0"),
        ({"llama.rope.scaling.attn_factor": 1.2}, {}, "llama.rope.scaling.attn_factor is 1.2"),
        ({}, {"rope_factors_long.weight": np.ones(8, np.float32)}, "tensor rope_factors_long.weight"),
        ({}, {"blk.0.attn_k_norm.weight": np.ones(16, np.float32)}, "has the tensor blk.0.attn_k_norm.weight"),
        ({}, {"blk.0.attn_q.scale": np.ones(1, np.float32)}, "has the tensor blk.0.attn_q.scale"),
        ({f"{TOKENIZER}model": "t5"}, {}, "unknown kind of tokenizer 't5'; pass tokenizer="),
        ({f"{TOKENIZER}merges": None}, {}, "lacks tokenizer.ggml.merges"),
        ({f"{TOKENIZER}token_type": [1, 1]}, {}, "one value for each token"),
        ({"llama.pooling_type": 3}, {}, "llama.pooling_type is 3, but a model that embeds .* safetensors"),
        ({"llama.expert_count": 8}, {}, "Mixtral"),
        ({"llama.block_count": None}, {}, "llama.block_count is missing"),
        ({"llama.feed_forward_length": 64}, {}, r"ffn_gate.weight .* is \[32, 32\].* implies \[64, 32\]"),
        ({}, {"blk.0.ffn_up.weight": None}, "lack the tensor blk.0.ffn_up.weight"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(2, np.float32)}, "has the tensor blk.0.attn_sinks.weight"),
        ({}, {"blk.0.ffn_up.weight": np.ones((32, 32), np.int32)}, "tensor type I32.*Q4_K_M"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, changes, tensors, message):
    with pytest.raises(InputError, match=message):
        unspool.load(tiny_model(tmp_path / "model.gguf", changes, tensors))


def with_type(data, number):
    at = data.index(b"output_norm.weight") + len("output_norm.weight") + 4 + 8
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-40], "truncated or damaged.*Download or copy it again"),
        (lambda data: b"", "only 0 bytes"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html>", "web page"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 2**40) + data[16:], "claim to hold 1099511627776 tensors"),
        (lambda data: with_type(data, 144), "unknown tensor type 144; choose another"),
    ],
)
def test_a_damaged_or_foreign_file_is_named(tmp_path, change, message):
    path = tiny_model(tmp_path / "model.gguf")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        unspool.load(path)


@pytest.mark.parametrize("settings", [{"backend": "torch"}, {"device": "cuda"}])
def test_torch_is_refused(tmp_path, settings):
    with pytest.raises(InputError, match="runs only natively"):
        unspool.load(tiny_model(tmp_path / "model.gguf"), **settings)


def corrupt(header, fields, chance):
    """Overwrite a count, a size, a type or any few bytes."""
    anywhere = chance.randrange(len(header) - 8), chance.randint(1, 8)
    at, size = chance.choice(fields) if chance.random() < 0.8 else anywhere
    old = int.from_bytes(header[at : at + size], "little")
    values = [0, 1, old + 1, old - 1, old * 2, old ^ 1 << chance.randrange(8 * size), 2 ** (8 * size - 1), -1, 2**20]
    return header[:at] + (chance.choice(values) % 256**size).to_bytes(size, "little") + header[at + size :]


def numbers_in(path):
    """The place and the size of each number in a header, but for most of the vocabulary's, and where it ends."""
    reader, places = gguf.GGUFReader(path), []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]:
        at = field.offset
        for part in field.parts[:8]:
            places += [(at + step, part.itemsize) for step in range(0, part.nbytes, part.itemsize) if part.itemsize > 1]
            at += part.nbytes
    return places, reader.data_offset


def test_a_header_reads_as_in_the_gguf_package(tmp_path):
    path = tiny_model(tmp_path / "model.gguf")
    ours, theirs = read_header(path), gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata == {key: pytest.approx(value) for key, value in metadata.items()}
    assert ours.tensors == {
        tensor.name: (tensor.tensor_type.name, tuple(tensor.shape[::-1]), tensor.data_offset, tensor.n_bytes)
        for tensor in theirs.tensors
    }


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    data, chance = tiny_model(tmp_path / "model.gguf").read_bytes(), random.Random(0)
    for length in {*range(60), *chance.sample(range(20_000), ROUNDS), *chance.sample(range(len(data) - 32), 20)}:
        (path := tmp_path / f"{length}.gguf").write_bytes(data[:length])
        with pytest.raises(InputError, match="truncated or damaged"):
            unspool.load(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2 tokenizer", "llama tokenizer", "gemma4moe", "qwen35moe", "nemotronmoe"])
def test_a_corrupt_header_is_refused_or_harmless(tmp_path, name):
    """Some changes, such as one to a token's text, leave a valid file. Then it must run, or fail as cleanly."""
    path, chance = tmp_path / "model.gguf", random.Random(name)
    if name in LAYOUTS:
        write_gguf(path, LAYOUTS[name]["metadata"], seeded_tensors(LAYOUTS[name]))
    else:
        tiny_model(path, model=name.split()[0])
    fields, length = numbers_in(path)
    header, refused, rounds = path.read_bytes()[:length], 0, ROUNDS // 3 if name in LAYOUTS else ROUNDS
    for number in range(rounds):
        path = path.rename(tmp_path / f"{number}.gguf")
        with path.open("r+b") as file:
            file.write(corrupt(header, fields, chance))
        try:
            with warnings.catch_warnings(action="ignore"), unspool.load(path, precision="exact") as engine:
                engine.generate([1, 2, 3] if name in LAYOUTS else CHAT, max_tokens=2)
        except unspool.UnspoolError:
            refused += 1
    assert refused > rounds * 0.6
