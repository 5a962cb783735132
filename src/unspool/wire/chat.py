"""POST /v1/chat/completions: OpenAI's Chat Completions API."""

from collections.abc import Iterator
from typing import Any, cast

from pydantic import Field

from unspool.results import Chunk, Result
from unspool.wire.bodies import MOST_LOGPROBS, ConversationBody
from unspool.wire.choices import Choices, ChoicesBody, ChoiceWriter, trace_entries
from unspool.wire.conversation import Conversation
from unspool.wire.failures import WireError
from unspool.wire.items import Item, Json, items_of
from unspool.wire.logprobs import alternatives
from unspool.wire.messages import read_chat
from unspool.wire.tools import ClientTool, Toolbox, ToolKind


class ChatBody(ChoicesBody, ConversationBody):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    functions: list[dict[str, Any]] | None = None
    function_call: str | dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    documents: list[dict[str, Any]] | None = None


class ChatCompletion(Choices, Conversation):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def read(self) -> None:
        definitions, choice = self._given_tools()
        tools = _read_tools(definitions)
        tool_choice = _read_tool_choice(choice, tools)
        messages = read_chat(self.body.messages)
        self.converse(messages, tools, tool_choice, self._own_options(), continues=self.body.continue_final_message)

    def new_writer(self, position: int, index: int) -> "ChatChoice":
        return ChatChoice(self, index)

    def preamble(self) -> Json:
        return self.prompt_ids(0)

    def usage_fields(self) -> Json:
        return super().usage_fields() | {"completion_tokens_details": {"reasoning_tokens": self.usage().thought}}

    def _given_tools(self) -> tuple[list[Json] | None, str | Json | None]:
        """`functions` is the older spelling, which allows one call in a turn."""
        body = self.body
        if not body.functions and body.function_call is None:
            return body.tools, body.tool_choice
        if body.tools or body.tool_choice is not None:
            raise WireError("functions and function_call exclude tools and tool_choice", param="functions")
        body.parallel_tool_calls = False
        tools = [{"type": "function", "function": function} for function in body.functions or ()]
        if isinstance(body.function_call, dict):
            return tools, {"type": "function", "function": body.function_call}
        return tools, body.function_call

    def _own_options(self) -> dict[str, Any]:
        body = self.body
        options: dict[str, Any] = {}
        if body.max_completion_tokens is not None:
            options["max_tokens"] = body.max_completion_tokens
        if body.logprobs or body.n_probs:
            options["logprobs"] = body.top_logprobs or body.n_probs or 0
        elif body.top_logprobs:
            raise WireError("top_logprobs needs logprobs to be true", param="top_logprobs")
        elif body.logprobs is False:
            options["logprobs"] = None

        if body.documents and not self.template_reads("documents"):
            message = "this model's chat template has no place for documents; put their text in a message"
            raise WireError(message, param="documents", code="unsupported_parameter")
        template_args: dict[str, Any] = {} if body.documents is None else {"documents": body.documents}
        # vLLM wants this off beside continue_final_message. Here the answer's opening is what the text follows.
        if body.add_generation_prompt is not None and not body.continue_final_message:
            template_args["add_generation_prompt"] = body.add_generation_prompt
        return options | {"template_args": template_args} if template_args else options


def _read_tools(definitions: list[Json] | None) -> Toolbox:
    tools = Toolbox()
    for definition in items_of(definitions or [], "tools"):
        if not tools.leaves_out(definition):
            tool = _named(definition)
            tools.add(tool, definition.fields[tool.kind])
    return tools


def _read_tool_choice(choice: str | Json | None, tools: Toolbox) -> str | Json | None:
    if not isinstance(choice, dict):
        return choice
    item = Item(choice, "tool_choice")
    tools.refuse_built_in(item)
    if choice.get("type") == "allowed_tools":
        allowed = item.child("allowed_tools")
        named = [_named(tool) for tool in allowed.children("tools") if not tools.leaves_out(tool)]
        return tools.allow(allowed.one_of("mode", ("auto", "required")), named)
    return tools.demand(_named(item)) if choice.get("type") == "custom" else choice


def _named(item: Item) -> ClientTool:
    kind = cast(ToolKind, item.one_of("type", ("function", "custom"), default="function"))
    return ClientTool(item.child(kind).need("name", str), kind)


class ChatChoice(ChoiceWriter):
    exchange: ChatCompletion

    def __init__(self, exchange: ChatCompletion, index: int) -> None:
        super().__init__(exchange, index)
        self.calls_reason = "function_call" if exchange.body.functions else "tool_calls"
        self._turn = exchange.new_turn()
        self._calls = 0
        self._tokens_seen = 0
        self._has_opened = False

    def whole(self, result: Result) -> Json:
        """The message is the delta of a single chunk that holds everything."""
        message: Json = {"role": "assistant", "content": "", "refusal": None} | self._delta(result)
        for call in message.get("tool_calls", ()):
            del call["index"]
        message["content"] += self.stop_text(result)
        if self._calls and not message["content"]:
            message["content"] = None
        return {"index": self.index, "message": message} | self._per_token(result) | self.outcome(result)

    def opening(self) -> Iterator[Json]:
        if not self._has_opened:
            yield self.saying("")

    def pieces(self, chunk: Chunk) -> Iterator[Json]:
        delta, per_token = self._delta(chunk), self._per_token(chunk)
        if delta or (chunk.tokens and self.shows_tokens):
            yield {"index": self.index, "delta": delta, "finish_reason": None} | per_token

    def saying(self, text: str) -> Json:
        delta = {"content": text} if text else {}
        if not self._has_opened:  # Clients expect the role in the first delta, and would join it to one in a second.
            delta, self._has_opened = {"role": "assistant", "content": text}, True
        return {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _delta(self, news: Result | Chunk) -> Json:
        delta: Json = {}
        calls: dict[int, Json] = {}
        for step, part, text in self._turn.add(news):
            kind, key = part.tool.kind, "input" if part.tool.kind == "custom" else "arguments"
            if part.kind == "call" and step == "begun":
                call_id = "call_" + self.exchange.part_id(part, self.index)
                calls[self._calls] = {"id": call_id, "type": kind, kind: {"name": part.tool.name, key: ""}}
                self._calls += 1
            elif part.kind == "call" and step == "grown":
                calls.setdefault(self._calls - 1, {kind: {key: ""}})[kind][key] += text
            elif step == "grown":
                name = "content" if part.kind == "content" else "reasoning_content"
                delta[name] = delta.get(name, "") + text
        if calls and self.exchange.body.functions:
            delta["function_call"] = calls[0]["function"]
        elif calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        return delta

    def _per_token(self, news: Result | Chunk) -> Json:
        """As in OpenAI's chat API, the end token has no entry. Nor has a prefilled answer."""
        given = self.exchange.prefill.count_in(news.tokens, self._tokens_seen)
        self._tokens_seen += len(news.tokens)
        ends = self.exchange.engine.info.eos_tokens
        shown = [at for at, token in enumerate(news.tokens) if at >= given and token not in ends]

        fields: Json = {"logprobs": None}
        if self.exchange.with_logprobs:
            logprobs, best = news.logprobs or (), alternatives(news)
            content = [self.exchange.names.chat_entry(news.tokens[at], logprobs[at], best[at]) for at in shown]
            fields["logprobs"] = {"content": content, "refusal": None}
        if self.exchange.body.return_token_ids:
            fields["token_ids"] = news.tokens[given:]
        if self.exchange.body.trace:
            trace = trace_entries(news)
            fields["trace"] = [trace[at] for at in shown]
        return fields
