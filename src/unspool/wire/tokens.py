"""POST /tokenize and /detokenize, in vLLM's spelling and in llama.cpp's."""

from typing import Any

from unspool.text.tokenizer import Tokenizer
from unspool.wire.bodies import Addressed
from unspool.wire.chat import ChatCompletion
from unspool.wire.exchange import Exchange
from unspool.wire.failures import WireError
from unspool.wire.items import Json
from unspool.wire.logprobs import TokenNames

_CHAT_FIELDS = {"messages", "tools", "template_args", "add_generation_prompt", "continue_final_message"}


class TokenizeBody(Addressed):
    # vLLM
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    tools: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    # llama.cpp
    content: str | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Addressed):
    tokens: list[int]


class Tokenize(Exchange):
    task = None
    body: TokenizeBody

    async def whole(self) -> Json:
        if [self.body.prompt, self.body.messages, self.body.content].count(None) != 2:
            raise WireError("give exactly one of prompt, messages and content", param="prompt")
        if (tokenizer := self.engine.tokenizer) is None:
            raise WireError("this model has no tokenizer")
        return await self.engine.in_thread(lambda: self._answer(self._encode(tokenizer), TokenNames(tokenizer)))

    def _answer(self, tokens: list[int], names: TokenNames) -> Json:
        answer: Json = {"tokens": tokens, "count": len(tokens), "max_model_len": self.engine.info.context_length}
        if self.body.return_token_strs:
            answer["token_strs"] = [names.name(token) for token in tokens]
        if self.body.with_pieces:
            answer["tokens"] = [{"id": token, "piece": _piece(names.bytes_of(token))} for token in tokens]
        return answer

    def _encode(self, tokenizer: Tokenizer) -> list[int]:
        body = self.body
        if body.messages is not None:
            return ChatCompletion(self.host, body.model_dump(include=_CHAT_FIELDS)).encode()
        text = body.content or body.prompt or ""
        framed = body.add_special if body.content is not None else body.add_special_tokens is not False
        if text and framed and body.parse_special:
            return self.engine.encode(text)  # Exactly what a completion would feed.
        return tokenizer.encode(text, control=body.parse_special, framed=framed)


class Detokenize(Exchange):
    task = None
    body: DetokenizeBody

    async def whole(self) -> Json:
        text = await self.engine.in_thread(lambda: self.engine.decode(self.body.tokens, control=True))
        return {"prompt": text, "content": text}


def _piece(raw: bytes) -> str | list[int]:
    """llama.cpp gives the bytes of a token that is only part of a character."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return list(raw)
