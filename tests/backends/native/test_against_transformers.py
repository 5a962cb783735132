"""The exact precision gives transformers' float32 log-probabilities, and the others stay close to it."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.backends.native.checkpoints import (
    INSTRUCTION_SETS,
    all_logits,
    load,
    log_softmax,
    mean_kl,
    random_tensors,
    random_tokens,
    write,
)
from tests.backends.native.configs import (
    CONFIGS,
    FAMILIES,
    GEMMA3,
    GPT_OSS,
    LLAMA,
    LONGROPE,
)
from tests.support import models
from unspool.backends.protocol import Feed

# It is long, since at one position in some hundreds rounding picks another expert, which outweighs all the rest.
TEXT = (
    "The lighthouse stood on a spit of shingle that moved a little every winter. Its keeper wrote the weather in a "
    "ledger three times a day, trimmed the lamp at dusk, and rowed to the village on Saturdays for flour, tea and "
    "the newspaper. In 1911 the sea took the boathouse; in 1923 it took the garden. When the board finally built a "
    "new tower, two miles inland, he asked only that the old ledgers be carried there, since nobody else had "
    "measured the wind on that coast for forty years. "
    "The ledgers lay in a cupboard until 1968, when a student of geography found them while looking for a kettle. "
    "She copied the figures onto punched cards over two summers, and showed that the worst storms had come in pairs, "
    "about a week apart, and that the second had always done more harm than the first. The county used her results "
    "to decide where the sea wall should be raised and which fields should be given back to the marsh. "
    "The village itself has changed less than the shore. It has a church with a round tower, a school of two "
    "classrooms, and a shop that is also the post office. Most of the people who work go by bus to the market town, "
    "eleven miles to the west, although three boats still fish for crab from the beach between April and October. "
    "The railway, which opened in 1884 and closed in 1959, is now a path for walkers and cyclists. "
    "In spring the marsh is one of the best places in the region to see wading birds, which stop there to feed on "
    "their way north. Volunteers count them on the first Sunday of each month, at high tide, from the same five "
    "points along the bank. They write the numbers in a ledger of the same kind that the keeper used, because the "
    "stationer in the town had forty of them left, and nobody could think of a reason to buy anything else. The old "
    "tower fell in the winter of 1937, and its bricks can still be seen at very low water."
)


def reference(source, tokens):
    return run(open_reference(source), tokens)


def open_reference(source, kind=AutoModelForCausalLM):
    # The grouped product, which is the default for experts, refuses awkward sizes.
    settings = {"dtype": torch.float32, "experts_implementation": "eager"}
    model, report = kind.from_pretrained(source, output_loading_info=True, **settings)
    assert not any(report.values())
    return model


def run(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def assert_close(logits, expected):
    assert np.abs(log_softmax(logits) - log_softmax(expected)).max() < 1e-3


@pytest.mark.sweep
@pytest.mark.parametrize("name", CONFIGS)
def test_each_architecture_on_each_instruction_set(tmp_path, name):
    folder, tokens = write(tmp_path / "model", CONFIGS[name]), random_tokens(300)
    model = open_reference(folder)
    expected = run(model, tokens)
    for instruction_set in INSTRUCTION_SETS:
        assert_close(all_logits(load(folder, instruction_set=instruction_set), tokens), expected)
    # transformers writes every key of the config in today's spelling, and the tensors in the published layout.
    model.save_pretrained(tmp_path / "saved")
    assert_close(all_logits(load(tmp_path / "saved"), tokens), expected)


def test_long_rope_gives_each_row_what_transformers_gives_for_its_own_prefix(tmp_path):
    folder, tokens = write(tmp_path / "model", LONGROPE), random_tokens(90)
    model, logits = open_reference(folder), all_logits(load(folder), tokens)
    short, long = run(model, tokens[:40]), run(model, tokens)
    assert_close(logits, np.concatenate([short, long[40:]]))
    assert np.abs(short - long[:40]).max() > 1


def test_mxfp4_experts(tmp_path):
    config = GPT_OSS | {"hidden_size": 96, "intermediate_size": 32}
    plain, generator, packed = random_tensors(config), np.random.RandomState(0), {}
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = plain[name].shape
        blocks = generator.randint(256, size=(experts, outputs, inputs // 32, 16)).astype(np.uint8)
        scales = generator.randint(121, 125, size=blocks.shape[:-1]).astype(np.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().numpy()
    packed |= {name: values for name, values in plain.items() if f"{name}_blocks" not in packed}
    folder = write(tmp_path / "packed", config | {"quantization_config": {"quant_method": "mxfp4"}}, packed)
    tokens = random_tokens(60)
    assert_close(all_logits(load(folder), tokens), reference(write(tmp_path / "plain", config, plain), tokens))


def test_a_residual_stream_beyond_the_range_of_float16(tmp_path):
    tensors = random_tensors(GEMMA3, spread=0.12)
    for name in tensors:
        if ".post_" in name:
            tensors[name] *= 1e5
    folder, tokens = write(tmp_path / "model", GEMMA3, tensors), random_tokens(60)
    expected = reference(folder, tokens)
    assert np.linalg.norm(all_logits(load(folder, "int8"), tokens) - expected) / np.linalg.norm(expected) < 0.06


@pytest.mark.sweep
# Rounding adds about 1% of noise at int8, 2.5% at int6 and 9% at int4, in each of nine products before the logits.
@pytest.mark.parametrize("name", ["tied", "biases", "qwen3", "gpt2"])
@pytest.mark.parametrize(("precision", "most"), [("int8", 0.06), ("int6", 0.13), ("int4", 0.45)])
def test_quantised_logits_stay_close(tmp_path, name, precision, most):
    folder = write(tmp_path / "model", CONFIGS[name], random_tensors(CONFIGS[name], spread=0.12))
    tokens = random_tokens(300)
    expected = reference(folder, tokens)
    for instruction_set in INSTRUCTION_SETS:
        logits = all_logits(load(folder, precision, instruction_set=instruction_set), tokens)
        assert 0 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < most


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_quantising_any_family_does_no_more_harm_than_noise_of_its_size(tmp_path, family):
    """Families differ in how much they magnify noise. The typical row counts, as one with another expert is far off."""
    config, tokens = FAMILIES[family], random_tokens(100)
    tensors, noise = random_tensors(config, spread=0.08), random_tensors(config, spread=0.08, seed=1)
    folder = write(tmp_path / "model", config, tensors)
    expected = all_logits(load(folder), tokens)

    def error(backend):
        return np.median(np.linalg.norm(all_logits(backend, tokens) - expected, axis=1))

    for precision, size in [("int8", 0.02), ("int6", 0.04), ("int4", 0.13)]:
        noisy = {name: values + size * noise[name] * (values.ndim > 1) for name, values in tensors.items()}
        most = error(
            load(write(tmp_path / precision, config, {name: x.astype(np.float32) for name, x in noisy.items()}))
        )
        for instruction_set in INSTRUCTION_SETS[0], "portable":
            assert 0 < error(load(folder, precision, instruction_set=instruction_set)) < most


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_sharded_files_of_each_float_type(tmp_path, dtype):
    model = AutoModelForCausalLM.from_pretrained(write(tmp_path / "model", CONFIGS["llama3"]), dtype=torch.float32)
    weights = {name: tensor.to(getattr(torch, dtype)) for name, tensor in model.state_dict().items()}
    model.load_state_dict({name: tensor.float() for name, tensor in weights.items()})
    model.save_pretrained(tmp_path / "sharded", state_dict=weights, max_shard_size="30KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 1
    tokens = random_tokens(40)
    with torch.no_grad():
        assert_close(all_logits(load(tmp_path / "sharded"), tokens), model(torch.tensor([tokens])).logits[0].numpy())


def test_a_stored_head_that_differs_from_a_tied_embedding_is_used(tmp_path):
    folder = write(tmp_path / "model", LLAMA | {"tie_word_embeddings": True}, random_tensors(LLAMA))
    tokens = random_tokens(20)
    assert_close(all_logits(load(folder), tokens), reference(folder, tokens))


# The bounds are llama.cpp's KL on the benchmark's text: Q8_0 for int8, and well under Q4_0 for int4.
@pytest.mark.parametrize(
    ("model", "bounds"),
    [
        (models.GRANITE, {"int8": 0.0030}),
        (models.GRANITE_MOE, {"int8": 0.0030}),
        (models.SMOL, {"int8": 0.0034, "int4": 0.1}),
        (models.GPT2, {"int8": 0.043}),
    ],
)
def test_real_models(model, bounds):
    tokens = AutoTokenizer.from_pretrained(model)(TEXT).input_ids
    expected = reference(model, tokens)
    backend = load(model, threads=2)
    state = backend.open(None)
    rows = [backend.forward([Feed(state, run, len(run))])[0] for run in (tokens[:-2], tokens[-2:-1], tokens[-1:])]
    assert_close(np.concatenate(rows), expected)
    for precision, most in bounds.items():
        backend = load(model, precision, threads=2)
        assert mean_kl(expected, all_logits(backend, tokens)) < most
        if precision == "int4":
            assert backend.weight_bytes < 91_726_528  # llama.cpp's Q4_0 file.
