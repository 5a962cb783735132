"""Sparse, second-order and streaming codecs, as stand-ins that keep to ActionCodec2's signatures and rules."""

import itertools
import math

import numpy as np
import pytest

import unspool
from tests.actions.support import FifteenHertz, Lengths, setup
from tests.support.models import ToyBackend
from unspool.actions import ActionChunk, BinCodec, Segment
from unspool.constraints.guide import Guide
from unspool.errors import InputError
from unspool.testing import check_constraint

END, MARK, OFFSET, SIZE = 2, 7, 10, 24
DOWN, UP, SHUT, OPEN, NEXT = range(5)
ACTIONS = np.array([[1.0, 0], [1, 0], [0, 1], [0, 1]])


class Sparse:
    """A joint, of which only moves are spoken, and a gripper, which is spoken in the first frame and when it changes.

    `NEXT` closes any frame but the last. Frames that are never reached stand still.
    """

    action_dim = 2

    def grammar(self, horizon, *, fps):
        return SparseGrammar(max(1, math.floor(15 * horizon / fps + 0.5)))

    def max_tokens_for_horizon(self, horizon, *, fps):
        return 3 * self.grammar(horizon, fps=fps).horizon

    def encode(self, action, *, fps, current_state, previous_first_order=None):
        moves = np.diff(action[0, :, 0], prepend=current_state[0, 0])
        if previous_first_order is not None:
            moves = np.diff(moves, prepend=previous_first_order["arm"][0, 0])
        tokens, grips = [], action[0, :, 1]
        for step, move in enumerate(moves):
            tokens += [UP if move > 0 else DOWN] * bool(move)
            tokens += [SHUT + int(grips[step])] * bool(step == 0 or grips[step] != grips[step - 1]) + [NEXT]
        while tokens[-1] == NEXT:
            tokens.pop()
        return [tokens]

    def decode(self, action_token_ids, *, horizon, fps, current_state, previous_first_order=None):
        (tokens,), steps = action_token_ids, self.grammar(horizon, fps=fps).horizon
        cells, step = np.zeros((steps, 2)), 0
        for token in tokens:
            if token in (DOWN, UP):
                cells[step, 0] = 2 * token - 1
            elif token in (SHUT, OPEN):
                cells[step:, 1] = token - SHUT
            step += token == NEXT
        if previous_first_order is not None:
            cells[:, 0] = previous_first_order["arm"][0, 0] + cells[:, 0].cumsum()
        cells[:, 0] = current_state[0, 0] + cells[:, 0].cumsum()
        times = np.arange(max(1, math.floor(steps * fps / 15 + 0.5))) / fps
        return np.column_stack([np.interp(times, np.arange(steps) / 15, axis) for axis in cells.T])[None]

    def decode_prefix(self, action_token_ids, *, horizon, steps, fps, **states):
        if fps != 15 or not 1 <= steps <= action_token_ids[0].count(NEXT):
            raise ValueError("a prefix decodes only to covered steps at 15 Hz")
        return self.decode(action_token_ids, horizon=horizon, fps=fps, **states)[:, :steps]


class SecondOrder(Sparse):
    requires_previous_first_order = True


class SparseGrammar:
    vocab_size = 5

    def __init__(self, horizon):
        self.horizon = horizon

    def next_token_mask(self, tokens):
        frame = set(itertools.takewhile(lambda token: token != NEXT, reversed(tokens)))
        may_close = self.is_complete(tokens) and self.covered_steps(tokens) < self.horizon - 1
        return np.array([not frame & {DOWN, UP}] * 2 + [not frame & {SHUT, OPEN}] * 2 + [may_close])

    def is_complete(self, tokens):
        return SHUT in tokens or OPEN in tokens

    def covered_steps(self, tokens):
        return tokens.count(NEXT)


