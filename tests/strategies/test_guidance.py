"""Classifier-free guidance in the loop, against two separate passes of a toy model."""

import itertools

import numpy as np
import pytest

import unspool
from tests.media.layouts import SIZE, VOCABS
from tests.support.models import ToyBackend
from unspool.errors import InputError
from unspool.media import Image, MediaVocab, Video

PROMPT, NEGATIVE = [1, 2, 3, 4, 5] * 4, [2, 1]
GUIDED = {"negative_prompt": NEGATIVE, "guidance_scale": 3}
ROWS = VOCABS["rows"]


@pytest.fixture
def engine():
    with unspool.load(ToyBackend(SIZE)) as engine:
        yield engine


def log_softmax(logits):
    logits = np.asarray(logits, dtype=np.float64)
    return logits - np.logaddexp.reduce(logits)


def mixed(toy, output, scale=3, prompt=PROMPT, negative=NEGATIVE, contexts=(None, None)):
    wanted = log_softmax(toy.logits([*prompt, *output], contexts[0]))
    unwanted = log_softmax(toy.logits([*negative, *output], contexts[1]))
    return unwanted + scale * (wanted - unwanted)


def greedy(toy, steps, **guidance):
    output = []
    for _ in range(steps):
        output.append(int(mixed(toy, output, **guidance).argmax()))
    return output


@pytest.mark.parametrize("scale", [-1, 0, 0.5, 3])
def test_guided_scores_are_the_mix_of_two_passes(engine, scale):
    seen = []

    def watch(tokens, logits):
        seen.append(logits.copy())
        return logits

    options = {"negative_prompt": NEGATIVE, "guidance_scale": scale, "max_tokens": 12}
    tokens = engine.generate(PROMPT, logits_processors=[watch], **options).tokens
    np.testing.assert_allclose(seen, [mixed(engine.backend, tokens[:k], scale) for k in range(12)], atol=1e-5)
    assert tokens == engine.generate(PROMPT, **options).tokens == greedy(engine.backend, 12, scale=scale)


def test_both_branches_share_each_call_and_each_token(engine):
    result = engine.generate(PROMPT, max_tokens=6, temperature=1, seed=0, **GUIDED)
    fed = [[list(feed.tokens) for feed in call] for call in engine.backend.feeds]
    assert fed == [[PROMPT, NEGATIVE], *([[token], [token]] for token in result.tokens[:-1])]
    assert result.stats.model_calls == 6


def test_scale_1_runs_no_second_branch(engine):
    tokens = engine.generate(PROMPT, max_tokens=6, negative_prompt=NEGATIVE, guidance_scale=1).tokens
    assert [len(call) for call in engine.backend.feeds] == [1] * 6
    assert tokens == engine.generate(PROMPT, max_tokens=6).tokens


def test_logprobs_are_the_models_own(engine):
    result = engine.generate(PROMPT, max_tokens=6, logprobs=0, **GUIDED)
    expected = [mixed(engine.backend, result.tokens[:k], scale=1)[token] for k, token in enumerate(result.tokens)]
    np.testing.assert_allclose(result.logprobs, expected, atol=1e-5)


def test_samples_follow_the_guided_distribution(engine):
    options = {"negative_prompt": NEGATIVE, "guidance_scale": 0.5, "max_tokens": 1, "n": 100}
    drawn = [c.tokens[0] for seed in range(20) for c in engine.generate(PROMPT, seed=seed, **options).candidates]
    shares = np.bincount(drawn, minlength=SIZE) / len(drawn)
    distance = {s: np.abs(shares - np.exp(log_softmax(mixed(engine.backend, [], s)))).sum() / 2 for s in (0.5, 1)}
    assert distance[0.5] < 0.07 < 0.2 < distance[1]


def test_each_of_n_samples_has_its_own_negative_branch(engine):
    candidates = engine.generate(PROMPT, max_tokens=8, n=4, top_k=2, temperature=50, seed=0, **GUIDED).candidates
    assert engine.backend.tokens_fed <= len(PROMPT) + len(NEGATIVE) + 4 * 2 * 7
    assert len({tuple(candidate.tokens) for candidate in candidates}) == 4
    for candidate, step in itertools.product(candidates, range(8)):
        assert candidate.tokens[step] in np.argsort(mixed(engine.backend, candidate.tokens[:step]))[-2:]


def test_wide_beams_find_the_best_guided_images(engine):
    vocab = MediaVocab(height=1, width=3, codes=range(30, 33))
    paths = list(itertools.product(range(30, 33), repeat=3))
    totals = {path: sum(mixed(engine.backend, path[:k])[path[k]] for k in range(3)) for path in paths}
    candidates = engine.generate(PROMPT, constraint=Image(vocab), beams=9, n=5, **GUIDED).candidates
    assert [tuple(candidate.tokens) for candidate in candidates] == sorted(paths, key=totals.get, reverse=True)[:5]


