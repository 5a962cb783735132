"""Token healing: let a token span the place where the given text ends.

A text that ends in a space, or in the middle of a word, ends in tokens that the model has never seen before what should
follow. So its last tokens are left open: in place of each, the model may choose a token that covers all that remains.
The open end of a prompt moves to the start of the prefix, so there is only the prefix to heal.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import MOST_OPEN_TOKENS, Vocabulary
from unspool.text import continues_character


@dataclass(frozen=True)
class Healing:
    lead: bytes = b""
    """The end of the prompt that has become the start of the prefix. It is no part of the text or of the value."""
    starts: Sequence[int] = ()
    """Where in `lead` each token of the prefix starts."""
    spanning: Mapping[int, TokenSet] = field(default_factory=dict)
    """For each open position of the prefix, the tokens that may stand there instead, and end it."""

    def hidden_at(self, position: int) -> bytes:
        """What is left of `lead` at a position of the prefix."""
        return self.lead[self.starts[position] :] if position < len(self.starts) else b""


def open_end(prompt: Sequence[int], vocabulary: Vocabulary, most: int) -> int:
    """How many of a prompt's last tokens, at most `most`, a longer token could replace."""
    return len(prompt) - min(spanning_tokens(prompt, vocabulary, most), default=len(prompt))


def with_lead(end: list[int], prefix: list[int], vocabulary: Vocabulary) -> tuple[list[int], Healing]:
    """The prefix that starts with a prompt's open `end`. Where it has text of its own, the two are spelt as one."""
    joined = end + prefix
    if prefix and all(vocabulary.pieces[token] for token in prefix):
        joined = vocabulary.tokenize(vocabulary.join(joined)) or joined
    lengths = [len(vocabulary.pieces[token]) for token in joined]
    return joined, Healing(vocabulary.join(end), np.cumsum([0, *lengths[:-1]]).tolist())


def spanning_tokens(tokens: Sequence[int], vocabulary: Vocabulary, most: int = MOST_OPEN_TOKENS) -> dict[int, TokenSet]:
    """Among the last `most` positions, those from which another token covers the rest, with all such tokens."""
    spanning, rest = {}, b""
    first = max(0, len(tokens) - min(most, MOST_OPEN_TOKENS))
    for position in reversed(range(first, len(tokens))):
        token = tokens[position]
        if token >= vocabulary.size or not vocabulary.pieces[token]:  # A control token is a firm boundary.
            break
        rest = vocabulary.pieces[token] + rest
        covering = TokenSet.of(vocabulary.starting_with([rest]), vocabulary.size).excluding([token])
        if len(covering) and not continues_character(rest[0]):
            spanning[position] = covering
    return spanning
