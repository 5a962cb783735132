"""Writes shapes as a grammar for llguidance, with one lexeme for each JSON token."""

import json
from collections.abc import Sequence

from llguidance import LLMatcher

from unspool.constraints.patterns import characters, tree
from unspool.constraints.patterns.widening import for_lexer
from unspool.constraints.schema.effort import Effort
from unspool.constraints.schema.scalars import Numbers, Strings, to_text
from unspool.constraints.schema.shapes import Arrays, Node, Objects

_CHARACTER = tree.in_json(characters.EVERY)
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_MAX_EXACT = 10**15
"""llguidance reads bounds as floats."""
_MAX_COUNTED = 100_000


def write_lark(root: Node, whitespace: int, effort: Effort, *, simple: bool = False) -> str:
    """The grammar may allow more than the shapes do, such as a repeated key; the cursor sees to the rest."""
    return _Writer(whitespace, effort, simple).write(root)


class _Writer:
    def __init__(self, whitespace: int, effort: Effort, simple: bool) -> None:
        self._effort = Effort() if simple else effort
        self._simple = simple
        gap = rf"[ \t\n\r]{{0,{whitespace}}}" if whitespace else ""
        after = gap or " "
        # With this option the numbers' sub-grammars share the lexer of the rest.
        self._lines = ['%llguidance {"ignore_once": true}', f"COMMA: /{gap},{after}/", f"COLON: /{gap}:{after}/"]
        self._edges = {mark: f"/\\{mark}{gap}/" for mark in "[{"} | {mark: f"/{gap}\\{mark}/" for mark in "]}"}
        self._names: dict[str, str] = {}
        self._nodes: dict[Node, str] = {}
        self._pending: list[Node] = []
        self._numbers: dict[Numbers, str] = {}

    def write(self, root: Node) -> str:
        self._lines.append(f"start: {self._node(root)}")
        while self._pending:
            node = self._pending.pop()
            options = [self._scalar(shape) for shape in node.scalars]
            if node.constants:
                options.append(self._define("T", " | ".join(map(_literal, node.constants))))
            options += [self._array(s) if isinstance(s, Arrays) else self._object(s) for s in node.containers]
            self._lines.append(f"{self._nodes[node]}: {' | '.join(dict.fromkeys(options))}")
        return "\n".join(self._lines) + "\n"

    def _node(self, node: Node) -> str:
        if node not in self._nodes:
            self._nodes[node] = f"n{len(self._nodes)}"
            self._pending.append(node)
        return self._nodes[node]

    def _define(self, letter: str, body: str) -> str:
        """A capital letter makes a terminal. Equal bodies share a name, which keeps the parser's rows short."""
        if (key := letter + body) not in self._names:
            self._effort.spend()
            self._names[key] = f"{letter}{len(self._names)}"
            self._lines.append(f"{self._names[key]}: {body}")
        return self._names[key]

    def _scalar(self, shape: Strings | Numbers) -> str:
        if isinstance(shape, Numbers):
            if shape not in self._numbers:
                self._numbers[shape] = self._number(shape)
            return self._numbers[shape]
        # Several conditions that may match anywhere are too much for the lexer, so the cursor takes the rest.
        conditions = sorted(for_lexer(shape.conditions), key=lambda condition: not condition[1])
        floating = [part for part, _ in conditions if _floats(part)]
        kept = [(part, wanted) for part, wanted in conditions if part not in floating[1:]]
        if self._simple:
            kept = [condition for condition in kept[:1] if condition[1]]
        parts = [f"{'' if wanted else '~'}/{tree.write(part, tree.in_json)}/" for part, wanted in kept]
        most = "" if shape.most is None or shape.most > _MAX_COUNTED else shape.most
        if not any(wanted for _, wanted in kept) or ((shape.least or most != "") and not self._simple):
            parts.insert(0, f"/{_CHARACTER}{{{shape.least},{most}}}/")
        body = f'"\\"" ({" & ".join(parts)}) "\\""'
        if shape.excluded and not (self._simple and kept):
            body = f"({body}) & ~({' | '.join(_literal(to_text(word)) for word in sorted(shape.excluded))})"
        return self._define("T", body)

    def _number(self, shape: Numbers) -> str:
        schema: dict[str, object] = {"type": "integer" if shape.integer else "number"}
        for bound, name in (shape.low, "Minimum"), (shape.high, "Maximum"):
            if bound and abs(bound[0]) < _MAX_EXACT:
                schema["exclusive" + name if bound[1] else name.lower()] = bound[0]
        attempts = [schema | {"multipleOf": float(shape.step)}, schema] if shape.step else [schema]
        for attempt in attempts:
            body = "%json " + json.dumps(attempt | {"x-guidance": {"whitespace_flexible": False}})
            self._effort.spend(20)
            if len(attempt) > 1 and not LLMatcher.validate_grammar(f"start: {body}"):
                return self._define("r", body)
        fraction = "" if shape.integer else r"(?:\.[0-9]+)?" + "(?:[eE][+-]?[0-9]{1,3})?" * shape.unbounded
        return self._define("T", f"/{_INTEGER}{fraction}/")

    def _array(self, shape: Arrays) -> str:
        items: list[str] = []
        while len(items) <= len(shape.prefix) and (node := shape.item(len(items))):
            items.append(self._node(node))
        rest = ""
        if len(items) > len(shape.prefix):
            rest = _repeated(
                items[-1], shape.least - len(items), None if shape.most is None else shape.most - len(items)
            )
        for place in range(len(items) - 1, 0, -1):
            rest = self._define("r", f"COMMA {items[place]} {rest}") + "?" * (place >= shape.least)
        return self._enclosed("[]", f"{items[0]} {rest}" if items else None, shape.least == 0)

    def _object(self, shape: Objects) -> str:
        """One rule for each field and each count of members that matters, built from the last field back."""
        fields = [(key, field) for key, field in zip(shape.keys, shape.fields, strict=True) if field.node.shortest]
        pairs = [
            f"{self._node(key)} COLON {self._node(value)}"
            for key, value in shape.others
            if key.shortest and value.shortest
        ]
        other = self._define("r", " | ".join(pairs)) if pairs else None
        least, most = shape.least, shape.most
        if most is not None and other is None and most >= len(fields):
            most = None
        top = min(len(fields), max(1, least if most is None else most))
        self._effort.spend(len(fields) * top // 4)
        # The rest of the object after `count` members: None if there is no way on, and "" if it ends here.
        rests: list[str | None] = []
        for count in range(top + 1):
            room = None if most is None else most - count
            if other is None or room == 0:
                rests.append("" if count >= max(least, 1) else None)
            elif count == 0:
                rests.append(f"{other} {_repeated(other, least - 1, None if room is None else room - 1)}")
            else:
                rests.append(_repeated(other, least - count, room))
        for key, field in reversed(fields):
            member = self._define("r", f"{_literal(key)} COLON {self._node(field.node)}")
            rests = [self._field(member, field.required, count, most, rests) for count in range(top + 1)]
        return self._enclosed("{}", rests[0], least == 0 and not any(field.required for _, field in fields))

    def _field(
        self, member: str, required: bool, count: int, most: int | None, rests: Sequence[str | None]
    ) -> str | None:
        after = None if count == most else rests[min(count + 1, len(rests) - 1)]
        options = [] if after is None else [f"{'COMMA ' * bool(count)}{member} {after}"]
        if (skipped := None if required else rests[count]) is None or not options:
            return self._define("r", options[0]) if options else skipped
        return self._define("r", f"{options[0]} | {skipped}" if skipped else f"({options[0]})?")

    def _enclosed(self, marks: str, members: str | None, may_be_empty: bool) -> str:
        opener, closer = self._edges[marks[0]], self._edges[marks[1]]
        options = [f"{opener} {members} {closer}"] if members else []
        return self._define("r", " | ".join(options + [f"{opener} /\\{marks[1]}/"] * may_be_empty))


def _floats(expression: tree.Expression) -> bool:
    while isinstance(expression, tree.Chain) and expression.items:
        expression = expression.items[0]
    return expression is tree.ANY_TEXT


def _repeated(item: str, least: int, most: int | None) -> str:
    if most == 0:
        return ""
    return f"(COMMA {item}){{{max(least, 0)},{'' if most is None or most > _MAX_COUNTED else most}}}"


def _literal(text: bytes) -> str:
    return json.dumps(text.decode(), ensure_ascii=False)
