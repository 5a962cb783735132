"""Guesses the JSON text that comes next, in the layout that the model has used so far. The guess serves as a draft."""

import re
from collections.abc import Sequence

from unspool.constraints.schema.cursor import Cursor, Expect, Level, key_ending
from unspool.constraints.schema.numbers import Numbers
from unspool.constraints.schema.shapes import Node, Objects

_SPACE = b" \t\n\r"
_GAP = re.compile(rb"[ \t\n\r]*")
_FIRST_COLON = re.compile(rb'[^"]*"(?:[^"\\]|\\.)*"(\s*:\s*)\S')
_USUAL_INDENT = b"  "


def likely_text(cursor: Cursor) -> bytes:
    """The white space, punctuation and key up to the next value, or the rest of the document."""
    level, scalar = cursor.level, cursor.scalar
    if scalar:
        return _rest_of_key(cursor, scalar) if level.wants_key else b""
    written = cursor.text[len(cursor.text.rstrip(_SPACE)) :]
    if level.parent is None or (level.expect is Expect.FIRST and not written):
        return b""  # Nothing shows the layout yet.
    if level.expect is Expect.COMMA:
        guess = _after_member(cursor, level)
    elif level.expect is Expect.COLON:
        guess = _colon(cursor) + _value_start(level.awaited())
    elif level.expect is Expect.VALUE:
        guess = _colon(cursor).partition(b":")[2] + _value_start(level.awaited())
    else:
        guess = _gap_before_member(cursor, level) + (_member_start(cursor, level) or b"")
    return guess[len(written) :] if guess.startswith(written) else guess.lstrip(_SPACE)


def _after_member(cursor: Cursor, level: Level) -> bytes:
    if level.parent is None or not isinstance(level.ways[0].shape, Objects):
        return b""  # Only the model knows whether an array goes on.
    if (member := _member_start(cursor, level)) is not None:
        return b"," + _gap_before_member(cursor, level) + member
    gap = _opening_gap(cursor, level)
    if b"\n" in gap:
        gap = b"\n" if level.parent.parent is None else _opening_gap(cursor, level.parent)
    return gap + b"}"


def _member_start(cursor: Cursor, level: Level) -> bytes | None:
    return _rest_of_key(cursor, b"") or None if isinstance(level.ways[0].shape, Objects) else None


def _rest_of_key(cursor: Cursor, begun: bytes) -> bytes:
    """Models tend to follow the declared order, so the likeliest key is the first one after those that they wrote."""
    level = cursor.level
    _, shape, position, _ = level.ways[0]
    assert isinstance(shape, Objects)
    latest = max((shape.places.get(name, -1) for name in level.seen if isinstance(name, str)), default=-1)
    for place in sorted(shape.open_places(position, level.seen), key=lambda place: place < latest):
        is_skipped = place < latest and not shape.fields[place].required and len(begun) <= 1
        if not is_skipped and (rest := key_ending(shape, place, begun)) is not None:
            return rest + _colon(cursor) + _value_start([shape.fields[place].node])
    return b""


def _value_start(nodes: Sequence[Node]) -> bytes:
    """The opening quote, where the value is a string or else null."""
    for node in nodes:
        firsts = {text[:1] for text in node.constants} - {b"n"}
        if node.containers or firsts - {b'"'} or any(isinstance(shape, Numbers) for shape in node.scalars):
            return b""
    return b'"'


def _colon(cursor: Cursor) -> bytes:
    found = _FIRST_COLON.match(cursor.text)
    return found[1] if found else b": "


def _gap_before_member(cursor: Cursor, level: Level) -> bytes:
    gap = _opening_gap(cursor, level)
    if level.expect is not Expect.FIRST:
        return gap if b"\n" in gap else _colon(cursor).partition(b":")[2]
    if b"\n" not in gap or level.parent is None:
        return gap
    # The first line is still being indented, presumably by one step more than the line that it opens.
    outermost = level
    while outermost.parent is not None and outermost.parent.parent is not None:
        outermost = outermost.parent
    step = _opening_gap(cursor, outermost).lstrip(b"\r\n") if outermost is not level else b""
    return b"\n" + (step or _USUAL_INDENT) * level.depth


def _opening_gap(cursor: Cursor, level: Level) -> bytes:
    gap = _GAP.match(cursor.text, level.start + 1)
    assert gap is not None
    return gap[0]
