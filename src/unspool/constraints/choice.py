"""One of a list of strings."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Self

from unspool.constraints.matcher import TextConstraint, first_space
from unspool.constraints.protocol import ConstraintState, Lookahead, Setup
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import MOST_OPEN_TOKENS, Vocabulary, vocabulary_for
from unspool.errors import InputError, UnspoolError

MAX_CHOICE_BYTES = 1_000_000


class Choice(TextConstraint):
    """The output is one of `strings`, each in its usual tokens. `value` is that string."""

    def __init__(self, strings: Iterable[str]) -> None:
        if isinstance(strings, str | bytes | dict) or not isinstance(strings, Iterable):
            raise InputError(f"Choice takes a list of strings, not {type(strings).__name__}")
        given = list(strings)
        if not given:
            raise InputError("Choice needs at least one string")
        for option in given:
            if not isinstance(option, str):
                raise InputError(f"Choice takes strings, not {option!r}")
        self.strings = tuple(dict.fromkeys(given))
        self._definition = list(self.strings)
        try:
            self._options = {option.encode(): option for option in self.strings}
        except UnicodeEncodeError as error:
            raise InputError(f"a choice is not valid Unicode: {error}") from None
        if sum(map(len, self._options)) > MAX_CHOICE_BYTES:
            raise InputError(f"the choices exceed the limit of {MAX_CHOICE_BYTES:,} bytes")
        self._trie_for = lru_cache(maxsize=4)(self._build_trie)

    def start(self, setup: Setup) -> ConstraintState:
        trie = self._trie(setup)
        return _ChoiceState(trie, 0, len(trie.paths), 0)

    def default_max_tokens(self, setup: Setup) -> int:
        return 1 + max(map(len, self._trie(setup).paths))

    def _admits(self, setup: Setup, tokens: list[int]) -> bool:
        return True  # Unlike the other text constraints, a choice may follow a prefix of control tokens.

    def _value(self, text: str, setup: Setup) -> str:
        if text.encode() not in self._options:
            raise UnspoolError(f"the output is none of the choices: {text[:200]!r}")
        return self._options[text.encode()]

    def _trie(self, setup: Setup) -> "_Trie":
        return self._trie_for(vocabulary_for(setup), first_space(setup), tuple(setup.prefix))

    def _build_trie(self, vocabulary: Vocabulary, first: bytes, prefix: tuple[int, ...]) -> "_Trie":
        written = vocabulary.join(prefix)
        paths = []
        for data, option in self._options.items():
            if (text := first + data).startswith(written):
                if (tokens := vocabulary.tokenize(text[len(written) :])) is None:
                    raise InputError(f"this model's tokens cannot spell the choice {option!r}")
                paths += [(*prefix, *tokens), *_healed_paths(vocabulary, prefix, text[len(written) :])]
        if not paths:
            raise InputError("no choice starts with the prefix")
        return _Trie(paths, vocabulary.size)


def _healed_paths(vocabulary: Vocabulary, prefix: tuple[int, ...], rest: bytes) -> Iterator[tuple[int, ...]]:
    """The spellings in which one token spans the end of the prefix, which healing may choose."""
    for cut in range(max(0, len(prefix) - MOST_OPEN_TOKENS), len(prefix)):
        end = vocabulary.join(prefix[cut:])
        if (tokens := vocabulary.tokenize(end + rest)) and len(vocabulary.pieces[tokens[0]]) > len(end):
            yield (*prefix[:cut], *tokens)


class _Trie:
    """Sorted token paths: a node is a slice of them and a depth."""

    def __init__(self, paths: list[tuple[int, ...]], size: int) -> None:
        self.paths = sorted(paths)
        self._size = size
        self.children = lru_cache(maxsize=256)(self._children)

    def _children(self, low: int, high: int, depth: int) -> TokenSet:
        return TokenSet.of({path[depth] for path in self.paths[low:high] if len(path) > depth}, self._size)


class _ChoiceState(ConstraintState):
    def __init__(self, trie: _Trie, low: int, high: int, depth: int) -> None:
        self._trie, self._low, self._high, self._depth = trie, low, high, depth

    def allowed(self) -> TokenSet:
        return self._trie.children(self._low, self._high, self._depth)

    def advance(self, token: int) -> None:
        place = slice(self._depth, self._depth + 1)
        wanted: tuple[int, ...] = (token,)
        low = bisect_left(self._trie.paths, wanted, self._low, self._high, key=lambda path: path[place])
        high = bisect_right(self._trie.paths, wanted, low, self._high, key=lambda path: path[place])
        if low == high:
            raise InputError(f"no choice goes on with token {token}")
        self._low, self._high, self._depth = low, high, self._depth + 1

    def copy(self) -> Self:
        return type(self)(self._trie, self._low, self._high, self._depth)

    @property
    def complete(self) -> bool:
        return len(self._trie.paths[self._low]) == self._depth

    def forced(self) -> Sequence[int]:
        first, last = self._trie.paths[self._low], self._trie.paths[self._high - 1]
        end = self._depth
        while end < len(first) and first[end] == last[end]:
            end += 1
        return first[self._depth : end]

    def lookahead(self, token: int) -> Lookahead:
        return Lookahead.COMPARE

    def finish(self) -> Sequence[int]:
        return min(self._trie.paths[self._low : self._high], key=len)[self._depth :]
