"""Learns tokens that cover runs of cells, and spells a row of cells in as few of them as possible."""

from collections.abc import Iterable, Sequence
from typing import Any

from unspool.actions.checks import Ints

_FIRST_LETTER = 0x10000
"""Cells become letters from here on, past the surrogates."""
MAX_BASE_TOKENS = 0x110000 - _FIRST_LETTER
_TOKEN = -1


def learn_merges(rows: Iterable[Ints], base_tokens: int, vocab_size: int, longest: int) -> list[list[int]]:
    """Byte-pair encoding over rows of base ids. Returns each merged token's base ids, in the order learned."""
    from tokenizers import Tokenizer, models, trainers

    tokenizer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=3,
        show_progress=False,
        initial_alphabet=[chr(_FIRST_LETTER + cell) for cell in range(base_tokens)],
        max_token_length=longest + 1,
    )
    texts = ((row + _FIRST_LETTER).astype("<u4").tobytes().decode("utf-32-le") for row in rows)
    tokenizer.train_from_iterator(texts, trainer)
    vocabulary = tokenizer.get_vocab()
    words = sorted(vocabulary, key=vocabulary.get)
    return [[ord(letter) - _FIRST_LETTER for letter in word] for word in words if len(word) > 1]


class Speller:
    """Finds a shortest spelling, which replaying the merges in order does not. Every cell must have a token."""

    def __init__(self, tokens: Sequence[Sequence[int]]) -> None:
        self._trie: dict[int, Any] = {}
        for token, cells in enumerate(tokens):
            node = self._trie
            for cell in cells:
                node = node.setdefault(cell, {})
            node.setdefault(_TOKEN, token)

    def spell(self, cells: Sequence[int]) -> list[int]:
        size = len(cells)
        cost = [0] * (size + 1)
        choice = [(0, 0)] * size
        for first in reversed(range(size)):
            node: Any = self._trie
            best = size
            for last in range(first, size):
                if (node := node.get(cells[last])) is None:
                    break
                # Ties go to the longer token, which settles frames sooner.
                if cost[last + 1] <= best and _TOKEN in node:
                    best = cost[last + 1]
                    choice[first] = (node[_TOKEN], last + 1)
            cost[first] = best + 1
        tokens, position = [], 0
        while position < size:
            token, position = choice[position]
            tokens.append(token)
        return tokens
