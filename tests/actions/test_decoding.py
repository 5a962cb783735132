"""ActionChunk with a model: in the engine, and in transformers' own generate()."""

import itertools
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import unspool
from tests.actions.support import START, FifteenHertz, Lengths, make_episodes, write_fast
from tests.support.models import ToyBackend
from unspool.actions import ActionChunk, BinCodec
from unspool.hf import LogitsProcessor
from unspool.testing import check_constraint

END = 2
VOCABULARY = 1100
STRATEGIES = [{}, {"temperature": 1.0, "seed": 1, "n": 3}, {"beams": 4, "n": 4}]


@pytest.fixture
def backend():
    return ToyBackend(VOCABULARY)


@pytest.fixture
def engine(backend):
    with unspool.load(backend, eos_tokens=[END]) as engine:
        yield engine


@pytest.fixture(params=["moves", "two arms", "fast", "bins", "outside"])
def case(request, codec, small_fast):
    """A chunk, its shape and a budget that binds."""
    codec, options, axes, budget = {
        "moves": (codec, {"start": START, "token_offset": 500}, 3, 9),
        "two arms": (codec, {"start": [START] * 2, "segments": 2, "interleave": True, "token_offset": 9}, 6, 14),
        "fast": (small_fast, {"dims": 2, "token_ids": range(1099, 1099 - small_fast.vocab_size, -1)}, 2, 12),
        "bins": (BinCodec(), {"dims": 2, "token_offset": 100}, 2, 24),
        "outside": (FifteenHertz(), {"start": [0, 0], "token_offset": 100}, 2, 9),
    }[request.param]
    return ActionChunk(codec, 10, fps=20, opening=[5, 6], closing=[7, END], **options), (10, axes), budget


@pytest.mark.sweep
@pytest.mark.parametrize("options", STRATEGIES, ids=["greedy", "sampled", "beams"])
@pytest.mark.parametrize("tight", [False, True])
def test_every_candidate_is_a_whole_chunk(engine, case, options, tight):
    chunk, shape, budget = case
    limit = {"max_tokens": budget} if tight else {}
    result = engine.generate([3, 4], constraint=chunk, logit_bias={END: 50}, **options, **limit)
    assert len(result.candidates) == options.get("n", 1)
    for candidate in result.candidates:
        assert (candidate.tokens[:2], candidate.tokens[-2:]) == ([5, 6], [7, END])
        assert len(candidate.tokens) <= budget if tight else candidate.finish_reason == "stop"
        assert candidate.value.shape == shape
        assert np.array_equal(candidate.value, chunk.parse(candidate.tokens))


def test_streamed_frames_join_to_the_value(engine, case):
    chunk, _, _ = case
    pieces = list(engine.stream([3], constraint=chunk))
    frames = [piece.value for piece in pieces if piece.value is not None and len(piece.value)]
    assert np.array_equal(np.concatenate(frames), pieces[-1].result.value)


def test_frames_arrive_with_the_token_that_finishes_them(engine):
    chunk = ActionChunk(BinCodec(dims=3), 100, fps=10, token_offset=10)
    tokens = frames = 0
    for piece in engine.stream([3], constraint=chunk):
        tokens += len(piece.tokens)
        frames += 0 if piece.value is None else len(piece.value)
        assert frames == tokens // 3
    assert tokens == 300  # Past the engine's usual limit, and with no end token.


def test_a_budget_that_is_too_small_is_refused_with_one_that_does(engine, codec):
    chunk = ActionChunk(codec, 30, fps=15, start=START, token_offset=10, closing=[END])
    fewest = codec.grammar(30, fps=15).min_tokens + 1
    with pytest.raises(unspool.InputError, match=f"max_tokens={fewest} would do"):
        engine.generate([3], constraint=chunk, max_tokens=fewest - 1)
    result = engine.generate([3], constraint=chunk, max_tokens=fewest)
    assert (result.finish_reason, result.value.shape) == ("closed", (30, 3))


