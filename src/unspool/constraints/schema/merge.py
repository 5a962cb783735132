"""What several rules say together about one kind of value."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeAlias

from unspool.constraints.schema.effort import Effort
from unspool.constraints.schema.numbers import Numbers
from unspool.constraints.schema.rules import ANYTHING, DIGITS_ONLY, NOTHING, Pattern, Rule
from unspool.constraints.schema.validator import found_in

Rules: TypeAlias = tuple[Rule, ...]
"""All hold for one value."""
Applied: TypeAlias = Mapping[Rule, tuple[int, ...]]
"""The rules that one choice among the alternatives leaves, each with its place in the document."""
SIZE_KEYWORDS = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}


def together(rules: Iterable[Rule]) -> Rules:
    found = tuple(rule for rule in dict.fromkeys(rule.bare for rule in rules) if rule)
    return (NOTHING,) if NOTHING in found else found


def counts(rules: Collection[Rule], kind: str) -> tuple[int, int | None]:
    """The tightest limits on the size of a string, an array or an object."""
    low, high = SIZE_KEYWORDS[kind]
    return (
        max((rule[low] for rule in rules if low in rule), default=0),
        min((rule[high] for rule in rules if high in rule), default=None),
    )


def numbers(rules: Collection[Rule]) -> Numbers | None:
    lows = [(r[k], k != "minimum") for r in rules for k in ("minimum", "exclusiveMinimum") if k in r]
    highs = [(r[k], k != "maximum") for r in rules for k in ("maximum", "exclusiveMaximum") if k in r]
    low, high = max(lows, default=None), min(highs, key=lambda bound: (bound[0], not bound[1]), default=None)
    whole = any(rule.forbids_fractions for rule in rules)
    broken = any("notInteger" in rule for rule in rules)
    if (whole and broken) or (low and high and (low[0] > high[0] or (low[0] == high[0] and (low[1] or high[1])))):
        return None
    return Numbers(
        low,
        high,
        True if whole else False if broken else None,
        tuple(rule["multipleOf"] for rule in rules if "multipleOf" in rule),
        tuple(rule["notMultipleOf"] for rule in rules if "notMultipleOf" in rule),
        frozenset(value for rule in rules for value in rule.get("notEnum", ())),
        any(DIGITS_ONLY in rule for rule in rules),
    )


def item_rules(rules: Collection[Rule], place: int) -> Rules:
    return together(
        rule["prefixItems"][place] if place < len(rule.get("prefixItems", ())) else rule.get("items", ANYTHING)
        for rule in rules
    )


def prefix_length(rules: Collection[Rule]) -> int:
    return max((len(rule.get("prefixItems", ())) for rule in rules), default=0)


def required(rules: Collection[Rule]) -> dict[str, None]:
    return {name: None for rule in rules for name in rule.get("required", ())}


def key_order(applied: Applied) -> list[str]:
    """Declared properties as they stand in the document, then names that are only required, then forbidden ones."""
    rules = sorted(
        (rule for rule in applied if "properties" in rule),
        key=lambda rule: (*applied[rule], list(rule).index("properties")),
    )
    declared = [(name, sub) for rule in rules for name, sub in rule["properties"].items()]
    names = [name for name, sub in declared if sub is not NOTHING]
    return list(dict.fromkeys([*names, *required(sorted(applied, key=applied.__getitem__)), *(n for n, _ in declared)]))


def unconditional(rules: Rules) -> set[Rule]:
    """The rules that hold whichever alternatives are chosen."""
    found, pending = set(rules), list(rules)
    while pending:
        inner = [rule for rule in pending.pop().get("allOf", ()) if rule not in found]
        found.update(inner)
        pending += inner
    return found


def ordered_names(rules: Collection[Rule], always: Collection[Rule]) -> set[str]:
    """The properties that keep their declared order: those that are required, and not only by some condition."""
    declared = {name for rule in rules for name in rule.get("properties", ())}
    return {
        name
        for rule in rules
        if "unordered" not in rule
        for name in rule.get("required", ())
        if name in (declared if rule in always else rule.get("properties", ()))
    }


def patterns(rules: Collection[Rule]) -> list[Pattern]:
    return list({pattern: None for rule in rules for pattern in rule.get("patternProperties", ())})


def value_rules(rules: Collection[Rule], name: str | None, matched: Collection[Pattern] = ()) -> Rules:
    """For the value of `name`, or of an undeclared key that the `matched` patterns find."""
    found = []
    for rule in rules:
        own = [
            sub
            for pattern, sub in rule.get("patternProperties", {}).items()
            if (pattern in matched if name is None else found_in(pattern, name))
        ]
        if name in rule.get("properties", ()):
            own.insert(0, rule["properties"][name])
        found += own or [rule.get("additionalProperties", ANYTHING)]
    return together(found)


def unevaluated(applied: Applied, effort: Effort) -> Iterator[Rule]:
    """The `unevaluated` keywords as plain ones, now that it is known which subschemas apply."""
    for rule, place in applied.items():
        if "unevaluatedProperties" not in rule and "unevaluatedItems" not in rule:
            continue
        beneath = [other for other, its in applied.items() if its[: len(place)] == place]
        inner = [other for other in beneath if other is not rule]
        if "unevaluatedProperties" in rule and not (
            any("additionalProperties" in other for other in beneath)
            or any("unevaluatedProperties" in other for other in inner)
        ):
            yield Rule(
                rule.path,
                properties={name: ANYTHING for other in beneath for name in other.get("properties", ())},
                patternProperties=dict.fromkeys(patterns(beneath), ANYTHING),
                additionalProperties=rule["unevaluatedProperties"],
            )
        if "unevaluatedItems" in rule and not (
            any("items" in other for other in beneath) or any("unevaluatedItems" in other for other in inner)
        ):
            if any("contains" in other for other in beneath):
                effort.note("unevaluatedItems", rule.path, "it also applies to the items that meet 'contains'")
            yield Rule(rule.path, prefixItems=[ANYTHING] * prefix_length(beneath), items=rule["unevaluatedItems"])