def test_guidance_is_per_request(engine):
    settings = [{"scale": 3}, {"scale": 1}, {"scale": 2, "negative": [7, 8, 9]}]
    requests = [
        unspool.Request(PROMPT, guidance_scale=s["scale"], negative_prompt=s.get("negative", NEGATIVE))
        for s in settings
    ]
    results = engine.generate_batch(requests, max_tokens=8)
    assert [result.tokens for result in results] == [greedy(engine.backend, 8, **s) for s in settings]


def test_without_a_negative_prompt_the_last_token_stands_in(engine):
    assert engine.generate(PROMPT, max_tokens=8, guidance_scale=3).tokens == greedy(engine.backend, 8, negative=[5])


def test_the_branches_may_differ_in_context_alone(engine):
    cat, nothing = {"label": 3}, {"label": 0}
    tokens = engine.generate(PROMPT, max_tokens=8, context=cat, negative_context=nothing, guidance_scale=3).tokens
    assert tokens == greedy(engine.backend, 8, negative=PROMPT, contexts=(cat, nothing))


@pytest.mark.parametrize("guidance_on", ["all", "visual"])
@pytest.mark.parametrize("begun", [[], [13, 15, 21, 33, 34]])
def test_media_is_guided_where_asked_and_the_negative_branch_gets_the_open_block(engine, guidance_on, begun):
    constraint = Video(ROWS, frames=2, first_timestamp=1, then="text")
    options = {"constraint": constraint, "guidance_on": guidance_on, "max_tokens": 40, **GUIDED}
    tokens = begun + engine.generate(PROMPT + begun, **options).tokens
    for step in range(len(begun), len(tokens)):
        for ids, scale in ((range(30, 36), 3), (range(1, 6), 3 if guidance_on == "all" else 1)):
            if tokens[step] in ids:
                assert tokens[step] == ids[mixed(engine.backend, tokens[:step], scale)[ids].argmax()]


@pytest.mark.parametrize("toy", [{"speculates": True}, {"trims": False}, {"cuts": "fixed"}, {"step_tokens": 3}])
def test_guidance_is_the_same_however_the_model_is_fed(toy):
    with unspool.load(ToyBackend(6, memory=22, **toy)) as engine:
        for _ in ("cold", "from the prefix cache"):
            assert engine.generate(PROMPT, max_tokens=30, **GUIDED).tokens == greedy(engine.backend, 30)


def test_guidance_survives_a_cache_too_small_for_the_batch():
    prompts = [[first, *PROMPT] for first in range(4)]
    with unspool.load(ToyBackend(SIZE), cache_bytes=100) as engine:
        results = engine.generate_batch(prompts, max_tokens=20, **GUIDED)
        assert [result.tokens for result in results] == [greedy(engine.backend, 20, prompt=p) for p in prompts]
        assert engine.backend.peak_bytes <= 100
        engine.clear_cache()
        assert not engine.backend.states


def test_a_token_that_a_branch_rules_out_gives_no_nan():
    def model(tokens):
        return np.array([-np.inf, 1.0, 0.0, -np.inf] if tokens[0] == 1 else [-np.inf, 3.0, 0.0, 0.0])

    with unspool.load(unspool.backends.from_function(model, vocab_size=4)) as engine:
        assert engine.generate([1], negative_prompt=[2], guidance_scale=3, max_tokens=2).tokens == [2, 2]


def test_a_long_negative_prompt_bounds_the_output():
    with unspool.load(ToyBackend(SIZE, context_length=24)) as engine:
        result = engine.generate([1], negative_prompt=PROMPT, guidance_scale=3, max_tokens=10)
        assert (len(result.tokens), result.finish_reason) == (4, "length")
        with pytest.raises(InputError, match="room for only 4"):
            engine.generate([1], negative_prompt=PROMPT, guidance_scale=3, constraint=Image(ROWS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guidance_scale": float("nan")}, "guidance_scale"),
        ({"guidance_scale": 2, "guidance_on": "codes"}, "guidance_on"),
        ({"guidance_scale": 2, "guidance_on": "visual"}, "unspool.media"),
        ({"guidance_scale": 2, "negative_prompt": [SIZE]}, "negative_prompt"),
        ({"guidance_scale": 2, "context": {"label": 3}}, "negative_context"),
    ],
)
def test_wrong_settings_are_named(engine, options, message):
    with pytest.raises(InputError, match=message):
        engine.generate(PROMPT, **options)
