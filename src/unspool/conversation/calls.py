"""The constraint state for one or more tool calls, in a model's own syntax."""

import copy
import math
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Self

from unspool.constraints.protocol import ConstraintState, Lookahead, Setup
from unspool.constraints.token_set import TokenSet
from unspool.conversation.alphabet import Alphabet, common_start
from unspool.conversation.reader import Said
from unspool.conversation.transducer import (
    VERBATIM,
    ArgumentsState,
    Characters,
    Literal,
    Reading,
    Remainder,
    Span,
    Stretch,
    Transducer,
    Written,
)

_FEW_TOKENS = 64
"""Up to this many tokens in the schema's mask, the dialect's own is worked out exactly."""
_MOST_VISITS = 2000
_LONG_JSON = 256
"""From this many bytes on, a completion reuses the tail of an earlier one."""
_AMBIGUOUS = re.compile(rb"""['\\]|"(?:[\[{]|(?:-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|[Tt]rue|[Ff]alse|null|None)")""")
"""A string that a dialect without JSON's quotes might also read as another value, or end early."""


@dataclass(frozen=True)
class CallRules:
    """What all states of one request's calls share."""

    alphabet: Alphabet
    transducer: Transducer
    markers: Sequence[bytes]
    """What announces a call in free text."""
    draft_markers: Sequence[bytes]
    needs_marker: bool
    """Whether the format's usual calls start with a marker. Otherwise any answer's start may be one."""
    after_json: tuple[bytes, ...]
    """What may follow arguments that are JSON."""
    content_follows: bool
    tails: dict[Remainder, tuple[int, ...]] = field(default_factory=dict)
    """The tails of long completions that were checked, by where they start. Without them, each token of a call would
    write and read all of the call's remaining properties again."""
    tail_starts: dict[tuple[int, ...], Remainder] = field(default_factory=dict)

    @cached_property
    def tokens_past_json(self) -> list[tuple[int, int]]:
        """Tokens such as "}}" that span the end of the JSON, each with the token for its first part."""
        spanning = self.alphabet.past_a_brace
        return [(token, head) for token, head, rest in spanning if any(t.startswith(rest) for t in self.after_json)]


