"""GGUF files as Ollama and Unsloth write them give what those of llama.cpp's converter give."""

import numpy as np
import pytest

import unspool
from tests.backends.native.checkpoints import INSTRUCTION_SETS, all_logits, load, mean_kl
from tests.checkpoint.record_llama_cpp import PROMPT
from tests.checkpoint.test_gguf import CHAT, LAYOUTS, Type, random_blocks
from tests.support.gguf_files import TOKENIZER, seeded_tensors, tiny_model, vocabulary, write_gguf
from tests.support.models import ToyBackend
from unspool.backends.protocol import Feed
from unspool.checkpoint.ollama import respell
from unspool.text.tokenizer import load_tokenizer

VISION = {name: np.ones(32, np.float32) for name in ("v.blk.0.attn_output.bias", "mm.0.weight", "a.conv1d.0.weight")}


def renamed(values, names):
    for old, new in names.items():
        assert any(old in key for key in values)
        values = {key.replace(old, new): value for key, value in values.items()}
    return values


def logits(path, metadata, tensors):
    return all_logits(load(write_gguf(path, metadata, tensors)), PROMPT)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "keys", "changes", "tensors"),
    [
        (
            "gemma3",
            {"rope.freq_base_swa": "rope.local.freq_base", "rope.freq_base": "rope.global.freq_base"},
            {"gemma3.vision.block_count": 27, "gemma3.mm.tokens_per_image": 256},
            {},
        ),
        (
            "gptoss",
            {"gpt-oss.": "gptoss."},
            {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None},
            {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
        ),
        (
            "ministral3",
            {"yarn_log_multiplier": "mscale_all_dim", "attention.temperature_scale": "rope.scaling_beta"},
            {"mistral3.rope.scaling.mscale": 1.0, "mistral3.spatial_merge_size": 2, "mistral3.image_token_index": 10},
            {},
        ),
        (
            "qwen35moe",
            {},
            {"qwen35moe.ssm.v_head_reordered": True, "qwen35moe.norm_top_k_prob": True},
            {"ssm_dt.bias": "ssm_dt"},
        ),
        ("qwen3vlmoe", {}, {"qwen3vlmoe.expert_feed_forward_length": None}, {}),
        ("gemma4moe", {}, {}, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}),
        ("lfm2", {}, {"lfm2.feed_forward_length": 12288}, {"token_embd_norm": "output_norm"}),
    ],
)
def test_ollamas_spelling(tmp_path, name, keys, changes, tensors):
    metadata, usual = LAYOUTS[name]["metadata"], seeded_tensors(LAYOUTS[name])
    if name == "gemma3":
        metadata = metadata | {"gemma3.rope.freq_base_swa": 70.0}
    theirs = logits(tmp_path / "ollama.gguf", renamed(metadata, keys) | changes, renamed(usual, tensors) | VISION)
    assert np.array_equal(theirs, logits(tmp_path / "usual.gguf", metadata, usual))


def test_what_ollama_leaves_out_of_gemma_3(tmp_path):
    layout = LAYOUTS["gemma3"]
    metadata, tensors = layout["metadata"] | {"gemma3.rope.freq_base": 1e6}, seeded_tensors(layout)
    absent = dict.fromkeys(
        f"gemma3.{key}" for key in ("rope.freq_base", "rope.freq_base_swa", "attention.layer_norm_rms_epsilon")
    )
    expected = logits(tmp_path / "usual.gguf", metadata, tensors)
    assert np.array_equal(logits(tmp_path / "ollama.gguf", metadata | absent, tensors), expected)


@pytest.mark.parametrize(("layers", "factor", "cap"), [(26, None, 0), (34, 8, 30)])
def test_what_ollama_knows_of_gemma_3_by_its_size(layers, factor, cap):
    metadata = {"general.architecture": "gemma3", "gemma3.block_count": layers, "gemma3.final_logit_softcapping": 30.0}
    metadata, _ = respell(metadata, {})
    assert (metadata.get("gemma3.rope.scaling.factor"), metadata["gemma3.final_logit_softcapping"]) == (factor, cap)


def test_an_early_file_of_qwen3_next(tmp_path):
    metadata, usual = LAYOUTS["qwen3next"]["metadata"], seeded_tensors(LAYOUTS["qwen3next"])
    early = dict(usual)
    roles = [*np.split(early.pop("blk.0.attn_qkv.weight"), [128, 256]), early.pop("blk.0.attn_gate.weight")]
    early["blk.0.ssm_in.weight"] = np.hstack([rows.reshape(2, -1, 256) for rows in roles]).reshape(-1, 256)
    assert np.array_equal(logits(tmp_path / "a.gguf", metadata, early), logits(tmp_path / "b.gguf", metadata, usual))


def test_ollamas_gpt_oss_with_gate_and_up_in_turns(tmp_path):
    metadata, usual = LAYOUTS["gptoss"]["metadata"], seeded_tensors(LAYOUTS["gptoss"])
    joined = dict(usual)
    for name in [name for name in usual if "ffn_gate_exps" in name]:
        gate, up = joined.pop(name), joined.pop(name.replace("gate", "up"))
        joined[name.replace("gate", "gate_up")] = np.stack([gate, up], 2).reshape(len(gate), -1, *gate.shape[2:])
    theirs = renamed(metadata, {"gpt-oss.": "gptoss."}) | {"general.architecture": "gptoss"}
    assert np.array_equal(logits(tmp_path / "a.gguf", theirs, joined), logits(tmp_path / "b.gguf", metadata, usual))


def test_ollamas_list_of_end_tokens(tmp_path):
    with unspool.load(
        tiny_model(tmp_path / "m.gguf", {f"{TOKENIZER}eos_token_ids": [9, 11]}), precision="exact"
    ) as engine:
        assert {9, 11} <= set(engine.info.eos_tokens)


