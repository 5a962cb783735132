"""Shortens a prompt that is too long: roughly by characters before it is tokenized, and a chat by whole turns."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from unspool.errors import PromptTooLongError
from unspool.text.messages import SYSTEM_ROLES, Message
from unspool.text.tokenizer import MAX_CHARACTERS, Tokenizer, check_length

SHORT_TEXT = 2**16
"""Up to this many characters, a text is tokenized whole."""
_SHORT_CHAT = 2**20
"""Up to this many characters, a chat loses whole turns only, at places that suit the prefix cache."""
_USUAL_CHARACTERS_A_TOKEN = 6
_MARGIN = 256
"""Tokens between a rough cut and the part that is kept, since the cut may change those near it."""
_GRID = 3 * 2**8
"""Cuts fall on multiples of this, so that a long run of one letter, or of digits, splits as it does in the whole."""
_DROPPED_AT_ONCE = 0.4
"""As a share of the token limit. Each new cut costs the whole prompt, since the prefix cache holds none of it."""
_FRAME_TOKENS = 5
"""About what a template adds to a message."""


@dataclass(frozen=True)
class Clipper:
    """Keeps text that cannot fit into `limit` tokens from the tokenizer. Without an end to `keep`, it refuses it."""

    tokenizer: Tokenizer
    limit: int
    keep: str | None = None

    def text(self, name: str, text: str) -> str:
        """The text, or a piece of it that still has too many tokens, so that the exact cut can be made on those."""
        if self.keep is None:
            check_length(name, len(text))
        piece = self._clipped(text)
        if self.keep is None and len(piece) < len(text):
            raise PromptTooLongError(f"{name} has {len(text)} characters, far too many for {self.limit} tokens")
        return piece

    def chat(self, name: str, messages: list[Message]) -> list[Message]:
        """As `text`. System messages and the last question always stay."""
        size = sum(message.size for message in messages)
        if self.keep is None:
            check_length(name, size)
            # Answers do not count, since a template may leave out parts of them, such as their thoughts.
            self.text(name, "\n".join(message.text for message in messages if message.role != "assistant"))
        if self.keep is None or size <= _SHORT_CHAT:
            return messages

        questions = _questions(messages)
        last = max(questions, default=0)
        rounds = [at for at in range(last + 1, len(messages)) if messages[at].role == "assistant"]
        turns = [range(*span) for span in pairwise(sorted({0, *questions, *rounds, len(messages)}))]
        system = [at for at, message in enumerate(messages) if message.role in SYSTEM_ROLES]
        kept = {at: self._message(messages[at]) for at in (last, *turns[-1], *system)}

        wanted = min(max(SHORT_TEXT, 2 * _USUAL_CHARACTERS_A_TOKEN * self.limit), MAX_CHARACTERS // 2)
        for turn in reversed(turns) if self.keep == "keep_end" else turns:
            kept |= {at: self._message(messages[at]) for at in turn if at not in kept}
            wanted -= sum(kept[at].size for at in turn)
            if wanted < 0:
                break
        return [kept[at] for at in sorted(kept)]

    def _message(self, message: Message) -> Message:
        piece = self._clipped(message.text)
        return message if len(piece) == len(message.text) else replace(message, parts=(*message.images, piece))

    def _clipped(self, text: str) -> str:
        """Try ever longer pieces, until one has more tokens than can be kept."""
        needed = self.limit + _MARGIN
        size = min(_USUAL_CHARACTERS_A_TOKEN * needed, MAX_CHARACTERS // 2)
        while len(text) > max(2 * size, SHORT_TEXT):
            piece = text[(len(text) - size) // _GRID * _GRID :] if self.keep == "keep_end" else text[:size]
            if len(self.tokenizer.encode(piece, control=True)) >= needed:
                return piece
            if size == MAX_CHARACTERS // 2:
                break
            size = min(4 * size, MAX_CHARACTERS // 2)
        return text


def drop_turns(
    messages: list[Message], keep: str, limit: int, tokenizer: Tokenizer, length: Callable[[list[Message]], int]
) -> list[Message]:
    """The whole turns whose `length` is within the limit, or else the fewest.

    System messages and the last question always stay, and a call stays or goes with its results.
    """
    turns = _questions(messages)
    if not turns:
        return messages
    # Under one question, an agent's rounds of calls and results can outgrow the context too.
    answers = (at for at in range(turns[-1] + 2, len(messages)) if messages[at].role == "assistant")
    cuts = [*turns, *(at for at in answers if messages[at - 1].role != "assistant")]

    def without(start: int, end: int) -> list[Message]:
        return [
            message
            for at, message in enumerate(messages)
            if not start <= at < end or at == turns[-1] or message.role in SYSTEM_ROLES
        ]

    if keep == "keep_start":
        spans = [(start, cuts[-1]) for start in reversed(cuts)]
    else:
        texts = [message.text + "".join(call.arguments for call in message.calls) for message in messages]
        sizes = [_FRAME_TOKENS + len(tokenizer.encode(text)) for text in texts]
        fixed = sum(size for size, message in zip(sizes, messages, strict=True) if message.role in SYSTEM_ROLES)
        stride = max(1, int((limit - fixed) * _DROPPED_AT_ONCE))
        spans = [(0, end) for end in _steady_cuts(cuts, sizes, stride)]
    first_fit = bisect_left(spans, True, key=lambda span: length(without(*span)) <= limit)
    return without(*spans[min(first_fit, len(spans) - 1)])


def _questions(messages: list[Message]) -> list[int]:
    """Where the user speaks. A tool's result may have the user's role too, but it has the id of its call."""
    return [at for at, message in enumerate(messages) if message.role == "user" and message.call_id is None]


def _steady_cuts(cuts: list[int], sizes: list[int], stride: int) -> list[int]:
    """Cuts at least `stride` tokens apart, then the last. They count from the start, so a new turn moves none."""
    offsets = [0, *accumulate(sizes)]
    steady = cuts[:1]
    for cut in cuts[1:]:
        if offsets[cut] - offsets[steady[-1]] >= stride or cut == cuts[-1]:
            steady.append(cut)
    return steady
