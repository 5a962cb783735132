"""What a model's generation config demands of one request, beyond the options that it fills in."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class SequenceBias:
    """An amount for the last token of each sequence, which applies where the text ends in the tokens before it."""

    def __init__(self, amounts: Mapping[tuple[int, ...], float]) -> None:
        self._by_context: defaultdict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        for (*context, token), amount in amounts.items():
            self._by_context[tuple(context)][token] = amount
        self._anywhere = self._by_context.pop((), {})
        self._lengths = set(map(len, self._by_context))

    def after(self, prompt: list[int], output: list[int]) -> dict[int, float]:
        """The amounts for the next token. A sequence may begin in the prompt."""
        amounts = self._anywhere.copy()
        for length in self._lengths:
            recent = (*prompt[-length:], *output[-length:])
            if len(recent) >= length:
                for token, amount in self._by_context.get(recent[-length:], {}).items():
                    amounts[token] = amounts.get(token, 0.0) + amount
        return amounts


class ModelRules(NamedTuple):
    forced: Mapping[int, int] = {}
    """Tokens by their position in the output."""
    unranked: int = 0
    """How many opening tokens are tags, such as a language, which beams treat as part of the prompt."""
    bad_words: SequenceBias | None = None
    suppressed_first: frozenset[int] = frozenset()
    bias: SequenceBias | None = None
    source_penalty: float = 1.0
    """Above 1, it favours the tokens of the caller's prompt."""
    length_decay: Sequence[float] = ()
    """A position in the output, and the factor by which each later step favours the end tokens more."""
    renormalises: bool = False
    """Whether beams are ranked by scores that sum to 1 again after penalties and bans."""
