"""Checks a value against rules with the jsonschema package, in time that no schema can blow up."""

import json
import math
import re
import threading
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from typing import Annotated, Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.validators import extend

from unspool.constraints.patterns.automaton import Automaton
from unspool.constraints.patterns.parse import conditions
from unspool.constraints.schema.formats import FORMATS
from unspool.constraints.schema.numbers import MAX_EXACT_INTEGER, exact
from unspool.constraints.schema.rules import QUOTE, Pattern, Rule, identity
from unspool.constraints.source import QuoteSource
from unspool.errors import UnspoolError

_WHOLE_WITH_EXPONENT = re.compile(r"-?\d+[eE]\+?\d{1,2}")
_TIME_FORMATS: dict[Any, type] = {"date": date, "duration": timedelta, "time": time, "iso-time": time}
_TIME_FORMATS |= {"date-time": datetime, "iso-date-time": datetime}
_call = threading.local()
_automaton = lru_cache(maxsize=256)(Automaton)


def read_valid(rule: Rule, text: str) -> Any:
    """The value of a finished output. Raises if the text is not JSON, or breaks the rule."""
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats, parse_float=_read_number)
        problem = fault(rule, value)
    except (ValueError, RecursionError) as error:
        problem = str(error)
    if problem is not None:
        raise UnspoolError(f"the output does not validate against the schema: {problem}")
    return value


def _read_number(text: str) -> float:
    """Reads 1e3 as the integer 1000, since the grammar allows that spelling where a schema asks for an integer."""
    if _WHOLE_WITH_EXPONENT.fullmatch(text) and abs(Decimal(text)) <= MAX_EXACT_INTEGER:
        return int(Decimal(text))
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is too large for a float")
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("an object repeats a key")
    return members


def fault(rule: Rule, value: Any) -> str | None:
    """Why the value is invalid, if it is."""
    _call.verdicts = {}
    try:
        error = next(_validator.descend(value, rule), None)
    finally:
        _call.verdicts = None
    return None if error is None else f"{error.message[:200]} (at {error.json_path}, keyword {error.validator!r})"


def found_in(pattern: Pattern, text: str) -> bool:
    """As `re.search`, which can backtrack for hours while it holds the GIL."""
    return _automaton(conditions(*pattern)).run(text).accepts


def _all_of(validator: Any, rules: list[Rule], value: Any, rule: Rule) -> Iterator[ValidationError]:
    """Remembers each verdict, since references pass through here, and shared targets could take exponential time."""
    for sub in rules:
        if (key := (sub, id(value))) not in _call.verdicts:
            error = next(validator.descend(value, sub), None)
            _call.verdicts[key] = error and (error.message, error.validator, tuple(error.path)), value
        if verdict := _call.verdicts[key][0]:
            yield ValidationError(verdict[0], validator=verdict[1], path=verdict[2])
            return


def _enum(validator: Any, values: dict[Any, Any], value: Any, rule: Rule) -> Iterator[ValidationError]:
    if identity(value) not in values:
        yield ValidationError(f"{value!r} is not allowed by {rule.path}")


def _pattern(validator: Any, pattern: Pattern, value: Any, rule: Rule) -> Iterator[ValidationError]:
    if isinstance(value, str) and not found_in(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern.text!r}")


def _multiple(validator: Any, multiple: float, value: Any, rule: Rule) -> Iterator[ValidationError]:
    """jsonschema divides floats, and 19.99 / 0.01 is not whole."""
    if validator.is_type(value, "number") and exact(value) % exact(multiple):
        yield ValidationError(f"{value!r} is not a multiple of {multiple}")


def _quote(validator: Any, source: QuoteSource, value: Any, rule: Rule) -> Iterator[ValidationError]:
    if isinstance(value, str) and value not in source:
        yield ValidationError(f"{value!r} is not in the source")


def _format(validator: Any, name: str, value: Any, rule: Rule) -> Iterator[ValidationError]:
    """jsonschema passes any text for a format whose optional package is missing, so our own pattern stands in."""
    if not isinstance(value, str):
        return
    checker = validator.format_checker
    if name in checker.checkers:
        conforms = checker.conforms(value, name)
    else:
        conforms = _automaton(conditions(FORMATS[name].narrow, whole=True)).run(value).accepts
    if not conforms:
        yield ValidationError(f"{value!r} is not a {name!r}")


def _text_bound(keyword: str, validator: Any, bound: Any, value: Any, rule: Rule) -> Iterator[ValidationError]:
    """pydantic wrote this bound on a date, a time or a string, so pydantic checks it."""
    from pydantic import Field, TypeAdapter

    formats = [each.get("format") for each in (rule, *rule.get("anyOf", ()))]  # An optional field is an anyOf.
    kind: Any = next((_TIME_FORMATS[name] for name in formats if name in _TIME_FORMATS), str)
    try:
        if isinstance(value, str):
            bounded: Any = Annotated[kind, Field(**{keyword: TypeAdapter(kind).validate_python(bound)})]
            TypeAdapter(bounded).validate_python(value)
    except ValueError:
        yield ValidationError(f"{value!r} does not keep the bound {bound!r}")


def _patterned(validator: Any, patterns: dict[Pattern, Rule], value: Any, rule: Rule) -> Iterator[ValidationError]:
    for key in value if isinstance(value, dict) else ():
        for pattern, sub in patterns.items():
            if found_in(pattern, key):
                yield from validator.descend(value[key], sub, path=key)


def _declares(rule: Rule, key: str) -> bool:
    patterns = rule.get("patternProperties", ())
    return key in rule.get("properties", ()) or any(found_in(pattern, key) for pattern in patterns)


def _additional(validator: Any, sub: Rule, value: Any, rule: Rule) -> Iterator[ValidationError]:
    for key in value if isinstance(value, dict) else ():
        if not _declares(rule, key):
            yield from validator.descend(value[key], sub, path=key)


def _unevaluated(validator: Any, sub: Rule, value: Any, rule: Rule) -> Iterator[ValidationError]:
    """jsonschema would match the keys with `re`, which reads some patterns differently and can backtrack."""
    if not isinstance(value, dict) or "additionalProperties" in rule:
        return
    applied = [rule]
    for outer in applied:
        for inner in (*outer.get("allOf", ()), *outer.get("anyOf", ()), *outer.get("oneOf", ())):
            if inner not in applied and not any(_all_of(validator, [inner], value, rule)):
                applied.append(inner)
    if any("additionalProperties" in inner or "unevaluatedProperties" in inner for inner in applied[1:]):
        return
    for key in value:
        if not any(_declares(each, key) for each in applied):
            yield from validator.descend(value[key], sub, path=key)


_KEYWORDS = {
    "allOf": _all_of,
    "enum": _enum,
    "format": _format,
    "multipleOf": _multiple,
    QUOTE: _quote,
    "pattern": _pattern,
    "patternProperties": _patterned,
    "additionalProperties": _additional,
    "unevaluatedProperties": _unevaluated,
    **{keyword: partial(_text_bound, keyword) for keyword in ("ge", "gt", "le", "lt")},
}
_validator = extend(Draft202012Validator, _KEYWORDS)({}, format_checker=Draft202012Validator.FORMAT_CHECKER)  # type: ignore[no-untyped-call]
