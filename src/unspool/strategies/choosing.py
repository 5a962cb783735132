"""One hypothesis's next token: the draw, and further draws where the constraint refuses one."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from unspool.backends.protocol import Array
from unspool.backends.rows import NOT_FINITE, NOTHING_LEFT
from unspool.constraints.protocol import Lookahead
from unspool.strategies.hypothesis import Hypothesis, not_finite
from unspool.strategies.shaping import nothing_left, only_masks, shape


def take_forced_run(hypothesis: Hypothesis) -> None:
    while hypothesis.finish_reason is None and (token := hypothesis.forced_token()) is not None:
        if not hypothesis.take(token, forced=True):
            hypothesis.take_way_out()


def take_first(hypothesis: Hypothesis, tokens: Iterable[int]) -> None:
    """Take the first token that the constraint accepts, or follow the held completion after too many refusals."""
    if not any(map(hypothesis.take, islice(tokens, hypothesis.plan.most_refusals))):
        hypothesis.take_way_out()


def draws(hypothesis: Hypothesis) -> Iterator[int]:
    """The legal token that is drawn, then each one that would be if those before it were masked too.

    There is none where the value is complete, and better left as it is.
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
        if is_first or hypothesis.lookahead(token) is not Lookahead.CONFIRM:  # Only a first choice is worth a scout.
            yield token


def legal_scores(hypothesis: Hypothesis, *, searching: bool) -> Array | None:
    """The scores of the legal tokens, without the poor substitutes for the model's own choice.

    None means that only those are left, and that the value is complete without them. A search keeps them all beside a
    best token that is legal, since they are then the model's own second choices.
    """
    legal, ops = hypothesis.legal(), hypothesis.plan.backend.row_ops
    if legal is None or hypothesis.guide is None or hypothesis.poor_substitutes(None) is None:
        return shape(hypothesis, legal)
    row = shape(hypothesis, None)
    wanted = _draw(hypothesis, row)
    poor = None if wanted < 0 or (searching and wanted in legal) else hypothesis.poor_substitutes(wanted)
    good = legal if poor is None else legal - poor.excluding([wanted])
    if not len(good) and hypothesis.guide.complete and not searching:
        return None
    row = ops.adopt(row, row)
    ops.keep(row, good.bits)
    return row if wanted in good or ops.top(row, 1)[0] else shape(hypothesis, legal)


def unmasked_draw(hypothesis: Hypothesis) -> int:
    """What the model would choose with no constraint and no `ban`. It is negative if nothing can be drawn."""
    return _draw(hypothesis, shape(hypothesis, None))


def _draw(hypothesis: Hypothesis, row: Array) -> int:
    plan = hypothesis.plan
    return plan.backend.row_ops.draw(row, plan.sampling, plan.key(hypothesis.index, len(hypothesis.output)))


def _legal_without_mask(hypothesis: Hypothesis) -> int | None:
    """Each token's noise depends only on its id. So if the unmasked draw is legal, masking would draw it too, at a
    higher cost. That does not hold once the row is truncated, as by `top_k`."""
    plan = hypothesis.plan
    if plan.checks_ban_after_draw and hypothesis.is_free:
        token = unmasked_draw(hypothesis)
        return token if token >= 0 and not hypothesis.is_banned(token) else None
    legal = hypothesis.legal()
    if legal is None or plan.sampling.temperature or not only_masks(hypothesis):
        return None
    token = unmasked_draw(hypothesis)
    return token if token in legal else None
