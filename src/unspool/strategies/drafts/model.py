"""Drafts from a second, smaller model."""

import time
from collections.abc import Callable, Mapping

from unspool.backends.protocol import Array, Backend
from unspool.constraints.guide import Guide
from unspool.options import MAX_DRAFT
from unspool.strategies.drafts.source import Guess, Wish
from unspool.strategies.hypothesis import Hypothesis
from unspool.strategies.lane import Lane

CHANCE = 0.75


class DraftModel:
    def __init__(self, backend: Backend, fits: Callable[[int], bool]) -> None:
        """`fits` says whether the cache has room for so many more bytes."""
        self.backend = backend
        self._fits = fits
        self.seconds_a_call = 0.0

    def serves(self, hypothesis: Hypothesis) -> bool:
        plan, room = hypothesis.plan, self.backend.context_length
        fits = room is None or len(plan.branch.prompt) + min(plan.budget, len(hypothesis.output) + MAX_DRAFT) <= room
        return fits and plan.branch.context is None and not hypothesis.draft_failed

    def guess(self, wishes: Mapping[Hypothesis, Wish]) -> dict[Hypothesis, list[Guess]]:
        """Draft for all hypotheses together, one batched call a token."""
        lengths = {hypothesis: wish.longest for hypothesis, wish in wishes.items()}
        guesses: dict[Hypothesis, list[int]] = {hypothesis: [] for hypothesis in lengths}
        try:
            self._extend(guesses, lengths)
        except Exception:  # Drafts are only a help: these requests go on without.
            for hypothesis in lengths:
                hypothesis.draft_failed = True
                hypothesis.release_draft_lane()
            return {}
        return {each: [Guess(tokens, [CHANCE] * len(tokens))] for each, tokens in guesses.items() if tokens}

    def _extend(self, guesses: dict[Hypothesis, list[int]], lengths: Mapping[Hypothesis, int]) -> None:
        lanes = {hypothesis: self._catch_up(hypothesis) for hypothesis in lengths}
        guides = {hypothesis: hypothesis.guide and hypothesis.guide.copy() for hypothesis in lengths}
        while lanes:
            feeds = [lane.feed(self.backend.step_tokens) for lane in lanes.values()]
            if not self._fits(sum(map(self.backend.bytes_to_feed, feeds))):
                return
            started = time.perf_counter()
            outputs = self.backend.forward(feeds)
            if all(len(feed.tokens) <= 2 for feed in feeds):
                self.seconds_a_call = time.perf_counter() - started
            for (hypothesis, lane), feed, logits in zip(list(lanes.items()), feeds, outputs, strict=True):
                guess, guide = guesses[hypothesis], guides[hypothesis]
                before = len(guess)
                if feed.rows:  # Otherwise it is still reading a long prompt, a chunk a step.
                    lane.receive(feed, logits)
                    step, row = lane.rows.popitem()
                    token = self._draw(hypothesis, guide, row.logits, step)
                    while token >= 0 and len(guess) < lengths[hypothesis] and (not guide or guide.try_advance(token)):
                        guess.append(token)
                        token = int(next(iter(guide.forced()), -1)) if guide else -1
                lane.draft(guess[before:])
                step = len(hypothesis.output) + len(guess)
                lane.want(step, step + 1)
                if len(guess) in (before, lengths[hypothesis]):
                    del lanes[hypothesis]

    def _catch_up(self, hypothesis: Hypothesis) -> Lane:
        if hypothesis.draft_lane is None:
            hypothesis.draft_lane = Lane(self.backend, hypothesis.plan.branch)
            hypothesis.draft_lane.state = self.backend.open(None)
        lane, step = hypothesis.draft_lane, len(hypothesis.output)
        for token in hypothesis.output[len(lane.tokens) - lane.drafts - lane.base :]:
            lane.append(token)
        lane.drop_drafts()
        lane.rewind_to_row(step)
        return lane

    def _draw(self, hypothesis: Hypothesis, guide: Guide | None, logits: Array, step: int) -> int:
        """Draw with the target's own noise, so that two models that agree pick the same token even when sampling."""
        plan, ops = hypothesis.plan, self.backend.row_ops
        logits = logits[: plan.backend.vocab_size]
        if guide is not None:
            logits = ops.adopt(logits, logits)
            ops.keep(logits, guide.allowed().bits)
        return ops.draw(logits, plan.sampling, plan.key(hypothesis.index, step))
