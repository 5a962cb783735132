"""Reads a schema of any draft into rules. It follows references inside the document and fetches nothing."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
from referencing import jsonschema as drafts
from referencing.exceptions import Unresolvable

from unspool.constraints.patterns.characters import Dialects
from unspool.constraints.patterns.parse import SCHEMA_DIALECTS, conditions
from unspool.constraints.schema import mistakes, rules
from unspool.constraints.schema.effort import MAX_DEPTH, Effort
from unspool.constraints.schema.formats import FORMATS
from unspool.constraints.schema.rules import ANYTHING, NOTHING, PYDANTIC_BOUNDS, QUOTE, Pattern, Rule, identity, kind_of
from unspool.constraints.source import QuoteSource
from unspool.errors import InputError

_SPECIFICATIONS = {4: drafts.DRAFT4, 6: drafts.DRAFT6, 7: drafts.DRAFT7, 2019: drafts.DRAFT201909}
_FIRST_DRAFT = {"const": 6, "contains": 6, "propertyNames": 6, "if": 7, "prefixItems": 2020}
_FIRST_DRAFT |= dict.fromkeys(["dependentRequired", "dependentSchemas", "minContains", "maxContains"], 2019)
_FIRST_DRAFT |= dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], 2019)
_SINGLE = {"additionalProperties", "propertyNames", "contains", "unevaluatedProperties", "unevaluatedItems", "not"}
_REFUSED = {"$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy"}
_NEGATING = {"not", "oneOf", "if", "maxContains"}
"""Under these, a stricter subschema lets more values pass."""
_LOOSENED_BY_CORRECTIONS = {"unevaluatedProperties", "unevaluatedItems", "minContains"}
_PLAIN_FORMATS = {"int32", "int64", "float", "double", "password", "path", "file-path", "directory-path", "binary"}
_DECIMAL = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d{1,2})?")


def read(schema: Any, effort: Effort, dialects: Dialects = SCHEMA_DIALECTS, quoted: QuoteSource | None = None) -> Rule:
    """`dialects` are those of its regexes. Until `quoted` is known, a quote may be any string."""
    declared = schema.get("$schema") if isinstance(schema, dict) else None
    found = re.search(r"draft-0([3467])|draft/(2019|2020)", declared) if isinstance(declared, str) else None
    draft = int(found[1] or found[2]) if found else 2020
    if draft == 3:
        raise Rule("#").refusal("$schema", "draft 3 is not supported; drafts 4 to 2020-12 are")
    reader = _SchemaReader(draft, effort, dialects, quoted, literal=False)
    root = reader.read(schema)
    is_negated = (reader.met_newer_keyword or reader.met_mistake) and reader.keywords & _NEGATING
    if is_negated or (reader.met_mistake and reader.keywords & _LOOSENED_BY_CORRECTIONS):
        # A validator that skips such keys could reject a value that we allow. So a value must pass both readings.
        return Rule("#", allOf=[root, _SchemaReader(draft, effort, dialects, quoted, literal=True).read(schema)])
    return root


class _SchemaReader:
    def __init__(
        self, draft: int, effort: Effort, dialects: Dialects, quoted: QuoteSource | None, *, literal: bool
    ) -> None:
        """A `literal` reader skips what the draft's validators skip: newer keywords, pydantic's, and mistakes."""
        self._dialects = dialects
        self._quoted = quoted
        self._draft = draft
        self._specification = _SPECIFICATIONS.get(draft, drafts.DRAFT202012)
        self._effort = effort
        self._literal = literal
        self._rules: dict[int, Rule] = {}
        self._queue: list[tuple[Rule, dict[str, Any], Any]] = []
        """It also keeps each subschema alive, so that its id is not reused."""
        self.keywords: set[str] = set()
        self.met_newer_keyword = self.met_mistake = False

    def read(self, schema: Any) -> Rule:
        resolver = None
        if isinstance(schema, dict):
            resource = self._specification.create_resource(schema)
            uri = (self._id_of(schema) or "").partition("#")[0]
            resolver = REGISTRY.with_resource(uri, resource).resolver(uri)
        root = self._rule(schema, "#", resolver, entered=True)
        for rule, source, resolver in self._queue:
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
            self._queue.append((self._rules[id(source)], source, resolver))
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
        if not self._literal and (meant := mistakes.respelt(source, rule, self._effort)):
            source = source | meant
            self.met_mistake = True
        self.keywords.update(source)
        for keyword, value in source.items():
            if _FIRST_DRAFT.get(keyword, 0) > self._draft or keyword in PYDANTIC_BOUNDS:
                self.met_newer_keyword = True
                if self._literal:
                    continue
            try:
                self._structure(rule, keyword, value, source, resolver)
                self._assertion(rule, keyword, value, source)
            except _MalformedError as error:
                raise rule.refusal(keyword, f"it must be {error}, not {value!r:.60}") from None
        for name, field in () if self._literal else mistakes.misplaced_fields(source, rule, self._effort).items():
            self._effort.note(name, rule.path, 'it stands outside "properties", and is read as one of them')
            rule.setdefault("properties", {})[name] = self._rule(field, f"{rule.path}/{name}", resolver)
            self.met_mistake = True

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
                self._regex(rule, keyword, name): sub(item, keyword, name) for name, item in _members(value)
            }
        elif keyword == "$ref":
            _also(rule, self._follow(rule, _expect(value, str, "a string"), resolver))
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
        """The keywords that test a value directly."""
        if keyword in _REFUSED:
            raise rule.refusal(keyword, "it cannot be enforced")
        if keyword == "type":
            rule["type"] = value if isinstance(value, list) else [value]
            if not all(name in rules.TYPES for name in rule["type"]):
                raise _MalformedError(f"one or more of {', '.join(rules.KINDS)} and integer")
            if self._draft == 4 and "integer" in rule["type"]:
                rule[rules.DIGITS_ONLY] = True
        elif keyword in ("enum", "const"):
            values = Rule.enum(rule.path, [value] if keyword == "const" else _expect(value, list, "a list"))
            if "enum" in rule:
                _also(rule, values)
            else:
                rule.update(values)
        elif keyword in rules.COUNTS:
            if kind_of(value) != "number" or value < 0 or value != int(value):
                raise _MalformedError("a whole number, 0 or more")
            rule[keyword] = int(value)
        elif keyword in ("exclusiveMinimum", "exclusiveMaximum") and isinstance(value, bool):  # As in draft 4.
            if value and kind_of(limit := source.get(keyword.removeprefix("exclusive").lower())) == "number":
                rule[keyword] = limit
        elif keyword in rules.BOUNDS or keyword == "multipleOf":
            if kind_of(value) != "number" or (keyword == "multipleOf" and value <= 0):
                raise _MalformedError("a number above 0" if keyword == "multipleOf" else "a number")
            rule[keyword] = value
        elif keyword in PYDANTIC_BOUNDS:
            self._pydantic_bound(rule, keyword, value, source)
        elif keyword == "required" and value is not False:
            rule[keyword] = _names(value)
        elif keyword == "uniqueItems" and _expect(value, bool, "true or false"):
            rule[keyword] = True
        elif keyword == "pattern":
            rule[keyword] = self._regex(rule, keyword, _expect(value, str, "a string"))
        elif keyword == QUOTE and _expect(value, bool, "true or false"):
            self._effort.met_quote = True
            if self._quoted is not None:
                rule[keyword] = self._quoted
            if source.get("type") in ("array", "object"):
                raise rule.refusal(keyword, "it applies to strings; put it on the items or properties")
        elif keyword == "format":
            self._format(rule, _expect(value, str, "a string"), source)

    def _format(self, rule: Rule, name: str, source: dict[str, Any]) -> None:
        is_string = source.get("type", "string") == "string"
        if name in FORMATS:
            rule["format"] = name
        # A literal reading comes second, after the first has warned of the name or corrected it.
        elif is_string and name not in _PLAIN_FORMATS and not self._literal:
            self._effort.note("format", rule.path, f"{name!r} is no standard format, so any string passes")

    def _pydantic_bound(self, rule: Rule, keyword: str, value: Any, source: dict[str, Any]) -> None:
        if isinstance(value, str) and _DECIMAL.fullmatch(value) and source.get("type") != "string":
            value = float(value)  # pydantic writes a Decimal as text.
        if kind_of(value) == "number":
            bound = Rule(rule.path)
            self._assertion(bound, PYDANTIC_BOUNDS[keyword], value, source)
            _also(rule, bound)
        elif isinstance(value, str):
            rule[keyword] = value
            self._effort.note(keyword, rule.path, "a request fails if its finished value breaks this bound")

    def _regex(self, rule: Rule, keyword: str, text: str) -> Pattern:
        try:
            conditions(text, self._dialects)
        except InputError as error:
            raise rule.refusal(keyword, error) from None
        return Pattern(text, self._dialects)

    def _follow(self, rule: Rule, reference: str, resolver: Any) -> Rule:
        try:
            target = resolver.lookup(reference)
        except (Unresolvable, ValueError, TypeError, AttributeError):
            hint = "" if reference.startswith("#") else "; other documents are never fetched"
            raise rule.refusal("$ref", f"{reference!r} is not in the schema{hint}") from None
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
        raise rule.refusal("$ref", "it refers to itself without an array or object in between")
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
            values = [value for o in options for value in o["enum"].values() if o.allows(kind_of(value))]
            counts = Counter(map(identity, values))
            del rule[keyword]
            _also(rule, Rule.enum(rule.path, (v for v in values if keyword == "anyOf" or counts[identity(v)] == 1)))
