"""Decode with transformers' `generate()` and with unspool, and compare."""

import numpy as np
import pytest
import torch

from tests.backends.torch.tiny import on_device

PROMPTS = [[11, 5], [9, 40, 7, 7, 23, 61, 18], [int(token) for token in np.random.default_rng(1).integers(3, 90, 20)]]


def generated(model, prompt, max_tokens, context=None, **options):
    """For each sequence that `generate()` returns: its new tokens, their log-probabilities and its beam score."""
    inputs = dict(context or {})
    if prompt is not None:
        inputs |= {"input_ids": torch.tensor([prompt]), "attention_mask": torch.ones(1, len(prompt), dtype=torch.long)}
    output = model.generate(
        **on_device(model, inputs),
        **options,
        max_new_tokens=max_tokens,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        output_scores=True,
    )
    start = 1 if model.config.is_encoder_decoder else len(prompt)
    logprobs = torch.stack(output.logits).log_softmax(-1)
    results = []
    for index, sequence in enumerate(output.sequences[:, start:].tolist()):
        beams = output.beam_indices[index].tolist() if "beam_indices" in output else [0] * len(sequence)
        steps = [
            (step, beam, token) for step, (beam, token) in enumerate(zip(beams, sequence, strict=False)) if beam >= 0
        ]
        score = float(output.sequences_scores[index]) if "beam_indices" in output else None
        results.append(([step[2] for step in steps], [float(logprobs[step]) for step in steps], score))
    return results


def assert_same(result, expected, tolerance=2e-3):
    assert result.error is None
    assert [candidate.tokens for candidate in result.candidates] == [tokens for tokens, _, _ in expected]
    for candidate, (_, logprobs, score) in zip(result.candidates, expected, strict=True):
        assert candidate.logprobs == pytest.approx(logprobs, abs=tolerance)
        if score is not None:
            assert candidate.rank_score == pytest.approx(score, abs=tolerance)


def assert_like_generate(engine, model, prompts, max_tokens=10, beams=3):
    """A ragged batch, greedy and then with beams on the warm cache, against one `generate()` a prompt."""
    greedy = engine.generate_batch(prompts, max_tokens=max_tokens, logprobs=0)
    searched = engine.generate_batch(prompts, max_tokens=max_tokens, beams=beams, n=beams)
    for prompt, result, search in zip(prompts, greedy, searched, strict=True):
        assert_same(result, generated(model, prompt, max_tokens))
        assert_same(search, generated(model, prompt, max_tokens, num_beams=beams, num_return_sequences=beams))


def plain_greedy(next_logits, prompt, count, window=None):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(next_logits(tokens[-window:] if window else tokens).argmax()))
    return tokens[len(prompt) :]
