"""The segments for tool calls, and for free text in which a call may begin."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix

from unspool.constraints.matcher import TextState
from unspool.constraints.protocol import Lookahead
from unspool.constraints.token_set import TokenSet
from unspool.conversation.alphabet import Alphabet, overlap, unmarked
from unspool.conversation.combinators import Either, Parts, Segment, Then, Until, all_but, union
from unspool.conversation.transducer import VERBATIM, Characters, Literal, Run, Thread, Transducer

_FEW_TOKENS = 64
"""Up to this many tokens in the schema's mask, the dialect's own is worked out exactly."""
_MOST_VISITS = 2000
_BEFORE_A_MENTION = b" `'\"(*"


@dataclass(frozen=True)
class CallRules:
    """What all places in one request's calls share."""

    alphabet: Alphabet
    transducer: Transducer
    marker: bytes
    after_json: tuple[bytes, ...]
    """What may follow arguments that are JSON."""
    content_follows: bool

    @cached_property
    def leaving(self) -> list[tuple[int, int]]:
        """Tokens such as "}}" that span the end of the JSON, each with the token for its first part."""
        spanning = self.alphabet.past_a_brace
        return [(token, head) for token, head, rest in spanning if any(t.startswith(rest) for t in self.after_json)]


@dataclass(eq=False)
class Calls(Segment):
    """One or more calls. After a whole one, a token that leads to no further call is the last."""

    rules: CallRules
    threads: Sequence[Thread]
    patience: float = float("inf")
    """After this many more bytes other than white space, it is a call even before its name."""
    aside: bytes = b""
    """What has been written since the calls were last complete."""

    def step(self, token: int) -> Segment | None:
        piece = self.rules.alphabet.piece(token)
        if (after := self.fed(piece)) is not None or not self._lingers:
            return after
        said = Said(Parts(calls=self.threads[0].written.calls))
        if not self.rules.content_follows:
            return said
        return Then(self.rules.alphabet, said, Text(self.rules.alphabet, trims=True, text=self.aside + piece))

    def fed(self, data: bytes) -> "Calls | None":
        if not (threads := self.rules.transducer.read(self._leaves, data)):
            return None
        threads = [Thread(stack, written.settled) for stack, written in threads]
        aside = self.aside + data if self._lingers else b""
        return Calls(self.rules, threads, self.patience - len(data.strip()), aside)

    def find(self, text: bytes, seen: int) -> int:
        """Where a marker starts that the first `seen` bytes of a free text did not hold, or -1."""
        return text.find(self.rules.marker, max(0, seen - len(self.rules.marker) + 1))

    def begun(self, text: bytes, at: int, before: Parts, as_prose: Segment) -> Segment | None:
        """What a free text with the marker `at` some place has become. If that is only mentioned, `as_prose`."""
        marker = self.rules.marker
        calls = replace(self, patience=len(marker) + 1).fed(text[at:])
        call = calls and Then(self.rules.alphabet, Said(before), calls)
        # Within a sentence, what follows a marker that is text shows whether it is a call.
        may_be_prose = at > 0 and text[at - 1] in _BEFORE_A_MENTION and marker[0] != 0xFF
        if not may_be_prose or (call is not None and call.decided):
            return call
        return as_prose if call is None else Either([call, as_prose])

    def allowed(self) -> TokenSet:
        alphabet = self.rules.alphabet
        if self._lingers:
            return alphabet.everything
        masks, walkers, first_bytes = [], [], bytearray()
        for leaf in self._leaves:
            node, schema = leaf.stack and leaf.stack[0], leaf.written.settled.schema
            if isinstance(node, Literal):
                walkers.append(leaf)
                first_bytes += node.text[:1]
            elif isinstance(node, Run) and schema is not None:
                if node.characters is VERBATIM or len(schema.allowed()) > _FEW_TOKENS:
                    masks.append(self._borrowed_mask(node.characters, schema.allowed()))
                    continue
                starts = {alphabet.piece(token)[0] for token in schema.allowed().ids.tolist()}
                walkers.append(leaf)
                first_bytes += bytes(byte for byte, json in node.characters.table.items() if json[0] in starts)
        return union([*masks, TokenSet.of(self._walk(walkers, bytes(first_bytes)), alphabet.size)])

    def ending(self, room: int, hint: Sequence[int]) -> list[int] | None:
        if self.complete:
            return []
        alphabet = self.rules.alphabet
        texts = [self._text_to_end(thread, room) for thread in self.threads]
        endings = sorted((alphabet.spell(text, shortest=True) for text in texts if text is not None), key=len)
        return next(filter(self.completed_by, endings), None)

    def forced(self) -> Sequence[int]:
        if (schema := self._json_only) is not None:
            tokens = schema.forced()
            # The token that ends the JSON may merge with what follows, so the model chooses it.
            return tokens[:-1] if tokens and schema.completed_by(tokens, schema.setup) else tokens
        shared, segment = b"", self
        while not segment.complete and (texts := segment._literals()) and (text := commonprefix(texts)):  # noqa: RUF071
            shared += text
            if (after := segment.fed(text)) is None:
                return ()
            segment = after
        is_the_end = segment.complete and not segment._lingers
        return self.rules.alphabet.spell(shared) if is_the_end else self.rules.alphabet.spell_start(shared)

    def likely(self) -> Sequence[int]:
        return () if self._json_only is None else self._json_only.likely()

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        return None if self._json_only is None else self._json_only.poor_substitutes(wanted)

    def lookahead(self, token: int) -> Lookahead | None:
        if self._json_only is not None:
            return self._json_only.lookahead(token)
        after = None if self.is_tentative else self.fed(self.rules.alphabet.piece(token))
        return Lookahead.CONFIRM if after is not None and after.is_tentative else None

    @property
    def is_tentative(self) -> bool:
        schemas = [thread.written.schema for thread in self.threads]
        return all(schema is not None and schema.is_tentative for schema in schemas)

    def neutral(self) -> TokenSet | None:
        return None if self._json_only is None else self._json_only.neutral()

    def read(self, final: bool) -> Parts:
        if final:
            return Parts(calls=next(leaf for leaf in self._leaves if _may_end(leaf)).written.calls)
        agreed = []
        for readings in zip(*(thread.written.calls for thread in self.threads), strict=False):
            if len({tool for tool, _ in readings}) > 1:
                break
            agreed.append((readings[0][0], commonprefix([json for _, json in readings])))  # noqa: RUF071
        return Parts(calls=tuple(agreed))

    @cached_property
    def complete(self) -> bool:
        return any(map(_may_end, self._leaves))

    @property
    def decided(self) -> bool:
        return self.patience <= 0 or all(thread.written.calls for thread in self.threads)

    @property
    def answering(self) -> bool:
        return bool(self.threads[0].written.calls)

    @cached_property
    def _leaves(self) -> list[Thread]:
        return [leaf for leaf in self.rules.transducer.leaves(self.threads) if leaf.written.viable]

    @cached_property
    def _lingers(self) -> bool:
        return any(leaf.stack is not None and _may_end(leaf) for leaf in self._leaves)

    @cached_property
    def _json_only(self) -> TextState | None:
        """The schema, where the text is now the JSON itself."""
        if len(self._leaves) != 1 or (stack := self._leaves[0].stack) is None:
            return None
        is_verbatim = isinstance(stack[0], Run) and stack[0].characters is VERBATIM
        return self._leaves[0].written.schema if is_verbatim else None

    def _text_to_end(self, thread: Thread, room: int) -> bytes | None:
        stack, written = thread
        schema = written.schema
        tokens = [] if schema is None or schema.complete else schema.shortest_completion(schema.setup, room, ())
        if tokens is None:
            return None
        return self.rules.transducer.write(stack, self.rules.alphabet.vocabulary.join(tokens))

    def _literals(self) -> list[bytes]:
        """What may come next, if all of that is fixed text."""
        nodes = [leaf.stack and leaf.stack[0] for leaf in self._leaves if not _is_barred(leaf, self.rules.alphabet)]
        texts = [node.text for node in nodes if isinstance(node, Literal)]
        return texts if len(texts) == len(nodes) else []

    def _borrowed_mask(self, characters: Characters, legal_in_json: TokenSet) -> TokenSet:
        """A token that reads the same in JSON is legal where it is there. The rest are left for `step` to judge."""
        alphabet = self.rules.alphabet
        if characters is VERBATIM:
            return legal_in_json.including(token for token, head in self.rules.leaving if head in legal_in_json)
        same = alphabet.made_of(characters.unchanged)
        takes_escapes = ord("a") in characters.table and alphabet.vocabulary.ids.get(b"\\", -1) in legal_in_json
        if not takes_escapes:
            return legal_in_json & same
        text = alphabet.made_of(VERBATIM.unchanged)
        return TokenSet(text.bits & (legal_in_json.bits | ~same.bits), alphabet.size)

    def _walk(self, leaves: list[Thread], first_bytes: bytes) -> list[int]:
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


