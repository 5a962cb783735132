"""One sequence's place in a stream of text, images and videos."""

import copy
import math
from functools import lru_cache
from typing import Literal, Self, TypeAlias

import numpy as np

from unspool.constraints.protocol import ConstraintState, Setup
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError
from unspool.media.blocks import Block, ImageBlock, TextBlock, VideoBlock
from unspool.media.rules import BlockRules, Kind
from unspool.media.vocab import CODE, TIMESTAMP, MediaVocab

Part: TypeAlias = Literal["text", "image", "frame", "between", "closer", "done"]
"""A video goes through "frame" and "between" in turn, and then "closer". Its opener belongs to the first frame."""

TEXT = -3
Choices: TypeAlias = tuple[int, ...]
"""Legal ids, where `CODE` stands for every visual code and `TEXT` for every text id."""


class Masks(dict[Choices, TokenSet]):
    """The token set of each choice, built at its first use and shared by all requests to one model."""

    def __init__(self, vocab: MediaVocab, size: int, eos_tokens: tuple[int, ...]) -> None:
        self._groups = {CODE: vocab.code_ids, TEXT: np.setdiff1d(vocab.text_ids, eos_tokens).astype(np.int64)}
        self._size = size

    def __missing__(self, choices: Choices) -> TokenSet:
        ids = [self._groups.get(choice, np.array([choice])) for choice in choices]
        self[choices] = TokenSet.of(np.concatenate(ids) if ids else (), self._size)
        return self[choices]


masks_for = lru_cache(maxsize=16)(Masks)


