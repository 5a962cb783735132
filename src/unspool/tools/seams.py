"""Finds the tokens that span two parts of a tool call, such as free text and a marker, or fixed text and arguments."""

from collections.abc import Iterator

from unspool.constraints.cache import Recent
from unspool.constraints.protocol import Setup
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import Vocabulary, vocabulary_for
from unspool.errors import InputError

_seams: Recent["Seams"] = Recent(4)


def seams_for(setup: Setup) -> "Seams":
    vocabulary = vocabulary_for(setup)
    return _seams.get(vocabulary, lambda: Seams(vocabulary))


class Seams:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.text = TokenSet.of([token for token, piece in enumerate(vocabulary.pieces) if piece], vocabulary.size)
        self.entering: dict[bytes, list[tuple[int, int]]] = {}
        """By the bytes before a token's first "{": the token, and the token that spells the rest."""
        self.leaving: list[tuple[int, int, bytes]] = []
        """Tokens that go on after a "}": the token, the token that spells it up to there, and the bytes after."""
        ids = vocabulary.ids
        for piece, token in ids.items():
            if (at := piece.find(b"{")) > 0 and piece[at:] in ids:
                self.entering.setdefault(piece[:at], []).append((token, ids[piece[at:]]))
            if b"}" in piece[:-1]:
                cuts = (at for at in range(1, len(piece)) if piece[:at].endswith(b"}") and piece[:at] in ids)
                self.leaving += [(token, ids[piece[:at]], piece[at:]) for at in cuts]
        self._spellings: Recent[list[int] | None] = Recent(4096)
        self._texts: Recent[TokenSet] = Recent(64)

    def prefixes(self, text: bytes) -> Iterator[int]:
        """The tokens with which `text` may start."""
        ids = self.vocabulary.ids
        return (ids[text[:length]] for length in range(1, len(text) + 1) if text[:length] in ids)

    def spell(self, text: bytes) -> list[int]:
        tokens = self._spellings.get(text, lambda: self.vocabulary.spell(text))
        if tokens is None:
            raise InputError(f"the tokenizer cannot spell {text!r}, which a tool call needs")
        return tokens

    def text_after(self, seen: bytes, marker: bytes, opening: bytes) -> TokenSet:
        """All text tokens but those that, after `seen`, finish `marker` and then stray from `opening`."""

        def strays(text: bytes) -> bool:
            return marker in text and not opening.startswith(text[text.index(marker) :])

        pieces = enumerate(self.vocabulary.pieces)
        return self._texts.get(
            (seen, marker, opening),
            lambda: self.text.excluding(
                token for token, piece in pieces if marker[-1] in piece and strays(seen + piece)
            ),
        )
