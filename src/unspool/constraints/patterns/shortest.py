"""The shortest texts of a grammar's parts."""

import heapq
from collections import defaultdict
from functools import lru_cache

from unspool.constraints.matcher import MAX_SHORTEST_BYTES
from unspool.constraints.patterns.automaton import by_preference
from unspool.constraints.patterns.characters import Ranges
from unspool.constraints.patterns.tree import Chain, Chars, Either, Expression, parts_of

_LONGEST_TAIL = 200


def shortest_texts(root: Expression) -> dict[Expression, str]:
    """The shortest text of each part that has one within the limit. Parts are settled shortest first (Knuth, 1977)."""
    parts = list(parts_of(root))
    places = {part: place for place, part in enumerate(parts)}
    unsettled = {part: len(part.items) for part in parts}
    users: dict[Expression, list[Expression]] = defaultdict(list)
    texts: dict[Expression, str] = {}
    queue: list[tuple[int, int, int, str]] = []

    def offer(part: Expression, text: str | None, rank: int = 0) -> None:
        if text is not None:
            heapq.heappush(queue, (len(text), places[part], rank, text))

    for part in parts:
        for item in part.items:
            users[item].append(part)
        if isinstance(part, Chars):
            offer(part, _plainest(part.ranges))
        elif part.low == 0 or (isinstance(part, Chain) and not part.items):
            offer(part, "")
    while queue:
        _, place, _, text = heapq.heappop(queue)
        if parts[place] in texts:
            continue
        texts[parts[place]] = text
        for user in users[parts[place]]:
            unsettled[user] -= 1
            if isinstance(user, Either):
                offer(user, text, rank=place)
            elif not unsettled[user] and user.low * sum(len(texts[item]) for item in user.items) <= MAX_SHORTEST_BYTES:
                offer(user, "".join(texts[item] for item in user.items) * user.low)
    return texts


def shortest_tails(texts: dict[Expression, str]) -> list[str]:
    """The shortest ways to finish the grammar's sequences from some place within, shortest first."""
    tails: dict[str, None] = {}
    for part in texts:
        if not isinstance(part, Chain) or all(isinstance(item, Chars) for item in part.items):
            continue
        tail = ""
        for item in reversed(part.items):
            if len(tail := texts[item] + tail) > _LONGEST_TAIL:
                break
            tails[tail] = None
    return sorted(filter(None, tails), key=len)


@lru_cache(maxsize=1024)
def _plainest(ranges: Ranges) -> str | None:
    return next(by_preference(ranges), None)
