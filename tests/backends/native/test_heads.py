"""A prediction head changes no output, drafts the same however its state came about, and must fit its model."""

import json
import random
import re

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

import unspool
from tests.backends.native.checkpoints import PRECISIONS, all_logits, load, random_tensors, random_tokens, write
from tests.backends.native.configs import FULL, GEMMA3, GEMMA4, QWEN3_5, QWEN3_5_MOE
from tests.backends.native.heads import (
    assistant_config,
    drafted_after,
    drafted_logits,
    load_pair,
    tensors_with_head,
    write_assistant,
    write_pair,
    write_with_head,
)
from tests.backends.native.test_bad_calls import fields
from tests.backends.native.test_same_bits import shuffle_work
from tests.support.gguf_files import write_gguf
from unspool import InputError, UnspoolWarning, _native
from unspool.backends.native.model import describe
from unspool.backends.native.packing import packer
from unspool.backends.protocol import Feed
from unspool.constraints import ConstraintState
from unspool.strategies.drafts.cost import StepCost
from unspool.strategies.drafts.head import HeadDrafter, shortlist

PAIRS = {
    "dense": QWEN3_5,
    "experts": QWEN3_5_MOE,
    "no recurrence": QWEN3_5 | {"layer_types": [FULL] * 3},
    "assistant": GEMMA4,
}
# Drafts share the sampler's noise, so at this temperature even a random head is often right.
HOT = {"temperature": 6.0, "seed": 0, "max_tokens": 30, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(params=PAIRS)
def pair(request, tmp_path):
    return write_pair(tmp_path, PAIRS[request.param])


@pytest.fixture
def first_drafts(monkeypatch):
    """For each proposal: the text, how much of it the model had computed, and the head's first row."""
    seen, draw = [], HeadDrafter._draw

    def recording(self, hypothesis, guide, logits, step):
        if step == len(hypothesis.output):
            seen.append((hypothesis.history(), hypothesis.sequence.computed, logits.copy()))
        return draw(self, hypothesis, guide, logits, step)

    monkeypatch.setattr(HeadDrafter, "_draw", recording)
    return seen


def assert_as_from_a_cold_start(first_drafts, backend):
    assert first_drafts
    for text, computed, logits in first_drafts:
        is_listed = np.isfinite(logits)
        assert is_listed.any()
        assert_array_equal(logits[is_listed], drafted_after(backend, text, computed)[-1, is_listed])


class Pattern(unspool.Constraint):
    """The legal ids at each step."""

    def __init__(self, steps):
        self.steps = steps

    def start(self, setup):
        return PatternState(self.steps)


class PatternState(ConstraintState):
    def __init__(self, steps):
        self.steps = steps

    def allowed(self):
        return self.steps[0] if self.steps else []

    def advance(self, token):
        self.steps = self.steps[1:]

    def copy(self):
        return PatternState(self.steps)

    @property
    def complete(self):
        return not self.steps


def outputs(results):
    return [(each.tokens, each.logprobs) for result in results for each in result.candidates or [result]]


@pytest.mark.sweep
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_models_bits_are_those_without_a_head(pair, precision, tmp_path):
    first = random_tokens(540)
    texts = [first, first[:263] + random_tokens(30, 1), first[:21] + random_tokens(40, 2)]
    config = json.loads((pair[0] / "config.json").read_text())
    bare = load(write(tmp_path / "bare", config), precision)
    backend = load_pair(*pair, precision, threads=2)
    assert bare.prediction_head is None and backend.prediction_head is not None
    assert shuffle_work(backend, texts, [all_logits(bare, text) for text in texts], random.Random(0), 20)[1] > 20
    assert backend.used_bytes() == 0


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(2))
def test_drafts_do_not_depend_on_cuts_batches_or_earlier_drafts(pair, seed):
    backend, chooser, text = load_pair(*pair, "int8", 2), random.Random(seed), random_tokens(640)
    head, states = backend.prediction_head, [backend.open(None)]
    backend.forward([Feed(states[0], text[:530])])
    states.append(backend.fork(states[0], 530))
    for _ in range(8):
        feeds, ends = [], []
        for state in states:
            sure, drafts = chooser.choice([1, 1, 7]), chooser.randint(0, 4)
            ends.append(state.length + sure + chooser.randint(0, drafts))
            tokens = (text[state.length : ends[-1]] + [0] * 4)[: sure + drafts]
            feeds.append(Feed(state, tokens, drafts + 1, tentative=drafts))
        backend.forward(feeds)
        states = [backend.fork(state, end) for state, end in zip(states, ends, strict=True)]
        feeds = [
            Feed(head.fork(state, state.length), text[state.length :][:size])
            for state, size in zip(states, (1, 3), strict=True)
        ]
        most = backend.used_bytes() + sum(map(head.bytes_to_feed, feeds))
        for feed, end, logits in zip(feeds, ends, head.forward(feeds), strict=True):
            assert_array_equal(logits, drafted_after(backend, text[: feed.state.length], end)[-1:])
        assert backend.used_bytes() <= most


