"""The exchange that Chat Completions, Responses and Messages each spell in their own way."""

import hashlib
from typing import Any

from unspool.conversation.dialects import dialect_of
from unspool.text.messages import Message
from unspool.wire.bodies import ConversationBody, Effort, ReasoningFields
from unspool.wire.exchange import Generation, Usage
from unspool.wire.failures import WireError
from unspool.wire.items import Json
from unspool.wire.options import MOST_TOKENS, NO_LIMIT
from unspool.wire.turn import Prefill, Turn, TurnPart

THOUGHT_BUDGETS: dict[Effort, bool | int] = {
    "none": False,
    "minimal": 128,
    "low": 512,
    "medium": 2048,
    "high": True,
    "xhigh": True,
    "max": True,
}
_TEMPLATE_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}


class Conversation(Generation):
    body: ConversationBody

    def converse(
        self,
        messages: list[Message],
        tools: list[Json] | None,
        tool_choice: str | Json | None,
        own_options: dict[str, Any],
        *,
        continues: bool = False,
    ) -> None:
        """Messages and tools are in the engine's shapes. With `continues`, the last message starts the answer."""
        self.prefill = self._read_prefill(messages.pop()) if continues else Prefill()
        if not messages:
            raise WireError("the conversation has no message to answer", param="messages")

        options = self._tool_options(tools, tool_choice) | self._thought_options() | own_options
        if template_args := self._effort_for_template() | (self.body.template_args or {}):
            options["template_args"] = template_args | options.get("template_args", {})
        if self.prefill.text:
            options["prefix"] = self._prefix()
        self.prepare([messages], options)
        if self.options.get("max_tokens") == 0:
            raise WireError("max_tokens must be at least 1", param="max_tokens")
        if "max_tokens" in self.options:
            self.options["max_tokens"] = min(self.options["max_tokens"] + len(self.prefill.tokens), MOST_TOKENS)

    async def prompt_tokens(self, position: int = 0) -> list[int]:
        return [*await super().prompt_tokens(position), *self.prefill.tokens]

    def new_turn(self) -> Turn:
        return Turn(self.prefill, shows_thought=self.body.include_reasoning)

    def part_id(self, part: TurnPart, candidate: int = 0) -> str:
        """The engine gives a repeated request the same call ids, but clients expect every id to be new."""
        return hashlib.sha256(f"{self.key} {candidate} {part.position}".encode()).hexdigest()[:24]

    def usage(self) -> Usage:
        """A prefilled answer counts as part of the prompt."""
        [result], usage = self.results, super().usage()
        given = [self.prefill.count_in(candidate.tokens) for candidate in result.candidates]
        output = usage.output - sum(given)
        thought = min(result.stats.reasoning_tokens, output)  # Beams and particles that were not returned think too.
        return Usage(usage.prompt + given[0], usage.cached, output, thought)

    def one_answer(self) -> dict[str, Any]:
        """The options of an API that has room for a single answer."""
        if self.body.n not in (None, 1):
            raise WireError("n must be 1 on this route", param="n")
        return {"n": 1}

    def _tool_options(self, tools: list[Json] | None, choice: str | Json | None) -> dict[str, Any]:
        if not tools:
            if choice not in (None, "none", "auto"):
                raise WireError("tool_choice needs tools", param="tool_choice")
            return {}
        if not self.body.parallel_tool_calls:
            choice = {**(choice if isinstance(choice, dict) else {"type": choice or "auto"}), "parallel": False}
        return {"tools": tools, "tool_choice": choice}

    @property
    def _effort(self) -> Effort | None:
        asked = self.body.reasoning
        return (asked.effort if isinstance(asked, ReasoningFields) else None) or self.body.reasoning_effort

    def _thought_options(self) -> dict[str, Any]:
        if isinstance(self.body.reasoning, int) and self.body.reasoning != NO_LIMIT:
            return {"reasoning": self.body.reasoning}
        return {} if self._effort is None else {"reasoning": THOUGHT_BUDGETS[self._effort]}

    def _effort_for_template(self) -> dict[str, Any]:
        """Some models were trained to read the effort in their prompt."""
        template = self.engine.tokenizer and self.engine.tokenizer.template
        if self._effort in (None, "none") or not template or "reasoning_effort" not in template.source:
            return {}
        return {"reasoning_effort": _TEMPLATE_EFFORTS.get(self._effort, self._effort)}

    def _read_prefill(self, message: Message) -> Prefill:
        text = message.text
        if message.role != "assistant" or message.calls or message.images:
            raise WireError("only an assistant's message of plain text can be continued", param="messages")
        if self.body.prefix is not None:
            raise WireError("prefix excludes a final message that is continued", param="prefix")
        if self.engine.tokenizer is None:
            raise WireError("a chat prompt needs a tokenizer, and this model has none", param="messages")
        template = self.engine.tokenizer.template
        tokens = self.engine.tokenizer.encode_continuation(text) if text else []
        return Prefill(text, tokens, dialect_of(template).thought if template else None)

    def _prefix(self) -> str | list[int]:
        """Text allows token healing. Ids are used where text would turn a client's words into control tokens."""
        template = self.engine.tokenizer and self.engine.tokenizer.template
        spells_control = template and template.has_control_token(self.prefill.text)
        return list(self.prefill.tokens) if spells_control else self.prefill.text
