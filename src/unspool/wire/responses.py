"""POST /v1/responses: OpenAI's Responses API."""

import asyncio
import itertools
import json
import re
import time
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, Literal

from pydantic import Field

from unspool.conversation.reader import is_whole
from unspool.results import Chunk, Result
from unspool.wire.bodies import MOST_LOGPROBS, ConversationBody, Fields, ReasoningFields, ResponseFormat
from unspool.wire.conversation import Conversation
from unspool.wire.exchange import SendEvents
from unspool.wire.failures import WireError
from unspool.wire.items import Item, Json, items_of
from unspool.wire.logprobs import TokenNames, alternatives
from unspool.wire.response_input import add_tools, read_input, read_tool_choice
from unspool.wire.tools import Toolbox
from unspool.wire.turn import PartEvent, TurnPart

_ID_PREFIXES = {"thought": "rs", "content": "msg", "function": "fc", "custom": "ctc", "tool_search": "tsc"}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})[0-9a-f]+")
"""An item's id holds its response's, so that a reference to it needs no index of its own."""
_TEXT_EVENTS = {
    "content": ("content_part", "output_text"),
    "thought": ("content_part", "reasoning_text"),
    "summary": ("reasoning_summary_part", "reasoning_summary_text"),
}
"""For each kind of text, the names of the events about its part and about its text."""
_CALL_EVENTS = {"function": ("function_call_arguments", "arguments"), "custom": ("custom_tool_call_input", "input")}
_SUMMARIES = ("auto", "concise", "detailed")


class TextFields(Fields):
    format: ResponseFormat | None = None
    verbosity: str | None = None


class ResponsesBody(ConversationBody):
    input: str | list[dict[str, Any]] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = Field(default_factory=dict)
    text: TextFields = TextFields()
    truncation: Literal["auto", "disabled"] | None = None
    include: list[str] = Field(default_factory=list)
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)

    def formats(self) -> dict[str, ResponseFormat | None]:
        return super().formats() | {"text.format": self.text.format}