@pytest.mark.parametrize("name", ["assistant", "no recurrence"])
def test_drafts_go_on_from_any_branch_of_a_tree(tmp_path, name):
    backend, text = load_pair(*write_pair(tmp_path, PAIRS[name])), random_tokens(31)
    trunk = backend.open(None)
    backend.forward([Feed(trunk, text, 0)])
    branch = backend.fork(trunk, 31)
    backend.forward([Feed(trunk, [7, 1], 2, tentative=1), Feed(branch, [7, 2, 3], 2, tentative=2)])
    for length in (32, 33, 34):
        expected = drafted_after(backend, [*[*text, 7, 2, 3][:length], 9], length)
        assert_array_equal(drafted_logits(backend, backend.fork(branch, length), [9]), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.0}, {"n": 3}, {"guidance_scale": 1.5, "negative_prompt": [5]}],
    ids=["sampled", "greedy", "forks", "guided"],
)
def test_requests_that_share_steps_and_prompts(pair, first_drafts, options):
    stem, (folder, assistant) = random_tokens(50), pair
    prompts, options = [stem, [*stem, 1, 2, 3], stem[:20], [4]], HOT | {"speculate": 3} | options
    with unspool.load(folder, threads=1, draft_model="none") as plain:
        assert plain.backend.prediction_head is None
        expected = outputs(plain.generate_batch(prompts, **options | {"speculate": False}))
    with unspool.load(folder, threads=1, draft_model=assistant) as engine:
        results = engine.generate_batch(prompts, **options)
        again = engine.generate(stem, **options)
        assert outputs(results) == expected and outputs([again]) == outputs(results[:1])
        assert again.stats.cached_tokens == 49
        engine.clear_cache()
        assert engine.backend.used_bytes() == 0
    if options["temperature"]:
        assert (
            0 < sum(each.stats.accepted_tokens for each in results) < sum(each.stats.drafted_tokens for each in results)
        )
    assert_as_from_a_cold_start(first_drafts, load_pair(*pair, "int8"))


@pytest.mark.slow
def test_drafts_keep_to_a_constraint_and_follow_its_forced_tokens(pair, first_drafts):
    options = HOT | {"constraint": Pattern([range(10, 14), [9], [8], range(100, 200)] * 6)}
    prompts = [random_tokens(20, seed) for seed in range(4)]
    with unspool.load(pair[0], threads=1, draft_model=pair[1]) as engine:
        results = engine.generate_batch(prompts, **options, speculate=6)
        assert outputs(results) == outputs(engine.generate_batch(prompts, **options, speculate=False))
    assert sum(result.stats.accepted_tokens for result in results)
    assert any(len(text) - computed > 1 for text, computed, _ in first_drafts)
    assert_as_from_a_cold_start(first_drafts, load_pair(*pair, "int8"))


@pytest.mark.slow
def test_drafts_after_a_restart(pair, first_drafts, tmp_path):
    def generate(prompt, draft_model=pair[1]):
        with unspool.load(pair[0], threads=1, draft_model=draft_model, cache_dir=tmp_path / "kept") as engine:
            return engine.generate(prompt, **HOT, speculate=3)

    prompt = random_tokens(150)
    first, again = generate(prompt), generate(prompt)
    assert (again.stats.cached_tokens, outputs([again])) == (149, outputs([first]))
    longer = [*prompt, *first.tokens, 5]
    # Without the head, the pages are laid out otherwise, so the files must not be used.
    with_head, without = generate(longer), generate(longer, "none")
    assert with_head.stats.cached_tokens > 170 and without.stats.cached_tokens == 0
    assert outputs([with_head]) == outputs([without])
    assert_as_from_a_cold_start(first_drafts, load_pair(*pair, "int8"))


