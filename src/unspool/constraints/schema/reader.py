"""Reads a schema of any draft into rules. It follows references inside the document and fetches nothing."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
from referencing import jsonschema as drafts
from referencing.exceptions import Unresolvable

from unspool.constraints.patterns.parse import Pattern, conditions
from unspool.constraints.schema.effort import MAX_DEPTH, Effort
from unspool.constraints.schema.formats import FORMATS
from unspool.constraints.schema.rules import (
    ANYTHING,
    DIGITS_ONLY,
    KINDS,
    NOTHING,
    PYDANTIC_BOUNDS,
    QUOTE,
    Rule,
    allows_kind,
    identity,
    kind_of,
    one_of_values,
    refusal,
)
from unspool.constraints.source import QuoteSource
from unspool.errors import InputError

_SPECIFICATIONS = {4: drafts.DRAFT4, 6: drafts.DRAFT6, 7: drafts.DRAFT7, 2019: drafts.DRAFT201909}
_SINCE = {"const": 6, "contains": 6, "propertyNames": 6, "if": 7, "prefixItems": 2020} | dict.fromkeys(
    [
        "dependentRequired",
        "dependentSchemas",
        "minContains",
        "maxContains",
        "unevaluatedItems",
        "unevaluatedProperties",
    ],
    2019,
)
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_SINGLE = {"additionalProperties", "propertyNames", "contains", "unevaluatedProperties", "unevaluatedItems", "not"}
_REFUSED = {"$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy"}
_NOTE = re.compile(r"\$.*|x-.*|id|title|description|default|examples|definitions|nullable")
_TYPES = (*KINDS, "integer")
_TEXTS = ("id", "title", "description")
"""Keywords that hold text, and common names of fields."""
_KEYWORDS = {name for uri in REGISTRY for name in REGISTRY.contents(uri).get("properties", ())} | set(PYDANTIC_BOUNDS)
_PLAIN_FORMATS = {"int32", "int64", "float", "double", "password", "path", "file-path", "directory-path", "binary"}


def read(schema: Any, effort: Effort, pattern: type[Pattern], quoted: QuoteSource | None) -> Rule:
    """`pattern` gives the dialect of its regexes. Until `quoted` is known, a quote may be any string."""
    declared = schema.get("$schema") if isinstance(schema, dict) else None
    found = re.search(r"draft-0([3467])|draft/(2019|2020)", declared) if isinstance(declared, str) else None
    draft = int(found[1] or found[2]) if found else None
    if draft == 3:
        raise refusal("$schema", "#", "draft 3 is not supported; drafts 4 to 2020-12 are")
    generous = _SchemaReader(draft, effort, pattern, quoted, strict=False)
    root = generous.read(schema)
    if isinstance(schema, dict):
        _check_is_schema(schema, root)
    if generous.met_newer_keyword and generous.met_negation:
        # We enforce a keyword that is newer than the draft, but that draft's validators skip it. Under a negation
        # they could then reject a value that we allow, so a value must pass both readings.
        return Rule("#", allOf=[root, _SchemaReader(draft, effort, pattern, quoted, strict=True).read(schema)])
    return root


def _check_is_schema(schema: dict[str, Any], root: Rule) -> None:
    """Refuse a list of fields that lacks its "properties", since it would enforce nothing."""
    is_bare_object = root.keys() <= {"type", "required", "additionalProperties"} and allows_kind(root, "object")
    if not is_bare_object:
        return
    unknown = _stray_fields(schema)
    if not root:
        unknown += [key for key in schema if key not in _KEYWORDS and not _NOTE.fullmatch(key)]
        unknown += [key for key in _TEXTS if schema.get(key) in _TYPES and len(schema) > 1]
    if unknown:
        example = f'{{"type": "object", "properties": {{{json.dumps(unknown[0])}: {{"type": ...}}}}}}'
        raise InputError(
            f"{unknown[0]!r} is no keyword of JSON Schema as it stands here, so it would enforce nothing; "
            f"declare fields as in {example}"
        )


def _stray_fields(schema: dict[str, Any]) -> list[str]:
    """The keys that look like fields, though they stand outside "properties"."""
    unknown = (key for key in schema if key not in _KEYWORDS and not _NOTE.fullmatch(key))
    misused = (key for key in _TEXTS if isinstance(schema.get(key), dict))
    return [key for key in (*unknown, *misused) if _looks_like_field(schema[key])]


def _looks_like_field(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value.keys() & {"type", "enum", "$ref", "anyOf", "description"})
    return value in _TYPES


class _SchemaReader:
    def __init__(
        self, draft: int | None, effort: Effort, pattern: type[Pattern], quoted: QuoteSource | None, *, strict: bool
    ) -> None:
        self._pattern = pattern
        self._quoted = quoted
        self._draft = draft or 2020
        self._specification = _SPECIFICATIONS.get(self._draft, drafts.DRAFT202012)
        self._effort = effort
        self._strict = strict
        self._rules: dict[int, Rule] = {}
        self._pending: list[tuple[Rule, dict[str, Any], Any]] = []
        self.met_newer_keyword = self.met_negation = False

    def read(self, schema: Any) -> Rule:
        resolver = None
        if isinstance(schema, dict):
            resource = self._specification.create_resource(schema)
            uri = (self._id_of(schema) or "").partition("#")[0]
            resolver = REGISTRY.with_resource(uri, resource).resolver(uri)
        root = self._rule(schema, "#", resolver, entered=True)
        while self._pending:
            rule, source, resolver = self._pending.pop()
            self._fill(rule, source, resolver)
        heights: dict[Rule, int | None] = {}
        for rule in self._rules.values():
            _height(rule, heights, 0)
        for rule in self._rules.values():
            _fold_constants(rule)
        return root

    def _rule(self, source: Any, path: str, resolver: Any, *, entered: bool = False) -> Rule:
        if isinstance(source, bool):
            return ANYTHING if source else NOTHING
        if source == []:  # PHP writes an empty map so.
            return ANYTHING
        if not isinstance(source, dict):
            raise InputError(f"the schema at {path} must be an object or a boolean, not {source!r:.60}")
        if id(source) not in self._rules:
            self._effort.spend(2)
            if not entered and self._id_of(source):
                resolver = resolver.in_subresource(self._specification.create_resource(source))
            self._rules[id(source)] = Rule(path)
            self._pending.append((self._rules[id(source)], source, resolver))
        return self._rules[id(source)]

    def _id_of(self, source: dict[str, Any]) -> str | None:
        if not isinstance(source.get("id" if self._draft == 4 else "$id"), str):
            return None
        return self._specification.id_of(source)

    def _fill(self, rule: Rule, source: dict[str, Any], resolver: Any) -> None:
        if source.get("nullable") is True:  # OpenAPI 3.0 says so where JSON Schema has the type "null".
            unless_null = Rule(rule.path)
            self._fill(unless_null, source | {"nullable": False}, resolver)
            rule["anyOf"] = [unless_null, Rule(rule.path, type=["null"])]
            return
        if "$ref" in source and self._draft <= 7:
            source = {keyword: source[keyword] for keyword in ("$ref", QUOTE) if keyword in source}
        for keyword, value in source.items():
            if _SINCE.get(keyword, 0) > self._draft or keyword in PYDANTIC_BOUNDS:
                self.met_newer_keyword = True
                if self._strict:
                    continue
            self.met_negation |= keyword in ("not", "oneOf", "if", "maxContains")
            try:
                self._structure(rule, keyword, value, source, resolver)
                self._assertion(rule, keyword, value, source)
            except _MalformedError as error:
                raise refusal(keyword, rule.path, f"it must be {error}, not {value!r:.60}") from None
        if rule.path != "#" and rule.keys() <= {"type", "required"} and allows_kind(rule, "object"):
            for name in _stray_fields(source)[:1]:
                self._effort.note(name, rule.path, 'it is no keyword, so it enforces nothing; put it in "properties"')

    def _structure(self, rule: Rule, keyword: str, value: Any, source: dict[str, Any], resolver: Any) -> None:
        """The keywords that hold subschemas."""
        path = rule.path

        def sub(schema: Any, *steps: object) -> Rule:
            return self._rule(schema, "/".join([path, *map(str, steps)]), resolver)

        def several() -> list[Rule]:
            return [sub(item, keyword, place) for place, item in enumerate(_expect(value, list, "a list of schemas"))]

        if keyword in _SINGLE:
            rule[keyword] = sub(value, keyword)
        elif keyword in ("anyOf", "oneOf", "prefixItems"):
            rule[keyword] = several()
        elif keyword == "allOf":
            _also(rule, *several())
        elif keyword == "items" and isinstance(value, list):
            rule["prefixItems"] = several()
            if "additionalItems" in source:
                rule["items"] = sub(source["additionalItems"], "additionalItems")
        elif keyword == "items":
            rule["items"] = sub(value, keyword)
        elif keyword == "properties":
            rule[keyword] = {name: sub(item, keyword, name) for name, item in _members(value)}
        elif keyword == "patternProperties":
            rule[keyword] = {
                self._regex(name, keyword, path): sub(item, keyword, name) for name, item in _members(value)
            }
        elif keyword == "$ref":
            _also(rule, self._follow(_expect(value, str, "a string"), path, resolver))
        elif keyword == "if":
            test, then, other = (sub(source.get(name, True), name) for name in ("if", "then", "else"))
            failed = Rule(path, **{"not": test})
            _also(rule, Rule(path, anyOf=[Rule(path, allOf=[test, then]), Rule(path, allOf=[failed, other])]))
        elif keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, need in _members(value):
                need = [need] if isinstance(need, str) else need
                then = Rule(path, required=_names(need)) if isinstance(need, list) else sub(need, keyword, name)
                present = Rule(path, type=["object"], required=[name], allOf=[then])
                _also(rule, Rule(path, anyOf=[Rule(path, properties={name: NOTHING}), present]))

    def _assertion(self, rule: Rule, keyword: str, value: Any, source: dict[str, Any]) -> None:
        if keyword in _REFUSED:
            raise refusal(keyword, rule.path, "it cannot be enforced")
        if keyword == "type":
            rule["type"] = value if isinstance(value, list) else [value]
            if not all(name in _TYPES for name in rule["type"]):
                raise _MalformedError(f"one or more of {', '.join(KINDS)} and integer")
            if self._draft == 4 and "integer" in rule["type"]:
                rule[DIGITS_ONLY] = True
        elif keyword in ("enum", "const"):
            values = one_of_values(rule.path, [value] if keyword == "const" else _expect(value, list, "a list"))
            _also(rule, values) if "enum" in rule else rule.update(values)
        elif keyword in _COUNTS:
            if kind_of(value) != "number" or value < 0 or value != int(value):
                raise _MalformedError("a whole number, 0 or more")
            rule[keyword] = int(value)
        elif keyword.startswith("exclusiveM") and keyword in _BOUNDS and isinstance(value, bool):
            if value and kind_of(limit := source.get(keyword.removeprefix("exclusive").lower())) == "number":
                rule[keyword] = limit
        elif keyword in _BOUNDS or keyword == "multipleOf":
            if kind_of(value) != "number" or (keyword == "multipleOf" and value <= 0):
                raise _MalformedError("a number above 0" if keyword == "multipleOf" else "a number")
            rule[keyword] = value
        elif keyword in PYDANTIC_BOUNDS and kind_of(value) == "number":
            _also(rule, bound := Rule(rule.path))
            self._assertion(bound, PYDANTIC_BOUNDS[keyword], value, source)
        elif keyword in PYDANTIC_BOUNDS and isinstance(value, str):
            self._effort.note(keyword, rule.path, "only a bound that is a number is enforced")
        elif keyword == "required" and value is not False:
            rule[keyword] = _names(value)
        elif keyword == "uniqueItems" and _expect(value, bool, "true or false"):
            rule[keyword] = True
        elif keyword == "pattern":
            rule[keyword] = self._regex(_expect(value, str, "a string"), keyword, rule.path)
        elif keyword == QUOTE and _expect(value, bool, "true or false"):
            self._effort.met_quote = True
            if self._quoted is not None:
                rule[keyword] = self._quoted
            if source.get("type") in ("array", "object"):
                raise refusal(keyword, rule.path, "it applies to strings; put it on the items or properties")
        elif keyword == "format" and _expect(value, str, "a string") in FORMATS:
            rule[keyword] = value
        elif keyword == "format" and value not in _PLAIN_FORMATS and source.get("type", "string") == "string":
            self._effort.note(keyword, rule.path, f"{value!r} is no standard format, so any string passes")

    def _regex(self, text: str, keyword: str, path: str) -> Pattern:
        pattern = self._pattern(text)
        try:
            conditions(pattern)
        except InputError as error:
            raise refusal(keyword, path, error) from None
        return pattern

    def _follow(self, reference: str, path: str, resolver: Any) -> Rule:
        try:
            target = resolver.lookup(reference)
        except (Unresolvable, ValueError, TypeError, AttributeError):
            hint = "" if reference.startswith("#") else "; other documents are never fetched"
            raise refusal("$ref", path, f"{reference!r} is not in the schema{hint}") from None
        return self._rule(target.contents, reference, target.resolver, entered=True)


class _MalformedError(Exception):
    """Says what a keyword's value should have been."""


