"""Keeps text that cannot fit from the tokenizer, which takes about 150 bytes and a microsecond for each character."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

from unspool.errors import PromptTooLongError
from unspool.text.messages import Message

if TYPE_CHECKING:
    from unspool.text.tokenizer import Tokenizer

MAX_CHARACTERS = 2**22
"""The most that is tokenised as one text."""

_SHORT_TEXT = 2**16
_SHORT_CHAT = 2**20
"""Up to here a chat loses whole turns only, at places that suit the prefix cache."""
_USUAL_CHARACTERS_A_TOKEN = 6
_MARGIN = 256
"""Tokens between a cut and the part that is kept, since the cut may change those near it."""
_GRID = 3 * 2**8
"""Cuts fall on multiples of this, so that a long run of one letter, or of digits, splits as it does in the whole."""
_FRAME_CHARACTERS = 4
"""At least what a template adds to a message."""


def check_length(name: str, characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise PromptTooLongError(f"{name} has {characters} characters, far too many: the limit is {MAX_CHARACTERS}")


def check_chat_length(messages: Sequence[Message]) -> None:
    check_length("the chat", sum(map(_size, messages)))


@dataclass(frozen=True)
class Room:
    """For a text of which at most `tokens` tokens can be used. `keep` says which, or is None to refuse the rest."""

    tokenizer: "Tokenizer"
    tokens: int
    keep: str | None = None

    def text(self, name: str, text: str) -> str:
        """The text, or a piece of it that still has too many tokens, so that the exact cut can be made on those."""
        if self.keep is None:
            check_length(name, len(text))
        piece = self._enough(text)
        if self.keep is None and len(piece) < len(text):
            raise PromptTooLongError(f"{name} has {len(text)} characters, far too many for {self.tokens} tokens")
        return piece

    def chat(self, name: str, messages: list[Message]) -> list[Message]:
        """As `text`. System messages and the last question always stay."""
        size = sum(map(_size, messages))
        if self.keep is None:
            check_length(name, size)
            # A template may leave out parts of the answers, such as their thoughts.
            self.text(name, "\n".join(message.text for message in messages if message.role != "assistant"))
        if self.keep is None or size <= _SHORT_CHAT:
            return messages

        questions = {at for at, message in enumerate(messages) if message.role == "user" and message.call_id is None}
        last = max(questions, default=0)
        rounds = {at for at in range(last + 1, len(messages)) if messages[at].role == "assistant"}
        turns = [range(*span) for span in pairwise(sorted({0, *questions, *rounds, len(messages)}))]
        fixed = [last, *turns[-1], *(at for at, each in enumerate(messages) if each.role in ("system", "developer"))]
        kept = {at: self._message(messages[at]) for at in fixed}

        wanted = min(max(_SHORT_TEXT, 2 * _USUAL_CHARACTERS_A_TOKEN * self.tokens), MAX_CHARACTERS // 2)
        for turn in reversed(turns) if self.keep == "keep_end" else turns:
            kept |= {at: self._message(messages[at]) for at in turn if at not in kept}
            wanted -= sum(_size(kept[at]) for at in turn)
            if wanted < 0:
                break
        return [kept[at] for at in sorted(kept)]

    def _message(self, message: Message) -> Message:
        text = message.text
        piece = self._enough(text)
        return message if len(piece) == len(text) else replace(message, parts=(*message.images, piece))

    def _enough(self, text: str) -> str:
        needed = self.tokens + _MARGIN
        size = min(_USUAL_CHARACTERS_A_TOKEN * needed, MAX_CHARACTERS // 2)
        while len(text) > max(2 * size, _SHORT_TEXT):
            if len(self.tokenizer.encode(piece := self._piece(text, size), control=True)) >= needed:
                return piece
            if size == MAX_CHARACTERS // 2:
                break
            size = min(4 * size, MAX_CHARACTERS // 2)
        return text

    def _piece(self, text: str, size: int) -> str:
        return text[(len(text) - size) // _GRID * _GRID :] if self.keep == "keep_end" else text[:size]


def _size(message: Message) -> int:
    texts = [*(part for part in message.parts if isinstance(part, str)), *(call.arguments for call in message.calls)]
    return _FRAME_CHARACTERS + sum(map(len, texts))
