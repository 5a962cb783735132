"""Chat messages to tokens, through the model's template."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from unspool.text.chat import ChatTemplate
from unspool.text.limits import check_chat_length, check_length
from unspool.text.messages import Message
from unspool.text.tokenizer import Tokenizer


def encode_chat(
    tokenizer: Tokenizer,
    template: ChatTemplate,
    messages: Sequence[Message],
    template_args: Mapping[str, Any],
    expand: Callable[[str], str] = str,
) -> list[int]:
    """Only the template's own markers become their tokens; those that the caller's text spells stay text.

    `expand` puts the images into the rendered text.
    """
    check_chat_length(messages)
    stand_in = f"q{secrets.token_hex(8)}"
    hidden: list[str] = []

    def hide(match: re.Match[str]) -> str:
        hidden.append(match[0])
        return f"{stand_in}x{len(hidden) - 1}x"

    given = [template.habits.present(messages), template_args]
    safe_messages, safe_args = _map_strings(given, lambda text: template.markers.sub(hide, text))
    rendered = expand(template.render(safe_messages, **safe_args))
    check_length("the chat", len(rendered))
    if not hidden:
        return tokenizer.encode(rendered, control=True)
    tokens: list[int] = []
    for number, piece in enumerate(template.markers.split(rendered)):
        if number % 2:
            tokens.append(tokenizer.markers[piece])
        elif stand_in in piece:
            tokens += tokenizer.encode_plainly(re.sub(rf"{stand_in}x(\d+)x", lambda at: hidden[int(at[1])], piece))
        elif piece:
            tokens += tokenizer.encode_continuation(piece) if tokens else tokenizer.encode(piece)
    return tokens


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value
