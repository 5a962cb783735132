"""What a cursor's place tells the sampler besides the mask: likely text, tentative text and poor substitutes."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from unspool.constraints.schema.cursor import Cursor, Expect, Fit, Level
from unspool.constraints.schema.numbers import Numbers
from unspool.constraints.schema.shapes import Objects, SchemaNode
from unspool.constraints.schema.strings import OpenString, Strings
from unspool.constraints.source import QuoteSource
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import Vocabulary

_SPACE = b" \t\n\r"
_GAP = re.compile(rb"[ \t\n\r]*")
_FIRST_COLON = re.compile(rb'[^"]*"(?:[^"\\]|\\.)*"(\s*:\s*)\S')
_USUAL_INDENT = b"  "
_MOST_WORDS = 256
_BLANK = r"\s+\Z"
_ENDS_STRING = re.compile(rb'([^"\\]*)"[,\]}]')
_MORE_NUMBER = "[.eE0-9]"
_ESCAPE = r".*\\"


def likely_text(cursor: Cursor) -> bytes:
    """A draft of the white space, punctuation and key up to the next value, in the layout that the model has used."""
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
        guess = _gap_before_member(cursor, level) + _rest_of_key(cursor, b"")
    return guess[len(written) :] if guess.startswith(written) else guess.lstrip(_SPACE)


def _after_member(cursor: Cursor, level: Level) -> bytes:
    if level.parent is None or not isinstance(level.fits[0].shape, Objects):
        return b""  # Only the model knows whether an array goes on.
    if member := _rest_of_key(cursor, b""):
        return b"," + _gap_before_member(cursor, level) + member
    gap = _opening_gap(cursor, level)
    if b"\n" in gap:
        gap = b"\n" if level.parent.parent is None else _opening_gap(cursor, level.parent)
    return gap + b"}"


def _rest_of_key(cursor: Cursor, begun: bytes) -> bytes:
    """Models tend to follow the declared order, so the likeliest key is the first one after those that they wrote."""
    level = cursor.level
    _, shape, position, _ = level.fits[0]
    if not isinstance(shape, Objects):
        return b""
    rests = shape.key_completions(position, level.seen, begun)
    latest = max((shape.places.get(name, -1) for name in level.seen if isinstance(name, str)), default=-1)
    for place in sorted(rests, key=lambda place: place < latest):
        is_skipped = place < latest and not shape.fields[place].required and len(begun) <= 1
        if not is_skipped:
            return rests[place] + _colon(cursor) + _value_start([shape.fields[place].node])
    return b""


def _value_start(nodes: Sequence[SchemaNode]) -> bytes:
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


def is_tentative(cursor: Cursor) -> bool:
    """Whether the text so far is right only if the model goes on validly by itself.

    If the mask took over here, it would force an exponent, more invented keys, or a field that the model had left out.
    """
    return _needs_exponent(cursor) or strays(cursor) or _goes_back(cursor.level)


def _needs_exponent(cursor: Cursor) -> bool:
    """Whether this is within a number, such as 7 under a maximum of 5, that only an exponent can make valid."""
    if not cursor.in_number:
        return False
    nodes = cursor.level.awaited()
    shapes = [shape for node in nodes for shape in node.scalars if isinstance(shape, Numbers)]
    is_listed = any(next(node.constant_completions(cursor.scalar), None) is not None for node in nodes)
    return bool(shapes) and not is_listed and all(shape.needs_exponent(cursor.scalar) for shape in shapes)


def strays(cursor: Cursor) -> bool:
    """Whether an open object has, or is getting, an undeclared key while it still lacks a required one."""
    level = cursor.level
    key = cursor.scalar if level.wants_key else b""
    while level.parent is not None:
        if all(_strays_from(fit, level, key) for fit in level.fits):
            return True
        level, key = level.parent, b""
    return False


def _strays_from(fit: Fit, level: Level, key: bytes) -> bool:
    shape = fit.shape
    if not isinstance(shape, Objects) or not shape.others or not shape.lacks_required(level.seen):
        return False
    if any(name not in shape.places for name in level.seen):
        return True
    return len(key) > 1 and not shape.key_completions(fit.position, level.seen, key)


def _goes_back(level: Level) -> bool:
    """Whether a key is due in an object that has its last declared field, and so could have ended."""
    if level.expect is not Expect.MEMBER or not level.wants_key:
        return False
    for shape, _ in level.objects():
        has_last_field = shape.fields and shape.fields[-1].name in level.seen
        if shape.others or not has_last_field or level.count < shape.least or shape.lacks_required(level.seen):
            return False
    return True


def in_quote(cursor: Cursor) -> bool:
    """Whether this is within a string that can only be a span of the source."""
    if cursor.scalar[:1] != b'"' or cursor.level.wants_key:
        return False
    nodes = cursor.level.awaited()
    if any(text[:1] == b'"' for node in nodes for text in node.constants):
        return False
    return all(shape.source for node in nodes for shape in node.scalars if isinstance(shape, Strings))


def poor_substitutes(cursor: Cursor, vocabulary: Vocabulary, wanted: int | None) -> TokenSet | None:
    """The tokens that JSON allows here, but that would spoil the answer if they stood in for `wanted`.

    When its first choice is masked, a model takes the best legal token. That is often white space or an escape, and
    the model then goes on in that style, as if it had chosen it.
    """
    if cursor.scalar[:1] == b'"':
        is_free = cursor.in_plain_string  # There, an escape is the right stand-in for a raw line break.
        return TokenSet.of((), vocabulary.size) if is_free else _poor_in_string(cursor, vocabulary, wanted)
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


def poor_for_closing(cursor: Cursor, vocabulary: Vocabulary, wanted: int | None, allowed: TokenSet) -> TokenSet | None:
    """All but the closing tokens, if the model wants to end its string or, where `wanted` is None, its turn."""
    if wanted is None:
        closer = (cursor.completion() or b"")[:1]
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


def poor_in_quote(
    cursor: Cursor, vocabulary: Vocabulary, source: QuoteSource, wanted: int | None, allowed: TokenSet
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


def _poor_in_string(cursor: Cursor, vocabulary: Vocabulary, wanted: int | None) -> TokenSet:
    """Keep a key or an enum's value in its usual tokens, since a model misreads a word that is split oddly."""
    escapes = vocabulary.starting_like(_ESCAPE)
    if wanted is None or not (_is_listed(cursor) or awaits_required_key(cursor)):
        return escapes
    rests = list(islice(listed_rests(cursor), _MOST_WORDS + 1))
    if not 0 < len(rests) <= _MOST_WORDS:
        return escapes
    spellings = (vocabulary.tokenize(rest[:-1]) for rest in rests)
    # A quotation mark may end only a word that is whole.
    return vocabulary.starting_like('[^"]' if b'"' in rests else ".").excluding(
        tokens[0] for tokens in spellings if tokens
    )


