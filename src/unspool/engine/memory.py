"""How long an output the cache can hold, for a request that runs alone."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial

from unspool.backends.protocol import Backend
from unspool.errors import InputError
from unspool.strategies.plan import Plan


@dataclass(frozen=True)
class Memory:
    cache_bytes: int
    draft_backend: Backend | None

    def longest_output(self, plan: Plan, most: int) -> int:
        """At most `most` tokens. A request is refused if even the shortest output that it allows does not fit."""
        if self._needed(plan, most) <= self.cache_bytes:
            return most
        self.check(plan, min(most, max(1, plan.options.min_tokens, len(plan.prefixes[0]))))
        return bisect_right(range(1, most), self.cache_bytes, key=partial(self._needed, plan))

    def check(self, plan: Plan, output_length: int) -> None:
        if (needed := self._needed(plan, output_length)) > self.cache_bytes:
            raise InputError(
                f"the request needs {needed} bytes of cache ({plan.width * len(plan.branches)} sequences of "
                f"{len(plan.branch.prompt) + output_length} tokens), but cache_bytes is {self.cache_bytes}; "
                "raise it, or shorten the prompt, or lower n, beams or particles"
            )

    def _needed(self, plan: Plan, output_length: int) -> int:
        needed = plan.bytes_needed(output_length)
        if self.draft_backend is not None and plan.speculates:
            needed += plan.width * self.draft_backend.bytes_needed(len(plan.branch.prompt) + output_length)
        return needed