def test_wide_beams_find_the_most_likely_chunk(engine, backend):
    def score(tokens):
        rows = [backend.logits([3, *tokens[:i]]).astype(np.float64) for i in range(len(tokens))]
        return sum(row[token] - np.logaddexp.reduce(row) for row, token in zip(rows, tokens, strict=True))

    chunk = ActionChunk(BinCodec(3, dims=1), 3, fps=10, token_offset=10)
    best = max(itertools.product([10, 11, 12], repeat=3), key=score)
    assert engine.generate([3], constraint=chunk, beams=27).tokens == list(best)


@pytest.mark.parametrize("kind", ["built in", "outside"])
def test_tokens_of_2_3_and_5_values_always_make_exactly_70(gpt2, tmp_path, kind):
    codec = write_fast(tmp_path, [b"aa", b"bbb", b"ccccc"]) if kind == "built in" else Lengths([2, 3, 5], dims=7)
    chunk = ActionChunk(codec, 10, fps=10, dims=7, token_offset=1000, opening=[27, 29], closing=[91])
    result = gpt2.generate("Move", constraint=chunk, temperature=5.0, seed=0, n=2)
    assert result.text == ""
    with unspool.load(ToyBackend(1003, memory=1)) as toy:
        requests = [unspool.Request([3], seed=seed) for seed in range(100 if kind == "built in" else 10)]
        results = toy.generate_batch(requests, constraint=chunk, temperature=5.0)
    for candidate in [*result.candidates, *results]:
        assert (candidate.tokens[:2], candidate.tokens[-1]) == ([27, 29], 91)
        assert sum({1000: 2, 1001: 3, 1002: 5}[token] for token in candidate.tokens[2:-1]) == 70
        assert candidate.value.shape == (10, 7)


def test_markers_are_forced_and_no_step_runs_after_the_body(engine, backend):
    chunk = ActionChunk(BinCodec(dims=2), 3, fps=10, token_offset=100, opening=[5, 6], closing=[7])
    result = engine.generate([3], constraint=chunk, speculate=False)
    assert [entry.source for entry in result.trace] == ["forced"] * 2 + ["sampled"] * 6 + ["forced"]
    assert [token for call in backend.feeds for feed in call for token in feed.tokens] == [3, *result.tokens[:-2]]


@pytest.mark.sweep
@pytest.mark.parametrize("tight", [False, True])
def test_the_protocol_is_kept(case, tight):
    chunk, _, budget = case
    check_constraint(chunk, vocab_size=VOCABULARY, eos_tokens=[END], max_tokens=budget if tight else None, walks=8)


@pytest.fixture(scope="module")
def llama():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.3, eos_token_id=END, pad_token_id=0, **sizes)
    return LlamaForCausalLM(config).eval()


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 3, "num_return_sequences": 3}])
def test_transformers_gives_whole_chunks(llama, case, options):
    import torch

    chunk, shape, budget = case
    torch.manual_seed(0)
    processor = LogitsProcessor(
        chunk, prompt_length=2, eos_token_id=END, pad_token_id=0, max_new_tokens=budget, closed_as_length=False
    )
    prompts = torch.tensor([[3, 4], [8, 3]])
    for row in llama.generate(prompts, logits_processor=[processor], max_new_tokens=budget, **options).tolist():
        value = chunk.parse(row[2 : row.index(END) + 1])
        assert value.shape == shape
        assert np.array_equal(processor.parse(row), value)


@pytest.mark.slow
def test_the_example_runs(tmp_path, monkeypatch, capsys):
    frames = np.concatenate(make_episodes(5, frames=48))
    joints, offsets = np.tile(frames[:, :2], 4)[:, :7], np.arange(6) * 48
    np.savez(tmp_path / "data.npz", q=joints, gripper_open=frames[:, 2], episode_offsets=offsets, fps=10)
    script = Path(__file__).parents[2] / "examples" / "robot_policy.py"
    arguments = [tmp_path / "data.npz", "--folder", tmp_path / "policy", "--steps", "20"]
    monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
    runpy.run_path(str(script), run_name="__main__")
    output = capsys.readouterr().out
    rows = {line[:24].strip(): line[24:].split() for line in output.splitlines()}
    assert [rows[f"{name}, constrained"][0] for name in ("greedy", "sampled", "4 beams")] == ["0.0%"] * 3
    assert rows["sampled, free"][0] == "100.0%"
    assert "first frame after" in output
