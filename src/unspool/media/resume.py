"""Reads where a prompt leaves off: in text, or inside an image or a video."""

from collections.abc import Sequence
from typing import NamedTuple

from unspool.constraints.protocol import Setup
from unspool.errors import InputError
from unspool.media.rules import KINDS, BlockRules
from unspool.media.state import TEXT, MediaState
from unspool.media.vocab import CODE, MediaVocab


class Resumed(NamedTuple):
    state: MediaState
    tokens: Sequence[int] = ()
    """The part of the open block that is in the prompt."""


def resume(rules: BlockRules, setup: Setup) -> Resumed:
    """The state in which the output starts."""
    if rules.first == "image" and not rules.vocab.image_start:
        return _resume_by_count(rules, setup)
    resumed = _resume_by_tags(rules, setup)
    found = 0 if resumed is None else resumed.state.codes_done
    if rules.codes_done not in (None, found):
        raise InputError(f"codes_done is {rules.codes_done}, but the prompt ends after {found} codes of an image")
    return resumed or Resumed(MediaState(rules, rules.first, setup))


def describe_mismatch(state: MediaState, vocab: MediaVocab, token: int, index: int) -> str:
    def name(choice: int) -> str:
        if choice in vocab.timestamp_of:
            return f"timestamp {vocab.timestamp_of[choice]}"
        return {CODE: "a visual code", TEXT: "text"}.get(choice, f"id {choice}")

    names = [name(choice) for choice in state.choices()] or ["nothing"]
    expected = " or ".join(names) if len(names) <= 3 else f"{names[0]} to {names[-1]}"
    return f"it has {name(token)} at index {index}, where {expected} belongs"


def _resume_by_tags(rules: BlockRules, setup: Setup) -> Resumed | None:
    prompt, vocab = setup.prompt, rules.vocab
    kind_of = {rules.opener(kind)[0]: kind for kind in KINDS if rules.opener(kind)}
    start = next((index for index in reversed(range(len(prompt))) if prompt[index] in kind_of), None)
    if start is None:
        _check_no_stray_codes(vocab, prompt)
        return None
    kind = kind_of[prompt[start]]
    closer = vocab.image_end if kind == "image" else vocab.video_end
    state = MediaState(rules, kind, setup)
    end = _walk(state, prompt, start)
    if state.complete:
        _check_no_stray_codes(vocab, prompt[end:])
        # Without a closing tag, a prompt that ends with a block's last code asks for that block, not for a new one.
        at_last_code = rules.first == kind and not closer and end == len(prompt) and rules.codes_done != 0
        return Resumed(state, prompt[start:]) if at_last_code else None
    if end < len(prompt):
        later = range(max(end - len(closer) + 1, start), len(prompt))
        if closer and any(prompt[index : index + len(closer)] == closer for index in later):
            return None  # A block that the prompt closes is not checked, so it may have another size.
        mismatch = describe_mismatch(state, vocab, prompt[end], end)
        raise InputError(f"the prompt's unfinished {kind} does not fit the constraint: {mismatch}")
    if kind != rules.first and kind not in rules.openable:
        raise InputError(f"the prompt ends inside an unfinished {kind}, which this constraint cannot finish")
    return Resumed(state, prompt[start:])


def _check_no_stray_codes(vocab: MediaVocab, outside: Sequence[int]) -> None:
    """Refuse a prompt that ends in codes outside any block. A new block would drop the one meant to be finished."""
    inner_tags = {*vocab.row_end, *vocab.frame_start, *vocab.frame_end}
    last = next((token for token in reversed(outside) if token not in inner_tags), None)
    if vocab.image_start and (last in vocab.code_of or last in vocab.timestamp_of):
        raise InputError(
            "the prompt ends in visual codes that belong to no open block: its opener is missing or was truncated "
            "away, or the block has too many codes"
        )


def _resume_by_count(rules: BlockRules, setup: Setup) -> Resumed:
    prompt, vocab, codes_done = setup.prompt, rules.vocab, rules.codes_done
    if codes_done is None and prompt and (prompt[-1] in vocab.code_of or prompt[-1:] == vocab.row_end[-1:]):
        raise InputError("the prompt may end inside an image, and there is no opener to tell: give codes_done")
    if not codes_done:
        return Resumed(MediaState(rules, "image", setup))
    places = [index for index, place in enumerate(vocab.image_layout) if place == CODE] + [len(vocab.image_layout)]
    # The tags after the last code may be in the prompt or not.
    for length in range(places[codes_done - 1] + 1, min(places[codes_done], len(prompt)) + 1):
        state = MediaState(rules, "image", setup)
        if _walk(state, prompt, len(prompt) - length) == len(prompt):
            return Resumed(state, prompt[-length:])
    raise InputError(f"codes_done is {codes_done}, but the prompt does not end with that many codes of an image")


def _walk(state: MediaState, tokens: Sequence[int], index: int) -> int:
    """Advance to the end of the block, and return the index of the first token not taken."""
    while index < len(tokens) and not state.complete and state.fits(tokens[index]):
        state.advance(tokens[index])
        index += 1
    return index
