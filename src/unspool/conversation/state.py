"""The state that follows an answer through its parts.

Where several parts may come next, as a call or content, all are followed until the tokens have ruled out all but one.
"""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, Self

from unspool.constraints.protocol import ConstraintState, Lookahead, Setup, can_end_with
from unspool.constraints.schema.spelling import normalised
from unspool.constraints.token_set import TokenSet
from unspool.conversation.alphabet import MARK, Alphabet, common_start
from unspool.conversation.calls import Calls
from unspool.conversation.parts import Content, Marker, Part, Preamble, Reasoning, find_marker
from unspool.conversation.reader import Said

_BEFORE_A_MENTION = b" `'\"(*"


class Path(NamedTuple):
    """One way to read the tokens so far."""

    part: ConstraintState
    """It takes the next token."""
    said: Said = Said()
    """What came before that part. Where the part is the caller's constraint, its text so far too."""
    value_tokens: tuple[int, ...] = ()
    """What the caller's constraint has taken."""
    is_decided: bool = False
    """Whether its last token has ruled out all other paths."""

    @property
    def in_prelude(self) -> bool:
        return isinstance(self.part, Marker | Reasoning)

    def read(self, final: bool) -> Said:
        return self.said.then(self.part.read(final)) if isinstance(self.part, Part | Calls) else self.said