def _expect(value: Any, kind: type, description: str) -> Any:
    if not isinstance(value, kind):
        raise _MalformedError(description)
    return value


def _names(value: Any) -> list[str]:
    return [_expect(name, str, "a list of names") for name in _expect(value, list, "a list of names")]


def _members(value: Any) -> Iterable[tuple[str, Any]]:
    members: dict[str, Any] = {} if value == [] else _expect(value, dict, "an object")
    return members.items()


def _also(rule: Rule, *more: Rule) -> None:
    rule.setdefault("allOf", []).extend(more)


def _height(rule: Rule, known: dict[Rule, int | None], depth: int) -> int:
    """How deep rules about one and the same value go. A cycle among them would never reach a verdict."""
    if rule in known and known[rule] is None:
        raise refusal("$ref", rule.path, "it refers to itself without an array or object in between")
    if rule not in known and depth <= MAX_DEPTH:
        known[rule] = None
        inner = [*rule.get("allOf", ()), *rule.get("anyOf", ()), *rule.get("oneOf", ()), rule.get("not")]
        known[rule] = 1 + max((_height(sub, known, depth + 1) for sub in inner if sub is not None), default=0)
    if depth + (height := known.get(rule) or 1) > MAX_DEPTH:
        raise InputError(
            f"the schema exceeds the limit of {MAX_DEPTH} references and combinations in a row at {rule.path}"
        )
    return height


def _fold_constants(rule: Rule) -> None:
    """Turn a list of titled constants into the enum that it is, which spares comparing each pair."""
    for keyword in "anyOf", "oneOf":
        options = [option.bare for option in rule.get(keyword, ())]
        if options and all(
            "enum" in o and o.keys() <= {"enum", "type"} and "integer" not in o.get("type", ()) for o in options
        ):
            values = [value for o in options for value in o["enum"].values() if allows_kind(o, kind_of(value))]
            counts = Counter(map(identity, values))
            del rule[keyword]
            _also(rule, one_of_values(rule.path, (v for v in values if keyword == "anyOf" or counts[identity(v)] == 1)))
