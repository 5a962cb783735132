"""Finds each node's shortest value, and says why a schema has none."""

from collections.abc import Sequence
from itertools import islice

from unspool.constraints.matcher import MAX_SHORTEST_BYTES
from unspool.constraints.schema.effort import Effort
from unspool.constraints.schema.rules import NOTHING
from unspool.constraints.schema.shapes import Arrays, Objects, SchemaNode, enclose, shortest_of


def find_shortest(nodes: Sequence[SchemaNode], effort: Effort) -> None:
    """Repeats until nothing shrinks, as nodes may refer to each other. Shapes with no finite value then go."""
    for node in nodes:
        node.shortest = node.completion(b"")
    changed = True
    while changed:
        changed = False
        for node in nodes:
            best = shortest_of([node.shortest, *(_shortest(shape, node, effort) for shape in node.containers)])
            if best is not node.shortest:
                node.shortest, changed = best, True
    for node in nodes:
        if node.shortest is not None:
            node.containers = [shape for shape in node.containers if _shortest(shape, node, effort)]


def why_empty(node: SchemaNode, effort: Effort) -> str:
    """Names the innermost required part that allows nothing."""
    if effort.too_long:
        return effort.too_long
    passed = set()
    while node not in passed and len(node.containers) == 1:
        passed.add(node)
        shape = node.containers[0]
        needed = [f.node for f in shape.fields if f.required] if isinstance(shape, Objects) else shape.children
        node = next((child for child in needed if child.shortest is None and child.path != NOTHING.path), node)
    keywords = ", ".join({keyword: None for rule in node.rules for keyword in rule})
    place = "#" if node.path == NOTHING.path else f"{node.path} (keywords {keywords})"
    notes = "".join(f"; {note}" for note in islice(effort.notes, 3))
    return f"found no value that the schema allows at {place}{notes}"


def _shortest(shape: Arrays | Objects, node: SchemaNode, effort: Effort) -> bytes | None:
    members = shape.needed(0, ())
    effort.spend(1 + len(members or ()) // (1 if shape.unique else 8))
    if members is None:
        return None
    if len(text := enclose(shape, members)) > MAX_SHORTEST_BYTES:
        effort.note_too_long(node.path)
        return None
    return text