@pytest.mark.slow
def test_cache_bytes_bounds_the_head_too(pair):
    prompts, options = [random_tokens(9, seed) for seed in range(12)], HOT | {"speculate": 4, "max_tokens": 80}
    with unspool.load(pair[0], threads=1, draft_model=pair[1]) as engine:
        expected, limit = outputs(engine.generate_batch(prompts, **options)), engine.backend.bytes_needed(90) * 3 // 2
    with unspool.load(pair[0], threads=1, draft_model=pair[1], cache_bytes=limit) as bounded:
        used, peaks = bounded.backend.used_bytes, []
        for backend in (bounded.backend, bounded.backend.prediction_head):
            backend.forward = lambda feeds, run=backend.forward: (run(feeds), peaks.append(used()))[0]
        results = bounded.generate_batch(prompts, **options)
    assert outputs(results) == expected
    assert sum(result.stats.preemptions for result in results)
    assert limit / 2 < max(peaks) <= limit


@pytest.mark.parametrize("speculate", [False, 8])
def test_a_hybrid_drafts_only_into_spare_memory(tmp_path, speculate):
    folder, prompt, options = write(tmp_path / "model", QWEN3_5), random_tokens(9), HOT | {"max_tokens": 70}
    backend = load(folder)
    with unspool.load(folder, threads=1, precision="exact") as engine:
        expected, limit = engine.generate(prompt, **options), engine.backend.bytes_needed(79)
    state = backend.open(None)
    backend.forward([Feed(state, random_tokens(79))])
    assert backend.used_bytes() == backend.bytes_needed(79)
    with unspool.load(folder, threads=1, precision="exact", cache_bytes=limit) as bounded:
        run, peaks = bounded.backend.forward, []
        bounded.backend.forward = lambda feeds: (run(feeds), peaks.append(bounded.backend.used_bytes()))[0]
        result = bounded.generate(prompt, **options, speculate=speculate)
    assert outputs([result]) == outputs([expected])
    assert bool(result.stats.drafted_tokens) == bool(speculate)
    assert max(peaks) <= limit


def test_a_backend_keeps_its_head(pair):
    with pytest.raises(InputError, match="cannot take the prediction head out"):
        unspool.load(load_pair(*pair), draft_model="none")