class Responses(Conversation):
    body: ResponsesBody

    def read(self) -> None:
        self._salt = self.body.cache_salt or self.host.defaults.get("cache_salt")
        self._input = self._earlier_items() + self._new_items()
        if not self._input and not self.body.instructions:
            raise WireError("the parameter input is required", param="input", code="missing_required_parameter")
        tools = Toolbox()
        add_tools(tools, items_of(self.body.tools or [], "tools"))
        messages = read_input(self._input, self.body.instructions, tools)
        self._read_updates()
        self.converse(messages, tools, read_tool_choice(self.body.tool_choice, tools), self._own_options())

        asked = self.body.reasoning
        summary = (asked.summary or asked.generate_summary) if isinstance(asked, ReasoningFields) else None
        self._summarises = summary in _SUMMARIES
        self._turn = self.new_turn()
        self._names = TokenNames(self.engine.tokenizer)
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0
        self._numbers = itertools.count()

    async def whole(self) -> Json:
        await self.accept(streams=False)
        [result] = await self.generate()
        self._keep_logprobs(result)
        self._turn.read(result)
        return await self._finish(result)

    async def stream(self, send: SendEvents) -> None:
        async def on_chunk(position: int, chunk: Chunk) -> None:
            self._keep_logprobs(chunk)
            await send(self._events(self._turn.add(chunk), "completed"))

        await send([self._event("created", response=self._response("in_progress", [])), self.keep_alive()])
        [result] = await self.generate(on_chunk)
        await send(self._events(self._turn.end(), self._status(result)))
        await send([self._event(self._status(result), response=await self._finish(result))])

    def keep_alive(self) -> Json:
        """Clients may replace all that they have gathered with this response, so it holds the output so far."""
        return self._event("in_progress", response=self._response("in_progress", self._output("in_progress")))

    def failure_events(self, error: BaseException) -> list[Json]:
        status, body = self.error_body(error)
        code, message = "server_error" if status >= 500 else "invalid_prompt", body["error"]["message"]
        failed = self._response("failed", self._output("incomplete")) | {"error": {"code": code, "message": message}}
        # OpenAI's client raises on the key "error"; others read the flat fields, or wait for the last event.
        flat = {"type": "error", "sequence_number": next(self._numbers), "code": code, "message": message}
        return [flat | {"param": None} | body, self._event("failed", response=failed)]

    # The request

    def _read_updates(self) -> None:
        for item in self._input:
            if item.fields.get("type") == "configuration_update":
                for name in item.only("text", "tools"):
                    raise item.wrong(name, "is not supported; set it in the request itself")
                self.update_effort(item, "reasoning")

    def _earlier_items(self) -> list[Item]:
        if (earlier := self.body.previous_response_id) is None:
            return []
        if (items := self.host.store.get(earlier, self._salt)) is None:
            message = f"Previous response with id '{earlier[:80]}' not found."
            raise WireError(message, param="previous_response_id", code="previous_response_not_found")
        return items_of(items, "previous_response_id")

    def _new_items(self) -> list[Item]:
        given = self.body.input
        items = items_of([{"role": "user", "content": given}] if isinstance(given, str) else given, "input")

        @cache
        def stored(key: str) -> dict[str, Json]:
            return {str(item.get("id")): item for item in self.host.store.get(f"resp_{key}", self._salt) or ()}

        # Each reference is a few bytes that stand for many, so together they get the limit of a body.
        room = self.host.limits.body_bytes
        for item in items:
            if item.fields.get("type") == "item_reference" or item.fields.keys() == {"id"}:
                item_id = item.need("id", str)
                match = _ITEM_ID.fullmatch(item_id)
                if not match or item_id not in stored(match[1]):
                    raise WireError(f"Item with id '{item_id[:80]}' not found.", param="input", status=404)
                item.fields = stored(match[1])[item_id]
                room -= len(str(item.fields))
                if room < 0:
                    raise WireError("the items that input refers to are larger than a body may be", status=413)
        return items

    def _own_options(self) -> dict[str, Any]:
        wants_logprobs = self.body.top_logprobs or "message.output_text.logprobs" in self.body.include
        options = self.one_answer() | {"logprobs": self.body.top_logprobs if wants_logprobs else None}
        if self.body.truncation is not None and self.body.truncate is None:
            options["truncate"] = "keep_end" if self.body.truncation == "auto" else None
        return options

    # The answer

    def _status(self, result: Result) -> str:
        return "incomplete" if self.is_cut(result) else "completed"

    async def _finish(self, result: Result) -> Json:
        """The final response. It is stored first, since the client may refer to it the moment that it has it."""
        status, usage = self._status(result), self.usage()
        response = self._response(status, self._output(status))
        if self.body.store:
            items = [item.fields for item in self._input] + response["output"]
            await asyncio.to_thread(self.host.store.put, response["id"], self._salt, items)
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        response["closed"] = result.finish_reason == "closed"
        response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.thought},
            "total_tokens": usage.prompt + usage.output,
        }
        return response

    def _response(self, status: str, output: list[Json]) -> Json:
        body = self.body
        wanted = body.text.format or ResponseFormat(type="text")
        shown = None if wanted.type == "json_schema" else {"type"}
        return {
            "id": "resp_" + self.key,
            "object": "response",
            "created_at": self.created,
            "model": self.host.model,
            "status": status,
            "output": output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            # The rest repeats the request.
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "store": body.store,
            "metadata": body.metadata,
            "max_output_tokens": body.max_tokens,
            "temperature": self.options.get("temperature"),
            "top_p": self.options.get("top_p"),
            "tools": [tool | {"parameters": {}} if tool.get("parameters") == [] else tool for tool in body.tools or ()],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": wanted.model_dump(include=shown, by_alias=True, exclude_none=True)},
            "reasoning": body.reasoning.model_dump() if isinstance(body.reasoning, ReasoningFields) else None,
            "truncation": body.truncation or "disabled",
        }

    def _output(self, last_status: str) -> list[Json]:
        parts = self._turn.parts
        return [self._item(part, last_status if part is parts[-1] else "completed") for part in parts]

    def _item(self, part: TurnPart, status: str) -> Json:
        item = {"id": self._item_id(part), "status": status}
        if part.kind == "call":
            return item | self._call(part)
        content = [] if status == "in_progress" and not part.text else [self._content(part)]
        if part.kind == "thought":
            summary = [_summary(part)] if content and self._summarises else []
            return {"type": "reasoning", **item, "summary": summary, "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _call(self, part: TurnPart) -> Json:
        tool, call = part.tool, {"call_id": "call_" + self.part_id(part)}
        if tool.kind == "tool_search":
            arguments = json.loads(part.text) if is_whole((tool.name, part.text.encode())) else {}
            return {"type": "tool_search_call", **call, "execution": "client", "arguments": arguments}
        call |= {"name": tool.name} | ({} if tool.namespace is None else {"namespace": tool.namespace})
        if tool.kind == "custom":
            return {"type": "custom_tool_call", **call, "input": part.text}
        return {"type": "function_call", **call, "arguments": part.text}

    def _item_id(self, part: TurnPart) -> str:
        prefix = _ID_PREFIXES[part.tool.kind if part.kind == "call" else part.kind]
        return f"{prefix}_{self.key}{part.position:04x}"

    def _content(self, part: TurnPart) -> Json:
        if part.kind == "thought":
            return {"type": "reasoning_text", "text": part.text}
        logprobs = list(self._logprobs) if part.text else []
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprobs}

    def _keep_logprobs(self, news: Chunk | Result) -> None:
        for token, logprob, best in zip(news.tokens, news.logprobs or (), alternatives(news), strict=False):
            if token not in self.engine.info.eos_tokens:
                self._logprobs.append(self._names.chat_entry(token, logprob, best))

    # The stream

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _events(self, events: Iterable[PartEvent], status: str) -> Iterator[Json]:
        """`status` is that of a part that ends among these events."""
        for event in events:
            step, part, _ = event
            place: Json = {"item_id": self._item_id(part), "output_index": part.position}
            if step == "begun":
                yield self._event("output_item.added", output_index=part.position, item=self._item(part, "in_progress"))
            if part.kind == "thought" and self._summarises:
                yield from self._text_events(event, place | {"summary_index": 0}, is_summary=True)
            if part.kind != "call":
                yield from self._text_events(event, place | {"content_index": 0}, is_summary=False)
            elif part.tool.kind in _CALL_EVENTS:
                yield from self._call_events(event, place)
            if step == "ended":
                yield self._event("output_item.done", output_index=part.position, item=self._item(part, status))

    def _text_events(self, event: PartEvent, place: Json, is_summary: bool) -> Iterator[Json]:
        step, part, text = event
        part_name, text_name = _TEXT_EVENTS["summary" if is_summary else part.kind]
        shaped = _summary if is_summary else self._content
        if step == "begun":
            yield self._event(f"{part_name}.added", **place, part=shaped(part))
        elif step == "grown":
            yield self._event(f"{text_name}.delta", **place, delta=text, **self._unsent_logprobs(part))
        else:
            logprobs = {"logprobs": list(self._logprobs)} if part.kind == "content" else {}
            yield self._event(f"{text_name}.done", **place, text=part.text, **logprobs)
            yield self._event(f"{part_name}.done", **place, part=shaped(part))

    def _call_events(self, event: PartEvent, place: Json) -> Iterator[Json]:
        step, part, text = event
        name, key = _CALL_EVENTS[part.tool.kind]
        if step == "grown":
            yield self._event(f"{name}.delta", **place, delta=text)
        elif step == "ended":
            yield self._event(f"{name}.done", **place, name=part.tool.name, **{key: part.text})

    def _unsent_logprobs(self, part: TurnPart) -> Json:
        if part.kind != "content":
            return {}
        unsent, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        return {"logprobs": unsent}


def _summary(thought: TurnPart) -> Json:
    """The whole thought, since no model is at hand to shorten it. Codex shows only summaries."""
    return {"type": "summary_text", "text": thought.text}
