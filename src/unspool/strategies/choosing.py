"""One hypothesis's next token: the draw, and further draws where the constraint refuses one."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from unspool.backends.protocol import NOT_FINITE, NOTHING_LEFT, Array
from unspool.constraints.protocol import Lookahead
from unspool.errors import InputError
from unspool.strategies.hypothesis import Hypothesis, Steps
from unspool.strategies.processing import nothing_left, only_masks, process_logits
from unspool.strategies.sequence import not_finite

COMPLETION = -1
"""Stands for `follow_completion` where a strategy lists tokens."""
_LOWEST_FLOATS = frozenset({-(2 - 2**-23) * 2.0**127, -(2 - 2**-7) * 2.0**127, -(2 - 2**-10) * 2.0**15})
"""Of float32, bfloat16 and float16."""


def take_forced(hypothesis: Hypothesis, token: int) -> Steps[None]:
    if not (yield from hypothesis.take(token, forced=True)):
        yield from hypothesis.follow_completion()


def take_forced_run(hypothesis: Hypothesis) -> Steps[None]:
    while hypothesis.finish_reason is None and (token := hypothesis.rules.forced_token()) is not None:
        yield from take_forced(hypothesis, token)


def take_first(hypothesis: Hypothesis, tokens: Iterable[int]) -> Steps[None]:
    """Take the first token that the rules accept, or follow the guide's completion after too many refusals."""
    for token in islice(tokens, hypothesis.plan.most_refusals):
        check_not_blanked(hypothesis, token)
        if (yield from hypothesis.take(token)):
            return
    yield from hypothesis.follow_completion()


def check_not_blanked(hypothesis: Hypothesis, token: int) -> None:
    """Refuse a choice among tokens that the model has all switched off, which would be noise."""
    if hypothesis.rules.guide is None or float(hypothesis.row.logit(token)) not in _LOWEST_FLOATS:
        return
    row, legal = hypothesis.row, hypothesis.rules.legal()
    if legal is not None and float(row.ops.take(row.logits, legal.ids).max()) in _LOWEST_FLOATS:
        raise InputError(
            f"at step {row.step} the model gives the lowest float to every legal token, so it cannot choose among "
            "them; transformers' Chameleon does that to image codes, and docs/media.md shows how to undo it"
        )


def draws(hypothesis: Hypothesis) -> Iterator[int]:
    """The legal token that is drawn, then each one that would be if those before it were masked too.

    It yields nothing if the value is complete, and only poor substitutes for the model's choice could follow.
    """
    plan, step = hypothesis.plan, len(hypothesis.output)
    ops = plan.backend.row_ops
    token = _legal_without_mask(hypothesis)
    if token is not None:
        yield token
    if (row := legal_scores(hypothesis, searching=False)) is None:
        return
    while True:
        is_first = token is None
        if token is not None:
            ops.put(row, np.array([token]), -math.inf)
        token = _draw(hypothesis, row)
        if token == NOT_FINITE:
            raise not_finite(step)
        if token == NOTHING_LEFT:
            if is_first:
                raise nothing_left(step)
            return
        # A token that would need confirming is tried only as the model's first choice.
        if is_first or hypothesis.rules.lookahead(token) is not Lookahead.CONFIRM:
            yield token


def legal_scores(hypothesis: Hypothesis, *, searching: bool) -> Array | None:
    """The scores of the legal tokens, without the poor substitutes for the model's own choice.

    None means that only those are left, and that the value is complete without them. A search keeps them all beside a
    best token that is legal, since they are then the model's own second choices.
    """
    legal, ops = hypothesis.rules.legal(), hypothesis.plan.backend.row_ops
    if legal is None or hypothesis.rules.poor_substitutes(None) is None:
        return process_logits(hypothesis, legal)
    row = process_logits(hypothesis, None)
    wanted = _draw(hypothesis, row)
    poor = None if wanted < 0 or (searching and wanted in legal) else hypothesis.rules.poor_substitutes(wanted)
    good = legal if poor is None else legal - poor.excluding([wanted])
    if not len(good) and hypothesis.rules.has_value and not searching:
        return None
    row = ops.adopt(row, row)
    ops.keep(row, good.bits)
    return row if wanted in good or ops.top(row, 1)[0] else process_logits(hypothesis, legal)


def unmasked_draw(hypothesis: Hypothesis) -> int:
    """What the model would choose with no constraint and no `ban`. It is negative if nothing can be drawn."""
    return _draw(hypothesis, process_logits(hypothesis, None))


def _draw(hypothesis: Hypothesis, row: Array) -> int:
    plan = hypothesis.plan
    return plan.backend.row_ops.draw(row, plan.sampling, plan.key(hypothesis.index, len(hypothesis.output)))


def _legal_without_mask(hypothesis: Hypothesis) -> int | None:
    """The unmasked draw, if it is legal and masking would only cost time.

    Each token's Gumbel noise depends only on its id, so masking would draw the same token. That does not hold once the
    row is truncated, as by `top_k`.
    """
    plan = hypothesis.plan
    if plan.checks_ban_after_draw and hypothesis.rules.is_free:
        token = unmasked_draw(hypothesis)
        return token if token >= 0 and not hypothesis.rules.is_banned(token) else None
    legal = hypothesis.rules.legal()
    if legal is None or plan.sampling.temperature or not only_masks(hypothesis):
        return None
    token = unmasked_draw(hypothesis)
    return token if token in legal else None
