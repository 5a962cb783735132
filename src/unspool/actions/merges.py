"""Learns tokens that cover runs of cells, and encodes a row of cells in as few of them as possible."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from tokenizers import Tokenizer, models, trainers

_FIRST_LETTER = 0x10000
"""tokenizers works on text, so cells become letters from here on, past the surrogates."""
MAX_BASE_TOKENS = 0x110000 - _FIRST_LETTER


def learn_merges(rows: Iterable[ArrayLike], base_tokens: int, vocab_size: int, longest: int) -> list[list[int]]:
    """Byte-pair encoding over rows of base ids. Returns each merged token's base ids, in the order learned."""
    tokenizer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=3,
        show_progress=False,
        initial_alphabet=list(_as_text(range(base_tokens))),
        max_token_length=longest + 1,
    )
    tokenizer.train_from_iterator(map(_as_text, rows), trainer)
    vocabulary = tokenizer.get_vocab()
    words = sorted(vocabulary, key=vocabulary.get)
    return [[ord(letter) - _FIRST_LETTER for letter in word] for word in words if len(word) > 1]


class ShortestEncoder:
    """Replaying the merges does not give the fewest tokens, but a unigram model in which all score alike does.

    That model breaks ties for the longer last token. It runs backwards, since a longer first one settles frames sooner.
    """

    def __init__(self, tokens: Sequence[Sequence[int]]) -> None:
        self._model = models.Unigram([(_as_text(cells)[::-1], -1.0) for cells in tokens])

    def encode(self, cells: ArrayLike) -> list[int]:
        return [token.id for token in reversed(self._model.tokenize(_as_text(cells)[::-1]))]


def _as_text(cells: ArrayLike) -> str:
    letters = np.ravel(cells).astype("<u4") + _FIRST_LETTER
    return str(letters.tobytes(), "utf-32-le")
