"""A model on SmolLM2's vocabulary that costs nothing, says what a test tells it to, and otherwise babbles."""

import functools
import time
from dataclasses import dataclass, field

import numpy as np

import unspool
from tests.support.models import SMOL
from unspool.backends.protocol import Backend
from unspool.text.tokenizer import load_tokenizer

END = 2


@functools.cache
def smol_tokenizer():
    return load_tokenizer(SMOL)


@dataclass
class Tokens:
    seen: list[int] = field(default_factory=list)

    @property
    def length(self):
        return len(self.seen)


class Puppet(Backend):
    vocab_size = 49152
    context_length = 1_000_000
    same_bits = True

    def __init__(self):
        self._noise = 3 * np.random.default_rng(0).standard_normal(2 * self.vocab_size, dtype=np.float32)
        self.open_states = 0
        self.reset()

    def reset(self):
        self.line = None
        """What the output should be. It ends with the end token."""
        self.step_seconds = 0.0
        self.failure = None
        self.calls = 0
        self.widest_batch = 0
        self.prompt = []

    def open(self, context):
        self.open_states += 1
        return Tokens()

    def fork(self, state, length):
        self.open_states += 1
        return Tokens(state.seen[:length])

    def close(self, state):
        self.open_states -= 1

    def forward(self, feeds):
        self.calls += 1
        self.widest_batch = max(self.widest_batch, len(feeds))
        time.sleep(self.step_seconds)
        if self.failure and self.calls >= self.failure:
            raise RuntimeError("the model broke")
        logits = []
        for feed in feeds:
            seen = feed.state.seen
            seen += feed.tokens
            self.prompt = seen[: feed.prompt_length]
            ends = range(len(seen) - feed.rows + 1, len(seen) + 1)
            rows = [self._row(seen[:end], feed.prompt_length) for end in ends]
            logits.append(np.array(rows, dtype=np.float32).reshape(feed.rows, self.vocab_size))
        return logits

    def _row(self, tokens, prompt_length):
        start = hash(tuple(tokens[-8:])) % self.vocab_size
        row = self._noise[start : start + self.vocab_size].copy()
        if self.line is not None:
            tokenizer = smol_tokenizer()
            said, line = b"".join(map(tokenizer.token_bytes, tokens[prompt_length:])), self.line.encode()
            if said == line:
                row[END] = 100
            elif line.startswith(said):
                row[self._next_token(tokens[prompt_length:], line[len(said) :])] = 100
        return row

    def _next_token(self, output, rest):
        own = smol_tokenizer().encode(self.line)
        return own[len(output)] if own[: len(output)] == output else smol_tokenizer().encode(rest.decode())[0]


def load_puppet(tokenizer=None):
    return unspool.load(Puppet(), tokenizer=tokenizer or smol_tokenizer(), eos_tokens=[END])