def test_an_adapter_changes_the_model_that_the_head_follows(tmp_path):
    tensors, random, name = tensors_with_head(QWEN3_5), np.random.RandomState(0), "model.layers.1.self_attn.o_proj"
    a, b = (random.normal(0, 0.3, shape).astype(np.float32) for shape in [(2, 144), (72, 2)])
    (adapter := tmp_path / "adapter").mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["o_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    matrices = {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
    save_file(matrices, adapter / "adapter_model.safetensors")
    merged = write(tmp_path / "merged", QWEN3_5, tensors | {f"{name}.weight": tensors[f"{name}.weight"] + b @ a})
    base, text = write(tmp_path / "model", QWEN3_5, tensors), random_tokens(30)
    with unspool.load(base, adapter=adapter, precision="exact") as engine, engine.borrow_backend() as backend:
        logits = drafted_after(backend, text, 27)
    assert_allclose(logits, drafted_after(load_pair(merged), text, 27), atol=1e-3)
    assert np.abs(logits - drafted_after(load_pair(base), text, 27)).max() > 0.1


def test_a_multimodal_checkpoint_whose_head_has_its_experts_apart(tmp_path):
    tensors, experts = tensors_with_head(QWEN3_5_MOE), "mtp.layers.0.mlp.experts"
    published = {re.sub(r"^model\.", "model.language_model.", name): values for name, values in tensors.items()}
    gates, ups = np.split(published.pop(f"{experts}.gate_up_proj"), 2, axis=1)
    for role, stack in {"gate": gates, "up": ups, "down": published.pop(f"{experts}.down_proj")}.items():
        published |= {f"{experts}.{index}.{role}_proj.weight": values.copy() for index, values in enumerate(stack)}
    folder = write(tmp_path / "published", {"model_type": "qwen3_5_moe", "text_config": QWEN3_5_MOE}, published)
    expected = drafted_after(load_pair(write(tmp_path / "model", QWEN3_5_MOE, tensors)), [1, 2, 3, 4], 2)
    assert_array_equal(drafted_after(load_pair(folder), [1, 2, 3, 4], 2), expected)


def as_gguf(config, tensors):
    """The metadata and tensors that llama.cpp's converter writes, for a model with as many key heads as value heads."""
    architecture = "qwen35moe" if "num_experts" in config else "qwen35"
    keys = {"block_count": 4, "nextn_predict_layers": 1, "context_length": 700, "full_attention_interval": 2}
    keys |= {"embedding_length": 72, "feed_forward_length": 100, "rope.dimension_count": 6}
    keys |= {"attention.head_count": 6, "attention.head_count_kv": 2, "attention.key_length": 24}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6, "ssm.conv_kernel": 4, "ssm.state_size": 13}
    keys |= {"ssm.group_count": 4, "ssm.time_step_rank": 4, "ssm.inner_size": 84}
    keys |= {"expert_count": 7, "expert_used_count": 2, "expert_feed_forward_length": 30}
    keys |= {"expert_shared_feed_forward_length": 70}
    # The converter renames the head's tensors first, so its norms get their 1 added like the others.
    spellings = {"mtp.layers.0": "model.layers.3", "mtp.fc": "model.layers.3.eh_proj", "dt_bias": "dt_proj.bias"}
    spellings |= {"mtp.pre_fc_norm_embedding": "model.layers.3.enorm", "mtp.pre_fc_norm_hidden": "model.layers.3.hnorm"}
    spellings |= {"mtp.norm": "model.layers.3.shared_head.norm"}
    tables = [gguf.get_tensor_name_map(gguf.MODEL_ARCH[each], 4) for each in (architecture.upper(), "GLM4_MOE")]
    converted = {}
    for name, values in tensors.items():
        for old, new in spellings.items():
            name = name.replace(old, new)
        name += ".weight" * name.endswith("_proj")
        if name.endswith("norm.weight") and "linear_attn" not in name:
            values = values + 1
        stored = next(filter(None, (table.get_name(name, (".weight", ".bias")) for table in tables)))
        converted[stored] = -np.exp(values) if name.endswith("A_log") else values.squeeze()
    return {"general.architecture": architecture} | {f"{architecture}.{key}": keys[key] for key in keys}, converted


@pytest.mark.sweep
@pytest.mark.parametrize("config", [QWEN3_5, QWEN3_5_MOE], ids=["dense", "experts"])
def test_a_gguf_files_head_is_that_of_its_checkpoint(tmp_path, config):
    config, text = config | {"linear_num_key_heads": 4}, random_tokens(24)
    metadata, tensors = as_gguf(config, original := tensors_with_head(config, spread=0.1))
    expected = drafted_after(load_pair(write(tmp_path / "model", config, original)), text, 20)
    file = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    assert_allclose(drafted_after(load_pair(file), text, 20), expected, atol=1e-3)
    assert np.corrcoef(drafted_after(load_pair(file, precision=None), text, 20).ravel(), expected.ravel())[0, 1] > 0.99

    del tensors["blk.3.nextn.hnorm.weight"]
    with pytest.warns(UnspoolWarning, match=r"lacks blk\.3\.nextn\.hnorm\.weight"):
        assert load_pair(write_gguf(tmp_path / "part.gguf", metadata, tensors)).prediction_head is None


def test_a_checkpoint_that_was_saved_without_its_head_loads_in_silence(tmp_path, recwarn):
    assert load(write(tmp_path / "model", QWEN3_5 | {"mtp_num_hidden_layers": 1})).prediction_head is None
    assert not recwarn


def test_an_incomplete_head_is_left_out_with_a_warning(tmp_path):
    tensors = tensors_with_head(QWEN3_5)
    del tensors["mtp.fc.weight"]
    with pytest.warns(UnspoolWarning, match=r"lacks mtp\.fc\.weight, so it is not used"):
        assert load(write(tmp_path / "model", QWEN3_5, tensors)).prediction_head is None


