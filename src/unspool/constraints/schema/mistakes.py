"""Finds the mistakes of a hand-written schema that validators skip in silence: misspellings and misplaced fields.

Real schemas also hold many harmless keys of their own tools. So a key counts as a mistake only if its value fits too.
"""

import json
import re
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]

from unspool.constraints.schema.effort import Effort
from unspool.constraints.schema.formats import FORMATS
from unspool.constraints.schema.rules import BOUNDS, COUNTS, NOTHING, PYDANTIC_BOUNDS, QUOTE, TYPES, Rule
from unspool.errors import InputError

_KEYWORDS = {name for uri in REGISTRY for name in REGISTRY.contents(uri).get("properties", ())} | set(PYDANTIC_BOUNDS)
_EXTENSION = re.compile(r"\$.*|x-.*|nullable")
_TEXT_KEYWORDS = ("id", "title", "description")
"""These are also common names of fields."""
_OPENAPI_NOTES = ("example", "externalDocs")
"""Their values can look like the schema of a field."""
_META_SCHEMA = Draft202012Validator(Draft202012Validator.META_SCHEMA)

_NEVER_CORRECTED = {"properties": dict, "patternProperties": dict, "prefixItems": list, QUOTE: bool}
"""Each with the type of its value. The first three could allow a value that the schema rejects as it is written, and
tools look for the last by name."""
_CORRECTED = (
    *("type", "enum", "required", "items", "additionalProperties", "uniqueItems", "pattern", "format", "multipleOf"),
    *("allOf", "anyOf", "oneOf", *BOUNDS, *COUNTS),
)
_OTHER_WORDS = ("allow", "formal", "formats", "patterns", "requires", "xquota", "durations", "emails", "hostnames")
"""Each is one letter away from a keyword or a format, but has a meaning of its own."""


def _letters(word: str) -> str:
    """Without case and separators. A leading underscore stays, since it is the usual way to switch a keyword off."""
    return re.sub(r"(?<=.)[-_: ]", "", word).lower()


_KEYWORD_SPELLINGS = {_letters(name): name for name in (*_NEVER_CORRECTED, *_CORRECTED)}
# Only simple regexes can be written, and only the exact name "date-time" is taken to demand a time zone.
_FORMAT_SPELLINGS = {_letters(name): name for name in FORMATS if name != "regex"}
_FORMAT_SPELLINGS |= {"datetime": "iso-date-time", "time": "iso-time", "url": "iri", "guid": "uuid"}


def respelt(source: dict[str, Any], rule: Rule, effort: Effort) -> dict[str, Any]:
    """The keywords that a subschema's author meant, with their values. Each gets a warning."""
    meant: dict[str, Any] = {}
    for key, value in source.items():
        if key in _KEYWORDS:
            continue
        effort.spend()
        name = _correct_spelling(key, _KEYWORD_SPELLINGS)
        if name is None or name in source or (name == "items" and source.get("type") != "array"):
            continue
        if name in _NEVER_CORRECTED:
            if isinstance(value, _NEVER_CORRECTED[name]):
                raise rule.refusal(key, f"there is no such keyword; write {name!r}")
        elif _is_schema({name: value}, effort):
            effort.note(key, rule.path, f"there is no such keyword, so it is read as {name!r}")
            meant[name] = value

    given = (source | meant).get("format", "")
    # Where the schema says exactly what the string holds, a guess could only contradict it.
    is_open = source.keys().isdisjoint({"pattern", "enum", "const"})
    is_unknown = isinstance(given, str) and given not in FORMATS
    if is_open and is_unknown and (name := _correct_spelling(given, _FORMAT_SPELLINGS)):
        effort.note("format", rule.path, f"there is no format {given!r}, so it is read as {name!r}")
        meant["format"] = name
    return meant


def _is_schema(value: dict[str, Any], effort: Effort) -> bool:
    effort.spend(len(json.dumps(value)) // 8)
    return _META_SCHEMA.is_valid(value)


def _correct_spelling(word: str, spellings: dict[str, str]) -> str | None:
    word = _letters(word)
    if word in _OTHER_WORDS:
        return None
    return next((name for spelling, name in spellings.items() if _is_typo(word, spelling)), None)


def _is_typo(word: str, name: str) -> bool:
    """Whether at most two letters are swapped or, in a long name, one is wrong, added or missing. Never the first."""
    if word[:1] != name[0]:
        return False
    is_long = len(name) > 4 and name.isalpha()
    while word and word[0] == name[:1]:
        word, name = word[1:], name[1:]
    is_swapped = word == name[1::-1] + name[2:]
    return is_swapped or (is_long and (word[1:] in (name, name[1:]) or word == name[1:]))


def misplaced_fields(source: dict[str, Any], rule: Rule, effort: Effort) -> dict[str, Any]:
    """The schemas of the fields that stand outside "properties". `rule` holds the keywords that were read."""
    if not rule.allows("object"):
        return {}
    unknown = [key for key in source if key not in _KEYWORDS and not _EXTENSION.fullmatch(key)]
    misused = [key for key in _TEXT_KEYWORDS if isinstance(source.get(key), dict)]
    notes = [key for key in _OPENAPI_NOTES if key not in rule.get("required", ())]
    names = [key for key in unknown + misused if key not in notes and _looks_like_field(source[key])]
    is_bare = rule.keys() <= {"type", "required", "additionalProperties"}
    if rule.path == "#" and not rule:
        names += unknown + [key for key in _TEXT_KEYWORDS if source.get(key) in TYPES and len(source) > 1]
    elif not is_bare:
        names = [key for key in names if key in rule.get("required", ()) and key not in rule.get("properties", ())]

    if names and ((rule.path == "#" and is_bare) or rule.get("additionalProperties") is NOTHING):
        example = f'{{"type": "object", "properties": {{{json.dumps(names[0])}: {{"type": ...}}}}}}'
        raise InputError(
            f"{names[0]!r} is no keyword of JSON Schema as it stands at {rule.path}, so it would enforce nothing; "
            f"declare fields as in {example}"
        )
    # Beside a schema for further keys, or with a value that is no schema, such a key is some tool's note.
    if isinstance(source.get("additionalProperties"), dict):
        return {}
    fields = {key: source[key] if isinstance(source[key], dict) else {"type": source[key]} for key in names}
    return {key: field for key, field in fields.items() if _is_schema(field, effort)}


def _looks_like_field(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value.keys() & {"type", "enum", "$ref", "anyOf", "description"})
    return value in TYPES
