"""The shortest texts of a grammar's parts."""

import heapq
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from unspool.constraints.matcher import MAX_SHORTEST_BYTES
from unspool.constraints.patterns.automaton import by_preference
from unspool.constraints.patterns.characters import Ranges
from unspool.constraints.patterns.gbnf import Part

_LONGEST_TAIL = 200


class Endings(NamedTuple):
    """What helps a search to the end of a sentence."""

    sentence: str | None = None
    """The shortest."""
    tails: Sequence[str] = ()
    """The shortest ways to finish the grammar's sequences from some place within, shortest first."""


def endings_of(root: Part, texts: dict[Part, str]) -> Endings:
    tails: dict[str, None] = {}
    for part in texts:
        is_literal = all(item.kind == "chars" for item in part.items)
        tail = ""
        for item in reversed(part.items) if part.kind == "chain" and not is_literal else ():
            if len(tail := texts[item] + tail) > _LONGEST_TAIL:
                break
            tails[tail] = None
    return Endings(texts[root], sorted(filter(None, tails), key=len))


def users_of(root: Part) -> dict[Part, list[Part]]:
    """Every part within `root`, with those that have it as an item."""
    parts = [root]
    users: dict[Part, list[Part]] = {root: []}
    for part in parts:
        for item in part.items:
            if item not in users:
                parts.append(item)
            users.setdefault(item, []).append(part)
    return users


def shortest_texts(root: Part) -> dict[Part, str]:
    """The shortest text of each part that has one within the limit. Parts are settled shortest first (Knuth, 1977)."""
    users = users_of(root)
    parts = list(users)
    texts: dict[Part, str] = {}
    unsettled = {part: len(part.items) for part in parts}
    places = {part: place for place, part in enumerate(parts)}
    queue: list[tuple[int, int, int, str]] = []

    def offer(part: Part, text: str | None, rank: int = 0) -> None:
        if text is not None:
            heapq.heappush(queue, (len(text), places[part], rank, text))

    for part in parts:
        if part.kind == "chars":
            offer(part, _plainest(part.ranges))
        elif part.low == 0 or (part.kind == "chain" and not part.items):
            offer(part, "")
    while queue:
        _, place, _, text = heapq.heappop(queue)
        if parts[place] in texts:
            continue
        texts[parts[place]] = text
        for user in users[parts[place]]:
            unsettled[user] -= 1
            if user.kind == "either":
                offer(user, text, rank=place)
            elif not unsettled[user] and user.low * sum(len(texts[item]) for item in user.items) <= MAX_SHORTEST_BYTES:
                offer(user, "".join(texts[item] for item in user.items) * user.low)
    return texts


@lru_cache(maxsize=1024)
def _plainest(ranges: Ranges) -> str | None:
    return next(by_preference(ranges), None)
