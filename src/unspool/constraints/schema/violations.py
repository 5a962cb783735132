"""The ways in which a value can break a rule, each as a rule that it can follow."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

from unspool.constraints.schema import merge
from unspool.constraints.schema.merge import Applied
from unspool.constraints.schema.rules import ANYTHING, NOTHING, QUOTE, Rule, kind_of

_MAX_PAIRED = 8
_OPPOSITES_FOR_STRINGS = {"pattern": "notPattern", "format": "notFormat"}
_OPPOSITES_FOR_NUMBERS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
    "multipleOf": "notMultipleOf",
}


def violations(rule: Rule, kind: str, applied: Applied, keyword: str, path: str) -> Iterator[Rule | None]:
    """Rules under which a value of `kind` breaks `rule`. None stands for ways that are left out, with a warning.

    Keywords that start with "not" are known only to the solver. `keyword` and `path` are what a warning names.
    """

    def way(**keywords: Any) -> Rule:
        return Rule(path, **keywords)

    def broken(sub: Rule) -> Rule:
        return sub.negation(keyword, path)

    if kind == "object":
        yield from (way(properties={name: NOTHING}) for name in rule.get("required", ()))
        known = merge.key_order(applied)
        for name in dict.fromkeys([*rule.get("properties", ()), *known]):
            for sub in merge.value_rules([rule], name):
                yield way(required=[name], properties={name: broken(sub)})
        about_others = rule.get("patternProperties") or rule.get("additionalProperties") or rule.get("propertyNames")
        is_open = merge.patterns(applied) or merge.value_rules(applied, None) != (NOTHING,)
        if (about_others and is_open) or rule.get("propertyNames") or rule.get("unevaluatedProperties"):
            yield None
    elif kind == "array":
        prefix = rule.get("prefixItems", [])
        for place, sub in enumerate(prefix):
            yield way(minItems=place + 1, prefixItems=[*[ANYTHING] * place, broken(sub)])
        if rule.get("items"):
            yield way(contains=broken(rule["items"]), containsFrom=len(prefix), askedBy=keyword)
        if "contains" in rule and rule.get("minContains", 1) > 0:
            yield way(items=broken(rule["contains"]))
        if rule.keys() & {"uniqueItems", "unevaluatedItems", "minContains", "maxContains"}:
            yield None
    elif kind == "string":
        yield from (way(**{opposite: rule[k]}) for k, opposite in _OPPOSITES_FOR_STRINGS.items() if k in rule)
        if QUOTE in rule:
            yield None
    else:
        yield from (way(**{opposite: rule[k]}) for k, opposite in _OPPOSITES_FOR_NUMBERS.items() if k in rule)
        if rule.forbids_fractions:
            yield way(notInteger=True)

    if kind in merge.SIZE_KEYWORDS:
        (least, most), (at_least, at_most) = merge.counts([rule], kind), merge.SIZE_KEYWORDS[kind]
        if least:
            yield way(**{at_most: least - 1})
        if most is not None:
            yield way(**{at_least: most + 1})
    if "enum" in rule:
        values = [value for value in rule["enum"].values() if kind_of(value) == kind]
        whole = kind in ("object", "array")
        yield way(allOf=[broken(Rule.of_constant(path, value)) for value in values]) if whole else way(notEnum=values)
    yield from map(broken, rule.get("allOf", ()))
    if "not" in rule:
        yield rule["not"]
    for name in "anyOf", "oneOf":
        if name in rule:
            yield way(allOf=[broken(sub) for sub in rule[name]])
    options = rule.get("oneOf", ())
    yield from (way(allOf=list(pair)) for pair in combinations(options[:_MAX_PAIRED], 2))
    if len(options) > _MAX_PAIRED:
        yield None