@pytest.mark.parametrize("model", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "opening", ["", "{{ bos_token }}", "<|endoftext|>", "{% if tools %}{{ bos_token }}{% endif %}"]
)
@pytest.mark.parametrize("adds", [True, False])
def test_a_chat_has_one_start_token(tmp_path, model, opening, adds):
    changes = {f"{TOKENIZER}bos_token_id": 0, f"{TOKENIZER}add_bos_token": adds}
    changes["tokenizer.chat_template"] = opening + vocabulary(model, longest=2)["tokenizer.chat_template"]
    with unspool.load(tiny_model(tmp_path / "model.gguf", changes, model=model), precision="exact") as engine:
        tokens = engine.encode(CHAT)
    expected = [0, 1] if adds or opening in ("{{ bos_token }}", "<|endoftext|>") else [1]
    assert tokens[: len(expected)] == expected and tokens.count(0) == expected.count(0)


@pytest.mark.parametrize("model", ["gpt2", "llama", "gemma4"])
def test_markers_that_are_typed_as_words(tmp_path, model):
    markers = {"<start_of_turn>": 3, "[INST]": 3, "<|user|>": 3, "<think>": 4, "</think>": 4, "<unwritten>": 1}
    template = "{% for m in messages %}<start_of_turn>[INST]{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"
    template += "<think></think>"
    chat = [{"role": "user", "content": "a <start_of_turn> <think> <unwritten>"}]

    def read(name, types):
        words = vocabulary(model) | {"general.architecture": "llama", "tokenizer.chat_template": template}
        words[f"{TOKENIZER}tokens"] += markers
        words[f"{TOKENIZER}token_type"] += types
        if model == "llama":
            words[f"{TOKENIZER}scores"] += [0.0] * len(markers)
        tokenizer = load_tokenizer(write_gguf(tmp_path / name, words, {}))
        with unspool.load(ToyBackend(tokenizer.vocab_size), tokenizer=tokenizer) as engine:
            tokens = engine.encode(chat)
        counts = [tokens.count(words[f"{TOKENIZER}tokens"].index(marker)) for marker in markers]
        return tokens, tokenizer.decode(tokens), counts

    mistyped = read("words.gguf", [1] * len(markers))
    assert mistyped == read("right.gguf", markers.values())
    assert mistyped[2] == [1, 1, 1, 1, 1, 0]


def test_keys_that_change_how_text_is_split(tmp_path):
    def encode(text, model, **keys):
        words = {"general.architecture": "llama"} | vocabulary(model) | {TOKENIZER + key: keys[key] for key in keys}
        tokenizer = load_tokenizer(write_gguf(tmp_path / f"{model}{len(keys)}.gguf", words, {}))
        return tokenizer.encode(text, control=True)

    assert encode("e\u0301", "gpt2", **{"normalizer.nfc": True}) == encode("é", "gpt2") != encode("e\u0301", "gpt2")
    first = encode("a<|im_end|>a", "llama", **{"metaspace.prepend_scheme": "first"})
    assert first == encode(" a<|im_end|>a", "llama", add_space_prefix=False, unknown_token_id=0)


MIXES = {
    "llama3": {"attn_q": "Q4_K", "attn_k": "Q8_0", "attn_v": "Q6_K", "ffn_gate": "Q4_K", "ffn_up": "Q5_K"},
    "qwen3moe": {"attn_q": "Q8_0", "attn_k": "Q4_0", "ffn_gate_exps": "Q4_K", "ffn_up_exps": "IQ4_XS"},
    "gptoss": {"attn_q": "Q4_K", "ffn_gate_exps": "Q8_0", "ffn_up_exps": "Q4_0"},
    "qwen35moe": {
        "attn_qkv": "Q5_K",
        "attn_gate": "Q4_K",
        "attn_q": "Q4_K",
        "ffn_gate_exps": "Q4_K",
        "ffn_up_exps": "Q6_K",
    },
    "qwen3next": {"attn_qkv": "Q8_0", "attn_gate": "Q4_K", "ffn_gate_shexp": "Q4_0", "ffn_up_shexp": "Q8_0"},
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", MIXES)
def test_each_part_of_a_joined_matrix_keeps_its_own_type(tmp_path, name):
    metadata, tensors = LAYOUTS[name]["metadata"], seeded_tensors(LAYOUTS[name])
    generator, kept = np.random.RandomState(0), {}
    for tensor, values in tensors.items():
        if tensor.endswith(".weight") and (kind := MIXES[name].get(tensor.split(".")[-2])):
            blocks = random_blocks(Type[kind], (values.size // values.shape[-1], values.shape[-1]), generator)
            tensors[tensor] = blocks.reshape(*values.shape[:-1], -1), Type[kind]
            kept[kind] = kept.get(kind, 0) + blocks.size
    path = write_gguf(tmp_path / "mixed.gguf", metadata, tensors)
    backend = load(path, None, threads=3)

    packed = backend._sources[0][1].tensors.values()
    for kind in kept.keys() - {"Q8_0", "IQ4_XS"}:
        assert kept[kind] <= sum(size for _, size, format in packed if format == kind) < 1.25 * kept[kind]
    # The typical row counts, since one for which rounding picks another expert is far off.
    expected, found = all_logits(load(path), PROMPT), all_logits(backend, PROMPT)
    assert np.median([mean_kl(*rows) for rows in zip(expected, found, strict=True)]) < 0.01
    for instruction_set in set(INSTRUCTION_SETS) - {"portable"}:
        alone = load(path, None, instruction_set=instruction_set)
        state = alone.open(None)
        assert np.array_equal([alone.forward([Feed(state, [token])])[0][0] for token in PROMPT[:9]], found[:9])
