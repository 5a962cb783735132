"""POST /v1/messages and its count of tokens: Anthropic's Messages API."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import ConfigDict, Field

from unspool.results import Result
from unspool.wire.anthropic_input import mentions_cache, read_conversation, read_tool_choice, read_tools
from unspool.wire.bodies import ConversationBody, Effort, Fields, ResponseFormat
from unspool.wire.conversation import Conversation
from unspool.wire.exchange import SendEvents, Usage
from unspool.wire.failures import anthropic_error_body
from unspool.wire.items import Json, items_of
from unspool.wire.turn import PartEvent, TurnPart

_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class ThinkingFields(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=1)
    display: str | None = None
    block_binding: dict[str, Any] | None = None


class OutputConfig(Fields):
    format: ResponseFormat | None = None
    effort: Effort | None = None
    task_budget: dict[str, Any] | None = None
    """Advice that only Anthropic's models were trained to follow."""


class ContextEdit(Fields):
    """It permits the server to drop old thoughts or results. We keep them, since an edit defeats the prefix cache."""

    model_config = ConfigDict(extra="ignore")
    type: str = Field(pattern="^clear_")


class ContextManagement(Fields):
    edits: list[ContextEdit] = Field(default_factory=list)


class MessagesBody(ConversationBody):
    messages: list[dict[str, Any]] = Field(min_length=1)
    system: str | list[dict[str, Any]] | None = None
    thinking: ThinkingFields | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None
    """The earlier name of `output_config.format`."""
    cache_control: dict[str, Any] | None = None
    context_management: ContextManagement | None = None

    def formats(self) -> dict[str, ResponseFormat | None]:
        return super().formats() | {"output_config.format": self.output_config.format or self.output_format}


class Messages(Conversation):
    error_body = staticmethod(anthropic_error_body)
    body: MessagesBody

    def read(self) -> None:
        self._read_thinking()
        items, tools = items_of(self.body.messages, "messages"), read_tools(self.body.tools)
        messages = read_conversation(self.body.system, items, tools)
        for item in items if self.body.reasoning_effort else ():
            self.update_effort(item, "output_config")
        tool_choice, parallel = read_tool_choice(self.body.tool_choice, tools)
        self.body.parallel_tool_calls &= parallel
        options = self.one_answer() | {"logprobs": None}
        continues = items[-1].fields["role"] == "assistant"
        self.converse(messages, tools, tool_choice, options, continues=continues)

    async def whole(self) -> Json:
        await self.accept(streams=False)
        [result] = await self.generate()
        content = [self._block(part, finished=True) for part in self.new_turn().read(result)]
        return self._message(content, self.usage()) | self._outcome(result)

    async def stream(self, send: SendEvents) -> None:
        # The engine reports its counts at the end, but clients read this one from the first event.
        await send([{"type": "message_start", "message": self._message([], Usage(prompt=len(self.prompt_tokens())))}])
        turn = self.new_turn()
        [result] = await self.generate(lambda _, chunk: send(self._events(turn.add(chunk))))
        outcome = {"type": "message_delta", "delta": self._outcome(result), "usage": self._usage(self.usage())}
        await send([*self._events(turn.end()), outcome, {"type": "message_stop"}])

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def _read_thinking(self) -> None:
        if (thinking := self.body.thinking) is None:
            return
        self.body.include_reasoning &= thinking.display != "omitted"
        if thinking.type in ("disabled", "between_tools"):
            self.body.reasoning = False
        elif thinking.budget_tokens is None and self.body.output_config.effort is not None:
            self.body.reasoning_effort = self.body.output_config.effort
        else:
            self.body.reasoning = thinking.budget_tokens or True

    def _message(self, content: list[Json], usage: Usage) -> Json:
        head = {"id": "msg_" + self.key, "type": "message", "role": "assistant", "model": self.host.model}
        return {**head, "content": content, "stop_reason": None, "stop_sequence": None, "usage": self._usage(usage)}

    def _usage(self, usage: Usage) -> Json:
        """Cached tokens are left out of `input_tokens`, which only a client that has asked for caching expects."""
        body = self.body
        asked = body.cache_control or mentions_cache(body.system, body.tools, body.messages)
        cached = usage.cached if asked else 0
        return {
            "input_tokens": usage.prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.thought},
        }

    def _outcome(self, result: Result) -> Json:
        outcome = {"stop_reason": "end_turn", "stop_sequence": None, "closed": result.finish_reason == "closed"}
        if self.is_cut(result):
            return outcome | {"stop_reason": "max_tokens"}
        if result.tool_calls:
            return outcome | {"stop_reason": "tool_use"}
        if isinstance(result.stop_reason, str):
            return outcome | {"stop_reason": "stop_sequence", "stop_sequence": result.stop_reason}
        return outcome

    def _block(self, part: TurnPart, *, finished: bool) -> Json:
        if part.kind == "content":
            return {"type": "text", "text": part.text}
        if part.kind == "thought":
            return {"type": "thinking", "thinking": part.text, "signature": self.part_id(part) if finished else ""}
        arguments = json.loads(part.text) if finished else {}
        return {"type": "tool_use", "id": "toolu_" + self.part_id(part), "name": part.tool.name, "input": arguments}

    def _events(self, events: Iterable[PartEvent]) -> Iterator[Json]:
        for step, part, text in events:
            place = {"index": part.position}
            if step == "begun":
                yield {"type": "content_block_start", **place, "content_block": self._block(part, finished=False)}
            elif step == "grown":
                kind, key = _DELTAS[part.kind]
                yield {"type": "content_block_delta", **place, "delta": {"type": kind, key: text}}
            else:
                if part.kind == "thought":  # Nothing checks a signature, but clients drop a thought that has none.
                    delta = {"type": "signature_delta", "signature": self.part_id(part)}
                    yield {"type": "content_block_delta", **place, "delta": delta}
                yield {"type": "content_block_stop", **place}


class TokenCount(Messages):
    body: MessagesBody

    def read(self) -> None:
        super().read()
        self.body.stream = False

    async def whole(self) -> Json:
        return {"input_tokens": len(await self.engine.in_thread(self.encode))}