def sparse_chunk(horizon=4, codec=None, **options):
    return ActionChunk(codec or Sparse(), horizon, **{"fps": 15, "start": [0, 0], "token_offset": OFFSET, **options})


def policy(script):
    """A model that prefers to write `script` after the prompt [1]."""

    def logits(tokens):
        return 9.0 * (np.arange(SIZE) == [*script, *[END] * 99][len(tokens) - 1])

    return unspool.load(unspool.backends.from_function(logits, vocab_size=SIZE), eos_tokens=[END])


@pytest.mark.parametrize("closing", [[], [END], [MARK], [MARK, END]], ids=str)
@pytest.mark.parametrize("options", [{}, {"beams": 2}, {"particles": 3, "seed": 0}, {"max_tokens": 10}], ids=str)
def test_the_policy_chooses_where_a_sparse_chunk_ends(closing, options):
    chunk = sparse_chunk(opening=[5], closing=closing)
    script = chunk.encode(ACTIONS)
    assert script == [5, *(OFFSET + code for code in [UP, SHUT, NEXT, NEXT, DOWN, OPEN]), *closing]
    with policy(script) as engine:
        result = engine.generate([1], constraint=chunk, **options)
    assert (result.tokens, result.finish_reason) == (script if closing else [*script, END], "stop")
    assert np.array_equal(result.value, ACTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("closing", [[], [END], [MARK, END]], ids=str)
def test_every_sparse_chunk_that_fits_is_reachable_and_no_other(closing):
    chunk, grammar = sparse_chunk(2, closing=closing), SparseGrammar(2)
    runs = [list(run) for length in range(6) for run in itertools.product(range(5), repeat=length)]
    legal = [run for run in runs if all(grammar.next_token_mask(run[:at])[code] for at, code in enumerate(run))]
    valid = {(*(OFFSET + code for code in run), *closing) for run in legal if grammar.is_complete(run)}
    for budget in range(1 + len(closing), 9):
        found, pending = set(), [((), Guide(chunk, setup(budget, SIZE, eos=[END])))]
        while pending:
            tokens, guide = pending.pop()
            if guide.complete:
                found.add((*tokens, END) if closing and END not in tokens else tokens)
            for token in guide.forced()[:1] or guide.allowed().ids.tolist():
                if len(tokens) < budget and (after := guide.copy()).try_advance(token):
                    pending.append(((*tokens, token), after))
        assert found == {tokens for tokens in valid if len(tokens) <= budget}
        check_constraint(chunk, vocab_size=SIZE, eos_tokens=[END], max_tokens=budget, walks=4)


@pytest.mark.parametrize("closing", [[], [END], [MARK, END]], ids=str)
def test_a_sparse_chunk_that_the_limit_cuts_short_says_so(closing):
    chunk = sparse_chunk(closing=closing)
    with policy(chunk.encode(ACTIONS)) as engine:
        result = engine.generate([1], constraint=chunk, max_tokens=3 + len(closing))
    assert (result.finish_reason, result.tokens[3:]) == ("closed", closing)


def test_a_sparse_segment_ends_where_the_next_begins():
    segments = [Segment(Sparse(), token_offset=OFFSET), Segment(Sparse(), token_offset=OFFSET + 5)]
    chunk = ActionChunk(None, 4, fps=15, start=np.zeros(4), segments=segments, closing=[END])
    actions = np.hstack([ACTIONS, ACTIONS[::-1]])
    with policy(chunk.encode(actions)) as engine:
        assert np.array_equal(engine.generate([1], constraint=chunk).value, actions)
    check_constraint(chunk, vocab_size=SIZE, eos_tokens=[END], walks=8)
    with pytest.raises(InputError, match="the next has the same ids"):
        sparse_chunk(start=np.zeros(4), segments=2).encode(actions)


@pytest.mark.parametrize(("fps", "counts"), [(15, [1, 1, 1, 1]), (16, [4])])
def test_frames_stream_at_the_codecs_own_rate(fps, counts):
    script = [OFFSET + code for code in [SHUT, NEXT, UP, NEXT, NEXT, DOWN]]
    with unspool.load(ToyBackend(SIZE), eos_tokens=[END]) as engine:
        follow = [lambda tokens, row: row + 99 * (np.arange(SIZE) == [*script, END][len(tokens) - 1])]
        pieces = list(engine.stream([1], constraint=sparse_chunk(fps=fps), logits_processors=follow))
    frames = [piece.value for piece in pieces if piece.value is not None]
    assert list(map(len, frames)) == counts
    assert np.array_equal(np.concatenate(frames), pieces[-1].result.value)


def test_codec_args_reach_encode_decode_and_the_stream():
    boundary = {"arm": np.array([[2.0]])}
    chunk = sparse_chunk(codec=SecondOrder(), codec_args={"previous_first_order": boundary})
    boundary["arm"][:] = 0  # A control loop reuses its arrays.
    actions = np.array([[2.0, 0], [5, 0], [8, 1], [10, 1]])
    with policy(chunk.encode(actions)) as engine:
        frames = [piece.value for piece in engine.stream([1], constraint=chunk) if piece.value is not None]
    assert len(frames) > 1 and np.array_equal(np.concatenate(frames), actions)


@pytest.mark.parametrize(
    ("codec", "codec_args", "cause"),
    [
        (SecondOrder(), None, "second-order codec needs"),
        (Sparse(), {"previous": 1}, "previous"),
        (Sparse(), {"fps": 1}, "cannot hold fps"),
        (Sparse(), {"current_state": 1}, "not as both"),
        (Sparse(), [1], "must be a dict"),
        (BinCodec(dims=2), {"bins": 1}, "BinCodec takes none"),
    ],
)
def test_wrong_codec_args_are_refused_before_the_policy_runs(codec, codec_args, cause):
    with pytest.raises(InputError, match=cause):
        sparse_chunk(codec=codec, codec_args=codec_args)


@pytest.mark.parametrize(("horizon", "fps"), [(10, 20), (11, 50), (1, 100), (3, 120), (10, 15)])
def test_frames_keep_their_times_where_the_codec_miscounts_them(horizon, fps):
    codec = FifteenHertz()
    tokens = [1] * codec.max_tokens_for_horizon(horizon, fps=fps)
    own = codec.decode([tokens], fps=fps, current_state=np.array([[5, 6]]))[0]
    value = ActionChunk(codec, horizon, fps=fps, start=[5, 6], token_offset=0).parse(tokens)
    assert np.array_equal(value, [own[min(frame, len(own) - 1)] for frame in range(horizon)])


@pytest.mark.parametrize("start", [None, [5, 6]])
@pytest.mark.parametrize(("horizon", "fps"), [(11, 50), (10, 20), (1, 100), (5, 30), (7, 10)])
def test_moves_end_where_the_codecs_do_though_it_miscounts_the_frames(horizon, fps, start):
    class Moves(FifteenHertz):
        def decode(self, rows, *, fps, current_state=None):
            return np.diff(super().decode(rows, fps=fps, current_state=np.zeros((1, 2))), axis=1, prepend=0)

    tokens = [1] * Moves().max_tokens_for_horizon(horizon, fps=fps)
    value = ActionChunk(Moves(), horizon, fps=fps, start=start, token_offset=0).parse(tokens)
    assert value.shape == (horizon, 2)
    assert np.allclose(value.sum(axis=0), Moves().decode([tokens], fps=15)[0].sum(axis=0))


def test_many_missing_frames_are_not_made_up():
    codec = Lengths([1], dims=1)
    codec.decode = lambda rows, fps, start: np.ones((1, 2, 1))
    with pytest.raises(InputError, match="decoded 2 frames from a complete chunk of 4"):
        ActionChunk(codec, 4, fps=10, start=[0], token_offset=0).parse([0] * 4)
