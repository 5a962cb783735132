"""Share one step's budget of tokens, so that a short request never waits for a long prompt and no prompt starves."""

from collections.abc import Mapping

from unspool.engine.job import Job

_LEAST_CHUNK = 64
"""A smaller piece of a prompt would spend its time reading the weights."""


def share_out(needs: Mapping[Job, int], budget: int) -> tuple[dict[Job, int], int]:
    """Each request's tokens for this step, and how many are left over. `needs` has the oldest request first."""
    total = sum(needs.values())
    if total <= budget:
        return dict(needs), budget - total

    # The smallest needs are met in full, out of three quarters of the step.
    reserve = max(1, budget // 4)
    shares: dict[Job, int] = {}
    left = budget
    for job in sorted(needs, key=needs.__getitem__):
        if needs[job] > left - reserve:
            break
        shares[job] = needs[job]
        left -= needs[job]

    unmet = [job for job in needs if job not in shares]
    oldest = unmet[0]
    # Another caller's tokens come one a step, so its wait is cut only by making the step itself short.
    backlog = sum(needs[job] for job in unmet)
    if backlog > budget and any(share and job.caller is not oldest.caller for job, share in shares.items()):
        left = min(left, max(reserve, _LEAST_CHUNK))

    # The oldest is sure of half of the rest, and only a much shorter prompt gets the other half before it. Prompts of
    # like length thus go one by one, which finishes each sooner and lets the next find their common start in the cache.
    shares |= dict.fromkeys(unmet, 0)
    shares[oldest] = min(needs[oldest], (left + 1) // 2)
    left -= shares[oldest]
    for job in sorted(unmet, key=lambda job: min(needs[job], needs[oldest] // 2)):
        more = min(needs[job] - shares[job], left)
        shares[job] += more
        left -= more
    return shares, left
