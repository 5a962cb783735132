"""POST /v1/responses: OpenAI's Responses API."""

import itertools
import re
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from typing import Any, Literal

from pydantic import Field

from unspool.constraints.json_schema import with_description
from unspool.results import Chunk, Result
from unspool.wire.bodies import MOST_LOGPROBS, ConversationBody, Fields, ReasoningFields, ResponseFormat
from unspool.wire.conversation import Conversation
from unspool.wire.failures import WireError
from unspool.wire.items import Item, Json, items_of
from unspool.wire.logprobs import Spelling, alternatives
from unspool.wire.response_input import read_input, read_tool_choice, read_tools
from unspool.wire.turn import PartEvent, TurnPart

_ID_PREFIXES = {"thought": "rs", "content": "msg", "call": "fc"}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})[0-9a-f]+")
"""An item's id holds its response's, so that a reference to it needs no index of its own."""
_TEXT_EVENTS = {"thought": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    strict: bool | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")


class TextFields(Fields):
    format: TextFormat | None = None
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


class Responses(Conversation):
    body: ResponsesBody

    def read(self) -> None:
        self._read_format()
        self._input = self._earlier_items() + self._new_items()
        if not self._input and not self.body.instructions:
            raise WireError("the parameter input is required", param="input", code="missing_required_parameter")
        messages = read_input(self._input, self.body.instructions)
        tools, tool_choice = read_tools(self.body.tools), read_tool_choice(self.body.tool_choice)
        self.converse(messages, tools, tool_choice, self._own_options())

        self._turn = self.new_turn()
        self._spelling = Spelling(self.engine.tokenizer)
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0
        self._numbers = itertools.count()

    async def whole(self) -> Json:
        result = await self.generate(0)
        self._keep_logprobs(result)
        self._turn.read(result)
        return self._finish(result)

    async def events(self) -> AsyncGenerator[Json]:
        unsent = ["created", "in_progress"]
        async with aclosing(self.stream(0)) as chunks:
            async for chunk in chunks:
                while unsent:
                    yield self._event(unsent.pop(0), response=self._response("in_progress", []))
                self._keep_logprobs(chunk)
                for event in self._spell(self._turn.add(chunk), "completed"):
                    yield event
        [result] = self.results
        for event in self._spell(self._turn.end(), self._status(result)):
            yield event
        yield self._event(self._status(result), response=self._finish(result))

    def failure_events(self, error: BaseException) -> list[Json]:
        status, body = self.error_body(error)
        code, message = "server_error" if status >= 500 else "invalid_prompt", body["error"]["message"]
        failed = self._response("failed", self._output("incomplete")) | {"error": {"code": code, "message": message}}
        # OpenAI's client raises on the key "error"; others read the flat fields, or wait for the last event.
        flat = {"type": "error", "sequence_number": next(self._numbers), "code": code, "message": message}
        return [flat | {"param": None} | body, self._event("failed", response=failed)]

    # The request

    def _read_format(self) -> None:
        if (wanted := self.body.text.format) is None:
            return
        if self.body.response_format is not None:
            raise WireError("text.format excludes response_format", param="text.format")
        if wanted.type == "json_schema" and wanted.json_schema is None:
            raise WireError("text.format.schema is required", param="text.format.schema")
        schema = wanted.json_schema and with_description(wanted.json_schema, wanted.description)
        self.body.response_format = ResponseFormat(type=wanted.type, schema=schema)

    def _earlier_items(self) -> list[Item]:
        if (earlier := self.body.previous_response_id) is None:
            return []
        if (items := self.host.store.get(earlier)) is None:
            message = f"Previous response with id '{earlier[:80]}' not found."
            raise WireError(message, param="previous_response_id", code="previous_response_not_found")
        return items_of(items, "previous_response_id")

    def _new_items(self) -> list[Item]:
        given = self.body.input
        items = items_of([{"role": "user", "content": given}] if isinstance(given, str) else given, "input")
        # Each reference is a few bytes that stand for many, so together they get the limit of a body.
        referred: dict[str, dict[str, Json]] = {}
        room = self.host.limits.body_bytes
        for item in items:
            if item.fields.get("type") == "item_reference" or item.fields.keys() == {"id"}:
                item.fields = self._look_up(item, referred)
                room -= len(str(item.fields))
                if room < 0:
                    raise WireError("the items that input refers to are larger than a body may be", status=413)
        return items

    def _look_up(self, reference: Item, referred: dict[str, dict[str, Json]]) -> Json:
        item_id = reference.need("id", str)
        response_id = "resp_" + (match[1] if (match := _ITEM_ID.fullmatch(item_id)) else "")
        if response_id not in referred:
            items = self.host.store.get(response_id) or []
            referred[response_id] = {item["id"]: item for item in items if _is_from(item, response_id)}
        if item_id not in referred[response_id]:
            raise WireError(f"Item with id '{item_id[:80]}' not found.", param="input", status=404)
        return referred[response_id][item_id]

    def _own_options(self) -> dict[str, Any]:
        wants_logprobs = self.body.top_logprobs or "message.output_text.logprobs" in self.body.include
        options = self.one_answer() | {"logprobs": self.body.top_logprobs if wants_logprobs else None}
        if self.body.truncation is not None and self.body.truncate is None:
            options["truncate"] = "keep_end" if self.body.truncation == "auto" else None
        return options

    # The answer

    def _status(self, result: Result) -> str:
        return "incomplete" if self.is_cut(result) else "completed"

    def _finish(self, result: Result) -> Json:
        """The final response. It is stored first, since the client may refer to it the moment that it has it."""
        status, usage = self._status(result), self.usage()
        response = self._response(status, self._output(status))
        if self.body.store:
            self.host.store.put(response["id"], [item.fields for item in self._input] + response["output"])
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
        wanted = body.text.format or TextFormat(type="text")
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
            "tools": body.tools or [],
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
            call = {"call_id": "call_" + self.part_id(part), "name": part.name, "arguments": part.text}
            return {"type": "function_call", **item, **call}
        content = [] if status == "in_progress" else [self._content(part)]
        if part.kind == "thought":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _item_id(self, part: TurnPart) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self.key}{part.position:04x}"

    def _content(self, part: TurnPart) -> Json:
        if part.kind == "thought":
            return {"type": "reasoning_text", "text": part.text}
        logprobs = list(self._logprobs) if part.text else []
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprobs}

    def _keep_logprobs(self, news: Chunk | Result) -> None:
        for token, logprob, best in zip(news.tokens, news.logprobs or (), alternatives(news), strict=False):
            if token not in self.engine.info.eos_tokens:
                self._logprobs.append(self._spelling.chat_entry(token, logprob, best))

    # The stream

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _spell(self, events: Iterable[PartEvent], status: str) -> Iterator[Json]:
        """`status` is that of a part that ends among these events."""
        for step, part, text in events:
            # A call has its arguments in the item itself. The others have their text in a content part.
            name, is_call = _TEXT_EVENTS[part.kind], part.kind == "call"
            place: Json = {"item_id": self._item_id(part), "output_index": part.position}
            place |= {} if is_call else {"content_index": 0}
            if step == "begun":
                yield self._event("output_item.added", output_index=part.position, item=self._item(part, "in_progress"))
                if not is_call:
                    yield self._event("content_part.added", **place, part=self._content(part))
            elif step == "grown":
                yield self._event(f"{name}.delta", **place, delta=text, **self._unsent_logprobs(part))
            elif is_call:
                yield self._event(f"{name}.done", **place, name=part.name, arguments=part.text)
            else:
                logprobs = {"logprobs": list(self._logprobs)} if part.kind == "content" else {}
                yield self._event(f"{name}.done", **place, text=part.text, **logprobs)
                yield self._event("content_part.done", **place, part=self._content(part))
            if step == "ended":
                yield self._event("output_item.done", output_index=part.position, item=self._item(part, status))

    def _unsent_logprobs(self, part: TurnPart) -> Json:
        if part.kind != "content":
            return {}
        unsent, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        return {"logprobs": unsent}


def _is_from(item: Json, response_id: str) -> bool:
    return isinstance(item.get("id"), str) and response_id.removeprefix("resp_") in item["id"]
