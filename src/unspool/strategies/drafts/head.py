"""Drafts from a prediction head, which goes on from the model's own state."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from unspool.backends.protocol import Feed
from unspool.constraints.guide import Guide
from unspool.strategies.drafts.model import DraftModel
from unspool.strategies.hypothesis import Hypothesis
from unspool.strategies.sequence import Sequence

_MOST_UNSEEN = 4
"""Tokens that the model has not computed, such as forced ones. Each costs the head a call, and worsens its guesses."""
_COMMON_IDS = 2**15
_BLOCK_IDS = 2**12
_RECENT_TOKENS, _REMEMBERED_TOKENS = 256, 2048


class HeadDrafter(DraftModel):
    """A draft model that keeps no state between steps: each proposal starts from a fork of the model's."""

    def serves(self, hypothesis: Hypothesis) -> bool:
        sequence = hypothesis.sequence
        # Within a prompt, the model need not have computed the hidden state that the head starts from.
        is_ready = sequence.computed >= sequence.base and len(sequence.tokens) - sequence.computed <= _MOST_UNSEEN
        return is_ready and super().serves(hypothesis)

    def propose(self, lengths: Mapping[Hypothesis, int]) -> dict[Hypothesis, list[int]]:
        proposals = super().propose(lengths)
        for hypothesis in lengths:
            hypothesis.release_draft_sequence()
        return proposals

    def _catch_up(self, hypothesis: Hypothesis) -> Sequence:
        sequence = hypothesis.draft_sequence = hypothesis.sequence.fork()
        sequence.backend, sequence.branch, sequence.snapshots = self.backend, sequence.branch.for_drafts, frozenset()
        sequence.state = self.backend.fork(hypothesis.sequence.state, hypothesis.sequence.computed)
        sequence.rewind_to_row(len(hypothesis.output))
        sequence.vocab = shortlist(sequence.tokens, self.backend.vocab_size) if self.backend.supports_vocab else None
        return sequence

    def _feed(self, sequence: Sequence, guide: Guide | None) -> Feed:
        feed = super()._feed(sequence, guide)
        if guide is not None and self.backend.supports_vocab and len(legal := guide.allowed()) <= _COMMON_IDS:
            feed.vocab = legal.ids
        return feed


def shortlist(tokens: list[int], vocab_size: int) -> NDArray[np.int32] | None:
    """The ids worth a draft's logits, which in a small model cost more than the head itself. None stands for all.

    A tokenizer numbers its common tokens first, each further language's together, and its control tokens last. So
    these are the first ids, the last, the blocks of ids that the text is now using, and the text's own tokens.
    """
    if vocab_size <= 2 * _COMMON_IDS:
        return None
    recent = np.unique(tokens[-_RECENT_TOKENS:])
    blocks = np.bincount(recent // _BLOCK_IDS, minlength=-(-vocab_size // _BLOCK_IDS)) >= 2
    is_listed = np.repeat(blocks, _BLOCK_IDS)
    is_listed[:_COMMON_IDS] = is_listed[vocab_size - _BLOCK_IDS // 4 :] = True
    is_listed[tokens[-_REMEMBERED_TOKENS:]] = True
    return np.flatnonzero(is_listed[:vocab_size]).astype(np.int32)