def awaits_required_key(cursor: Cursor) -> bool:
    """Whether this is within a key of an object that allows undeclared keys, and still lacks a required one."""
    level = cursor.level
    if not level.wants_key or not cursor.scalar:
        return False
    shapes = [shape for shape, _ in level.objects()]
    return any(shape.others for shape in shapes) and all(shape.lacks_required(level.seen) for shape in shapes)


def _has_all_declared(cursor: Cursor) -> bool:
    level = cursor.level
    if level.expect is not Expect.COMMA or not (objects := level.objects()):
        return False
    return all(
        shape.fields and level.count >= shape.least and not shape.open_places(position, level.seen)
        for shape, position in objects
    )


def _is_listed(cursor: Cursor) -> bool:
    level = cursor.level
    if not level.wants_key:
        return not any(isinstance(shape, Strings) for node in level.awaited() for shape in node.scalars)
    return not any(shape.others for shape, _ in level.objects())


def listed_rests(cursor: Cursor) -> Iterator[bytes]:
    """What each key or value that is still possible lacks, with its closing quotation mark."""
    level = cursor.level
    if not level.wants_key:
        yield from (rest for node in level.awaited() for rest in node.constant_completions(cursor.scalar))
        return
    for shape, position in level.objects():
        yield from filter(None, shape.key_completions(position, level.seen, cursor.scalar).values())
