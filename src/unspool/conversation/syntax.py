"""A call format as nodes for the transducer."""

import re
import string
from collections.abc import Sequence
from functools import lru_cache

from unspool.constraints.schema.spelling import JSON_ESCAPES
from unspool.conversation.alphabet import Alphabet
from unspool.conversation.dialect import ID, TAG, CallFormat, Json, Keyed, Notation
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


@lru_cache(maxsize=16)
def call_syntax(form: CallFormat, alphabet: Alphabet, tools: Sequence[str], spaces: Sequence[str]) -> Stack:
    """One or more calls of these tools, the cheapest of which comes first. One of `spaces` may lead."""
    return push(_Syntax(form, alphabet).calls(tools, spaces), None)


class _Syntax:
    def __init__(self, form: CallFormat, alphabet: Alphabet) -> None:
        self._form = form
        self._encode = alphabet.encode

    def calls(self, tools: Sequence[str], spaces: Sequence[str]) -> Nodes:
        form = self._form
        arguments = [Span(VERBATIM), End()] if isinstance(form.arguments, Json) else self._keyed(form.arguments)

        def call(middle: str) -> Alternatives:
            return Alternatives([[*self._text(tool + middle), Begin(tool), *arguments] for tool in tools])

        first = Alternatives()
        for opening, middle in ((form.opening, form.middle), *form.other_headers):
            openings = [opening.lstrip() if form.marker else opening, opening]
            openings += [space + opening.lstrip() for space in spaces]
            first.options += [[*self._text(each), call(middle)] for each in dict.fromkeys(openings)]

        rest = Alternatives()
        if form.between is None:
            rest.options = [self._text(form.closing)]
        elif form.between.startswith(form.closing) and (more := form.between.removeprefix(form.closing)):
            # A model that only meant to start a new line must not be pushed into a call that it never intended.
            cut = tag.end() if (tag := TAG.search(more)) else len(more.partition(ID)[0])
            soft = Literal(self._encode(more[:cut]), soft=True)
            rest.options = [[*self._text(form.closing), soft, *self._text(more[cut:]), call(form.middle), rest]]
        else:
            rest.options = [self._text(form.closing), [*self._text(form.between), call(form.middle), rest]]
        return [first, rest]

    def _text(self, text: str) -> Nodes:
        nodes: Nodes = []
        for number, piece in enumerate(text.split(ID)):
            if number:
                character, more = Alternatives([[Literal(each.encode())] for each in _ID_CHARACTERS]), Alternatives()
                more.options = [[], [character, more]]
                nodes += [character, more]
            if piece:
                nodes.append(Literal(self._encode(piece)))
        return nodes

    def _say(self, json: str, text: str) -> Nodes:
        return [Emit(json.encode()), *self._text(text)]

    def _keyed(self, keyed: Keyed) -> Nodes:
        before, after = keyed.other
        others = self._scalars(_JSON_CONSTANTS | _PYTHON_CONSTANTS, before)
        for notation in keyed.nested:
            others += self._containers(notation, keyed, before)
        value = Alternatives([[Alternatives(list(others)), *self._closer(after)], self._string_argument(keyed)])

        key_ends = keyed.after_key[:1] + (keyed.empty + keyed.closing + self._form.closing).strip()[:1]
        member = [self._raw(self._any_of(key_ends)), *self._say('": ', keyed.after_key), value]
        more = Alternatives()
        more.options = [
            [Emit(b"}"), End(), *self._text(keyed.closing)],
            [*self._say(', "', keyed.between), *member, more],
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
            body = self._raw(re.escape(self._encode(closer.lstrip())))
            return [*self._say('"', opener), body, Emit(b'"'), *self._closer(closer)]
        # A lone quote that is never escaped may be part of the string. It ends it only before a key, a call or the end.
        form, word = self._form, rb"[\w.-]+"
        sequels = [
            re.escape(self._encode(keyed.between)) + word + re.escape(self._encode(keyed.after_key)),
            re.escape(self._encode(keyed.closing + form.closing).partition(b"\xff")[0]),
        ]
        if form.between:
            start = re.escape(self._encode(keyed.closing + form.between))
            sequels.append(start + word + re.escape(self._encode(form.middle)))
        body = self._raw(re.escape(closer.encode()) + b"(?:" + b"|".join(sequels) + b")")
        as_shown = [*self._say('"', opener), body, *self._say('"', closer)]
        other_quote = "'" if closer == '"' else '"'
        return [Alternatives([as_shown, self._escaped(opener[:-1] + other_quote, other_quote)])]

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
            comma, colon, quote = ",", ":", keyed.string[1]
            text: Nodes = [*self._say('"', quote), self._raw(re.escape(self._encode(quote))), *self._say('"', quote)]
            key: Nodes = [Emit(b'"'), self._raw(self._any_of(":}")), Emit(b'"')]
        else:
            comma, colon, quotes = ", ", ": ", '"' if notation is Notation.JSON else "'\""
            text = key = [Alternatives([self._escaped(quote, quote) for quote in quotes])]
        value = Alternatives()

        def enclosed(brackets: str, member: Nodes, lead: str) -> Nodes:
            closer, more = self._say(brackets[1], brackets[1]), Alternatives()
            more.options = [closer, [*self._say(", ", comma), *member, more]]
            return [*self._say(brackets[0], lead + brackets[0]), Alternatives([closer, [*member, more]])]

        def both(lead: str) -> list[Nodes]:
            return [enclosed("[]", [value], lead), enclosed("{}", [*key, *self._say(": ", colon), value], lead)]

        constants = _PYTHON_CONSTANTS if notation is Notation.PYTHON else _JSON_CONSTANTS
        value.options = [*self._scalars(constants, ""), text, *both("")]
        return both(before)
