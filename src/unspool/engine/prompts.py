"""The way from a caller's prompt to the tokens that the model reads: read, render, encode, and fit to the limit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from unspool.backends.protocol import Backend
from unspool.constraints.protocol import Constraint
from unspool.conversation.request import ChatRequest, answer_after_text
from unspool.engine.images import ImageReader
from unspool.errors import InputError, PromptTooLongError
from unspool.options import DEFAULT_MAX_TOKENS, Options, token_ids
from unspool.text.chat import ChatTemplate, is_chat
from unspool.text.infill import Infill
from unspool.text.messages import Image, Message, read_messages
from unspool.text.tokenizer import MAX_CHARACTERS, Tokenizer, check_length
from unspool.text.truncation import Clipper, drop_turns

PROMPT = "the prompt"


@dataclass(frozen=True)
class Chat:
    """What a template renders."""

    messages: list[Message]
    template_args: Mapping[str, Any] = field(default_factory=dict)
    markup: str = ""
    """Text of our own to follow the generation prompt, whose markers become tokens as the template's do."""
    dropped: str = ""
    """An end of the generation prompt that the output's prefix takes the place of."""
    salt: str | None = None
    schema_request: str | None = None
    """The part of a message that shows the schema. No cut falls in it."""

    @property
    def name(self) -> str:
        """What a refusal calls it. The caller did not write the schema's part, and may not know that it is there."""
        if self.schema_request is None:
            return PROMPT
        return f"{PROMPT} with the schema's descriptions, which show_schema=False leaves out,"

    @property
    def has_images(self) -> bool:
        return any(message.images for message in self.messages)


Content: TypeAlias = str | Chat | Infill | list[int] | None
"""None is for a model with an encoder whose source is all in `context`."""


@dataclass(frozen=True)
class Prompt:
    content: Content
    tokens: list[int] | None
    constraint: Constraint | None = None
    """For the whole answer, with its thought and calls."""


class TokenLimit(NamedTuple):
    tokens: int | None
    reason: str


def room(backend: Backend, window: int | None, used: int = 0) -> int | None:
    """How many tokens the model's context holds beside `used`. It sets no limit under a window."""
    if window is not None or backend.context_length is None:
        return None
    return backend.context_length - used