class AnswerState(ConstraintState):
    """Follows every way to read the answer so far. Its copies share their parts, so it changes none in place."""

    loose = True

    def __init__(
        self, first: Sequence[ConstraintState], alphabet: Alphabet, setup: Setup, value: "StartedValue | None"
    ) -> None:
        self.value = value
        self.keeps_budget = value is not None and value.state.keeps_budget
        self._alphabet = alphabet
        self._setup = setup
        self._left = setup.budget
        self._enter([Path(part) for part in first])

    def copy(self) -> Self:
        return copy.copy(self)

    def advance(self, token: int) -> None:
        paths = self._step(self._paths, token)
        self._left -= 1
        for path in paths if self._left == 0 else ():
            if isinstance(path.part, Part) and path.part.may_end:
                path.part.draft = None  # The limit has ended the turn, and the model might have gone on.
        self._enter(paths)

    def permits(self, token: int, setup: Setup) -> bool:
        return 0 <= token < self._alphabet.size and bool(self._step(self._paths, token))

    @property
    def complete(self) -> bool:
        return bool(self._paths) and self.path.part.complete

    def allowed(self) -> TokenSet:
        if self._paths and self._paths[-1].part.in_free_text:  # Any token will do, so the other masks are not needed.
            return self._union(self._paths[-1:])
        return self._union(self._paths)

    def completed_by(self, tokens: Sequence[int], setup: Setup) -> bool:
        return self._completes(self._paths, tokens)

    def shortest_completion(self, setup: Setup, room: int, hint: Sequence[int]) -> list[int] | None:
        return self._completion(self._paths, room, hint)

    def forced(self) -> Sequence[int]:
        return self.path.part.forced() if len(self._paths) == 1 else ()

    def likely(self) -> Sequence[int]:
        return self.path.part.likely() if len(self._paths) == 1 else ()

    def neutral(self) -> TokenSet | None:
        return self.path.part.neutral() if len(self._paths) == 1 else None

    def withheld(self) -> Sequence[int]:
        return self.path.part.withheld()

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        """Those of the content, which is the last path, unless they begin a thought or a call."""
        poor = self._paths[-1].part.poor_substitutes(wanted) if self._paths else None
        return poor - self._union(self._paths[:-1]) if poor is not None and len(self._paths) > 1 else poor

    def lookahead(self, token: int) -> Lookahead | None:
        takers = self._paths
        if len(takers) > 1 and not self.in_free_text:
            takers = [path for path in takers if self._follow(path, token)]
        return takers[0].part.lookahead(token) if len(takers) == 1 else None

    def partial(self) -> Said:
        """What all paths agree on, with the finished frames or blocks of the value."""
        said, *others = [path.read(final=False) for path in self._paths or [self.path]]
        for other in others:
            said = Said(common_start([said.thought, other.thought]), common_start([said.content, other.content]))
        if self.value is None:
            return said
        value = self.path.part if self.path.value_tokens and not others else self.value.state
        return said._replace(value=copy.copy(value.partial()))

    @property
    def meaning(self) -> Hashable:
        said = self.path.read(final=True) if self.complete else Said()
        calls = [(tool, normalised(arguments)) for tool, arguments in said.calls]
        return (said.thought, said.content, *calls) if calls else None

    def _enter(self, paths: list[Path]) -> None:
        """Where the output ends undecided, the last complete path holds. Without any, the state is a dead end."""
        self._paths = paths
        if not paths:
            return
        self.path = path = paths[-1]
        if len(paths) > 1:
            self.path = path = next((each for each in reversed(paths) if each.part.complete), path)
        part = path.part
        self.steered, self.visual = part.steered, part.visual
        self.takes_end_tokens = path.in_prelude
        self.in_free_text = part.complete if path.in_prelude else part.in_free_text
        if isinstance(part, Content):
            self.ignores_stops = part.trims and not part.text.strip()
        elif isinstance(part, Preamble):
            self.ignores_stops = not part.text
        elif isinstance(part, Calls):
            self.ignores_stops = not part.has_begun
        else:
            self.ignores_stops = not path.value_tokens

    @property
    def is_tentative(self) -> bool:  # type: ignore[override]
        return self.path.part.is_tentative

    def _union(self, paths: Sequence[Path]) -> TokenSet:
        masks = [TokenSet.of(path.part.allowed(), self._alphabet.size) for path in paths]
        return reduce(TokenSet.__or__, masks) if masks else TokenSet.of((), self._alphabet.size)

    def _step(self, paths: Sequence[Path], token: int) -> list[Path]:
        alive = [after for path in paths for after in self._follow(path, token)]
        return [path for path in alive if path.is_decided][:1] or alive

    def _follow(self, path: Path, token: int) -> list[Path]:
        """The paths that a token leads to: none if it is illegal, and several at the end of a part."""
        before, said, setup = path.part, path.said, self._setup
        is_forced_end = token in setup.eos_tokens and token in before.forced()[:1]
        if not (is_forced_end or before.permits(token, setup)):
            return []
        part = before.copy()
        part.advance(token)

        if isinstance(part, Calls):
            if part.overflow is None:
                return [Path(part, said, is_decided=part.is_decided)]
            content = Content(alphabet=self._alphabet, trims=True, text=part.overflow)
            return [Path(content, said.then(part.read(final=True)))]
        if not isinstance(part, Part):
            assert self.value is not None
            text = self._alphabet.vocabulary.pieces[token] if self.value.is_text(token) else b""
            return [Path(part, said.then(Said(content=text)), (*path.value_tokens, token))]
        if part.overflow is not None:
            return self._next_parts(part, said.then(part.read(final=True)))
        assert isinstance(before, Part)
        return self._find_call(before, part, said)

    def _next_parts(self, finished: Part, said: Said) -> list[Path]:
        paths = [Path(part, said) for part in finished.then]
        for token in self._alphabet.tokenize(finished.overflow or b""):
            paths = self._step(paths, token)
        if isinstance(finished, Marker) and finished.decides:
            return [path._replace(is_decided=True) for path in paths]
        return paths

    def _find_call(self, before: Part, part: Part, said: Said) -> list[Path]:
        """Free text goes on as it is, unless its last token has finished the marker of a call."""
        as_prose = Path(part, said)
        if part.calls is None or (found := find_marker(part.text, len(before.text), part.calls.markers)) is None:
            return [as_prose]
        start, marker = found

        # Within a sentence, a marker that is plain text may only be mentioned. What follows it will tell.
        may_be_prose = start > 0 and part.text[start - 1] in _BEFORE_A_MENTION and not MARK.match(marker)
        paths = [as_prose] if may_be_prose else []
        if (calls := part.calls.begun(part.text[start:], marker)) is not None:
            earlier = replace(before, text=part.text[:start]).read(final=True)
            earlier = earlier._replace(content=earlier.content.rstrip())
            paths.insert(0, Path(calls, said.then(earlier), is_decided=calls.is_decided))
        return paths

    def _completes(self, paths: Sequence[Path], tokens: Sequence[int]) -> bool:
        for taken, token in enumerate(tokens):
            # Calls and values check a whole run of tokens faster than each by itself.
            if len(paths) == 1 and isinstance(paths[0].part, Calls):
                return paths[0].part.completed_by(tokens[taken:], self._setup)
            if len(paths) == 1 and not isinstance(paths[0].part, Part):
                part, rest = paths[0].part, tokens[taken:]
                is_known = self.value is not None and part is self.value.state and rest == self.value.last_completion
                return is_known or can_end_with(part, rest, self._setup)
            paths = self._step(paths, token)
        return any(path.part.complete for path in paths)

    def _completion(self, paths: Sequence[Path], room: int, hint: Sequence[int]) -> list[int] | None:
        if any(path.part.complete for path in paths):
            return []
        found = [tokens for path in paths if (tokens := self._completion_of(path.part, room, hint)) is not None]
        if len(paths) > 1:  # Another path may win on the way.
            found = [tokens for tokens in found if self._completes(paths, tokens)]
        return min(found, key=len, default=None)

    def _completion_of(self, part: ConstraintState, room: int, hint: Sequence[int]) -> list[int] | None:
        if isinstance(part, Marker | Reasoning):
            own = part.finish()
            rest = self._completion([Path(each) for each in part.then], room - len(own), ())
            return None if rest is None else own + rest
        if self.value is not None and part is self.value.state:
            return self.value.completion(room, hint)
        return part.shortest_completion(self._setup, room, hint)


@dataclass(eq=False)
class StartedValue:
    """The caller's own constraint, before its first token."""

    state: ConstraintState
    setup: Setup
    text_tokens: TokenSet | None
    last_completion: list[int] | None = None

    def is_text(self, token: int) -> bool:
        return self.text_tokens is None or token in self.text_tokens

    def completion(self, room: int, hint: Sequence[int]) -> list[int] | None:
        """It is remembered, since every search from within a thought ends here."""
        if self.last_completion is None or len(self.last_completion) > room:
            self.last_completion = self.state.shortest_completion(self.setup, room, hint)
        return self.last_completion
