"""Sequential Monte Carlo against distributions that are small enough to enumerate."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest

import unspool
from tests.support.models import ToyBackend
from tests.support.reference import log_softmax
from tests.support.toys import Letters, Listed, assert_no_leak, assert_stream_joins, toy_engine
from unspool import InputError, Request

SIZE = Letters.vocab_size
PROMPT = [1]


def chance_of(backend, tokens, temperature=1.0):
    rows = [log_softmax(backend.logits(PROMPT + list(tokens[:at])) / temperature) for at in range(len(tokens))]
    return math.exp(sum(row[token] for row, token in zip(rows, tokens, strict=True)))


def exact(backend, outputs, temperature=1.0):
    chances = {output: chance_of(backend, output, temperature) for output in outputs}
    return {output: chance / sum(chances.values()) for output, chance in chances.items()}


def distance(engine, target, runs, **options):
    """The total variation from `target` of the distribution that the result is drawn from."""
    results = engine.generate_batch([Request(PROMPT, seed=seed) for seed in range(runs)], **options)
    found = Counter()
    for candidate in (candidate for result in results for candidate in result.candidates):
        found[tuple(candidate.tokens)] += (1 if candidate.weight is None else candidate.weight) / runs
    assert set(found) <= set(target)
    return sum(abs(found[output] - chance) for output, chance in target.items()) / 2


FORCED_RUNS = [(1, 2, 3), (1, 4, 5), (2, 2, 2), (3, 1, 1)]
BRANCHING = list(itertools.product((1, 2), (3, 4), (5, 6)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "seed", "temperature"), [(FORCED_RUNS, 1, 1.0), (BRANCHING, 0, 1.0), (FORCED_RUNS, 30, 0.7)]
)
def test_more_particles_come_closer_to_the_distribution_that_masking_misses(words, seed, temperature):
    backend = ToyBackend(SIZE, seed, spread=1.5)
    target, options = exact(backend, words, temperature), {"constraint": Listed(words), "temperature": temperature}
    with toy_engine(backend) as engine:
        masked = distance(engine, target, 300, **options)
        few, many = (distance(engine, target, runs, particles=count, **options) for count, runs in [(4, 150), (64, 40)])
    assert masked > 0.4
    assert many < 0.05
    assert many < few < masked


@pytest.mark.slow
def test_tokens_that_the_budget_refuses_count_as_illegal():
    """The mask allows 1 then 3, but three tokens do not fit. So the mass after 1 is only that of 2."""

    def model(tokens):
        chances = {(): {1: 0.5, 2: 0.5}, (1,): {2: 0.2, 3: 0.8}, (2,): {2: 0.5, 3: 0.5}}[tuple(tokens[1:])]
        return np.log([chances.get(token, 1e-20) for token in range(SIZE)])

    options = {"constraint": Listed([(1, 2), (1, 3, 3), (2, 2), (2, 3)]), "max_tokens": 2}
    target = {(1, 2): 0.1 / 0.6, (2, 2): 0.25 / 0.6, (2, 3): 0.25 / 0.6}
    with toy_engine(unspool.backends.from_function(model, vocab_size=SIZE)) as engine:
        assert distance(engine, target, 200, temperature=1, **options) > 0.25
        assert distance(engine, target, 60, particles=64, **options) < 0.03


def test_particles_weigh_an_end_token_and_a_ban():
    backend, words = ToyBackend(SIZE, 3, spread=1.0), [(1,), (1, 2), (1, 3), (2, 3), (3, 3)]
    target = exact(backend, [(1, 0), (1, 2), (2, 3), (3, 3)])
    with toy_engine(backend) as engine:
        assert distance(engine, target, 50, particles=64, constraint=Listed(words), ban="ac") < 0.05


@pytest.mark.slow
def test_the_result_is_drawn_by_the_weights():
    with toy_engine(ToyBackend(SIZE, 0, spread=1.5)) as engine:
        requests = [Request(PROMPT, seed=seed) for seed in range(400)]
        results = engine.generate_batch(requests, particles=3, constraint=Listed(FORCED_RUNS))
    expected = Counter()
    for result in results:
        assert len(result.candidates) == 3 and result.weight == result.candidates[0].weight
        assert sum(candidate.weight for candidate in result.candidates) == pytest.approx(1)
        for candidate in result.candidates:
            expected[tuple(candidate.tokens)] += candidate.weight
    drawn = Counter(tuple(result.tokens) for result in results)
    assert sum(abs(drawn[word] - expected[word]) for word in FORCED_RUNS) / 2 < 0.04 * len(results)


@pytest.mark.sweep
@pytest.mark.parametrize("toy", [{"speculates": True}, {"trims": False}, {"cuts": "fixed", "trims": False}])
def test_particles_are_the_same_in_any_batch(toy):
    options = {
        "particles": 6,
        "seed": 1,
        "constraint": unspool.Regex("([ab]+ cd,){2,4}"),
        "max_tokens": 16,
        "logprobs": 1,
    }
    prompt = "ab cd,ab cd,ab"
    with toy_engine(ToyBackend(SIZE, memory=2, **toy)) as engine:
        alone = engine.generate(prompt, speculate=False, **options)
    assert len({candidate.text for candidate in alone.candidates}) > 1
    with toy_engine(ToyBackend(SIZE, memory=2, step_tokens=3, **toy), cache_bytes=220) as engine:
        others = [Request(letter * 9, max_tokens=90, ignore_eos=True, speculate=False) for letter in "fgh"]
        crowded = engine.generate_batch([*others, Request(prompt, speculate=3, **options)])[-1]
        assert crowded.candidates == alone.candidates
        assert crowded.stats.preemptions and (crowded.stats.accepted_tokens or toy.get("cuts"))
        assert_stream_joins(engine.stream(prompt, **options), alone)
        assert_no_leak(engine)


def test_equal_particles_are_computed_once():
    with toy_engine(backend := ToyBackend(SIZE, spread=200.0)) as engine:
        result = engine.generate(PROMPT, particles=32, max_tokens=10, ignore_eos=True, seed=0)
    assert len({tuple(candidate.tokens) for candidate in result.candidates}) == 1
    assert backend.tokens_fed == 10


def test_a_particle_with_no_token_left_gives_way():
    def model(tokens):
        return np.where(np.isin(np.arange(SIZE), [5] if tokens[-1] == 2 else [2, 3, 4]), 0, -np.inf)

    words = [(2, 3), (2, 4), (3, 3), (3, 4)]
    with toy_engine(unspool.backends.from_function(model, vocab_size=SIZE)) as engine:
        result = engine.generate(PROMPT, particles=16, seed=0, constraint=Listed(words))
        assert {candidate.tokens[0] for candidate in result.candidates} == {3}
        with pytest.raises(InputError, match="no token is left"):
            engine.generate(PROMPT, particles=16, constraint=Listed(words[:2]))


@pytest.mark.parametrize("options", [{}, {"beams": 2}, {"particles": 4, "seed": 0}, {"temperature": 0.5, "seed": 0}])
def test_the_trace_gives_the_models_own_mass_on_legal_tokens(options):
    with toy_engine(backend := ToyBackend(SIZE)) as engine:
        result = engine.generate(PROMPT, constraint=Listed(FORCED_RUNS), logprobs=0, **options)
        assert "legal_mass" not in engine.generate(PROMPT, constraint=Listed(FORCED_RUNS), **options).trace[0]
        assert "legal_mass" not in engine.generate(PROMPT, logprobs=0, max_tokens=1, **options).trace[0]
    for step, entry in enumerate(result.trace):
        so_far = tuple(result.tokens[:step])
        legal = list({word[step] for word in FORCED_RUNS if word[:step] == so_far})
        expected = np.exp(log_softmax(backend.logits(PROMPT + list(so_far))))[legal].sum()
        assert entry["legal_mass"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"), [({"beams": 2}, "beams cannot"), ({"temperature": 0}, "temperature"), ({"n": 5}, "n=5")]
)
def test_what_particles_cannot_mean_is_refused(options, cause):
    with toy_engine() as engine, pytest.raises(InputError, match=cause):
        engine.generate(PROMPT, particles=4, **options)