def output_reserve(context: int, max_tokens: int | None) -> int:
    """How many tokens a prompt that is cut leaves to the output."""
    if max_tokens is None:
        max_tokens = min(DEFAULT_MAX_TOKENS, context // 2)
    return max(1, max_tokens if max_tokens < context else context // 2)


def prompt_limit(backend: Backend, options: Options, output: int | None = None) -> TokenLimit:
    """The most tokens that a prompt may have. `output` is the length of what follows it, where that is known."""
    tokens, reason = backend.source_length, f"the model's encoder takes {backend.source_length}"
    if not backend.encoder_decoder:
        context = room(backend, options.window)
        needed = int(options.max_tokens != 0) if output is None else output
        reserved = needed
        if context is not None and output is None and options.truncate and options.max_prompt_tokens is None:
            reserved = output_reserve(context, options.max_tokens)
        tokens = room(backend, options.window, reserved)
        reason = f"the model's context of {context} must also hold {needed} of the output"
    if options.max_prompt_tokens is not None and (tokens is None or options.max_prompt_tokens <= tokens):
        return TokenLimit(options.max_prompt_tokens, f"max_prompt_tokens is {options.max_prompt_tokens}")
    return TokenLimit(tokens, reason)


@dataclass(frozen=True)
class PromptEncoder:
    backend: Backend
    tokenizer: Tokenizer | None
    bos_token: int | None
    images: ImageReader

    @property
    def input_size(self) -> int:
        return self.backend.input_vocab_size or self.backend.vocab_size

    def needs_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(f"{what} needs a tokenizer, and this model has none; pass token ids, or load(tokenizer=)")
        return self.tokenizer

    def needs_template(self) -> ChatTemplate:
        template = self.needs_tokenizer("a chat prompt").template
        if template is None:
            raise InputError("this model has no chat template; pass the prompt as a string")
        return template

    def read(self, given: Any, options: Options | None, name: str = PROMPT) -> Content:
        """Check a prompt. With `options`, a huge text is refused or roughly cut before the tokenizer sees it."""
        limit = None if options is None else prompt_limit(self.backend, options, 0).tokens
        clipper = None
        if options is not None and self.tokenizer is not None and limit is not None:
            clipper = Clipper(self.tokenizer, limit, options.truncate)
        if isinstance(given, str):
            return clipper.text(name, given) if clipper else given
        if is_chat(given):
            messages = clipper.chat(name, read_messages(given)) if clipper else read_messages(given)
            check_length("the chat", sum(message.size for message in messages))
            return Chat(messages)
        if given is None and self.backend.encoder_decoder:
            return None
        if isinstance(given, list | tuple) and given and isinstance(given[0], str):
            raise InputError(
                f"{name} is a list of strings, not text or token ids; generate_batch takes several prompts"
            )
        if isinstance(given, list | tuple | range) or hasattr(given, "tolist"):
            return token_ids(name, given)
        raise InputError(f"{name} must be a string, chat messages or token ids, not {type(given).__name__}")

    def render(self, content: Content, options: Options, *, any_length: bool = False) -> Prompt:
        """The whole prompt, with the request's tools and schema. Thought and calls become part of the constraint."""
        self.check_output("prefix", options.prefix, options)
        if options.suffix:
            if not isinstance(content, str) or self.backend.encoder_decoder:
                raise InputError("suffix needs text as the prompt, and a model that continues text")
            self._check_size("the suffix", options.suffix, options)
            content = Infill(content, options.suffix)
        if not isinstance(content, Chat):
            constraint = answer_after_text(content, options, self.tokenizer.template if self.tokenizer else None)
            return Prompt(content, self.encode(content), constraint)

        template, prefix = self.needs_template(), options.prefix
        if not isinstance(prefix, str):
            prefix = self.needs_tokenizer("a chat prompt").decode(self.output_tokens("prefix", prefix), control=True)
        request = ChatRequest(content.messages, options, template, prefix)
        chat = Chat(request.messages, request.template_args, salt=options.cache_salt, schema_request=request.schema)
        rendered = template.render_chat(chat.messages, chat.template_args)
        if not (any_length or options.truncate):  # Only now is it known how much of the earlier answers is shown.
            self._check_size(chat.name, rendered, options)
        dropped = request.repeated_markup(rendered)
        markup, constraint = request.answer(rendered.removesuffix(dropped))
        chat = replace(chat, markup=markup, dropped=dropped)
        return Prompt(chat, self._encode_rendered(chat, rendered), constraint)

    def encode(self, content: Content, name: str = PROMPT) -> list[int] | None:
        if content is None:
            return None
        if isinstance(content, Chat):
            return self.encode_chat(content)
        if isinstance(content, Infill):
            return self._checked(name, self._encode_text("") + content.encode(self.needs_tokenizer("suffix")))
        return self._checked(name, self._encode_text(content, name) if isinstance(content, str) else content)

    def encode_chat(self, chat: Chat) -> list[int]:
        return self._encode_rendered(chat, self.needs_template().render_chat(chat.messages, chat.template_args))

    def fit(self, prompt: Prompt, options: Options, output: int | None = None) -> Prompt:
        """Refuse a prompt that is over the limit, or truncate it. A chat first loses whole turns."""
        limit, chat = prompt_limit(self.backend, options, output), prompt.content
        if limit.tokens is None or len(prompt.tokens or ()) <= limit.tokens:
            return prompt
        if not isinstance(chat, Chat):
            return self.cut(prompt, limit, options.truncate)
        if options.truncate:

            def length(messages: list[Message]) -> int:
                return len(self.encode_chat(replace(chat, messages=messages)))

            tokenizer = self.needs_tokenizer("a chat prompt")
            kept = replace(chat, messages=drop_turns(chat.messages, options.truncate, limit.tokens, tokenizer, length))
            prompt = replace(prompt, content=kept, tokens=self.encode_chat(kept))
        return self.cut(prompt, limit, options.truncate, chat.name)

    def cut(self, prompt: Prompt, limit: TokenLimit, keep: str | None, name: str = PROMPT) -> Prompt:
        """Drop the tokens that are over the limit, or refuse the prompt if there is no end to `keep`."""
        tokens, longest = prompt.tokens, limit.tokens
        if tokens is None or longest is None or len(tokens) <= longest:
            return prompt
        if keep is None or longest < 1:
            advice = "; shorten it, or pass truncate='keep_end' or 'keep_start'" if longest > 0 else ""
            raise PromptTooLongError(f"{name} has {len(tokens)} tokens, but {limit.reason}{advice}")
        frame = self._frame(prompt.content, longest)
        if frame is None:
            spared = "the suffix" if isinstance(prompt.content, Infill) else "the chat template"
            raise PromptTooLongError(f"{name} cannot be cut to {longest} tokens without breaking {spared}")
        if keep == "keep_end":
            head = common_start(tokens, frame) if len(frame) < longest else 0
        else:
            head = longest - min(common_start(tokens[::-1], frame[::-1]), longest - 1)
        return replace(prompt, tokens=tokens[:head] + tokens[len(tokens) - longest + head :])

    def check_output(self, name: str, output: Any, options: Options) -> None:
        """Refuse a huge text that stands where the model's own output would."""
        if self.tokenizer is not None and isinstance(output, str):
            limit = min(room(self.backend, options.window) or MAX_CHARACTERS, options.max_tokens or MAX_CHARACTERS)
            Clipper(self.tokenizer, limit).text(name, output)

    def output_tokens(self, name: str, output: str | Sequence[int]) -> list[int]:
        """Text or ids that stand where the model's own output would."""
        if not isinstance(output, str):
            tokens = token_ids(name, output)
        elif self.backend.encoder_decoder:
            tokens = self.needs_tokenizer(f"{name} as text").encode(output, control=True)
        else:
            tokens = self.needs_tokenizer(f"{name} as text").encode_continuation(output, control=True)
        check_range(name, tokens, self.backend.vocab_size)
        return tokens

    def split_jointly(self, prompt: str, continuation: str) -> tuple[list[int], list[int]]:
        """Tokenize the two as one text. A token that spans the seam belongs to the continuation."""
        whole = self._checked(PROMPT, self._encode_text(prompt + continuation))
        if not continuation:
            return whole, []
        seam = common_start(self._encode_text(prompt.rstrip(" ")), whole)
        check_range("the continuation", whole[seam:], self.backend.vocab_size)
        return self._checked(PROMPT, whole[:seam]), whole[seam:]

    def _check_size(self, name: str, text: str, options: Options) -> None:
        """Refuse a huge text before the tokenizer sees all of it."""
        limit = prompt_limit(self.backend, options, 0).tokens
        check_length(name, len(text))
        if limit is not None:
            Clipper(self.needs_tokenizer(name), limit).text(name, text)

    def _encode_rendered(self, chat: Chat, text: str) -> list[int]:
        if chat.template_args.get("add_generation_prompt", True):
            text = text.removesuffix(chat.dropped) + chat.markup
        if chat.has_images:
            text = self.images.expand(chat.messages, text, chat.salt)
        check_length("the chat", len(text))
        tokenizer = self.needs_tokenizer("a chat prompt")
        return self._checked(PROMPT, self.needs_template().encode(text, tokenizer, chat.salt))

    def _encode_text(self, text: str, name: str = PROMPT) -> list[int]:
        """An encoder reads a finished text. A decoder continues it, so it gets no end token."""
        check_length(name, len(text))
        tokenizer = self.needs_tokenizer("a text prompt")
        tokens = tokenizer.encode(text, control=True, framed=True)
        if tokenizer.appends_end and not self.backend.encoder_decoder:
            tokens = tokens[:-1]
        # A text may spell the start token that the tokenizer adds too.
        if text and tokens[:2] == [self.bos_token] * 2 and self._encode_text("")[:1] == [self.bos_token]:
            tokens = tokens[1:]
        return tokens

    def _checked(self, name: str, tokens: list[int]) -> list[int]:
        check_range(name, tokens, self.input_size)
        if tokens:
            return tokens
        if self.bos_token is None:
            raise InputError(f"{name} is empty and the model has no start token; give some text, or load(bos_token=)")
        return [self.bos_token]

    def _frame(self, content: Content, longest: int) -> list[int] | None:
        """The prompt without the text that a cut falls in. A cut spares these tokens, so the template stays whole."""
        if isinstance(content, Infill):
            frame = self.encode(replace(content, prefix="")) or []
            return frame if len(frame) < longest else None
        if not isinstance(content, Chat):
            return self._encode_text("") if isinstance(content, str) else []
        by_size = sorted(content.messages, key=lambda message: -len(message.text))
        longest_spoken = [message for message in by_size if message.role != "system"][:1]
        for cut in (*longest_spoken, by_size[0]):
            # One character stays, as some templates leave out a message that is empty.
            parts: list[str | Image] = ["§"]
            if cut.images or content.schema_request in cut.parts:
                parts = [
                    part if isinstance(part, Image) or part == content.schema_request else "§" for part in cut.parts
                ]
            messages = [replace(cut, parts=tuple(parts)) if each is cut else each for each in content.messages]
            frame = self.encode_chat(replace(content, messages=messages))
            if len(frame) < longest:
                return frame
        return None


def common_start(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))


def check_range(name: str, tokens: Sequence[int], size: int) -> None:
    if tokens and ((worst := min(tokens)) < 0 or (worst := max(tokens)) >= size):
        raise InputError(f"{name} holds id {worst}, out of range for the model's vocabulary (0 to {size - 1})")
