"""On the native back end, a request's tokens and log-probabilities depend on nothing but the request."""

import random
from collections import Counter

import pytest

import unspool
from tests.support.models import SMOL
from tests.support.toys import assert_no_leak

pytestmark = pytest.mark.download

STRATEGIES = [
    {},
    {"temperature": 0.9, "top_p": 0.9},
    {"temperature": 1.0, "n": 2},
    {"beams": 3, "n": 2},
    {"guidance_scale": 1.5, "negative_prompt": "No."},
    {"constraint": unspool.Regex("[0-9]{4}-[a-c]{9}")},
]


def bits(result):
    return [(candidate.tokens, candidate.logprobs, candidate.top_logprobs) for candidate in result.candidates]


@pytest.mark.parametrize(("precision", "seed"), [("int8", 0), ("int8", 1), ("exact", 2)])
def test_batch_chunking_threads_cache_preemption_and_drafts_change_no_bit(precision, seed):
    chance = random.Random(seed)
    words = ["the", "cat", "sat", "on", "the", "mat", "and", "the", "cat", "sat", "on", "the", "hat", "so"] * 6
    requests = [
        unspool.Request(" ".join(words[: chance.randint(20, 70)]), seed=chance.randrange(99), **strategy)
        for strategy in STRATEGIES
    ]
    options = {"max_tokens": 16, "logprobs": 2}
    with unspool.load(SMOL, precision=precision, threads=1) as engine:
        alone, largest = [], 0
        for request in requests:
            engine.clear_cache()
            alone.append(engine.generate(request, speculate=False, **options))
            largest = max(largest, alone[-1].stats.cache_bytes)
        assert not any(result.stats.cached_tokens + result.stats.drafted_tokens for result in alone)
        plain = engine.generate_batch(requests, max_tokens=16)
        assert [result.tokens for result in plain] == [result.tokens for result in alone]
    seen = Counter()
    for cache_bytes in (None, largest * 5 // 4):
        with unspool.load(SMOL, precision=precision, threads=2, cache_bytes=cache_bytes) as engine:
            engine.backend.step_tokens = chance.choice([7, 33, 100])
            order = chance.sample(range(len(requests)), len(requests))
            results = engine.generate_batch([requests[at] for at in order], speculate=3, **options)
            assert [bits(result) for result in results] == [bits(alone[at]) for at in order]
            for result in results:
                seen.update(vars(result.stats))
            assert engine.load_report().used_bytes <= engine.info.cache_bytes
            assert_no_leak(engine)
    assert seen["preemptions"] and seen["cached_tokens"] and 0 < seen["accepted_tokens"] < seen["drafted_tokens"]


def test_a_long_greedy_text_is_the_same_alone_in_a_crowd_and_warm(smol):
    smol.clear_cache()
    options = {"max_tokens": 200, "ignore_eos": True, "logprobs": 0}
    alone = smol.generate("Once upon a time", **options)
    crowd = smol.generate_batch(["Once upon a time"] * 8, **options)
    assert all(bits(result) == bits(alone) for result in crowd)
    assert crowd[0].stats.cached_tokens


def test_a_seed_holds_wherever_the_request_stands(gpt2):
    seeded = unspool.Request("The lake", seed=11)
    options = {"temperature": 0.9, "max_tokens": 12}
    first, unseeded, last = gpt2.generate_batch([seeded, "The lake", seeded], **options)
    assert first.text == last.text == gpt2.generate(seeded, **options).text != unseeded.text
    assert gpt2.generate("The lake", seed=unseeded.seed, **options).text == unseeded.text


def test_neighbours_bring_no_padding(gpt2, smol):
    long = "A much longer prompt stands beside the short one. " * 3
    for engine, prompt, options in [
        (gpt2, "Rain", {"logprobs": 0}),
        (smol, "Yes.", {"logprobs": 50, "repetition_penalty": 1.5}),
        (smol, [{"role": "user", "content": "Reply with one word: yes"}], {"beams": 3}),
    ]:
        beside = engine.generate_batch([long, prompt], max_tokens=12, **options)[1]
        assert bits(beside) == bits(engine.generate(prompt, max_tokens=12, **options))
    assert gpt2.score_batch([(long, " end"), ("Rain", " falls")])[1] == gpt2.score("Rain", [" falls"])[0]


def test_scores_are_whole_after_a_cache_hit(gpt2):
    tokens = list(range(1000, 1040))
    other = [*tokens[:33], 7, 8, 9]
    cold = []
    for sequence in (tokens, other):
        gpt2.clear_cache()
        cold.append(gpt2.score(sequence[:1], [sequence[1:]])[0].logprobs)
    warm = [gpt2.score(sequence[:1], [sequence[1:]])[0].logprobs for sequence in (tokens, tokens, other)]
    assert warm == [cold[0], cold[0], cold[1]] and len(cold[0]) == 39
    tail = gpt2.score(tokens[:35], [tokens[35:]])[0]
    assert tail.logprobs == cold[0][34:] and tail.stats.cached_tokens == 34


def test_logprobs_are_the_models_whatever_the_sampler(gpt2):
    hot = gpt2.generate("Salt and", max_tokens=1, logprobs=5, temperature=1)
    cool = gpt2.generate("Salt and", max_tokens=1, logprobs=5, temperature=0.2, top_p=0.3, logit_bias={13: 5})
    assert hot.top_logprobs == cool.top_logprobs and len(hot.top_logprobs[0]) == 5
    assert (
        gpt2.generate("Salt and", max_tokens=9, temperature=1e-40).text == gpt2.generate("Salt and", max_tokens=9).text
    )
