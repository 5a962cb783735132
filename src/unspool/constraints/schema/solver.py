"""Works out a schema's combinations and negations, leaving plain shapes. It may narrow the language, never widen it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from unspool.constraints.matcher import MAX_SHORTEST_BYTES
from unspool.constraints.patterns.automaton import Automaton
from unspool.constraints.patterns.parse import conditions
from unspool.constraints.patterns.tree import IMPOSSIBLE, Condition
from unspool.constraints.schema import merge
from unspool.constraints.schema.effort import MAX_DISTINCT, Effort
from unspool.constraints.schema.formats import FORMATS
from unspool.constraints.schema.merge import Applied, Rules
from unspool.constraints.schema.numbers import Numbers
from unspool.constraints.schema.rules import ANYTHING, KINDS, NOTHING, QUOTE, Pattern, Rule, identity, kind_of
from unspool.constraints.schema.shapes import Arrays, Field, Objects, SchemaNode, Style, reachable
from unspool.constraints.schema.shortest import find_shortest, why_empty
from unspool.constraints.schema.strings import Strings, to_text
from unspool.constraints.schema.validator import fault
from unspool.constraints.schema.violations import violations
from unspool.errors import InputError

_MAX_PRODUCT = 64
"""Shapes kept for one value, beyond the alternatives that the schema lists itself."""
_MAX_VIOLATIONS = 12
"""Shapes kept for one alternative that must also break some rules."""
_MAX_DETOURS = 300
_MAX_KEY_KINDS = 64
_MAX_LOOKAHEAD = 6
_MAX_RESPELT_NUMBERS = 200
_AFTER_ALL = (1 << 30,)
_FINITE: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_COMBINING = {"allOf", "anyOf", "oneOf", "not", "unevaluatedProperties", "unevaluatedItems"}
_PARTLY_OFFERED = "only some ways to meet it are offered"
_STRING = Rule("#", type=["string"])

_Placed: TypeAlias = tuple[Rule, tuple[int, ...]]


class _Deferred(NamedTuple):
    """A `not`, a `contains`, or an option of a `oneOf` that must fail. It is settled once all else is known."""

    owner: Rule
    keyword: str
    subschema: Rule


class _Alternative(NamedTuple):
    applied: Applied
    todo: tuple[_Placed, ...]
    choices: tuple[tuple[Rule, str, tuple[int, ...]], ...] = ()
    """Each `anyOf` and `oneOf` that is yet to be decided."""
    late: tuple[_Deferred, ...] = ()


class Solver:
    def __init__(self, style: Style, effort: Effort) -> None:
        self._style = style
        self._effort = effort
        self._nodes: dict[Rules, SchemaNode] = {}
        self._expanded: set[SchemaNode] = set()
        self._expanding: list[SchemaNode] = []
        self._conceivable: dict[Rules, bool] = {}
        self._automata: dict[tuple[Condition, ...], Automaton] = {}
        self._key_rules: dict[Pattern | frozenset[str], Rule] = {}
        """Rules are compared by identity, so equal ones are shared, and with them their nodes."""

    def solve(self, rule: Rule) -> SchemaNode:
        root = self._node(merge.together([rule]))
        nodes = []
        for node in reachable(root):
            self._expand(node)
            nodes.append(node)
        find_shortest(nodes[::-1], self._effort)
        if root.shortest is None:
            raise InputError(why_empty(root, self._effort))
        return root

    def _node(self, rules: Rules) -> SchemaNode:
        if rules not in self._nodes:
            self._effort.spend(3)
            self._nodes[rules] = SchemaNode(rules)
        return self._nodes[rules]

    def _expand(self, node: SchemaNode) -> None:
        if node in self._expanded:
            return
        self._expanded.add(node)
        rules = node.rules
        self._expanding.append(node)
        listed: dict[Any, Any] = {}
        for kind in KINDS:
            if not all(rule.allows(kind) for rule in rules):
                continue
            if kind in _FINITE:
                listed.update(Rule.enum("", _FINITE[kind])["enum"])
                continue
            start = _Alternative({}, tuple((rule, (place,)) for place, rule in enumerate(rules)))
            for applied in self._alternatives(kind, start, node.path):
                if (values := _listed(applied, kind)) is not None:
                    listed.update(values)
                else:
                    self._add(node, kind, applied)
        constants = []
        for value in listed.values():
            if not self._valid(rules, value):
                continue
            if isinstance(value, dict | list):
                self._add(node, kind_of(value), {Rule.of_constant(node.path, value): ()})
            else:
                constants.append((to_text(value), identity(value)))
        node.constants = dict(sorted(constants, key=lambda constant: len(constant[0])))
        node.scalars += self._respelt(rules, [value for _, value in constants])
        self._expanding.pop()

    def _respelt(self, rules: Rules, values: list[Any]) -> list[Numbers]:
        """Allow every spelling of an enum's numbers. Given only "1" and "1.5", a model that wants 1.0 gets 1.5."""
        numbers = [value for value in values if type(value) in (int, float)]
        if len(numbers) > _MAX_RESPELT_NUMBERS or not any(isinstance(number, float) for number in numbers):
            return []
        whole = any(rule.forbids_fractions for rule in merge.unconditional(rules))
        self._effort.spend(len(numbers))
        return [] if whole else [Numbers((number, False), (number, False)) for number in numbers]

    def _valid(self, rules: Rules, value: Any) -> bool:
        self._effort.spend(1 + len(rules))
        return all(fault(rule, value) is None for rule in rules)

    def _alternatives(self, kind: str, start: _Alternative, path: str) -> Iterator[Applied]:
        offered: dict[tuple[Rule, str], int] = {}
        for count, branch in enumerate(self._choose(kind, start, offered)):
            if count >= _MAX_PRODUCT + sum(offered.values()):
                self._effort.note("anyOf", path, f"only the first {count} combinations of its alternatives are offered")
                return
            yield from self._settle(kind, branch)

    def _choose(
        self, kind: str, start: _Alternative, offered: dict[tuple[Rule, str], int], *, loosely: bool = False
    ) -> Iterator[_Alternative]:
        """Every way through anyOf and oneOf that is not plainly contradictory. `loosely` reads oneOf as anyOf."""
        pending = [start]
        while pending:
            if (branch := self._absorb(kind, pending.pop())) is None:
                continue
            if _listed(branch.applied, kind) is not None:
                yield _Alternative(branch.applied, ())  # Each listed value is validated as a whole.
            elif not self._consistent(kind, branch.applied):
                continue
            elif not branch.choices:
                yield branch
            else:
                rule, keyword, place = branch.choices[0]
                options = rule[keyword]
                offered[rule, keyword] = len(options)
                for number, option in reversed(list(enumerate(options))):
                    late = branch.late
                    if keyword == "oneOf" and not loosely:
                        self._effort.spend(len(options) // 8)
                        late += tuple(_Deferred(rule, keyword, other) for n, other in enumerate(options) if n != number)
                    todo = ((option, (*place, number)),)
                    pending.append(_Alternative(branch.applied, todo, branch.choices[1:], late))

    def _absorb(self, kind: str, branch: _Alternative) -> _Alternative | None:
        """Take in the rules that hold in any case, and queue those that offer a choice."""
        applied, todo, choices, late = dict(branch.applied), list(branch.todo[::-1]), branch.choices, branch.late
        while todo:
            rule, place = todo.pop()
            self._effort.spend()
            if rule in applied:
                continue
            if not rule.allows(kind):
                return None
            applied[rule] = place
            for number, (keyword, value) in enumerate(rule.items()):
                if keyword == "allOf":
                    todo += [(sub, (*place, number, n)) for n, sub in enumerate(value)][::-1]
                elif keyword in ("anyOf", "oneOf"):
                    choices += ((rule, keyword, (*place, number)),)
                elif keyword == "not" or (keyword == "contains" and kind == "array"):
                    late += (_Deferred(rule, keyword, value),)
        if any(each.keyword != "contains" and each.subschema.bare in applied for each in late):
            return None
        return _Alternative(applied, (), choices, late)

    def _settle(self, kind: str, start: _Alternative) -> Iterator[Applied]:
        """Resolve each `not` and `contains` into plain rules, and yield each alternative that results."""
        pending, found, detours = [start], 0, 0
        while pending:
            branch = pending.pop()
            # A rule that cannot hold anyway needs no breaking.
            late = branch.late
            while late and late[0].keyword != "contains":
                if self._might_hold(kind, branch.applied, late[0].subschema):
                    break
                late = late[1:]
            if not late:
                found += 1
                yield branch.applied
            if found >= _MAX_VIOLATIONS or (detours := detours + 1) > _MAX_DETOURS:
                if pending or late:
                    rule, keyword, _ = start.late[0]
                    self._effort.note(rule.asked_by or keyword, rule.path, _PARTLY_OFFERED)
                return
            if late:
                after = []
                for way in self._ways(kind, branch.applied, *late[0]):
                    taken = _Alternative(branch.applied, ((way, _AFTER_ALL),), (), late[1:])
                    after += [b for b in islice(self._choose(kind, taken, {}), _MAX_PRODUCT) if self._fillable(b, way)]
                pending += after[::-1]

    def _ways(self, kind: str, applied: Applied, rule: Rule, keyword: str, subschema: Rule) -> Iterator[Rule]:
        """Plain rules, any one of which settles a deferred keyword."""
        if keyword == "contains":
            yield from self._placements(applied, rule)
            return
        name = rule.asked_by or keyword
        for way in violations(subschema.bare, kind, applied, name, rule.path):
            if way is None:
                self._effort.note(name, rule.path, _PARTLY_OFFERED)
            else:
                yield way

    def _placements(self, applied: Applied, rule: Rule) -> Iterator[Rule]:
        """A `contains` as rules for the first items of the array."""
        sub, least, most = rule["contains"], rule.get("minContains", 1), rule.get("maxContains")
        if least == 0 and most is None:
            yield ANYTHING
            return
        if least > MAX_SHORTEST_BYTES // 10:
            raise rule.refusal("minContains", f"it exceeds the limit of {MAX_SHORTEST_BYTES // 10:,}")
        asker = rule.get("askedBy", "contains")
        self._effort.note(asker, rule.path, "the array items that meet it stand together, near the start")
        filler = ANYTHING if most is None else sub.negation("maxContains", rule.path)
        first = rule.get("containsFrom", 0)
        for count in range(least, least + 1 if most is None else min(most, least + 2) + 1):
            for place in range(first, max(first, merge.prefix_length(applied)) + 3 if count else 1):
                items = [filler] * place + [sub] * count
                yield Rule(rule.path, prefixItems=items, items=filler, minItems=len(items))

    def _fillable(self, branch: _Alternative, way: Rule) -> bool:
        """Whether each property that `way` requires has a possible value. Other ways would only use up the quota."""
        for name in way.get("required", ()):
            node = self._node(merge.value_rules(branch.applied, name))
            if len(self._expanding) < _MAX_LOOKAHEAD:
                self._expand(node)
            settled = node in self._expanded and node not in self._expanding
            if settled and not (node.constants or node.scalars or node.containers):
                return False
        return True

    # The next three return True when they cannot tell. After a wrong False, a negated rule would go unenforced.

    def _might_hold(self, kind: str, applied: Applied, *more: Rule) -> bool:
        for branch in self._choose(kind, _Alternative(applied, tuple((rule, ()) for rule in more)), {}, loosely=True):
            values = _listed(branch.applied, kind)
            own = () if values is None else _own_keywords(branch.applied)
            if values is None or any(self._valid(own, value) for value in values.values()):
                return True
        return False

    def _consistent(self, kind: str, applied: Applied) -> bool:
        if kind == "number":
            return merge.numbers(applied) is not None
        least, most = merge.counts(applied, kind)
        names = merge.required(applied) if kind == "object" else {}
        self._effort.spend(len(names) * len(applied) // 8)
        if most is not None and max(least, len(names)) > most:
            return False
        places = range(min(least, merge.prefix_length(applied) + 1) if kind == "array" else 0)
        return all(self._could_exist(merge.value_rules(applied, name)) for name in names) and all(
            self._could_exist(merge.item_rules(applied, place)) for place in places
        )

    def _could_exist(self, rules: Rules) -> bool:
        if rules == (NOTHING,) or len(rules) < 2:
            return rules != (NOTHING,)
        if rules not in self._conceivable:
            self._conceivable[rules] = True
            if len(self._expanding) < 2 * _MAX_LOOKAHEAD:
                self._expanding.append(SchemaNode(rules))
                kinds = [kind for kind in KINDS if all(rule.allows(kind) for rule in rules)]
                self._conceivable[rules] = any(
                    any(self._valid(rules, value) for value in _FINITE[kind])
                    if kind in _FINITE
                    else self._might_hold(kind, {}, *rules)
                    for kind in kinds
                )
                self._expanding.pop()
        return self._conceivable[rules]

    def _add(self, node: SchemaNode, kind: str, applied: Applied) -> None:
        """Add the shape for one alternative of the node's rules."""
        self._effort.spend(3)
        rules = [*applied, *merge.unevaluated(applied, self._effort)]
        if kind == "object":
            node.containers.append(self._objects(applied, rules, merge.unconditional(node.rules), node.path))
        elif kind == "array":
            length = merge.prefix_length(rules)
            *prefix, rest = (self._node(merge.item_rules(rules, place)) for place in range(length + 1))
            unique = any("uniqueItems" in rule for rule in rules)
            if unique:
                _check_distinct(rules, "minItems", 0)
            node.containers.append(Arrays(self._style, prefix, rest, *merge.counts(rules, "array"), unique))
        else:
            shape = self._strings(rules) if kind == "string" else merge.numbers(rules)
            if shape and shape not in node.scalars:
                self._effort.spend(5)
                if shape.completion(b"", ()) is not None:
                    node.scalars.append(shape)

    def _strings(self, rules: list[Rule]) -> Strings | None:
        found: list[Condition] = []
        for rule in rules:
            if "pattern" in rule:
                found += conditions(*rule["pattern"])
            if "format" in rule:
                found += conditions(FORMATS[rule["format"]].narrow, whole=True)
            if "notFormat" in rule:
                found.append((conditions(FORMATS[rule["notFormat"]].wide, whole=True, wide=True)[0][0], False))
            if "notPattern" in rule:
                try:
                    (main, _), *ahead = conditions(*rule["notPattern"], wide=True)
                except InputError as error:
                    raise rule.refusal("pattern", error) from None
                # Failing any one part will do; the look-aheads are the part that says most.
                found.append((ahead[0][0], not ahead[0][1]) if ahead else (main, False))
                if ahead:
                    self._effort.note("pattern", rule.path, "only some texts that fail it are offered")
        parts = tuple(dict.fromkeys(found))
        if parts not in self._automata:
            self._effort.spend(30 * len(parts))
            self._automata[parts] = Automaton(parts)
        least, most = merge.counts(rules, "string")
        shortest = max([least, *(part.shortest for part, wanted in parts if wanted)])
        if shortest > MAX_SHORTEST_BYTES and shortest != IMPOSSIBLE:
            self._effort.note_too_long(rules[0].path)
            return None
        excluded = frozenset(value for rule in rules for value in rule.get("notEnum", ()))
        source = next((rule[QUOTE] for rule in rules if QUOTE in rule), None)
        return Strings(least, most, parts, excluded, source, self._automata[parts])

    def _objects(self, applied: Applied, rules: list[Rule], always: set[Rule], path: str) -> Objects:
        ordered = merge.ordered_names(rules, always)
        names, needed = merge.key_order(applied), merge.required(rules)
        _check_distinct(rules, "minProperties", len(needed))
        naming = merge.together(rule["propertyNames"] for rule in rules if "propertyNames" in rule)
        self._effort.spend(len(names) * (1 + len(rules) // 4))
        fields = []
        for name in names:
            own = merge.value_rules(rules, name) if not naming or self._valid(naming, name) else (NOTHING,)
            if own != (NOTHING,) or name in needed:
                fields.append(Field(name, self._node(own), name in needed, name in ordered))
        others = []
        for matched, key_rules in self._key_kinds(merge.patterns(rules), naming, path):
            if (own := merge.value_rules(rules, None, matched)) != (NOTHING,):
                if names:
                    key_rules += (self._key_rules.setdefault(frozenset(names), Rule.enum(path, names).negation()),)
                others.append((self._node(key_rules), self._node(own)))
        return Objects(self._style, fields, others, *merge.counts(rules, "object"))

    def _key_kinds(self, patterns: list[Pattern], naming: Rules, path: str) -> list[tuple[list[Pattern], Rules]]:
        """Split the undeclared keys by which patterns find them."""
        kinds: list[tuple[list[Pattern], Rules]] = [([], (_STRING, *naming))]
        for pattern in patterns:
            found = self._key_rules.setdefault(pattern, Rule(path, pattern=pattern))
            split = []
            for matched, rules in kinds:
                inside, outside = (*rules, found), (*rules, found.negation("patternProperties"))
                can_match = self._has_text(inside)
                if can_match:
                    split.append(([*matched, pattern], inside))
                if not can_match or self._has_text(outside):
                    split.append((matched, outside))
            if len(kinds := sorted(split, key=lambda kind: len(kind[0]))) > _MAX_KEY_KINDS:
                self._effort.note("patternProperties", path, "keys that match many patterns at once are left out")
                del kinds[_MAX_KEY_KINDS:]
        return kinds

    def _has_text(self, rules: Rules) -> bool:
        self._expand(node := self._node(rules))
        return bool(node.constants or node.scalars)


def _check_distinct(rules: list[Rule], keyword: str, given: int) -> None:
    for rule in rules:
        if rule.get(keyword, 0) - given > MAX_DISTINCT:
            raise rule.refusal(keyword, f"it exceeds the limit of {MAX_DISTINCT} members that must all differ")


def _listed(applied: Applied, kind: str) -> dict[Any, Any] | None:
    """The values of this kind in the shortest enum that applies, if there is one."""
    shortest = min((rule["enum"] for rule in applied if "enum" in rule), key=len, default=None)
    return None if shortest is None else {name: value for name, value in shortest.items() if kind_of(value) == kind}


def _own_keywords(applied: Applied) -> Rules:
    """The rules without their combinations. With them, a `not` that is yet to be enforced would look satisfied."""
    return tuple(Rule(rule.path, **{k: v for k, v in rule.items() if k not in _COMBINING}) for rule in applied)
