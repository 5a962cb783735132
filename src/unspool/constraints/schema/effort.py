"""The limits on compiling one schema, and the warnings that it gives."""

import time

from unspool.constraints.matcher import MAX_SHORTEST_BYTES
from unspool.errors import InputError, stop_if_abandoned

MAX_DEPTH = 64
MAX_DISTINCT = 128
MAX_STEPS = 200_000


class Effort:
    """Counts steps, not seconds, so that a schema is accepted or refused alike on every machine."""

    def __init__(self) -> None:
        self.steps = 0
        self.notes: dict[str, None] = {}
        self.too_long: str | None = None
        self.met_quote = False

    def spend(self, steps: int = 1) -> None:
        before, self.steps = self.steps, self.steps + steps
        if self.steps > MAX_STEPS:
            raise InputError(f"the schema is too complex: compiling it exceeds the limit of {MAX_STEPS:,} steps")
        if before >> 6 != self.steps >> 6:
            stop_if_abandoned()
            time.sleep(0)  # Hands the GIL to the decode loop, which would otherwise wait 5 ms for it at every call.

    def note(self, keyword: str, path: str, what: str) -> None:
        self.notes[f"{keyword!r} at {path}: {what}"] = None

    def note_too_long(self, path: str) -> None:
        self.too_long = f"the shortest value at {path} exceeds the limit of {MAX_SHORTEST_BYTES:,} bytes"
        self.notes[self.too_long + ", and is left out"] = None
