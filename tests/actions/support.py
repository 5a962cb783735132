"""Made-up episodes, small codecs and random walks for the action tests."""

import json
import math
import os

import numpy as np

from unspool.actions import ActionCodec, FastCodec
from unspool.constraints.protocol import Setup

WALKS = int(os.environ.get("UNSPOOL_ACTION_WALKS", "150"))
TOLERANCE = [0.01, 0.02, 0.5]
START = [0.3, -1.0, 1.0]


def make_episodes(count, seed=0, frames=80):
    """Two joints that move and rest by turns, and a gripper."""
    rng = np.random.default_rng(seed)
    episodes = []
    for _ in range(count):
        speeds = rng.uniform(-0.06, 0.06, (frames // 8, 2)) * (rng.random((frames // 8, 2)) < 0.6)
        joints = rng.uniform(-1, 1, 2) + np.cumsum(np.repeat(speeds, 8, axis=0), axis=0)
        gripper = np.arange(frames) // rng.integers(15, 40) % 2
        episodes.append(np.column_stack([joints, gripper]))
    return episodes


def fit_small(**options):
    options = {"fps": 15, "tolerance": TOLERANCE, "absolute": [2], "vocab_size": 200} | options
    return ActionCodec.fit(make_episodes(20), **options)


def write_fast(folder, pieces, min_token=-354):
    """A FAST folder whose vocabulary is exactly these byte strings."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    plain = {ord(letter): letter for letter in letters if ord(letter) < 256}
    shifted = dict(zip(sorted(set(range(256)) - set(plain)), letters[len(plain) :], strict=True))
    vocabulary = {"".join((plain | shifted)[byte] for byte in piece): i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "processor_config.json").write_text(json.dumps({"scale": 10, "min_token": min_token}))
    return FastCodec.load(folder)


def setup(budget=10_000, vocab_size=5000, eos=(), prefix=()):
    return Setup((), None, tuple(eos), budget, vocab_size, tuple(prefix))


def walk(state, rng):
    """Random legal tokens to the end, yielding after each."""
    while not state.complete:
        allowed = state.allowed().ids
        token = int(allowed[rng.integers(len(allowed))])
        state.advance(token)
        yield token


class Lengths:
    """An outside codec whose ids stand for runs of values, each equal to its id. Its grammar looks no step ahead."""

    def __init__(self, lengths, dims):
        self.lengths, self.action_dim = np.array(lengths), dims

    def grammar(self, horizon, *, fps):
        return LengthGrammar(self.lengths, horizon * self.action_dim)

    def decode(self, rows, *, fps):
        return np.array([np.repeat(row, self.lengths[row]).reshape(-1, self.action_dim) for row in rows])


class LengthGrammar:
    def __init__(self, lengths, cells):
        self.lengths, self.cells, self.vocab_size = lengths, cells, len(lengths)

    def next_token_mask(self, prefix):
        left = self.cells - self.lengths[list(prefix)].sum()
        if left < 0:
            raise ValueError("illegal prefix")
        return self.lengths <= left

    def is_complete(self, tokens):
        return self.lengths[list(tokens)].sum() == self.cells


class FifteenHertz(Lengths):
    """Like ActionCodec2: runs at 15 Hz, takes batches and `current_state`, and rounds the frame count both ways."""

    def __init__(self):
        super().__init__([1, 1, 1, 2, 3, 7], dims=2)

    def grammar(self, horizon, *, fps):
        return super().grammar(max(1, math.floor(15 * horizon / fps + 0.5)), fps=fps)

    def max_tokens_for_horizon(self, horizon, *, fps):
        return self.grammar(horizon, fps=fps).cells

    def decode(self, rows, *, fps, current_state):
        path = np.vstack([current_state, current_state + super().decode(rows, fps=fps)[0].cumsum(axis=0)])
        steps = len(path) - 1
        times = np.linspace(0, steps, max(1, math.floor(steps * fps / 15 + 0.5)) + 1)[1:]
        return np.column_stack([np.interp(times, np.arange(steps + 1), axis) for axis in path.T])[None]
