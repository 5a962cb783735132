"""Drafts from a second, smaller model."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from weakref import WeakSet

from unspool.backends.protocol import NOT_FINITE, Array, Backend, Feed
from unspool.constraints.guide import Guide
from unspool.options import MAX_DRAFT
from unspool.strategies.hypothesis import Hypothesis
from unspool.strategies.sequence import Sequence


class DraftModel:
    def __init__(self, backend: Backend, fits: Callable[[int], bool]) -> None:
        """`fits` says whether the cache has room for so many more bytes."""
        self.backend = backend
        self._fits = fits
        self.seconds_a_call = 0.0
        """What one more drafted token takes, with the work around the call."""
        self._failed: WeakSet[Hypothesis] = WeakSet()

    def serves(self, hypothesis: Hypothesis) -> bool:
        plan, room = hypothesis.plan, self.backend.context_length
        fits = room is None or len(plan.branch.prompt) + min(plan.budget, len(hypothesis.output) + MAX_DRAFT) <= room
        return fits and plan.branch.context is None and hypothesis not in self._failed

    def propose(self, lengths: Mapping[Hypothesis, int]) -> dict[Hypothesis, list[int]]:
        """Draft up to so many tokens for each hypothesis. They share one batched call for each token."""
        proposals: dict[Hypothesis, list[int]] = {hypothesis: [] for hypothesis in lengths}
        try:
            self._extend(proposals, lengths)
        except Exception:  # Drafts are only a help: these requests go on without.
            for hypothesis in lengths:
                self._failed.add(hypothesis)
                hypothesis.release_draft_sequence()
            return {}
        return proposals

    def _extend(self, proposals: dict[Hypothesis, list[int]], lengths: Mapping[Hypothesis, int]) -> None:
        started = time.perf_counter()
        sequences = {hypothesis: self._catch_up(hypothesis) for hypothesis in lengths}
        guides = {hypothesis: hypothesis.rules.guide and hypothesis.rules.guide.copy() for hypothesis in lengths}
        while sequences:
            feeds = [self._feed(sequence, guides[hypothesis]) for hypothesis, sequence in sequences.items()]
            if not self._fits(sum(map(self.backend.bytes_to_feed, feeds))):
                return
            outputs = self.backend.forward(feeds)
            for (hypothesis, sequence), feed, logits in zip(list(sequences.items()), feeds, outputs, strict=True):
                proposal, guide = proposals[hypothesis], guides[hypothesis]
                before = len(proposal)
                if feed.rows:  # Otherwise it is still reading a long prompt, a chunk a step.
                    sequence.receive(feed, logits)
                    step, row = sequence.rows.popitem()
                    token = self._draw(hypothesis, guide, row.logits, step)
                    if token == NOT_FINITE:
                        self._failed.add(hypothesis)
                    proposal += islice(_with_forced_tokens(token, guide), lengths[hypothesis] - before)
                sequence.draft(proposal[before:])
                step = len(hypothesis.output) + len(proposal)
                sequence.want(step, step + 1)
                if len(proposal) in (before, lengths[hypothesis]):
                    del sequences[hypothesis]
            ended = time.perf_counter()
            if all(len(feed.tokens) <= 2 for feed in feeds):
                # The estimate rises slowly, since after one stall no drafts would run that could correct it.
                self.seconds_a_call = min(ended - started, 1.25 * self.seconds_a_call or math.inf)
            started = ended

    def _feed(self, sequence: Sequence, guide: Guide | None) -> Feed:
        return sequence.feed(self.backend.step_tokens)

    def _catch_up(self, hypothesis: Hypothesis) -> Sequence:
        if hypothesis.draft_sequence is None:
            hypothesis.draft_sequence = Sequence(self.backend, hypothesis.plan.branch.for_drafts)
            hypothesis.draft_sequence.state = self.backend.open(None)
        sequence, step = hypothesis.draft_sequence, len(hypothesis.output)
        for token in hypothesis.output[len(sequence.tokens) - sequence.drafts - sequence.base :]:
            sequence.append(token)
        sequence.drop_drafts()
        sequence.rewind_to_row(step)
        return sequence

    def _draw(self, hypothesis: Hypothesis, guide: Guide | None, logits: Array, step: int) -> int:
        """Draw with the target's own noise, so that two models that agree pick the same token even when sampling."""
        plan, ops = hypothesis.plan, self.backend.row_ops
        logits = logits[: plan.backend.vocab_size]
        if guide is not None:
            logits = ops.adopt(logits, logits)
            ops.keep(logits, guide.allowed().bits)
        return ops.draw(logits, plan.sampling, plan.key(hypothesis.index, step))


def _with_forced_tokens(token: int, guide: Guide | None) -> Iterator[int]:
    """A drawn token and those that the guide then forces, for as long as it accepts them. Below 0 there is none."""
    while token >= 0 and (guide is None or guide.try_advance(token)):
        yield token
        token = int(next(iter(guide.forced()), -1)) if guide else -1
