"""Models for tests: real ones by name, and a toy whose logits are a known function of the tokens."""

import zlib
from dataclasses import dataclass, field

import numpy as np

from unspool.backends.protocol import Backend

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-4.0-350m"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
T5 = "google-t5/t5-small"
BART = "facebook/bart-large-cnn"
WHISPER = "openai/whisper-tiny"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
HUB_MODELS = {SMOL, SMOLVLM, GPT2, GRANITE, GRANITE_MOE, T5, BART, WHISPER}
"""A test with one of these as a parameter is marked `download`."""


@dataclass(eq=False)
class ToyState:
    context: object = None
    tokens: list = field(default_factory=list)
    snapshots: set = field(default_factory=set)

    @property
    def length(self):
        return len(self.tokens)


class ToyBackend(Backend):
    """Random logits that depend on the context and on the last `memory` tokens (all of them by default).

    Each token costs one byte of cache. `trims=False` forks like a recurrent model, only at snapshots.
    """

    same_bits = True
    supports_vocab = True

    def __init__(self, vocab_size, seed=0, *, memory=None, spread=2.0, trims=True, cuts="anywhere", **attributes):
        self.vocab_size, self.seed, self.memory, self.spread = vocab_size, seed, memory, spread
        self.trims, self._cuts = trims, cuts
        self.feeds = []
        """One list of feeds for each call."""
        self.states = set()
        self.peak_bytes = 0
        vars(self).update(attributes)

    def logits(self, tokens, context=None):
        seen = list(tokens[-self.memory :] if self.memory else tokens)
        generator = np.random.default_rng([self.seed, zlib.crc32(repr((seen, context or None)).encode())])
        return generator.standard_normal(self.vocab_size, dtype=np.float32) * np.float32(self.spread)

    @property
    def tokens_fed(self):
        return sum(len(feed.tokens) for call in self.feeds for feed in call)

    def open(self, context):
        self.states.add(state := ToyState(context))
        return state

    def forward(self, feeds):
        assert len({id(feed.state) for feed in feeds}) == len(feeds), "a state appears twice in one call"
        self.feeds.append(list(feeds))
        outputs = []
        for feed in feeds:
            state = feed.state
            assert state in self.states, "a closed state was fed"
            assert 0 <= feed.rows <= len(feed.tokens) > 0
            if self._cuts != "anywhere" and state.length < feed.prompt_length:
                assert (state.length, len(feed.tokens)) == (0, feed.prompt_length), "the prompt was cut"
            elif self._cuts == "fixed":
                assert len(feed.tokens) == 1
            state.tokens = state.tokens + list(feed.tokens)
            assert state.length <= (self.context_length or state.length)
            state.snapshots = {state.length - feed.tentative}
            ends = range(state.length - feed.rows + 1, state.length + 1)
            rows = np.array([self.logits(state.tokens[:end], state.context) for end in ends], dtype=np.float32)
            rows = rows.reshape(feed.rows, self.vocab_size)
            rows.flags.writeable = False
            outputs.append(rows if feed.vocab is None else rows[:, feed.vocab])
        self.peak_bytes = max(self.peak_bytes, self.used_bytes())
        return outputs

    def fork(self, state, length):
        assert state in self.states, "a closed state was forked"
        if not self.trims:
            length = max(point for point in {0, state.length, *state.snapshots} if point <= length)
        twin = self.open(state.context)
        twin.tokens = state.tokens[:length]
        return twin

    def close(self, state):
        self.states.remove(state)

    def cuts(self, context):
        return self._cuts

    def used_bytes(self):
        return sum(state.length for state in self.states)

    def bytes_needed(self, length, shared=0):
        return length


def script(tokens):
    """A logits processor that makes one sequence write `tokens`, and then leaves it free."""
    starts = []

    def process(history, logits):
        starts.append(len(history))
        step = len(history) - min(starts)
        if step < len(tokens):
            logits[:] = -np.inf
            logits[tokens[step]] = 0
        return logits

    return process
