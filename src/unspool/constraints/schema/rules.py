"""One dialect for every draft of JSON Schema, with references resolved."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from unspool.constraints.patterns.characters import Dialects
from unspool.errors import InputError

KINDS = ("object", "array", "string", "number", "boolean", "null")
TYPES = (*KINDS, "integer")
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
COUNTS = tuple(f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains"))
PYDANTIC_BOUNDS = dict(zip(("ge", "gt", "le", "lt", "multiple_of"), (*BOUNDS, "multipleOf"), strict=True))
"""What pydantic writes for a bound on a union, or on a field with a validator. No draft has them."""
QUOTE = "x-quote"
"""A string must be a span of the request's source. In a rule, the value is that `QuoteSource`."""
DIGITS_ONLY = "digitsOnly"
"""Marks the integers of draft 4, which have no exponent."""

_KIND_OF_TYPE = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


class Pattern(NamedTuple):
    text: str
    dialects: Dialects


class Rule(dict[str, Any]):
    """A subschema in the 2020-12 vocabulary, less `$ref`, `const`, `if` and the dependencies, which are rewritten.

    Subschemas are Rules, and may form cycles. `type` is a list, each regex is a `Pattern`, and `enum` maps each value's
    `identity` to the value.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    def __init__(self, path: str, /, **keywords: Any) -> None:
        super().__init__(keywords)
        self.path = path
        self.asked_by: str | None = None
        """For a rule that was derived from another, the keyword that warnings should name."""
        self._negation: Rule | None = None

    def __repr__(self) -> str:
        return self.path

    @staticmethod
    def enum(path: str, values: Iterable[Any]) -> "Rule":
        return Rule(path, enum={identity(value): value for value in values})

    @staticmethod
    def of_constant(path: str, value: dict[str, Any] | list[Any]) -> "Rule":
        """A constant object or array, as rules about its members."""
        if isinstance(value, list):
            items = [Rule.enum(path, [item]) for item in value]
            return Rule(path, type=["array"], prefixItems=items, minItems=len(items), maxItems=len(items))
        fields = {key: Rule.enum(path, [item]) for key, item in value.items()}
        return Rule(
            path, type=["object"], properties=fields, required=list(value), additionalProperties=NOTHING, unordered=True
        )

    @property
    def bare(self) -> "Rule":
        """What this rule only refers to, or itself."""
        rule = self
        while len(rule) == 1 and len(rule.get("allOf", ())) == 1:
            rule = rule["allOf"][0]
        return rule

    @property
    def forbids_fractions(self) -> bool:
        return "number" not in self.get("type", TYPES)

    def allows(self, kind: str) -> bool:
        types = self.get("type", TYPES)
        return kind in types or (kind == "number" and "integer" in types)

    def negation(self, keyword: str = "not", path: str | None = None) -> "Rule":
        """Always the same object, so that recursion through a negation ends. The arguments name it in warnings."""
        if (rule := self.bare) is not self:
            return rule.negation(keyword, path or self.path)
        if not self or self is NOTHING:
            return ANYTHING if self else NOTHING
        if list(self) == ["not"]:
            return self["not"]  # type: ignore[no-any-return]
        if self._negation is None:
            self._negation = Rule(path or self.path, **{"not": self})
            self._negation.asked_by = keyword
        return self._negation

    def refusal(self, keyword: str, reason: object) -> InputError:
        return InputError(f"schema keyword {keyword!r} at {self.path}: {reason}")


ANYTHING = Rule("true")
NOTHING = Rule("false", enum={})


def kind_of(value: Any) -> str:
    return _KIND_OF_TYPE.get(type(value), "number")


def identity(value: Any) -> Hashable:
    """Equal for equal JSON values: 1 is 1.0, but not true. Strings and numbers stand for themselves."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return ("array", *map(identity, value))
    return ("boolean", value) if isinstance(value, bool) else value
