"""The constraints that keep text, images and videos well formed."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from unspool.constraints.protocol import Constraint, Setup
from unspool.errors import BudgetError, InputError
from unspool.media.blocks import Block
from unspool.media.resume import KINDS, describe_mismatch, resume
from unspool.media.state import BlockRules, MediaState
from unspool.media.vocab import MediaVocab, bounded_number

Then: TypeAlias = Literal["stop", "text"]

TEXT_ALLOWANCE = 256
"""What the default limit adds for text."""


class _MediaConstraint(Constraint):
    """The value is a list of blocks. One that began in the prompt is returned whole."""

    has_visual = True

    def __init__(self, rules: BlockRules, codes_done: int | None = None) -> None:
        if not isinstance(rules.vocab, MediaVocab):
            raise InputError(f"vocab must be a MediaVocab, not {type(rules.vocab).__name__}")
        self._rules = rules
        self._codes_done = codes_done

    def start(self, setup: Setup) -> MediaState:
        state = resume(self._rules, setup, self._codes_done).state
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
        return self._read(resume(self._rules, setup, self._codes_done).state, tokens)

    def default_max_tokens(self, setup: Setup) -> int | None:
        rules = self._rules
        if rules.first is None and not rules.openable:
            return None
        open_block = resume(rules, setup, self._codes_done).state.to_close(longest=True)
        new_block = max((rules.length(kind, longest=True) for kind in rules.openable), default=0)
        if rules.first is None and not rules.then_text:
            return max(new_block, open_block) + TEXT_ALLOWANCE
        # Leave room for two blocks, so that after some text and one block the model can still open another.
        return max(2 * new_block, open_block, 1) + (TEXT_ALLOWANCE if rules.then_text else 0)

    def text_tokens(self) -> Sequence[range]:
        return self._rules.vocab.text

    def negative_suffix(self, setup: Setup) -> Sequence[int]:
        return resume(self._rules, setup, self._codes_done).tokens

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
        super().__init__(BlockRules(vocab, "image", _is_text(then)), _optional("codes_done", codes_done))
        if codes_done is not None and codes_done > vocab.grid_size:
            raise InputError(f"codes_done is {codes_done}, but an image has {vocab.grid_size} codes")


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
        super().__init__(
            BlockRules(vocab, "video", _is_text(then), (), *_timing(frames, first_timestamp, max_timestamp))
        )
        _check_timing(self._rules)


class Text(_MediaConstraint):
    """Text only, such as a caption: no tag, timestamp or visual code."""

    def __init__(self, vocab: MediaVocab) -> None:
        super().__init__(BlockRules(vocab))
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
        super().__init__(BlockRules(vocab))
        wanted = {"image": images, "video": videos}
        openable = tuple(kind for kind in KINDS if wanted[kind] and self._rules.opener(kind))
        if not openable:
            raise InputError("Interleaved needs a block that is allowed and has an opener: image_start or video_start")
        timing = _timing(frames, first_timestamp, max_timestamp)
        self._rules = BlockRules(vocab, None, _is_text(then), openable, *timing)
        if timing != (None, None, None):
            _check_timing(self._rules)


def _is_text(then: str) -> bool:
    if then not in ("stop", "text"):
        raise InputError(f'then must be "stop" or "text", not {then!r}')
    return then == "text"


def _optional(name: str, value: int | None, least: int = 0) -> int | None:
    return None if value is None else bounded_number(name, value, least)


def _timing(frames: int | None, first: int | None, largest: int | None) -> tuple[int | None, int | None, int | None]:
    return _optional("frames", frames, 1), _optional("first_timestamp", first), _optional("max_timestamp", largest)


def _check_timing(rules: BlockRules) -> None:
    rules.vocab.require_video()
    if rules.last_timestamp >= (count := len(rules.vocab.timestamp_ids)):
        raise InputError(f"max_timestamp is {rules.last_timestamp}, but the vocabulary's largest is {count - 1}")
    first, frames = rules.first_timestamp or 0, rules.frames or 1
    if first + frames - 1 > rules.last_timestamp:
        raise InputError(
            f"frames={frames} from first_timestamp={first} reaches timestamp {first + frames - 1}, "
            f"past max_timestamp={rules.last_timestamp}"
        )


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
