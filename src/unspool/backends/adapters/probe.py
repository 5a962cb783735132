"""Try a user's model on a few tokens, since a batch or a cache that it mishandles gives wrong text and no error."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from unspool.backends.adapters import arrays
from unspool.backends.adapters.base import Adapter
from unspool.backends.batches import RowState
from unspool.backends.protocol import Array, Feed
from unspool.errors import InputError

STRICT = 1e-4
"""A tolerance, as a share of the largest logit, for where failing costs only speed."""
_TOLERANCE, NARROW_TOLERANCE = 2e-3, 0.03
"""In 16 bits, the kernels for a batch round much more differently."""
_FLOOR = -1e4
_PROMPT_TOKENS = 8


def last_logits(adapter: Adapter, *feeds: tuple[RowState, Sequence[int]]) -> Array:
    """Give each state its tokens, all as one piece. Return the first one's logits."""
    steps = [Feed(state, tokens, prompt_length=state.prompt_length or len(tokens)) for state, tokens in feeds]
    return adapter.run(steps)[0]


def difference(given: Array, expected: Array) -> float:
    """As a share of the largest logit. A banned id may have any hugely negative one, and must not set the scale."""
    given, expected = (np.nan_to_num(each, nan=_FLOOR, posinf=0).clip(_FLOOR) for each in (given, expected))
    return float(np.abs(given - expected).max() / np.abs(expected[expected > _FLOOR]).max(initial=1e-9))


def check_batching(adapter: Adapter, feed: Feed, advice: str, *, has_cache: bool = True, learns: bool = True) -> None:
    """A sequence must give the logits that it gives alone: beside another, and after its row has been selected."""
    context, token = feed.state.context, feed.tokens[-1]
    prompt = list(feed.tokens[: min(_PROMPT_TOKENS, max(1, (adapter.context_length or _PROMPT_TOKENS) - 1))])
    other_token, *other_prompt = ((each + 1) % adapter.vocab_size for each in [token, *prompt])

    def alone(state: RowState) -> list[Array]:
        return [last_logits(adapter, (state, tokens)) for tokens in [prompt, [token]][: 1 + has_cache]]

    with adapter.scratch(context, 4) as states:
        single, again, other, own = states
        pair = [Feed(state, ids, prompt_length=len(ids)) for state, ids in [(other, other_prompt), (own, prompt)]]
        try:
            with _blamed(advice, "a batch of 2"):
                given = adapter.run(pair)[1:]
                if has_cache and learns:
                    adapter.learn_axes(own)
        finally:
            # Running this between the batch's calls disturbs any state that lies outside the cache. If the model
            # fails even alone, that error says more than the batch's.
            expected = alone(single)
        if has_cache:
            with _blamed(advice, "selecting rows of the cache"):
                # The batch grows to three, which fails if the cache keeps its batch size where we cannot update it.
                forks = [adapter.fork(own, own.length) for _ in range(2)]
                states += forks
                given.append(last_logits(adapter, (own, [token]), *((fork, [other_token]) for fork in forks)))
        tolerance = tolerance_for(adapter, expected[0], single.batch and single.batch.cache)
        for when, ours, theirs in zip(("its prompt", "its row was selected"), given, expected, strict=False):
            if difference(ours, theirs) > tolerance:
                # A model that does not repeat itself draws random numbers, and cannot be judged.
                if max(map(difference, alone(again), expected)) > STRICT:
                    return
                raise InputError(
                    f"{advice}; in a batch, a sequence got other logits than alone after {when}: they differ by "
                    f"{difference(ours, theirs):.1%} of the largest"
                )


@contextmanager
def _blamed(advice: str, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{advice}; {action} gave {type(error).__name__}: {error}") from error


def tolerance_for(adapter: Adapter, logits: Array, cache: Any = None) -> float:
    """It is wider where the weights, the cache or the logits have fewer than 32 bits."""
    held = adapter.cache_rows.own_arrays(cache)
    held += [each for model in filter(arrays.is_module, adapter.behind) for each in model.parameters()]
    is_narrow = any("16" in str(each.dtype) for each in held) or not (logits.view(np.uint32) & 0x1FFF).any()
    return NARROW_TOLERANCE if is_narrow else _TOLERANCE
