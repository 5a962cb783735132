"""What Chat Completions, Responses and Messages share: a conversation, and the assistant's next turn."""

import hashlib
from dataclasses import replace
from typing import Any, cast

from unspool.conversation.dialect import Thought
from unspool.conversation.dialects import dialect_of
from unspool.text.messages import Message
from unspool.wire.bodies import ConversationBody, Effort, ReasoningFields
from unspool.wire.exchange import Generation, Usage
from unspool.wire.failures import WireError
from unspool.wire.items import Item, Json
from unspool.wire.messages import without_bookkeeping
from unspool.wire.options import MOST_TOKENS, NO_LIMIT
from unspool.wire.tools import Toolbox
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


class Conversation(Generation):
    body: ConversationBody
    _later_effort: Effort | None = None

    def converse(
        self,
        messages: list[Message],
        tools: Toolbox,
        tool_choice: str | Json | None,
        own_options: dict[str, Any],
        *,
        continues: bool = False,
    ) -> None:
        """Messages and the choice are in the engine's shapes. With `continues`, the last message starts the answer."""
        self.prefill = self._read_prefill(messages.pop()) if continues else Prefill()
        messages, self._tools = without_bookkeeping(messages), tools
        if not messages:
            raise WireError("the conversation has no message to answer", param="messages")

        options = tools.options(tool_choice, self.body.parallel_tool_calls) | self._thought_options() | own_options
        if template_args := self._effort_for_template() | (self.body.template_args or {}):
            options["template_args"] = template_args | options.get("template_args", {})
        if self.prefill.text:
            # Text allows token healing. Ids are used where text would turn a client's words into control tokens.
            options["prefix"] = list(self.prefill.tokens) if self.prefill.quotes_control_token else self.prefill.text
        self.prepare([messages], options)
        if self.options.get("max_tokens") == 0:
            raise WireError("max_tokens must be at least 1", param="max_tokens")
        if "max_tokens" in self.options:
            self.options["max_tokens"] = min(self.options["max_tokens"] + len(self.prefill.tokens), MOST_TOKENS)

    def prompt_tokens(self, position: int = 0) -> list[int]:
        return [*super().prompt_tokens(position), *self.prefill.tokens]

    def encode(self) -> list[int]:
        """As `prompt_tokens`, for a request that will not run. It may be too long for the model."""
        return [*self.engine.encode(self.prompts[0], **self.options), *self.prefill.tokens]

    def new_turn(self) -> Turn:
        return Turn(self.prefill, self._tools, shows_thought=self.body.include_reasoning)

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

    def template_reads(self, variable: str) -> bool:
        tokenizer = self.engine.tokenizer
        return tokenizer is not None and tokenizer.template is not None and variable in tokenizer.template.source

    def update_effort(self, settings: Item, name: str) -> None:
        """A conversation may change the effort on its way, in the object of this name."""
        if settings.get(name, dict) and settings.child(name).get("effort", str):
            self._later_effort = cast(Effort, settings.child(name).one_of("effort", THOUGHT_BUDGETS))

    @property
    def _effort(self) -> Effort | None:
        asked = self.body.reasoning
        first = (asked.effort if isinstance(asked, ReasoningFields) else None) or self.body.reasoning_effort
        return self._later_effort or first

    def _thought_options(self) -> dict[str, Any]:
        if isinstance(self.body.reasoning, int) and self.body.reasoning != NO_LIMIT:
            return {"reasoning": self.body.reasoning}
        return {} if self._effort is None else {"reasoning": THOUGHT_BUDGETS[self._effort]}

    def _effort_for_template(self) -> dict[str, Any]:
        """Some models were trained to read the effort in their prompt."""
        if self._effort in (None, "none") or not self.template_reads("reasoning_effort"):
            return {}
        return {"reasoning_effort": self._effort}

    def _read_prefill(self, message: Message) -> Prefill:
        if message.role != "assistant" or message.calls or message.images:
            raise WireError("only an assistant's message of plain text can be continued", param="messages")
        if self.body.prefix is not None:
            raise WireError("prefix excludes a final message that is continued", param="prefix")
        if (tokenizer := self.engine.tokenizer) is None or tokenizer.template is None:
            raise WireError("a chat prompt needs a tokenizer with a chat template", param="messages")
        dialect = dialect_of(tokenizer.template)
        markers = dialect.thought
        if markers is not None and dialect.content_header.strip():
            markers = replace(markers, closing=markers.closing + dialect.content_header)
        pieces = _with_thought(message, markers)
        text = self.clipped(tokenizer, "the last message", "".join(piece for piece, _ in pieces))
        if not any(tokenizer.template.has_control_token(piece) for piece, is_markup in pieces if not is_markup):
            return Prefill(text, tokenizer.encode_continuation(text, control=True) if text else [], markers)
        encoded = (tokenizer.encode_continuation(piece, control=is_markup) for piece, is_markup in pieces if piece)
        return Prefill(text, [token for tokens in encoded for token in tokens], markers, quotes_control_token=True)


def _with_thought(message: Message, markers: Thought | None) -> list[tuple[str, bool]]:
    """A message's thought and text as the model would write them, and whether each piece is the model's markup."""
    text = message.text
    if markers is not None and text.lstrip().startswith(opening := markers.opening.strip()):
        space, _, rest = text.partition(opening)
        thought, closing, content = rest.partition(markers.closing.strip() or markers.closing)
        return [(space + opening, True), (thought, False), (closing, True), (content, False)]
    if markers is not None and message.reasoning:
        return [(markers.opening, True), (message.reasoning.strip(), False), (markers.closing, True), (text, False)]
    return [(text, False)]