def _may_end(leaf: Thread) -> bool:
    return leaf.stack is None or (isinstance(leaf.stack[0], Literal) and leaf.stack[0].soft)


def _is_barred(leaf: Thread, alphabet: Alphabet) -> bool:
    """Whether this is a run that the schema gives no character, such as a number's where a string is due."""
    if leaf.stack is None or not isinstance(run := leaf.stack[0], Run) or ord("a") in run.characters.table:
        return False
    schema = leaf.written.settled.schema
    return schema is not None and not len(schema.allowed() & alphabet.made_of(run.characters.unchanged))


def _first_bytes(leaves: list[Thread]) -> set[int]:
    wanted: set[int] = set()
    for leaf in leaves:
        node = leaf.stack and leaf.stack[0]
        if isinstance(node, Literal):
            wanted.add(node.text[0])
        elif isinstance(node, Run):
            wanted.update(node.characters.table)
    return wanted


@dataclass(eq=False)
class Said(Segment):
    """What lies behind. It takes no token."""

    parts: Parts

    def step(self, token: int) -> None:
        return None

    def allowed(self) -> TokenSet:
        return TokenSet.of((), 0)

    def ending(self, room: int, hint: Sequence[int]) -> list[int]:
        return []

    def read(self, final: bool) -> Parts:
        return self.parts

    @property
    def complete(self) -> bool:
        return True

    @property
    def overflow(self) -> bytes:
        return b""

    @property
    def answering(self) -> bool:
        return True