class MediaState(ConstraintState):
    """Starts with no limit, so that it can read a prompt or parse an output; `bind` gives it a request's."""

    keeps_budget = True
    _masks: Masks
    _part: Part
    _layout: tuple[int, ...]
    _position: int

    def __init__(self, rules: BlockRules, first: Kind | None, setup: Setup | None) -> None:
        self._rules = rules
        self._setup = setup
        self._left: float = math.inf
        self._blocks: tuple[Block, ...] = ()
        self._content: list[int] = []  # The open block's codes, or its text ids.
        self._timestamps: tuple[int, ...] = ()
        self._enter("text")
        if first is not None:
            self._open(first)

    def bind(self, setup: Setup) -> None:
        self._masks = masks_for(self._rules.vocab, setup.vocab_size, setup.eos_tokens)
        self._left = setup.budget

    @property
    def complete(self) -> bool:
        return self._part in ("text", "done")

    @property
    def codes_done(self) -> int:
        return self._rules.vocab.grid_size if self.complete else len(self._content)

    def allowed(self) -> TokenSet:
        return self._masks[self.choices()]

    def choices(self) -> Choices:
        return self._choices_within(self._left)

    def fits(self, token: int) -> bool:
        """Like `token in allowed()`, but also for ids that a model takes in and cannot give out."""
        vocab, choices = self._rules.vocab, self.choices()
        return (
            (token >= 0 and token in choices)
            or (CODE in choices and token in vocab.code_of)
            or (TEXT in choices and any(token in run for run in vocab.text))
        )

    def withheld(self) -> list[int]:
        """The starts of blocks or of a frame that no longer fit."""
        if self._layout or self._left <= 0:
            return []
        fitting = self.choices()
        return [choice for choice in self._choices_within(math.inf) if choice not in fitting]

    def forced(self) -> list[int]:
        ahead, tokens = self, list[int]()
        while len(choices := ahead.choices()) == 1 and choices[0] >= 0 and not ahead.withheld():
            ahead = self.copy() if ahead is self else ahead
            ahead.advance(choices[0])
            tokens.append(choices[0])
        return tokens

    def advance(self, token: int) -> None:
        vocab = self._rules.vocab
        self._left -= 1
        if self._part == "text":
            if opened := [kind for kind in self._rules.openable if token == self._rules.opener(kind)[0]]:
                self._blocks = tuple(self.value())
                self._open(opened[0])
            else:
                self._content.append(token)
        elif self._part == "between":
            if token == vocab.video_end[0]:
                self._enter("closer", vocab.video_end)
            else:
                self._enter("frame", vocab.frame_layout)
        elif self._part == "done":
            raise InputError(f"id {token} comes after the end of the {self._rules.first or 'block'}")
        if self._layout:
            self._fill(token)

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._content = self._content.copy()
        return clone

    def partial(self) -> list[Block]:
        return list(self._blocks)

    def value(self) -> list[Block]:
        """The finished blocks, and the text so far."""
        if self._part != "text" or not self._content:
            return self.partial()
        setup, text = self._setup, None
        if setup is not None and setup.tokenizer is not None:
            starts_text = setup.starts_text and not any(block.kind == "text" for block in self._blocks)
            text = (setup.tokenizer.decode if starts_text else setup.tokenizer.decode_continuation)(self._content)
        return [*self._blocks, TextBlock(self._content.copy(), text)]

    def to_close(self, *, longest: bool = False) -> int:
        """The fewest or the most tokens that finish the open block."""
        rules, rest = self._rules, len(self._layout) - self._position
        if self._part not in ("frame", "between"):
            return rest
        frames = rules.frame_count(longest, self._timestamps)
        begun = len(self._timestamps) + (TIMESTAMP in self._layout[self._position :])
        return rest + max(frames - begun, 0) * len(rules.vocab.frame_layout) + len(rules.vocab.video_end)

    def tags_ahead(self) -> set[int]:
        """The tags that the model may yet have to give."""
        vocab, tags = self._rules.vocab, set(self._layout[self._position :])
        if self._part in ("frame", "between") or "video" in self._rules.openable:
            tags.update(vocab.frame_layout, vocab.video_end)
        if "video" in self._rules.openable:
            tags.update(vocab.video_start)
        if "image" in self._rules.openable:
            tags.update(vocab.image_layout)
        return tags - {CODE, TIMESTAMP}

    def _choices_within(self, left: float) -> Choices:
        rules, vocab = self._rules, self._rules.vocab
        if self._layout:
            return self._choices_at(self._layout[self._position])
        if self._part == "text":
            return (TEXT, *(rules.opener(kind)[0] for kind in rules.openable if rules.length(kind) <= left))
        if self._part == "done":
            return ()
        another, close = vocab.frame_layout[0], vocab.video_end[:1]
        if rules.frames is not None:
            return self._choices_at(another) if len(self._timestamps) < rules.frames else close
        if self._timestamps[-1] < rules.last_timestamp and len(vocab.frame_layout) + len(vocab.video_end) <= left:
            return self._choices_at(another) + close
        return close

    def _choices_at(self, place: int) -> Choices:
        if place != TIMESTAMP:
            return (place,)
        rules = self._rules
        known = self._timestamps[-1] + 1 if self._timestamps else rules.first_timestamp
        low, high = (0, rules.last_timestamp - (rules.frames or 1) + 1) if known is None else (known, known)
        return tuple(rules.vocab.timestamp_ids[low : high + 1].tolist())

    def _open(self, kind: Kind) -> None:
        self._content, self._timestamps = [], ()
        if kind == "image":
            self._enter("image", self._rules.vocab.image_layout)
        else:
            self._enter("frame", self._rules.vocab.video_start + self._rules.vocab.frame_layout)

    def _enter(self, part: Part, layout: tuple[int, ...] = ()) -> None:
        self._part, self._layout, self._position = part, layout, 0
        self.visual, self.in_free_text = layout[:1] == (CODE,), part == "text"

    def _fill(self, token: int) -> None:
        vocab, place = self._rules.vocab, self._layout[self._position]
        if place == CODE:
            self._content.append(vocab.code_of[token])
        elif place == TIMESTAMP:
            self._timestamps += (vocab.timestamp_of[token],)
        self._position += 1
        if self._position < len(self._layout):
            self.visual = self._layout[self._position] == CODE
        elif self._part == "frame":
            self._enter("between")
        else:
            self._close()

    def _close(self) -> None:
        vocab = self._rules.vocab
        codes = np.array(self._content, dtype=np.int64).reshape(-1, vocab.height, vocab.width)
        if self._part == "image":
            self._blocks += (ImageBlock(codes[0], vocab.palette),)
        else:
            self._blocks += (VideoBlock(codes, list(self._timestamps), vocab.palette),)
        self._content = []
        self._enter("text" if self._rules.then == "text" else "done")
