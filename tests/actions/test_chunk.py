"""ActionChunk's masks, budget, segments and streams, without a model."""

import itertools

import numpy as np
import pytest

from tests.actions.support import START, WALKS, FifteenHertz, Lengths, make_episodes, setup, walk, write_fast
from unspool.actions import ActionChunk, ActionCodec, BinCodec, Segment
from unspool.constraints.guide import Guide
from unspool.errors import InputError

SHAPES = [(1, 15), (10, 20), (10, 10), (11, 50), (7, 5), (16, 15), (25, 30)]


def fewest_tokens(chunk):
    """As the refusal gives it."""
    with pytest.raises(InputError, match="would do") as refusal:
        chunk.start(setup(budget=0))
    return int(str(refusal.value).split("max_tokens=")[1].split()[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["codec", "franka_codec", "small_fast", "real_fast", "bins", "outside"])
def test_random_walks_decode_to_the_exact_shape_within_the_budget(request, kind):
    makers = {"bins": BinCodec, "outside": FifteenHertz}
    codec = makers[kind]() if kind in makers else request.getfixturevalue(kind)
    dims = getattr(codec, "dims", None) or getattr(codec, "action_dim", 7)
    rng = np.random.default_rng(0)
    cases = []
    for (horizon, fps), arms in itertools.product(SHAPES, (1, 2)):
        options = {"dims": dims, "start": np.zeros(arms * dims), "segments": arms, "opening": [1, 2], "closing": [3]}
        chunk = ActionChunk(codec, horizon, fps=fps, token_offset=10, **options)
        longest = chunk.default_max_tokens(setup())
        cases.append((chunk, (horizon, arms * dims), longest if kind == "outside" else fewest_tokens(chunk), longest))
    for chunk, shape, fewest, longest in itertools.islice(itertools.cycle(cases), WALKS):
        budget = int(rng.choice([fewest, fewest + 2, rng.integers(fewest, longest + 1), longest]))
        state = chunk.start(setup(budget))
        tokens = list(walk(state, rng))
        assert len(tokens) <= budget
        assert len(state.allowed()) == 0
        assert not (state.steered and budget == longest)
        value = chunk.parse(tokens)
        assert value.shape == shape
        assert np.isfinite(value).all()


def assert_masks_equal_brute_force(chunk, sequences):
    """`sequences` are all the valid ones, found without the constraint."""
    assert chunk.default_max_tokens(setup()) == max(map(len, sequences))
    assert fewest_tokens(chunk) == min(map(len, sequences))
    for budget in range(min(map(len, sequences)), max(map(len, sequences)) + 1):
        following, unbounded = {}, {}
        for sequence in sequences:
            for length in range(len(sequence) + 1):
                for table in (following, unbounded) if len(sequence) <= budget else (unbounded,):
                    table.setdefault(sequence[:length], set()).update(sequence[length : length + 1])
        pending = [((), chunk.start(setup(budget, vocab_size=32)), False)]
        while pending:
            prefix, state, narrowed = pending.pop()
            assert set(state.allowed().ids) == following[prefix]
            assert (state.complete, state.steered) == (prefix in sequences, narrowed)
            for token in following[prefix]:
                twin = state.copy()
                twin.advance(token)
                pending.append(((*prefix, token), twin, narrowed or following[prefix] != unbounded[prefix]))


def spellings(pieces, is_valid, longest):
    """Every sequence of ids whose pieces join to something valid of at most `longest` items."""
    found, pending = set(), [((), pieces[0][:0])]
    while pending:
        ids, joined = pending.pop()
        if is_valid(joined):
            found.add(ids)
        pending += [((*ids, i), joined + piece) for i, piece in enumerate(pieces) if len(joined + piece) <= longest]
    return found


def test_action_codec_masks_equal_brute_force():
    episode = np.column_stack([np.repeat([0, 1, 1, 0], 9) * 0.1, np.repeat([0, 1], 18)])
    codec = ActionCodec.fit([episode] * 3, fps=10, tolerance=0.5, absolute=[1], vocab_size=11)
    pieces = [[cell] for cell in range(5)] + codec._content()["merges"]
    sequences = spellings(pieces, lambda cells: [cell >= 3 for cell in cells] == [False, True] * 3, 6)
    assert codec.vocab_size == 11
    assert_masks_equal_brute_force(ActionChunk(codec, 3, fps=10, start=[0, 0], token_offset=0), sequences)
    grammar = codec.grammar(3, fps=10)
    for prefix in {sequence[:length] for sequence in sequences for length in (0, 1, 2)}:
        expected = {s[len(prefix)] for s in sequences if s[: len(prefix)] == prefix and s != prefix}
        assert set(np.flatnonzero(grammar.next_token_mask(prefix))) == expected
        assert grammar.is_complete(prefix) == (prefix in sequences)
    with pytest.raises(ValueError, match="cannot stand"):
        grammar.next_token_mask([0, 0])


def test_fast_masks_equal_brute_force(tmp_path):
    pieces = [
        b"A",
        b"\xc5",
        b"\xa2",
        b"\xc5\xa2\xc5",
        b"\xa2\xc5\xa2",
        b"\xa2\xa2",
        b"\xc0\x80",
        b"\xe2\x82\xac",
        b"AA",
    ]

    def is_valid(data):
        text = data.decode(errors="replace")
        return len(text) == 3 and max(text) < "\u0800"

    chunk = ActionChunk(write_fast(tmp_path, pieces), 3, fps=10, dims=1, token_offset=0)
    assert_masks_equal_brute_force(chunk, spellings(pieces, is_valid, 6))


def test_two_segments_with_markers_and_unreachable_remainders_equal_brute_force(tmp_path):
    pieces = [b"AA", b"BBB", b"CCCCC"]
    codec = write_fast(tmp_path, pieces)
    left, right = (spellings(pieces, lambda data, n=n: len(data) == n, n) for n in (6, 9))
    sequences = {(30, *a, *(12 - i for i in b), 31) for a in left for b in right}
    segments = [Segment(dims=2, token_offset=0), Segment(dims=3, token_ids=[12, 11, 10])]
    assert_masks_equal_brute_force(ActionChunk(codec, 3, fps=10, segments=segments, opening=30, closing=31), sequences)
    with pytest.raises(InputError, match="no sequence"):
        ActionChunk(codec, 1, fps=10, dims=1, token_offset=0)


@pytest.mark.parametrize(("horizon", "fps"), SHAPES[:4])
@pytest.mark.parametrize("interleave", [False, True])
def test_true_encodings_are_allowed_and_stream_a_prefix_of_the_value(codec, horizon, fps, interleave):
    for left, right in itertools.pairwise(make_episodes(6, seed=3)):
        both = np.hstack([left, right])[: horizon + 1] * [0.3, 0.3, 1, 0.3, 0.3, 1]
        options = {"start": both[0], "segments": 2, "interleave": interleave, "token_ids": range(400, 200, -1)}
        chunk = ActionChunk(codec, horizon, fps=fps, closing=[7], **options)
        tokens = chunk.encode(both[1:])
        arms = [(codec.encode(arm[1:], fps=fps, start=arm[0]), arm[0]) for arm in np.hsplit(both, 2)]
        assert sorted(tokens) == sorted([7, *(400 - code for codes, _ in arms for code in codes)])
        value = np.hstack([codec.decode(codes, fps=fps, start=start, horizon=horizon) for codes, start in arms])
        assert np.array_equal(chunk.parse(tokens), value)
        state = chunk.start(setup(budget=len(tokens)))
        for token in tokens[:-1]:
            assert token in state.allowed()
            state.advance(token)
            assert np.array_equal(state.partial(), value[: len(state.partial())])
        assert len(state.partial()) == horizon


@pytest.mark.slow
def test_every_true_franka_encoding_is_allowed(franka, franka_codec):
    for episode in franka[1]:
        for first in range(1, len(episode) - 10, 20):
            chunk = ActionChunk(franka_codec, 10, fps=10, start=episode[first - 1], token_offset=0)
            state = chunk.start(setup())
            for token in franka_codec.encode(episode[first : first + 10], fps=10, start=episode[first - 1]):
                assert token in state.allowed()
                state.advance(token)
            assert state.complete


@pytest.mark.parametrize(("interleave", "ready"), [(False, [0, 0, 0, 0, 0, 1, 1, 2]), (True, [0, 0, 0, 1, 1, 1, 1, 2])])
def test_a_frame_is_given_as_soon_as_all_arms_have_it(interleave, ready):
    chunk = ActionChunk(BinCodec(dims=2), 2, fps=10, segments=2, interleave=interleave, token_offset=0)
    state = chunk.start(setup())
    assert [len(state.partial()) for _ in walk(state, np.random.default_rng(0))] == ready


def test_resampled_frames_are_given_once_the_steps_around_them_are_known(codec):
    state = ActionChunk(codec, 10, fps=20, start=START, token_offset=0).start(setup())
    ready = []
    for _ in range(8 * 3):
        state.advance(int(state.allowed().ids[0]))  # The lowest id is a single cell.
        ready.append(len(state.partial()))
    assert ready[2::3] == [1, 2, 3, 5, 6, 7, 8, 10]


def test_fast_gives_all_frames_at_the_end(small_fast):
    state = ActionChunk(small_fast, 2, fps=10, dims=1, token_offset=0).start(setup())
    state.advance(256)
    assert state.partial().shape == (0, 1)
    state.advance(256)
    assert np.array_equal(state.partial(), [[0], [0]])


def test_profiles_keep_to_their_own_ranges(codec, small_fast):
    segments = [Segment(codec, token_offset=100), Segment(small_fast, dims=2, token_offset=300)]
    chunk = ActionChunk(None, 4, fps=15, segments=segments, start=[START, [0, 0]])
    tokens = np.array(list(walk(chunk.start(setup()), np.random.default_rng(0))))
    left, right = tokens[tokens < 300], tokens[tokens >= 300]
    assert np.array_equal(tokens, [*left, *right])
    halves = [codec.decode(left - 100, fps=15, start=START), small_fast.decode(right - 300, horizon=4, dims=2)]
    assert np.array_equal(chunk.parse(tokens), np.hstack(halves))


def test_an_outside_codec_that_cannot_give_the_horizon_raises():
    codec = Lengths([1], dims=1)
    codec.decode = lambda rows, fps: np.ones((1, 3, 1))
    with pytest.raises(InputError, match="decoded 3 frames from a complete chunk of 4"):
        ActionChunk(codec, 4, fps=10, token_offset=0).parse([0] * 4)


def test_an_outside_codec_keeps_a_budget_below_its_bound():
    chunk = ActionChunk(FifteenHertz(), 10, fps=15, start=[0, 0], token_offset=0, closing=[9])
    rng = np.random.default_rng(0)
    for _ in range(10):
        guide, tokens = Guide(chunk, setup(budget=6)), []
        while not guide.complete:
            tokens.append(next(int(t) for t in rng.permutation(guide.allowed().ids) if guide.try_advance(int(t))))
        assert len(tokens) <= 6
        assert chunk.parse(tokens).shape == (10, 2)
    with pytest.raises(InputError, match="would do"):
        Guide(chunk, setup(budget=3))


def test_a_prefix_counts_against_the_budget(tmp_path):
    chunk = ActionChunk(write_fast(tmp_path, [b"A", b"BBBB"]), 4, fps=10, dims=1, token_offset=0)
    with pytest.raises(InputError, match="max_tokens=4 would do"):
        chunk.start(setup(budget=3, prefix=[0]))


def test_masks_are_shared_between_chunks_and_the_start_is_copied(codec):
    start = np.array(START)
    one, other = (ActionChunk(codec, 50, fps=15, start=start + i, token_offset=3) for i in (0, 1))
    assert one.start(setup()).allowed() is other.start(setup()).allowed()
    chunk = ActionChunk(codec, 2, fps=15, start=start, token_offset=0)
    tokens = chunk.encode([START, START])
    start += 1
    assert np.array_equal(chunk.parse(tokens), [START, START])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fps": None}, "fps is missing"),
        ({"horizon": 0}, "horizon must be"),
        ({"horizon": 2.5}, "horizon must be"),
        ({"horizon": 10**6}, "cells"),
        ({"start": None}, "start is missing"),
        ({"start": [0, np.nan, 0]}, "NaN"),
        ({"segments": 2}, "each of the 6 axes"),
        ({"dims": 4}, "has 3 axes"),
        ({"codec": BinCodec()}, "dims is missing"),
        ({"codec": "codec.json"}, "needs grammar"),
        ({"codec": Lengths([1], 3), "interleave": True}, "interleave needs"),
        ({"token_offset": None}, "either token_offset or token_ids"),
        ({"token_ids": range(200)}, "either token_offset or token_ids"),
        ({"token_offset": -1}, "at least 0"),
        ({"token_offset": None, "token_ids": range(199)}, "199 ids, but the codec has 200"),
        ({"token_offset": None, "token_ids": [*range(199), 5]}, "overlap: id 5"),
        ({"opening": [100]}, "opening id 100 overlaps"),
        ({"closing": [299]}, "closing id 299 overlaps"),
        ({"closing": "|"}, "whole numbers"),
        ({"segments": [Segment(), Segment(token_offset=299)]}, "segments 0 and 1 overlap, from 299 to 299"),
        ({"segments": [Segment(), Segment(BinCodec(200, dims=3))]}, "overlap"),
        ({"segments": []}, "list of Segment"),
    ],
)
def test_a_wrong_chunk_is_refused_when_it_is_made(codec, arguments, message):
    with pytest.raises(InputError, match=message):
        ActionChunk(**{"codec": codec, "horizon": 5, "fps": 15, "start": START, "token_offset": 100} | arguments)


def test_a_chunk_that_does_not_suit_the_model_is_refused_at_the_start():
    chunk = ActionChunk(BinCodec(4, dims=1), 2, fps=10, token_offset=10, opening=[1], closing=[2, 3])
    for wrong, message in [
        (setup(vocab_size=13), "id 13, outside"),
        (setup(eos=[12]), "end id 12 overlaps"),
        (setup(eos=[2]), "only last in closing"),
    ]:
        with pytest.raises(InputError, match=message):
            chunk.start(wrong)


def test_parse_takes_only_a_whole_chunk():
    chunk = ActionChunk(BinCodec(4, dims=1), 2, fps=10, token_offset=10, opening=[1], closing=[2])
    for tokens, message in [
        ([10, 10, 2], "marker 1 belongs there"),
        ([1, 10, 2], "does not cover its 2 frames"),
        ([1, 10], "stop short"),
        ([1, 10, 10], "marker 2 is missing"),
        ([1, 10, 10, 10], "marker 2 belongs there"),
        ([1, 10, 10, 2, 2], "is complete"),
    ]:
        with pytest.raises(InputError, match=message):
            chunk.parse(tokens)
    assert chunk.parse_with(setup(eos=[2]), [1, 10, 10]).shape == (2, 1)