class Calls(ConstraintState):
    """One or more calls. After a whole one, a token that leads to no further call is the last."""

    def __init__(
        self,
        rules: CallRules,
        readings: Sequence[Reading],
        bytes_to_decide: float = math.inf,
        since_complete: bytes = b"",
    ) -> None:
        self.rules = rules
        self.markers = rules.markers
        self.overflow: bytes | None = None
        """Once the calls are over, where content may follow them: the text that it starts with."""
        self._readings = readings
        self._bytes_to_decide = bytes_to_decide
        """After this many more bytes other than white space, it is a call even before its name."""
        self._since_complete = since_complete
        """What has been written since the calls were last complete."""
        self._tried: tuple[bytes, Calls | None] = b"", None

    def copy(self) -> Self:
        return copy.copy(self)

    def permits(self, token: int, setup: Setup) -> bool:
        return self.after(self.rules.alphabet.piece(token)) is not None or self._is_between_calls

    def advance(self, token: int) -> None:
        piece = self.rules.alphabet.piece(token)
        if (after := self.after(piece)) is None:
            after = Calls(self.rules, [Reading(None, Written(self._readings[0].written.calls))])
            after.overflow = self._since_complete + piece if self.rules.content_follows else None
        self.__dict__ = vars(after).copy()  # This also forgets the cached properties.

    def begun(self, text: bytes, marker: bytes = b"") -> "Calls | None":
        """The state after a text that starts with a marker, which has interrupted free text."""
        return Calls(self.rules, self._readings, bytes_to_decide=len(marker) + 1).after(text)

    def completed_by(self, tokens: Sequence[int], setup: Setup) -> bool:
        calls = self.copy()
        for taken, token in enumerate(tokens):
            if calls.overflow is not None or calls._is_known_tail(tokens[taken:]):
                return True
            if not calls.permits(token, setup):
                return False
            calls.advance(token)
        return calls.complete

    def after(self, data: bytes) -> "Calls | None":
        """The state after these bytes, or None. The last one is remembered, as a token is tried before it is taken."""
        if data != self._tried[0]:
            survivors = self.rules.transducer.read(self._leaves, data)
            readings = [Reading(stack, written.settled) for stack, written in survivors]
            since_complete = self._since_complete + data if self._is_between_calls else b""
            after = Calls(self.rules, readings, self._bytes_to_decide - len(data.strip()), since_complete)
            self._tried = data, after if readings else None
        return self._tried[1]

    def allowed(self) -> TokenSet:
        return self._mask

    @cached_property
    def _mask(self) -> TokenSet:
        return self.rules.alphabet.everything if self._is_between_calls else self._mask_of(self._leaves)

    def _mask_of(self, leaves: Sequence[Reading]) -> TokenSet:
        alphabet = self.rules.alphabet
        masks, walkers, first_bytes = [], [], bytearray()
        for leaf in leaves:
            node, schema = leaf.stack and leaf.stack[0], leaf.written.settled.schema
            if isinstance(node, Literal):
                walkers.append(leaf)
                first_bytes += node.text[:1]
            elif isinstance(node, Span) and schema is not None:
                if node.characters is VERBATIM or len(schema.allowed()) > _FEW_TOKENS:
                    masks.append(self._borrowed_mask(node.characters, schema.allowed()))
                    continue
                starts = {alphabet.piece(token)[0] for token in schema.allowed().ids.tolist()}
                walkers.append(leaf)
                first_bytes += bytes(byte for byte, json in node.characters.table.items() if json[0] in starts)
        return reduce(TokenSet.__or__, masks, TokenSet.of(self._walk(walkers, bytes(first_bytes)), alphabet.size))

    def shortest_completion(self, setup: Setup, room: int, hint: Sequence[int]) -> list[int] | None:
        alphabet, transducer = self.rules.alphabet, self.rules.transducer
        remainders = []
        for stack, written in self._readings:
            schema = written.schema
            tokens = [] if schema is None or schema.complete else schema.shortest_completion(schema.setup, room, ())
            if tokens is not None:
                remainders.append((stack, alphabet.vocabulary.join(tokens)))

        for remainder in remainders:
            stretches = transducer.write(*remainder, self.rules.tails) if self._may_share_tail(remainder) else None
            if stretches is not None and (tokens := self._with_tail(stretches, setup, room)) is not None:
                return tokens
        texts = [
            b"".join(text for _, text in stretches)
            for remainder in remainders
            if (stretches := transducer.write(*remainder))
        ]
        completions = sorted((alphabet.tokenize(text, shortest=True) for text in texts), key=len)
        return next((tokens for tokens in completions if self.completed_by(tokens, setup)), None)

    def forced(self) -> Sequence[int]:
        if (schema := self._json_only) is not None:
            tokens = schema.forced()
            # The token that ends the JSON may merge with what follows, so the model chooses it.
            return tokens[:-1] if tokens and schema.completed_by(tokens, schema.setup) else tokens
        shared, calls = b"", self
        while not calls.complete:
            text = common_start(calls._literals() or [b""])
            if not text:
                break
            shared += text
            if (after := calls.after(text)) is None:
                return ()
            calls = after
        if calls.complete and not calls._is_between_calls:
            return self.rules.alphabet.tokenize(shared)
        return self.rules.alphabet.tokenize_start(shared)

    def likely(self) -> Sequence[int]:
        return () if self._json_only is None else self._json_only.likely()

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        if self._json_only is not None:
            return self._json_only.poor_substitutes(wanted)
        # A string goes on past its closing tag only by the model's first choice.
        closed = [reading for reading in self._readings if not reading.is_doubtful]
        if len(closed) in (0, len(self._readings)):
            return None
        leaves = [leaf for leaf in self.rules.transducer.leaves(closed) if leaf.written.viable]
        return self._mask - self._mask_of(leaves)

    def lookahead(self, token: int) -> Lookahead | None:
        if self._json_only is not None:
            return self._json_only.lookahead(token)
        after = None if self.is_tentative else self.after(self.rules.alphabet.piece(token))
        return Lookahead.CONFIRM if after is not None and after.is_tentative else None

    @property
    def is_tentative(self) -> bool:  # type: ignore[override]
        if all(reading.is_doubtful for reading in self._readings):
            return True
        schemas = [reading.written.schema for reading in self._readings]
        return all(schema is not None and schema.is_tentative for schema in schemas)

    def neutral(self) -> TokenSet | None:
        return None if self._json_only is None else self._json_only.neutral()

    def read(self, final: bool) -> Said:
        if final:
            return Said(calls=next(leaf for leaf in self._leaves if _may_end(leaf)).written.calls)
        agreed = []
        for versions in zip(*(reading.written.calls for reading in self._readings), strict=False):
            if len({tool for tool, _ in versions}) > 1:
                break
            agreed.append((versions[0][0], common_start([json for _, json in versions])))
        return Said(calls=tuple(agreed))

    @cached_property
    def complete(self) -> bool:
        return any(map(_may_end, self._leaves))

    @property
    def is_decided(self) -> bool:
        """Whether enough has been written to know that this is a call, and no content."""
        return self._bytes_to_decide <= 0 or all(reading.written.calls for reading in self._readings)

    @property
    def has_begun(self) -> bool:
        """Whether a tool has been named."""
        return bool(self._readings[0].written.calls)

    @cached_property
    def _leaves(self) -> list[Reading]:
        return [leaf for leaf in self.rules.transducer.leaves(self._readings) if leaf.written.viable]

    @cached_property
    def _is_between_calls(self) -> bool:
        """Whether the calls are complete, and yet another may follow."""
        return any(leaf.stack is not None and _may_end(leaf) for leaf in self._leaves)

    @cached_property
    def _json_only(self) -> ArgumentsState | None:
        """The schema, where the text is now the JSON itself."""
        if len(self._leaves) != 1 or (stack := self._leaves[0].stack) is None:
            return None
        is_verbatim = isinstance(stack[0], Span) and stack[0].characters is VERBATIM
        return self._leaves[0].written.schema if is_verbatim else None

    def _may_share_tail(self, remainder: Remainder) -> bool:
        """A tail is read only once, so it must read as the same JSON whatever the schema allows by then."""
        _, json = remainder
        return len(json) >= _LONG_JSON and (self._json_only is not None or not _AMBIGUOUS.search(json))

    def _with_tail(self, stretches: list[Stretch], setup: Setup, room: int) -> list[int] | None:
        """Each stretch is tokenized by itself, at the cost of a few tokens, so that a tail can start at any."""
        rules, tails = self.rules, {}
        tokens = rules.tails.get(stretches[-1].start, ()) if not stretches[-1].text else ()
        for start, text in reversed(stretches):
            tokens = tails[start] = (*rules.alphabet.tokenize(text, shortest=True), *tokens)
        if len(tokens) > room or not self.completed_by(tokens, setup):
            return None
        del tails[stretches[0].start]  # No later completion starts here, so it would only take memory.
        rules.tails.update(tails)
        rules.tail_starts.update({tail: start for start, tail in tails.items()})
        return list(tokens)

    def _is_known_tail(self, tokens: Sequence[int]) -> bool:
        """Whether these tokens were read from this place in the syntax before, as JSON that completes the arguments."""
        if not self.rules.tails or (start := self.rules.tail_starts.get(tuple(tokens))) is None:
            return False
        stack, json = start
        schema = next((reading.written.schema for reading in self._readings if reading.stack == stack), None)
        return schema is not None and schema.tokenize_completion(json, len(json)) is not None

    def _literals(self) -> list[bytes]:
        """What may come next, if all of that is fixed text."""
        nodes = [leaf.stack and leaf.stack[0] for leaf in self._leaves if not _is_barred(leaf, self.rules.alphabet)]
        texts = [node.text for node in nodes if isinstance(node, Literal)]
        return texts if len(texts) == len(nodes) else []

    def _borrowed_mask(self, characters: Characters, legal_in_json: TokenSet) -> TokenSet:
        """A token that reads the same in JSON is legal where it is there. The rest are left for `permits` to judge."""
        alphabet = self.rules.alphabet
        if characters is VERBATIM:
            return legal_in_json.including(
                token for token, head in self.rules.tokens_past_json if head in legal_in_json
            )
        same = alphabet.vocabulary.made_of(characters.unchanged)
        takes_escapes = ord("a") in characters.table and alphabet.vocabulary.ids.get(b"\\", -1) in legal_in_json
        if not takes_escapes:
            return legal_in_json & same
        text = alphabet.vocabulary.made_of(VERBATIM.unchanged)
        return TokenSet(text.bits & (legal_in_json.bits | ~same.bits), alphabet.size)

    def _walk(self, leaves: list[Reading], first_bytes: bytes) -> list[int]:
        """The tokens that these leaves can read, shortest first, by following the tokens' common starts."""
        alphabet, transducer = self.rules.alphabet, self.rules.transducer
        queue = deque((bytes([byte]), leaves) for byte in sorted(set(first_bytes)))
        tokens = []
        for _ in range(_MOST_VISITS):
            if not queue:
                break
            start, before = queue.popleft()
            after = [leaf for leaf in transducer.leaves(transducer.read(before, start[-1:])) if leaf.written.viable]
            if after and (token := alphabet.token(start)) is not None:
                tokens.append(token)
            wanted = _first_bytes(after)
            queue += [(start + bytes([byte]), after) for byte in alphabet.next_bytes(start) if byte in wanted]
        return tokens


def _may_end(leaf: Reading) -> bool:
    return leaf.stack is None or (isinstance(leaf.stack[0], Literal) and leaf.stack[0].soft)


def _is_barred(leaf: Reading, alphabet: Alphabet) -> bool:
    """Whether this is a span that the schema gives no character, such as a number's where a string is due."""
    if leaf.stack is None or not isinstance(span := leaf.stack[0], Span) or ord("a") in span.characters.table:
        return False
    schema = leaf.written.settled.schema
    return schema is not None and not len(schema.allowed() & alphabet.vocabulary.made_of(span.characters.unchanged))


def _first_bytes(leaves: list[Reading]) -> set[int]:
    wanted: set[int] = set()
    for leaf in leaves:
        node = leaf.stack and leaf.stack[0]
        if isinstance(node, Literal):
            wanted.add(node.text[0])
        elif isinstance(node, Span):
            wanted.update(node.characters.table)
    return wanted
