"""`check_backend` passes sound back ends and names a planted fault of each kind."""

import re
from dataclasses import dataclass

import numpy as np
import pytest

import unspool
from tests.support.models import ToyBackend
from unspool.backends import Backend, Feed, from_function, from_stateful
from unspool.backends.protocol import OPTIONAL_FIELDS, check_fields
from unspool.testing import check_backend

TABLE = np.random.default_rng(0).standard_normal((30, 30)).astype(np.float32)


@dataclass(eq=False)
class Sum:
    total: np.ndarray
    length: int = 0


class Sound(Backend):
    vocab_size = 30

    def open(self, context):
        return Sum(np.zeros(30, np.float32))

    def fork(self, state, length):
        return Sum(state.total.copy(), length) if length == state.length else self.open(None)

    def forward(self, feeds):
        return [self.advance(feed)[len(feed.tokens) - feed.rows :] for feed in feeds]

    def advance(self, feed):
        rows = []
        for offset, token in enumerate(feed.tokens):
            feed.state.total += np.roll(TABLE[token], self.position(feed, offset))
            rows.append(feed.state.total.copy())
        feed.state.length += len(feed.tokens)
        return np.array(rows)

    def position(self, feed, offset):
        return feed.state.length + offset


class ForgetsItsCache(Sound):
    def position(self, feed, offset):
        return offset


class ChunksStartFromZero(Sound):
    def advance(self, feed):
        if len(feed.tokens) > 1:
            feed.state.total[:] = 0
        return super().advance(feed)


class PadsToItsNeighbours(Sound):
    def forward(self, feeds):
        self.longest = max(len(feed.tokens) for feed in feeds)
        return super().forward(feeds)

    def position(self, feed, offset):
        return super().position(feed, offset) + self.longest - len(feed.tokens)


class ForksShareMemory(Sound):
    def fork(self, state, length):
        return Sum(state.total, length) if length == state.length else self.open(None)


class PretendsToTrim(Sound):
    def fork(self, state, length):
        return Sum(state.total.copy(), length)


class NeverResets(Sound):
    def __init__(self):
        self.total = np.zeros(30, np.float32)

    def open(self, context):
        return Sum(self.total)


class OneStateForAll(NeverResets):
    def open(self, context):
        self.total[:] = 0
        return Sum(self.total)


class ReusesItsOutput(Sound):
    def __init__(self):
        self.output = np.zeros((4, 64, 30), np.float32)

    def forward(self, feeds):
        for output, logits in zip(self.output, super().forward(feeds), strict=False):
            output[: len(logits)] = logits
        return [output[: feed.rows] for output, feed in zip(self.output, feeds, strict=False)]


class OneColumnShort(Sound):
    vocab_size = 29


class CountsNothing(Sound):
    def advance(self, feed):
        rows = super().advance(feed)
        feed.state.length = 0
        return rows


class IgnoresSubsets(Sound):
    supports_vocab = True


class ForgetsToFree(Sound):
    used = 0

    def open(self, context):
        self.used += 1
        return super().open(context)

    def used_bytes(self):
        return self.used


class HeadIsOff(Sound):
    def hidden(self, feeds):
        return [self.advance(feed) for feed in feeds]

    def head(self, hidden, vocab=None):
        return hidden * 2


class Claims(Sound):
    """It says that it supports a field, and reads none."""

    embedding_size = 30

    def __init__(self, field):
        self.field = field

    def supports_field(self, name):
        return name == self.field


class LendsItsPositions(Claims):
    """The last feed's positions serve the whole batch."""

    def forward(self, feeds):
        self.shift = 0 if feeds[-1].positions is None else feeds[-1].positions[0]
        return super().forward(feeds)

    def position(self, feed, offset):
        return super().position(feed, offset) + self.shift


class RoundsByBatch(Sound):
    def forward(self, feeds):
        return [logits * np.float32(1 + 1e-6 * len(feeds)) for logits in super().forward(feeds)]


def faults(backend, **settings):
    with pytest.raises(AssertionError) as caught:
        check_backend(backend, **settings)
    return re.findall(r"^- ([a-z ]+):", str(caught.value), re.MULTILINE)


@pytest.mark.parametrize(
    ("backend", "named"),
    [
        (ForgetsItsCache, "cache"),
        (ChunksStartFromZero, "chunking"),
        (PadsToItsNeighbours, "batch neighbours"),
        (ForksShareMemory, "forks"),
        (PretendsToTrim, "forks"),
        (NeverResets, "leaked state"),
        (OneStateForAll, "leaked state"),
        (ReusesItsOutput, "reused memory"),
        (OneColumnShort, "protocol"),
        (CountsNothing, "protocol"),
        (IgnoresSubsets, "vocabulary subset"),
        (ForgetsToFree, "memory"),
        (HeadIsOff, "head"),
    ],
)
def test_a_planted_fault_is_named_first(backend, named):
    assert faults(backend())[0] == named


@pytest.mark.parametrize("name", OPTIONAL_FIELDS)
def test_a_field_that_is_claimed_and_ignored_is_named(name):
    assert faults(Claims(name)) == [name]


def test_a_field_that_reaches_a_neighbour_is_named():
    assert faults(LendsItsPositions("positions")) == ["positions"]


@pytest.mark.parametrize(
    "fields", [{"embeddings": {0: TABLE[0]}}, {"positions": [0]}, {"spans": [(0, 1)]}, {"layers": [0]}]
)
def test_a_back_end_with_only_the_three_methods_refuses_each_field(fields):
    backend = Sound()
    check_fields(backend, [Feed(backend.open(None), [1])])
    with pytest.raises(unspool.InputError, match=f"cannot take a feed's {next(iter(fields))}"):
        check_fields(backend, [Feed(backend.open(None), [1], **fields)])


def test_sound_back_ends_pass():
    check_backend(Sound())
    for settings in ({}, {"trims": False}, {"cuts": "fixed"}, {"cuts": "after_prompt"}, {"context_length": 14}):
        backend = ToyBackend(50, **settings)
        check_backend(backend, reference=backend.logits)
        assert not backend.states


def test_a_reference_catches_a_back_end_that_agrees_with_itself():
    assert faults(Sound(), reference=lambda tokens: TABLE[tokens].sum(0)) == ["cache"]


def test_same_bits_is_held_to_its_word():
    backend = RoundsByBatch()
    check_backend(backend)
    backend.same_bits = True
    assert "batch neighbours" in faults(backend)


def test_state_kept_outside_a_stateful_module_is_caught():
    outside, module = np.zeros(30), Sound()

    def step(ids):
        module.last_ids = ids  # With no state inside at all, the adapter itself would refuse it.
        outside[:] += TABLE[ids[0]].sum(0)
        return outside

    assert faults(from_stateful(module, step, lambda: outside.fill(0), vocab_size=30)) == ["leaked state"]


def test_the_native_back_end_passes(gpt2):
    with gpt2.borrow_backend() as backend:
        check_backend(backend, length=16)


def test_a_short_context_is_not_overrun():
    backend = from_function(lambda tokens: TABLE[:8][len(tokens) - 1], 30, context_length=8)
    check_backend(backend)
    with pytest.raises(unspool.InputError, match="context_length"):
        check_backend(backend, prompt=[1, 2, 3])


def test_a_missing_vocab_size_is_named():
    backend = Sound()
    backend.vocab_size = None
    assert faults(backend) == ["protocol"]


def test_an_engine_is_not_a_back_end():
    with pytest.raises(unspool.InputError, match="needs a Backend"):
        check_backend(unspool.load(Sound()))
