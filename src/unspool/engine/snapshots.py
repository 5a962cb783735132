"""Where in a prompt later requests are likely to branch off.

A state that cannot be cut back serves only requests that share all of it. So the loop pauses such a state at these
positions, and leaves a fork in the prefix cache.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from unspool.engine.prompts import Chat, Content, PromptEncoder, common_start
from unspool.errors import InputError
from unspool.text.messages import SYSTEM_ROLES, Message

LEAST_GAIN = 16
"""A snapshot costs a model call and much memory, so it must spare more tokens than this."""

_ANSWER, _QUESTION = Message("assistant", ("§",)), Message("user", ("§",))


def snapshot_positions(encoder: PromptEncoder, chat: Content, tokens: Sequence[int]) -> frozenset[int]:
    """For a chat, the template itself says where: it is asked for the prompts that may come next."""
    last = len(tokens) - 1  # The same prompt again must still have a token to feed.
    if not isinstance(chat, Chat):
        return frozenset([last])

    def shared_with(messages: list[Message], **more: Any) -> int:
        with suppress(InputError):  # A template may refuse a conversation that we made up.
            other = replace(chat, messages=messages, template_args={**chat.template_args, **more})
            return min(last, common_start(tokens, encoder.encode_chat(other)))
        return 0

    system = [message for message in chat.messages[:1] if message.role in SYSTEM_ROLES]
    other_chat = shared_with([*system, _QUESTION])
    # The next turn rewrites the answer to this one, and often every answer since the user last spoke.
    next_turn = shared_with([*chat.messages, _ANSWER, _QUESTION])
    positions = {next_turn, other_chat if LEAST_GAIN <= other_chat <= next_turn - 2 else 0}
    if last - next_turn > LEAST_GAIN:  # As in a loop of tool calls, whose next request keeps them.
        positions.add(shared_with(chat.messages, add_generation_prompt=False) or last)
    return frozenset(positions - {0}) or frozenset([last])