def test_another_models_head_is_refused(tmp_path):
    tensors = tensors_with_head(QWEN3_5 | {"hidden_size": 64}) | random_tensors(QWEN3_5)
    folder = write(tmp_path / "model", QWEN3_5, tensors)
    with pytest.raises(InputError, match=r"cannot be used: .*mtp\.pre_fc_norm.* is \[64\].*draft_model='none'"):
        unspool.load(folder)
    unspool.load(folder, draft_model="none").close()
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError) as refusal:
        unspool.load(folder)
    assert "prediction head" not in str(refusal.value)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (GEMMA4 | {"hidden_size": 80}, "backbone_hidden_size is 72, but the model's hidden_size is 80"),
        (GEMMA4 | {"vocab_size": 99, "vocab_size_per_layer_input": 99}, "vocab_size is 203, but the model's is 99"),
        (GEMMA4 | {"num_key_value_heads": 1}, "read 2 key-value heads .* but the model's have 1"),
        (GEMMA4 | {"global_head_dim": 20}, "full_attention layers read .* size 18, but .* size 20"),
        (GEMMA4 | {"sliding_window": 30}, "sliding_window of 19, but .* sliding_window of 30"),
        (GEMMA4 | {"layer_types": [FULL] * 4}, "the model has no sliding_attention layer"),
        (GEMMA3, "it was made for a Gemma 4 model"),
    ],
)
def test_another_models_assistant_is_refused(tmp_path, other, cause):
    with pytest.raises(InputError, match=f"the assistant .*small cannot draft for .*large: .*{cause}"):
        unspool.load(write(tmp_path / "large", other), draft_model=write_assistant(tmp_path / "small"))


