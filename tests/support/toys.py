"""A tokenizer and a constraint small enough to reason about."""

import time

import unspool
from tests.support.models import ToyBackend
from unspool.constraints import ConstraintState


class Letters:
    """Id 0 is the end token; the others are one or two letters, so that stop strings cross tokens."""

    pieces = ("", *"abcdefgh", "ab", "ba", "cd", "dc", " a", " ", ",")
    vocab_size = len(pieces)

    def encode(self, text):
        return [self.pieces.index(letter) for letter in text]

    def decode(self, tokens):
        return "".join(self.pieces[token] for token in tokens)


class Listed(unspool.Constraint):
    """Exactly the given runs of ids. Its state has only the four members that every state needs."""

    def __init__(self, words):
        self.words = {tuple(word) for word in words}

    def start(self, setup):
        return _Position(self.words, ())


class _Position(ConstraintState):
    def __init__(self, words, written):
        self.words, self.written = words, written

    def allowed(self):
        at = len(self.written)
        return sorted({word[at] for word in self.words if word[:at] == self.written != word})

    def advance(self, token):
        self.written += (token,)

    def copy(self):
        return _Position(self.words, self.written)

    @property
    def complete(self):
        return self.written in self.words


def toy_engine(backend=None, **settings):
    backend = backend or ToyBackend(Letters.vocab_size)
    return unspool.load(backend, **{"tokenizer": Letters(), "eos_tokens": [0], **settings})


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def assert_no_leak(engine):
    wait_until(lambda: not engine.load_report().running and not engine.load_report().waiting)
    engine.clear_cache()
    assert engine.load_report().used_bytes == 0
    assert not getattr(engine.backend, "states", None)


def assert_stream_joins(chunks, result=None):
    """Return the stream's result, having checked that its chunks add up to it, and that it equals `result`."""
    *earlier, last = chunks = list(chunks)
    assert all(chunk.result is None for chunk in earlier)
    assert {chunk.index for chunk in chunks} <= set(range(len(last.result.candidates)))
    for index, candidate in enumerate(last.result.candidates):
        own = [chunk for chunk in chunks if chunk.index == index]
        assert "".join(chunk.text or "" for chunk in own) == (candidate.text or "")
        for name in ("tokens", "logprobs", "top_logprobs", "trace"):
            assert [item for chunk in own for item in getattr(chunk, name) or ()] == (getattr(candidate, name) or [])
    if result is not None:
        assert [(c.tokens, c.text) for c in last.result.candidates] == [(c.tokens, c.text) for c in result.candidates]
    return last.result
