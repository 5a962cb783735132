"""The tokens that JSON allows, but that would spoil the answer if they stood in for one that the model wanted.

A model that is overruled falls back on whatever is legal. With every spelling legal, that is often white space or an
escape, and it then keeps to the style that it seems to have chosen.
"""

import re
from collections.abc import Iterator
from itertools import islice

from unspool.constraints.schema.cursor import Cursor, Expect, key_ending
from unspool.constraints.schema.shapes import Objects
from unspool.constraints.schema.spelling import OpenString
from unspool.constraints.schema.strings import Strings
from unspool.constraints.source import Source
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import Vocabulary

_MOST_WORDS = 256
_BLANK = r"\s+\Z"
_ENDS_STRING = re.compile(rb'([^"\\]*)"[,\]}]')
_MORE_NUMBER = "[.eE0-9]"
_ESCAPE = r".*\\"


def in_json(cursor: Cursor, vocabulary: Vocabulary, wanted: int | None) -> TokenSet | None:
    if cursor.scalar[:1] == b'"':
        is_free = cursor.in_plain_string  # There, an escape is the right stand-in for a raw line break.
        return TokenSet.of((), vocabulary.size) if is_free else _in_string(cursor, vocabulary, wanted)
    is_outermost = cursor.level.parent is None
    if cursor.in_number and any(node.accepts(cursor.scalar) for node in cursor.level.awaited()):
        # A model that wanted a comma or a unit had finished its number, and another digit would change that.
        return vocabulary.starting_like(f"{_MORE_NUMBER}|{_BLANK}" if is_outermost else _MORE_NUMBER)
    if is_outermost:
        return vocabulary.starting_like(rf".*\s\Z|{_ESCAPE}" if cursor.scalar else rf"\s|{_ESCAPE}")
    if _has_all_declared(cursor):  # A comma could lead only to an invented key.
        return vocabulary.starting_like(rf"{_BLANK}|\s*,")
    poor = vocabulary.starting_like(f"{_BLANK}|{_ESCAPE}")
    # The space before a number is a token of its own.
    return poor.excluding([vocabulary.ids.get(b" ", -1)]) if cursor.text[-1:] in b",:" else poor


def for_closing(cursor: Cursor, vocabulary: Vocabulary, wanted: int | None, allowed: TokenSet) -> TokenSet | None:
    """For a model that wants to end its string or, where `wanted` is None, its turn. It has no more to say there."""
    if wanted is None:
        closer = (cursor.ending() or b"")[:1]
        if closer not in (b'"', b"]", b"}"):
            return None
        return vocabulary.starting_like(rf"(?!{re.escape(closer.decode())}[\]}}\s]*\Z).")
    found = _ENDS_STRING.match(vocabulary.pieces[wanted])
    if found is None or cursor.scalar[:1] != b'"' or cursor.level.wants_key:
        return None
    candidates = vocabulary.string_breaks[found[1]]
    closers = [token for token in candidates if token in allowed and b"\\" not in vocabulary.pieces[token]]
    # The cursor reads only text that the grammar has passed, and a legal closer shows that it has.
    after = cursor.read(found[1] + b'"') if closers else None
    if after is None or after.scalar:
        return None
    return vocabulary.starting_like(".").excluding([*closers, vocabulary.ids.get(found[1], -1)])


def in_quote(
    cursor: Cursor, vocabulary: Vocabulary, source: Source, wanted: int | None, allowed: TokenSet
) -> TokenSet | None:
    """Where the source lacks the model's words, an empty quote is better than other words, or than half a word."""
    string = OpenString.read(cursor.scalar)
    if string.unfinished:
        return None
    if string.value:
        return vocabulary.starting_like(_ESCAPE if source.ends_word(string.value) else f'"|{_ESCAPE}')
    if not any(node.accepts(b'""') for node in cursor.level.awaited()):
        return vocabulary.starting_like(_ESCAPE)
    words = vocabulary.starting_like('[^"]')
    if wanted is None or wanted in allowed:
        return words
    # The model often wants the source's own word, but with a capital letter.
    cases = source.word_starts_like(vocabulary.pieces[wanted].decode(errors="ignore"))
    pieces = ((token, vocabulary.pieces[token]) for token in (allowed.ids.tolist() if cases else ()))
    return words.excluding(
        token for token, piece in pieces if piece.startswith(cases) or any(case.startswith(piece) for case in cases)
    )


def _in_string(cursor: Cursor, vocabulary: Vocabulary, wanted: int | None) -> TokenSet:
    """A key or a listed value goes on in the tokens that the model has learnt for it, so that it can read it back."""
    escapes = vocabulary.starting_like(_ESCAPE)
    if wanted is None or not (_is_listed(cursor) or awaits_required_key(cursor)):
        return escapes
    rests = list(islice(listed_rests(cursor), _MOST_WORDS + 1))
    if not 0 < len(rests) <= _MOST_WORDS:
        return escapes
    spellings = (vocabulary.spell(rest[:-1]) for rest in rests)
    # A quotation mark may end only a word that is whole.
    return vocabulary.starting_like('[^"]' if b'"' in rests else ".").excluding(
        tokens[0] for tokens in spellings if tokens
    )


def awaits_required_key(cursor: Cursor) -> bool:
    """Whether this is within a key of an object that allows undeclared keys, and still lacks a required one."""
    level = cursor.level
    if not level.wants_key or not cursor.scalar:
        return False
    shapes = [way.shape for way in level.ways if isinstance(way.shape, Objects)]
    return any(shape.others for shape in shapes) and all(shape.lacks_required(level.seen) for shape in shapes)


def _has_all_declared(cursor: Cursor) -> bool:
    level = cursor.level
    if level.expect is not Expect.COMMA:
        return False
    return all(
        isinstance(shape, Objects)
        and shape.fields
        and level.count >= shape.least
        and not shape.open_places(position, level.seen)
        for _, shape, position, _ in level.ways
    )


def _is_listed(cursor: Cursor) -> bool:
    level = cursor.level
    if not level.wants_key:
        return not any(isinstance(shape, Strings) for node in level.awaited() for shape in node.scalars)
    return not any(way.shape.others for way in level.ways if isinstance(way.shape, Objects))


def listed_rests(cursor: Cursor) -> Iterator[bytes]:
    """What each key or value that is still possible lacks, with its closing quotation mark."""
    level = cursor.level
    if not level.wants_key:
        yield from (rest for node in level.awaited() for rest in node.constant_endings(cursor.scalar))
        return
    for _, shape, position, _ in level.ways:
        assert isinstance(shape, Objects)
        yield from filter(
            None, (key_ending(shape, place, cursor.scalar) for place in shape.open_places(position, level.seen))
        )