def test_an_assistant_needs_its_model_on_the_native_back_end(tmp_path):
    folder, assistant = write_pair(tmp_path, GEMMA4)
    with pytest.raises(InputError, match="is an assistant: load the model that it was made for"):
        unspool.load(assistant)
    with pytest.raises(InputError, match="needs the native back end, but torch was asked for"):
        unspool.load(folder, draft_model=assistant, backend="torch")
    with pytest.raises(InputError, match="cannot be added to a Backend"):
        unspool.load(load(folder), draft_model=assistant)
    (assistant / "config.json").write_text(json.dumps(assistant_config(intermediate_size=51)))
    with pytest.raises(InputError, match=r"gate_proj.weight .*is \[50, 40\], but config.json implies \[51, 40\]"):
        unspool.load(folder, draft_model=assistant)
    (assistant / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        unspool.load(folder, draft_model=assistant)


def test_the_model_and_its_head_refuse_states_that_they_cannot_go_on_from(pair):
    backend = load_pair(*pair)
    head, state = backend.prediction_head, backend.open(None)
    with pytest.raises(InputError, match="a state that the model has fed"):
        head.forward([Feed(state, [1])])
    backend.forward([Feed(state, [1, 2])])
    with pytest.raises(InputError, match="takes only tokens"):
        head.forward([Feed(state, [1], layers=[0])])
    head.forward([Feed(state, [3, 4])])
    with pytest.raises(InputError, match="cannot go on"):
        backend.forward([Feed(backend.fork(state, 3), [1])])
    assert_array_equal(backend.forward([Feed(backend.fork(state, 2), [5])])[0], all_logits(backend, [1, 2, 5])[-1:])


def test_a_head_that_gives_nan_is_asked_once(tmp_path, first_drafts):
    tensors = tensors_with_head(QWEN3_5)
    tensors["mtp.fc.weight"][0, 0] = np.nan
    with unspool.load(write(tmp_path / "model", QWEN3_5, tensors), precision="exact") as engine:
        assert outputs([engine.generate([1], **HOT, speculate=3)]) == outputs(
            [engine.generate([1], **HOT, speculate=False)]
        )
    assert len(first_drafts) == 1


def test_a_head_that_misses_is_soon_only_tried_now_and_then_under_that_salt(tmp_path, first_drafts, monkeypatch):
    def proposals(**options):
        first_drafts.clear()
        engine.clear_cache()
        engine.generate([1], max_tokens=60, ignore_eos=True, no_repeat_ngram=1, **options)
        return len(first_drafts)

    monkeypatch.setattr(StepCost, "break_even", lambda *sizes, **seconds: 0.3)
    with unspool.load(write_with_head(tmp_path / "model", QWEN3_5), threads=1) as engine:
        first = proposals()
        assert 4 < first < 12
        assert proposals() == 2
        assert proposals(cache_salt="another") == first
        assert proposals(speculate=False) == 0
        # At this temperature the noise decides, so the same head is now right, and is soon drafting in full again.
        assert engine.generate([1], **HOT | {"temperature": 1e3, "max_tokens": 60}).stats.accepted_tokens > 35
        monkeypatch.setattr(StepCost, "break_even", lambda *sizes, **seconds: 1.0)
        assert proposals(cache_salt="a full batch") == 0


@pytest.mark.parametrize("cache_format", ["float16", "int8"])
def test_heads_that_share_a_long_prompt_read_it_together(pair, monkeypatch, cache_format):
    monkeypatch.setattr(packer, "choose_cache_format", lambda *arguments: cache_format)
    backend, text = load_pair(*pair, "int8", 2), random_tokens(300)
    head, state = backend.prediction_head, backend.open(None)
    backend.forward([Feed(state, text)])
    together = head.forward([Feed(head.fork(state, 300), [token]) for token in range(3)])
    assert_array_equal(together, [drafted_logits(backend, state, [token]) for token in range(3)])


def test_a_head_over_an_8_bit_cache_stays_close_to_the_exact_one(tmp_path, monkeypatch):
    monkeypatch.setattr(packer, "choose_cache_format", lambda *arguments: "int8")
    folder = write(tmp_path / "model", QWEN3_5, tensors_with_head(QWEN3_5, spread=0.1))
    exact, rounded = load_pair(folder), load_pair(folder, precision="int8")
    for length in (1, 2, 40):
        logits = [drafted_after(backend, random_tokens(length + 2), length).ravel() for backend in (exact, rounded)]
        assert np.corrcoef(logits)[0, 1] > 0.99


@pytest.mark.slow
def test_a_head_checks_its_description_against_its_tensors(pair):
    (model, packed), (head, head_packed) = load_pair(*pair, "int8")._sources
    chooser, refused, pool = random.Random(0), 0, _native.Pool(1)
    for _ in range(150):
        changed = describe(head)
        holder, key = chooser.choice(list(fields(changed)))
        holder[key] = chooser.choice([-1, 0, 1, 2, 16, 70, 2**20, np.nan, {}, [], "mtp.fc", describe(model.layers[0])])
        try:
            compiled = _native.Model(describe(model), *packed, "portable", pool, (changed, *head_packed))
            compiled.forward([Feed(state := compiled.open(), [0] * 20)])
            compiled.forward([Feed(state, [0] * 3)], drafts=True)
        except InputError:
            refused += 1
    assert 30 < refused < 150


def test_the_shortlist_follows_the_text():
    assert shortlist([5], 50_000) is None
    plain, foreign = (set(shortlist(text, 248_320).tolist()) for text in ([5, 90_000], [5, 120_000, 120_001]))
    assert {0, 30_000, 90_000, 248_044, 248_319} <= plain and not {90_001, 120_500} & plain
    assert 120_500 in foreign and len(foreign) < 40_000


@pytest.mark.slow
def test_a_large_vocabulary_is_drafted_from_the_shortlist(tmp_path, first_drafts):
    folder = write_with_head(tmp_path / "model", QWEN3_5 | {"vocab_size": 70_000, "tie_word_embeddings": True})
    with unspool.load(folder, threads=1, precision="exact") as engine:
        result = engine.generate([1, 50_000], **HOT, speculate=2)
        assert outputs([result]) == outputs([engine.generate([1, 50_000], **HOT, speculate=False)])
    assert result.stats.accepted_tokens
    assert all(np.isfinite(logits[50_000]) and np.isinf(logits).any() for _, _, logits in first_drafts)
    assert_as_from_a_cold_start(first_drafts, load_pair(folder))
