"""A call format as nodes for the transducer."""

import re
import string
import threading
import weakref
from collections.abc import Sequence
from functools import cache, partial

from cachetools import LRUCache, cached

from unspool.constraints.schema.spelling import JSON_ESCAPES
from unspool.conversation.alphabet import Alphabet, common_start
from unspool.conversation.dialect import GAP, ID, NAME, TAG, CallFormat, Json, Keyed, Notation, fixed_start
from unspool.conversation.transducer import (
    VERBATIM,
    Alternatives,
    Begin,
    Characters,
    Emit,
    End,
    Literal,
    Node,
    Span,
    Stack,
    Whole,
    push,
)

Nodes = list[Node]

_IN_STRING = {byte: JSON_ESCAPES[byte].encode() if byte in JSON_ESCAPES else bytes([byte]) for byte in range(0xFE)}
_NUMBER = Span(Characters({byte: bytes([byte]) for byte in b"+-.0123456789Ee"}))
_JSON_CONSTANTS = {"true": "true", "false": "false", "null": "null"}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {**{"\\" + letter: "\\" + letter for letter in '"\\/bfnrtu'}, "\\'": "'", "\\x": "\\u00"}
_ID_CHARACTERS = string.digits + string.ascii_letters + "_-"
_MOST_INDENT = 24


# The key is weak, so that the cache keeps no vocabulary alive.
@cached(LRUCache(16), key=lambda alphabet, *rest: (weakref.ref(alphabet), *rest), lock=threading.Lock())
def call_syntax(
    alphabet: Alphabet, form: CallFormat, tools: Sequence[str], spaces: Sequence[str], looks_ahead: bool
) -> Stack:
    """One or more calls of these tools, the cheapest of which comes first. One of `spaces` may lead."""
    return push([_Syntax(form, alphabet, tools, looks_ahead).calls(spaces)], None)


def _gap() -> Alternatives:
    """Nothing, a space, or a line break with its indentation."""
    indent = Alternatives([[]])
    for _ in range(_MOST_INDENT):
        indent = Alternatives([[], [Literal(b" "), indent]])
    return Alternatives([[], [Literal(b" ")], [Literal(b"\n"), indent]])


_GAP = _gap()