@dataclass(eq=False)
class Text(Segment):
    """Free content. The marker of `calls` ends it, unless the text only mentions that marker."""

    alphabet: Alphabet
    trims: bool
    """Whether white space at its start belongs to the markers before it."""
    calls: Calls | None = None
    text: bytes = b""

    def step(self, token: int) -> Segment | None:
        longer = Text(self.alphabet, self.trims, self.calls, self.text + self.alphabet.piece(token))
        if self.calls is None or (at := self.calls.find(longer.text, len(self.text))) < 0:
            return longer
        return self.calls.begun(longer.text, at, Parts(content=self._content(longer.text[:at]).rstrip()), longer)

    def allowed(self) -> TokenSet:
        return self.alphabet.everything

    def ending(self, room: int, hint: Sequence[int]) -> list[int]:
        return []

    def read(self, final: bool) -> Parts:
        if final or self.calls is None:
            return Parts(content=self._content(self.text))
        held = overlap(self.text, self.calls.rules.marker)
        return Parts(content=self._content(self.text[: len(self.text) - held]).rstrip())

    @property
    def complete(self) -> bool:
        return True

    @property
    def answering(self) -> bool:
        return not self.trims or bool(self.text.strip())

    @property
    def in_free_text(self) -> bool:
        return True

    def _content(self, text: bytes) -> bytes:
        return unmarked(text).lstrip() if self.trims else unmarked(text)


@dataclass(eq=False)
class FreeAnswer(Segment):
    """The thought of a model without markers for one. The model takes it for its answer, so a call in it is meant."""

    thought: Until
    rest: Segment
    calls: Calls

    def step(self, token: int) -> Segment | None:
        if (thought := self.thought.step(token)) is None:
            return None
        if thought.overflow is not None:
            return self._without_calls.step(token)
        longer = FreeAnswer(thought, self.rest, self.calls)
        if (at := self.calls.find(thought.text, len(self.thought.text))) < 0:
            return longer
        before = replace(self.thought, text=thought.text[:at]).read(final=True)
        return self.calls.begun(thought.text, at, before, longer)

    def allowed(self) -> TokenSet:
        return self.thought.allowed()

    def ending(self, room: int, hint: Sequence[int]) -> list[int] | None:
        return self._without_calls.ending(room, hint)

    def forced(self) -> Sequence[int]:
        return self.thought.forced()

    def neutral(self) -> TokenSet | None:
        marker = self.calls.rules.marker
        if (neutral := self.thought.neutral()) is None or overlap(self.thought.text, marker):
            return None
        return neutral & self.thought.alphabet.made_of(all_but(marker[0]))

    def read(self, final: bool) -> Parts:
        text = self.thought.text
        held = 0 if final else overlap(text, self.calls.rules.marker)
        return replace(self.thought, text=text[: len(text) - held]).read(final)

    @property
    def current(self) -> Segment:
        return self.thought

    @property
    def _without_calls(self) -> Then:
        return Then(self.thought.alphabet, self.thought, self.rest)
