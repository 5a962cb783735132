"""A custom tool takes free text. The model calls it as a function with one string, `input`, held to a grammar."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from unspool.constraints.grammar import Grammar
from unspool.constraints.matcher import TextState
from unspool.constraints.protocol import ConstraintState, Setup
from unspool.constraints.regex import Regex
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError

_SYNTAXES: dict[str, type[Grammar | Regex]] = {"lark": Grammar, "regex": Regex}
_HEAD = re.compile(rb'(?:[^"]*"){3}')
"""Up to the quotation mark that opens the value, past the two around the key."""
_ESCAPE = rb"\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])...."
_WHOLE_CHARACTERS = re.compile(rb'(?:[^"\\]+|' + _ESCAPE + rb")*", re.DOTALL)
_UNESCAPED = bytes(range(32, 256)).translate(None, b'"\\')
_FEW_TOKENS = 64


def read_custom_tool(custom: Any, where: str) -> tuple[dict[str, Any], tuple[str, str] | None]:
    """The function that the model is shown, and the syntax and text of the grammar for its input, if it has one."""
    if not isinstance(custom, Mapping) or not isinstance(custom.get("name"), str):
        raise InputError(f'{where} must have the form {{"type": "custom", "custom": {{"name": ...}}}}')
    form, grammar = custom.get("format") or {"type": "text"}, None
    description = "The tool's whole input, as free text."
    if not isinstance(form, Mapping) or form.get("type") != "text":
        given = form.get("grammar") if isinstance(form, Mapping) and form.get("type") == "grammar" else None
        if not isinstance(given, Mapping) or given.get("syntax") not in ("lark", "regex"):
            raise InputError(f'the format of {where} must be text, or a grammar whose syntax is "lark" or "regex"')
        if not isinstance(given.get("definition"), str):
            raise InputError(f"the grammar of {where} needs a definition")
        grammar = given["syntax"], given["definition"]
        description = f"The tool's whole input, as text that matches this {grammar[0]} grammar:\n{grammar[1]}"
    properties = {"input": {"type": "string", "description": description}}
    parameters = {"type": "object", "properties": properties, "required": ["input"]}
    named = {key: custom[key] for key in ("name", "description") if custom.get(key) is not None}
    return named | {"parameters": parameters}, grammar


class InputState(ConstraintState):
    """The arguments of a custom tool. One state follows their JSON, and another the decoded text of the string."""

    loose = True

    def __init__(self, arguments: TextState, syntax: str, definition: str) -> None:
        self.setup, self.vocabulary = arguments.setup, arguments.vocabulary
        self._format = _SYNTAXES[syntax](definition)
        text = self._format.start(self.setup)
        assert isinstance(text, TextState)
        self._arguments, self._text = arguments, text
        self._unread = b""
        """All before the string, until that opens. Then the start of an escape, or the string's end and the rest."""
        self._is_open = False

    def validate(self, text: str) -> None:
        """The last check of a finished input, for what the grammar's masks cannot enforce."""
        if isinstance(self._format, Grammar):
            self._format.validate_blocks(self.vocabulary.tokenize_shortest(text.encode()) or (), self.setup)

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._arguments, clone._text = self._arguments.copy(), self._text.copy()
        return clone

    def advance(self, token: int) -> None:
        self._arguments.advance(token)
        self._is_open, text, self._unread = self._decoded(self.vocabulary.pieces[token])
        for each in self.vocabulary.tokenize_shortest(text) or ():
            self._text.advance(each)

    @property
    def complete(self) -> bool:
        return self._arguments.complete and self._text.complete

    def allowed(self) -> TokenSet:
        """Exact for plain text. A token with an escape or a quotation mark is judged once it is drawn."""
        vocabulary, as_json = self.vocabulary, self._arguments.allowed()
        if not self._is_open or self._unread.startswith(b'"'):
            return as_json
        as_text = self._text.allowed()
        if len(as_text) <= _FEW_TOKENS:  # Forced text comes in one tokenization, which its escapes may break up.
            spellings = (_escaped(vocabulary.pieces[token])[len(self._unread) :] for token in as_text.ids.tolist())
            starts = {spelling[:end] for spelling in spellings for end in range(1, len(spelling) + 1)}
            if self._text.complete:
                starts |= {vocabulary.pieces[token] for token in vocabulary.string_breaks.get(b"", ())}
            tokens = [vocabulary.ids[start] for start in starts if start in vocabulary.ids]
            return TokenSet.of([token for token in tokens if self.permits_all([token])], vocabulary.size)
        if self._unread:
            return as_json
        breaks = [
            token
            for head, tokens in vocabulary.string_breaks.items()
            if head not in vocabulary.ids or vocabulary.ids[head] in as_text
            for token in tokens
        ]
        return as_json & ((as_text & vocabulary.made_of(_UNESCAPED)) | TokenSet.of(breaks, vocabulary.size))

    def permits(self, token: int, setup: Setup) -> bool:
        return self.permits_all([token])

    def permits_all(self, tokens: Sequence[int]) -> bool:
        if not self._arguments.permits_all(tokens):
            return False
        is_open, text, unread = self._decoded(self.vocabulary.join(tokens))
        if (text_tokens := self.vocabulary.tokenize_shortest(text)) is None:
            return False
        if is_open and unread.startswith(b'"'):
            return self._text.completed_by(text_tokens, self.setup)
        return not text_tokens or self._text.permits_all(text_tokens)

    def completed_by(self, tokens: Sequence[int], setup: Setup) -> bool:
        return self._arguments.completed_by(tokens, setup) and self.permits_all(tokens)

    def shortest_completion(self, setup: Setup, room: int, hint: Sequence[int]) -> list[int] | None:
        if self._is_open and self._unread.startswith(b'"'):
            return self._arguments.shortest_completion(setup, room, hint)
        if self._is_open:
            leads = self._escape_ends() if self._unread else [b""]
        else:
            empty = self.vocabulary.join(self._arguments.shortest_completion(setup, room, ()) or ())
            leads = [empty.removesuffix(b'"}')]
        for lead in leads:
            state, tokens = self.copy(), self.vocabulary.tokenize_shortest(lead)
            if tokens is None or (tokens and not state.permits_all(tokens)):
                continue
            for token in tokens:
                state.advance(token)
            rest = [] if state._text.complete else state._text.shortest_completion(setup, room, ())
            if rest is not None:
                return self.tokenize_completion(lead + _escaped(self.vocabulary.join(rest)) + b'"}', room)
        return None

    def tokenize_completion(self, rest: bytes, room: int) -> list[int] | None:
        tokens = self.vocabulary.tokenize_within(rest, room)
        return tokens if tokens is not None and self.completed_by(tokens, self.setup) else None

    def _escape_ends(self) -> list[bytes]:
        """Ways to finish the escape that has begun."""
        short = [b"\\" + bytes([letter]) for letter in b'n"\\t/r']
        by_code = [self._unread + any_one[len(self._unread) :] for any_one in (rb"\u00e9", rb"\ud83d\ude00")]
        with suppress(UnicodeDecodeError):
            wanted = self.vocabulary.join(self._text.shortest_completion(self.setup, 0, ()) or ()).decode()[:1]
            by_code += [b"\\u%04x" % ord(wanted)] if wanted else []
        return [each[len(self._unread) :] for each in short + by_code if each.startswith(self._unread)]

    def _decoded(self, data: bytes) -> tuple[bool, bytes, bytes]:
        """After more JSON: whether the string has opened, the text that it has gained, and what stays unread."""
        data = self._unread + data
        if not self._is_open:
            if (head := _HEAD.match(data)) is None:
                return False, b"", data
            data = data[head.end() :]
        whole = _WHOLE_CHARACTERS.match(data)
        assert whole is not None
        return True, re.sub(_ESCAPE, _unescaped, whole[0]), data[whole.end() :]


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return str(json.loads(b'"' + escape[0] + b'"')).encode(errors="surrogatepass")


def _escaped(text: bytes) -> bytes:
    as_json = json.dumps(text.decode(errors="surrogateescape"), ensure_ascii=False)
    return as_json[1:-1].encode(errors="surrogateescape")