class _Syntax:
    def __init__(self, form: CallFormat, alphabet: Alphabet, tools: Sequence[str], looks_ahead: bool) -> None:
        self._form = form
        self._encode = alphabet.encode
        self._looks_ahead = looks_ahead
        self._arguments = [Span(VERBATIM), End()] if isinstance(form.arguments, Json) else self._keyed(form.arguments)
        self._call = cache(partial(self._names, tools, 0))

    def calls(self, spaces: Sequence[str]) -> Alternatives:
        calls = Alternatives()
        for form in (self._form, *self._form.variants):
            openings = [form.opening.lstrip() if self._form.marker else form.opening.lstrip("\n"), form.opening]
            openings += [space + form.opening.lstrip() for space in spaces]
            rest = [self._call(form.middle), self._further_calls(form)]
            calls.options += [[*self._text(opening), *rest] for opening in dict.fromkeys(openings)]
        return calls

    def _further_calls(self, form: CallFormat) -> Alternatives:
        further = Alternatives([self._text(form.closing)])
        closing = form.closing.rstrip()
        for between in (form.between, *form.other_betweens) if form.between is not None else ():
            again = [self._call(form.middle), further]
            more = between.removeprefix(closing)
            if not between.startswith(closing) or not more.strip():
                further.options.append([*self._text(between), *again])
                continue
            # A model that only meant to start a new line must not be pushed into a call that it never intended.
            for spaced in dict.fromkeys([more, *(space + more.lstrip() for space in ("", "\n", "\n\n"))]):
                tag = next((tag for tag in TAG.finditer(spaced) if not tag[0].startswith("</")), None)
                cut = tag.end() if tag else len(fixed_start(spaced))
                soft = Literal(self._encode(spaced[:cut]), soft=True)
                further.options.append([*self._text(closing), soft, *self._text(spaced[cut:]), *again])
        return further

    def _names(self, tools: Sequence[str], start: int, middle: str) -> Alternatives:
        """A trie of the names from `start` on, so that reading one costs little among a thousand."""
        groups: dict[str, list[str]] = {}
        for tool in tools:
            groups.setdefault(tool[start : start + 1], []).append(tool)
        names = Alternatives()
        for tool, *others in groups.values():
            if others:
                end = len(common_start([name.encode() for name in (tool, *others)]))
                names.options.append([*self._text(tool[start:end]), self._names([tool, *others], end, middle)])
            else:
                rest = tool[start:] + middle.replace(NAME, tool)
                names.options.append([*self._text(rest), Begin(tool), *self._arguments])
        return names

    def _text(self, text: str) -> Nodes:
        nodes: Nodes = []
        for piece in filter(None, re.split(f"([{ID}{GAP}])", text)):
            if piece == ID:
                character, more = Alternatives([[Literal(each.encode())] for each in _ID_CHARACTERS]), Alternatives()
                more.options = [[], [character, more]]
                nodes += [character, more]
            else:
                nodes.append(_GAP if piece == GAP else Literal(self._encode(piece)))
        return nodes

    def _say(self, json: str, text: str) -> Nodes:
        return [Emit(json.encode()), *self._text(text)]

    def _keyed(self, keyed: Keyed) -> Nodes:
        opener, after = keyed.other
        others = []
        for before in (opener, *keyed.typed_openers):
            others += self._scalars(_JSON_CONSTANTS | _PYTHON_CONSTANTS, before)
            for notation in keyed.nested:
                others += self._containers(notation, keyed, before)
        value = Alternatives([[Alternatives(list(others)), *self._closer(after)], self._string_argument(keyed)])

        key_ends = keyed.after_key[:1] + (keyed.empty + keyed.closing + self._form.closing).strip()[:1]
        member = [self._raw(self._any_of(key_ends)), *self._say('": ', keyed.after_key), value]
        more = Alternatives()
        more.options = [
            [Emit(b"}"), End(), *self._text(keyed.closing)],
            [*self._say(', "', _spaced_freely(keyed.between)), *member, more],
        ]
        none = [Emit(b"{}"), End(), *self._text(keyed.empty)]
        return [Alternatives([none, [*self._say('{"', keyed.opening), *member, more]])]

    def _closer(self, text: str) -> Nodes:
        """A model may leave out the line break before a closing tag."""
        return [Alternatives([self._text(each) for each in dict.fromkeys([text, text.lstrip()])])]

    def _string_argument(self, keyed: Keyed) -> Nodes:
        opener, closer = keyed.string
        if keyed.escapes:
            return [
                Alternatives([self._escaped(opener[:-1] + quote, quote) for quote in dict.fromkeys(closer + "'\"")])
            ]
        if len(closer) > 1:
            return [*self._say('"', opener), self._up_to_tag(closer.lstrip(), keyed), Emit(b'"'), *self._closer(closer)]
        # A lone quote that is never escaped may be part of the string. It ends it only before a key, a call or the end.
        form, word = self._form, rb"[\w.-]+"
        sequels = [
            re.escape(self._encode(keyed.between.rstrip(" ")))
            + b" ?"
            + word
            + re.escape(self._encode(keyed.after_key)),
            re.escape(self._encode(keyed.closing + form.closing).partition(b"\xff")[0]),
        ]
        if form.between:
            start = re.escape(self._encode(keyed.closing + form.between))
            sequels.append(start + word + re.escape(self._encode(form.middle)))
        body = self._raw(re.escape(closer.encode()) + b"(?:" + b"|".join(sequels) + b")")
        as_shown = [*self._say('"', opener), body, *self._say('"', closer)]
        other_quote = "'" if closer == '"' else '"'
        return [Alternatives([as_shown, self._escaped(opener[:-1] + other_quote, other_quote)])]

    def _up_to_tag(self, tag: str, keyed: Keyed) -> Span:
        """A string that may hold its own closing tag, wherever the call's syntax does not follow that."""
        sequels = [keyed.between, keyed.closing + self._form.closing, keyed.closing + (self._form.between or "")]
        sequels += TAG.findall(self._form.closing)
        sequels = [found[0] if (found := TAG.match(each.lstrip())) else each.strip() for each in sequels]
        starts = {self._encode(fixed_start(each)) for each in sequels} - {b""}
        closed = re.escape(self._encode(tag)) + rb"\s*"
        # A key that the schema refuses could pass for more of the string. Without looking ahead there is no telling,
        # so then the tag may not be followed even by the first byte of the call's syntax.
        ends = starts if self._looks_ahead else {start[:1] for start in starts}
        forbidden = closed + b"(?:" + b"|".join(map(re.escape, sorted(ends))) + b")" if ends else closed
        begun = sorted({start[:length] for start in starts for length in range(len(start))})
        doubtful = closed + b"(?:" + b"|".join(map(re.escape, begun)) + rb")\Z"
        return Span(Characters(_IN_STRING, re.compile(forbidden), re.compile(doubtful)))

    def _any_of(self, characters: str) -> bytes:
        return b"|".join(re.escape(character.encode()) for character in characters)

    def _raw(self, forbidden: bytes) -> Span:
        return Span(Characters(_IN_STRING, re.compile(forbidden)))

    def _escaped(self, opener: str, quote: str) -> Nodes:
        plain = {byte: json for byte, json in _IN_STRING.items() if byte >= 32 and chr(byte) not in quote + "\\"}
        run, rest = Span(Characters(plain)), Alternatives()
        rest.options = [
            self._say('"', quote),
            *([*self._say(json, text), run, rest] for text, json in _ESCAPES.items()),
        ]
        return [*self._say('"', opener), run, rest]

    def _scalars(self, constants: dict[str, str], before: str) -> list[Nodes]:
        number: Nodes = [*self._text(before), _NUMBER, Whole()]
        return [number, *(self._say(json, before + text) for text, json in constants.items())]

    def _containers(self, notation: Notation, keyed: Keyed, before: str) -> list[Nodes]:
        """A list and an object, with all that they may hold."""
        if notation is Notation.BARE_KEYS:
            comma, colon, gap, quote = ",", ":", "", keyed.string[1]
            text: Nodes = [*self._say('"', quote), self._raw(re.escape(self._encode(quote))), *self._say('"', quote)]
            key: Nodes = [Emit(b'"'), self._raw(self._any_of(":}")), Emit(b'"')]
        else:
            comma, colon, gap, quotes = "," + GAP, ":" + GAP, GAP, '"' if notation is Notation.JSON else "'\""
            text = key = [Alternatives([self._escaped(quote, quote) for quote in quotes])]
        value = Alternatives()

        def enclosed(brackets: str, member: Nodes, lead: str) -> Nodes:
            closer, more = self._say(brackets[1], gap + brackets[1]), Alternatives()
            more.options = [closer, [*self._say(", ", comma), *member, more]]
            members = [*self._text(gap), *member, more]
            return [*self._say(brackets[0], lead + brackets[0]), Alternatives([closer, members])]

        def both(lead: str) -> list[Nodes]:
            return [enclosed("[]", [value], lead), enclosed("{}", [*key, *self._say(": ", colon), value], lead)]

        constants = _PYTHON_CONSTANTS if notation is Notation.PYTHON else _JSON_CONSTANTS
        value.options = [*self._scalars(constants, ""), text, *both("")]
        return both(before)


def _spaced_freely(separator: str) -> str:
    return "," + GAP if separator == ", " else separator
