"""The constraints that keep text, images and videos well formed."""

from collections.abc import Sequence
from itertools import compress

from unspool.constraints.protocol import Constraint, Setup
from unspool.errors import BudgetError, InputError
from unspool.media.blocks import Block
from unspool.media.resume import describe_mismatch, resume
from unspool.media.rules import KINDS, BlockRules, Then
from unspool.media.state import MediaState
from unspool.media.vocab import MediaVocab

TEXT_ALLOWANCE = 256
"""What the default limit adds for text."""


class _MediaConstraint(Constraint):
    """The value is a list of blocks. One that began in the prompt is returned whole."""

    has_visual = True
    _rules: BlockRules

    def start(self, setup: Setup) -> MediaState:
        state = resume(self._rules, setup).state
        _check_model(self._rules.vocab, state.tags_ahead(), setup)
        if (needed := state.to_close()) > setup.budget:
            raise BudgetError(
                f"the {self._rules.first or 'open block'} needs {needed} more tokens, but max_tokens or the room in "
                f"the context allows {setup.budget}; max_tokens={needed} would do"
            )
        state.bind(setup)
        return state

    def parse(self, tokens: Sequence[int]) -> list[Block]:
        """Read an output that did not begin in its prompt. Text blocks get ids only."""
        return self._read(MediaState(self._rules, self._rules.first, None), tokens)

    def parse_with(self, setup: Setup, tokens: Sequence[int]) -> list[Block]:
        return self._read(resume(self._rules, setup).state, tokens)

    def default_max_tokens(self, setup: Setup) -> int | None:
        rules = self._rules
        if rules.first is None and not rules.openable:
            return None
        open_block = resume(rules, setup).state.to_close(longest=True)
        new_block = max((rules.length(kind, longest=True) for kind in rules.openable), default=0)
        if rules.first is None and rules.then == "stop":
            return max(new_block, open_block) + TEXT_ALLOWANCE
        # Leave room for two blocks, so that after some text and one block the model can still open another.
        return max(2 * new_block, open_block, 1) + (TEXT_ALLOWANCE if rules.then == "text" else 0)

    def text_tokens(self) -> Sequence[range]:
        return self._rules.vocab.text

    def negative_suffix(self, setup: Setup) -> Sequence[int]:
        return resume(self._rules, setup).tokens

    def _read(self, state: MediaState, tokens: Sequence[int]) -> list[Block]:
        for index, token in enumerate(map(int, tokens)):
            if not state.fits(token):
                mismatch = describe_mismatch(state, self._rules.vocab, token, index)
                hint = "; if that is the end token, leave it out" if state.complete and index == len(tokens) - 1 else ""
                raise InputError(f"the output is malformed: {mismatch}{hint}")
            state.advance(token)
        if not state.complete:
            raise InputError(f"the output ends inside a block, at least {state.to_close()} tokens short")
        return state.value()


class Image(_MediaConstraint):
    """One image, or the rest of the one that the prompt ends in; `then` says whether text may follow.

    `codes_done` counts the image's codes at the end of the prompt, for a vocabulary with no `image_start`.
    """

    def __init__(self, vocab: MediaVocab, codes_done: int | None = None, then: Then = "stop") -> None:
        self._rules = BlockRules(vocab, "image", then, codes_done=codes_done)


class Video(_MediaConstraint):
    """One video, or the rest of the one that the prompt ends in; `then` says whether text may follow.

    `frames` counts the whole video, the prompt's frames too. The model chooses `frames` and `first_timestamp` where
    they are None, and no timestamp passes `max_timestamp`.
    """

    def __init__(
        self,
        vocab: MediaVocab,
        frames: int | None = None,
        first_timestamp: int | None = None,
        max_timestamp: int | None = None,
        then: Then = "stop",
    ) -> None:
        self._rules = BlockRules(vocab, "video", then, frames, first_timestamp, max_timestamp)


class Text(_MediaConstraint):
    """Text only, such as a caption: no tag, timestamp or visual code."""

    def __init__(self, vocab: MediaVocab) -> None:
        self._rules = BlockRules(vocab)
        if not vocab.text:
            raise InputError("this vocabulary has no text ids")


class Interleaved(_MediaConstraint):
    """Text in which the model may open images and videos, wherever the whole block fits the limit.

    `images` and `videos` say which it may open. The timing holds for each video, as in `Video`. With
    `then="stop"`, the output ends with its first block.
    """

    def __init__(
        self,
        vocab: MediaVocab,
        *,
        images: bool = True,
        videos: bool = True,
        frames: int | None = None,
        first_timestamp: int | None = None,
        max_timestamp: int | None = None,
        then: Then = "text",
    ) -> None:
        openable = tuple(compress(KINDS, (images, videos)))
        self._rules = BlockRules(vocab, None, then, frames, first_timestamp, max_timestamp, openable=openable)
        if not self._rules.openable:
            raise InputError("Interleaved needs a block that is allowed and has an opener: image_start or video_start")


def _check_model(vocab: MediaVocab, tags: set[int], setup: Setup) -> None:
    """Refuse ids that this model can never give, or that would end its output inside a block."""
    for name in ("text", "codes", "timestamps"):
        largest = max((max(run[0], run[-1]) for run in getattr(vocab, name)), default=0)
        if largest >= setup.vocab_size:
            raise InputError(f"{name} has id {largest}, but the model has only {setup.vocab_size} logits")
    if (largest := max(tags, default=0)) >= setup.vocab_size:
        raise InputError(
            f"the model has only {setup.vocab_size} logits, so it cannot give tag id {largest}; "
            "an opener like that belongs at the end of the prompt"
        )
    for token in setup.eos_tokens:
        if token in tags or token in vocab.code_of or token in vocab.timestamp_of:
            raise InputError(
                f"id {token} is an end token of the model and also a code, timestamp or tag: "
                "leave it out of the MediaVocab, or load the model with other eos_tokens"
            )
