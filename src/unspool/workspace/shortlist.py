"""A cheap estimate of the loss under shifted hidden states, since the whole head would dominate training.

A shift changes the log-probability of token i by `shift . w_i` less a normaliser. That is summed exactly over the
target and the text's commonest tokens, and estimated for the rest from a sample of the backbone's own distribution.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

COMMON = 256
SAMPLES = 32
_IMPOSSIBLE = -1e4


class Shortlist(NamedTuple):
    ids: Tensor
    """[positions, 1 + SAMPLES]: the target, then the sampled tokens."""
    logprobs: Tensor
    """[positions, 1 + SAMPLES + common]: the log-mass that each of those and each common token stands for."""


def draw_shortlist(logits: Tensor, targets: Tensor, common: Tensor) -> Shortlist:
    mass = logits.softmax(1)
    rows = torch.arange(len(targets))
    best = logits.amax(1)
    target = logits[rows, targets] - best + mass.amax(1).log()  # Exact also where the probability underflows.
    mass[rows, targets] = 0
    shared = mass[:, common].log()
    mass[:, common] = 0
    cumulative = mass.cumsum_(1)
    rest = cumulative[:, -1:] / SAMPLES
    # Evenly spaced points with one random offset vary less than independent draws.
    points = (torch.arange(SAMPLES) + torch.rand(len(targets), 1)) * rest
    sampled = torch.searchsorted(cumulative, points).clamp(max=logits.shape[1] - 1)
    logprobs = torch.cat([target[:, None], rest.log().expand(-1, SAMPLES), shared], 1)
    return Shortlist(torch.cat([targets[:, None], sampled], 1).int(), logprobs.clamp(min=_IMPOSSIBLE).half())


class _ChosenLogits(torch.autograd.Function):
    """`shift . head[ids]`, without ever holding all the gathered rows."""

    @staticmethod
    def forward(ctx: Any, shift: Tensor, ids: Tensor, head: Tensor) -> Tensor:
        ctx.save_for_backward(ids, head)
        pieces = zip(torch.split(shift, 8), torch.split(ids, 8), strict=True)
        return torch.cat([rows[:, None] @ embedding(chosen, head).mT for rows, chosen in pieces])[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ids, head = ctx.saved_tensors
        return embedding_bag(ids, head, mode="sum", per_sample_weights=gradient.contiguous()), None, None


class ShortlistLoss:
    def __init__(self, head: Tensor, common: Tensor) -> None:
        self._head = head
        self._common = head[common].T.contiguous()

    def __call__(self, shift: Tensor, shortlist: Shortlist) -> Tensor:
        """Each position's loss in nats when `shift` [positions, hidden] is added to its hidden state."""
        chosen = _ChosenLogits.apply(shift, shortlist.ids, self._head)  # type: ignore[no-untyped-call]
        logits = torch.cat([chosen, shift @ self._common], 1) + shortlist.logprobs
        # The floor keeps subnormal numbers out of the gradient.
        return logits.clamp(min=logits.detach().amax(1, keepdim=True) - 30).logsumexp(1) - logits[:, 0]
