"""The index of a vocabulary, against a pass over all its tokens."""

import random

import numpy as np
import pytest

from unspool.constraints.vocabulary import PieceIndex


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(5))
def test_the_index_finds_what_a_pass_over_the_tokens_finds(seed):
    rng = random.Random(seed)

    def some_bytes(most):
        return bytes(rng.choices(b"a\x00b\xfe", weights=[12, 2, 1, 1], k=rng.randint(0, most)))

    pieces = [some_bytes(14) for _ in range(300)]
    index = PieceIndex(pieces)

    def tokens_that(fit):
        return {token for token, piece in enumerate(pieces) if piece and fit(piece)}

    def check(pattern, text):
        assert set(index.starting_with([pattern])) == tokens_that(lambda piece: piece.startswith(pattern))
        assert set(index.holding([pattern])) == tokens_that(lambda piece: pattern in piece)
        assert set(index.made_of(pattern).ids) == tokens_that(lambda piece: set(piece) <= set(pattern))
        longer = [piece for piece in pieces if piece.startswith(pattern) and piece != pattern]
        assert list(index.next_bytes(pattern)) == sorted({piece[len(pattern)] for piece in longer})
        positions = rng.sample(range(len(text)), rng.randint(0, len(text)))
        found = index.found_at(text, np.array(positions, np.intp))
        assert set(found.ids) == tokens_that(lambda piece: any(text.startswith(piece, at) for at in positions))

    for pattern in [b"", b"\xff", b"a\xff", *(some_bytes(12) for _ in range(40))]:
        check(pattern, some_bytes(30) + b"\xff" + some_bytes(30))
