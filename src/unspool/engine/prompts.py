"""A caller's prompt as the tokens that the model reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from unspool.backends.protocol import Backend
from unspool.engine.images import ImageReader, has_images
from unspool.errors import InputError, PromptTooLongError
from unspool.options import Options, token_ids
from unspool.text.chat import ChatTemplate, is_chat
from unspool.text.chat_tokens import encode_chat
from unspool.text.limits import MAX_CHARACTERS, Room, check_length
from unspool.text.messages import Message, read_messages
from unspool.text.tokenizer import Tokenizer
from unspool.text.turns import drop_turns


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

    def encode(self, prompt: Any, template_args: Mapping[str, Any], name: str = "the prompt") -> list[int]:
        if isinstance(prompt, str):
            check_length(name, len(prompt))
            tokens = self._framed(prompt)
            if len(tokens) > 1 and tokens[0] == tokens[1] == self.bos_token and self._adds_bos():
                del tokens[0]
        elif is_chat(prompt):
            if template_args.get("continue_final_message"):
                raise InputError("continue_final_message is not a template argument; pass that text as prefix")
            messages = read_messages(prompt)
            tokenizer, template = self.needs_tokenizer("a chat prompt"), self.needs_template()
            expand = partial(self.images.expand, messages) if has_images(messages) else str
            tokens = encode_chat(tokenizer, template, messages, template_args, expand)
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str):
            raise InputError(
                f"{name} is a list of strings, not text or token ids; generate_batch takes several prompts"
            )
        elif isinstance(prompt, list | tuple | range) or hasattr(prompt, "tolist"):
            tokens = token_ids(name, prompt)
        else:
            raise InputError(f"{name} must be a string, chat messages or token ids, not {type(prompt).__name__}")
        check_range(name, tokens, self.input_size)
        return tokens or self.start(name)

    def start(self, name: str = "the prompt") -> list[int]:
        if self.bos_token is None:
            raise InputError(f"{name} is empty and the model has no start token; give some text, or load(bos_token=)")
        return [self.bos_token]

    def bounded(self, prompt: Any, options: Options, name: str = "the prompt") -> Any:
        """Refuse a huge text before it is tokenised or, under `truncate`, drop the part that cannot be kept."""
        longest, _ = self._longest(options, 0, 0)
        if self.tokenizer is None or longest is None:
            return prompt
        room = Room(self.tokenizer, longest, options.truncate)
        if is_chat(prompt):
            return room.chat(name, read_messages(prompt))
        return room.text(name, prompt) if isinstance(prompt, str) else prompt

    def check_output(self, name: str, output: Any, options: Options) -> None:
        """Refuse a huge text that stands where the model's own output would."""
        if self.tokenizer is not None and isinstance(output, str):
            context = None if options.window else self.backend.context_length
            longest = min(context or MAX_CHARACTERS, options.max_tokens or MAX_CHARACTERS)
            Room(self.tokenizer, longest).text(name, output)

    def fit_chat(self, messages: list[Message], options: Options, needed: int, wanted: int) -> list[Message]:
        """Under `truncate`, the whole turns that fit. What is then still too long is for `fit` to cut."""
        longest, _ = self._longest(options, needed, wanted)
        if options.truncate is None or longest is None:
            return messages
        tokenizer = self.needs_tokenizer("a chat prompt")
        return drop_turns(
            messages,
            options.truncate,
            longest,
            chat_length=lambda kept: len(self.encode(kept, options.template_args)),
            text_length=lambda text: len(tokenizer.encode(text)),
        )

    def fit(
        self, prompt: Any, tokens: list[int], options: Options, needed: int, wanted: int, name: str = "the prompt"
    ) -> list[int]:
        """Refuse a prompt that leaves no room for `needed` more tokens, or truncate it to leave room for `wanted`."""
        longest, reason = self._longest(options, needed, wanted)
        if longest is None or len(tokens) <= longest:
            return tokens
        if options.truncate is None or longest < 1:
            advice = "; shorten it, or pass truncate='keep_end' or 'keep_start'" if longest > 0 else ""
            raise PromptTooLongError(f"{name} has {len(tokens)} tokens, but {reason}{advice}")
        frame = self._frame(prompt, options, longest)
        if frame is None:
            raise PromptTooLongError(f"{name} cannot be cut to {longest} tokens without breaking the chat template")
        if options.truncate == "keep_end":
            head = common_start(tokens, frame) if len(frame) < longest else 0
            return tokens[:head] + tokens[len(tokens) - longest + head :]
        tail = min(common_start(tokens[::-1], frame[::-1]), longest - 1)
        return tokens[: longest - tail] + tokens[len(tokens) - tail :]

    def _longest(self, options: Options, needed: int, wanted: int) -> tuple[int | None, str]:
        """The most tokens that a prompt may have, and why."""
        longest = self.backend.source_length
        reason = f"the model's encoder takes {longest}"
        if not self.backend.encoder_decoder:
            room = None if options.window else self.backend.context_length
            longest = None if room is None else room - (wanted if options.truncate else needed)
            reason = f"the model's context of {room} must also hold {needed} of the output"
            if room is not None and options.max_prompt_tokens is not None:
                longest = room - needed
        if options.max_prompt_tokens is not None and (longest is None or options.max_prompt_tokens <= longest):
            return options.max_prompt_tokens, f"max_prompt_tokens is {options.max_prompt_tokens}"
        return longest, reason

    def _frame(self, prompt: Any, options: Options, longest: int) -> list[int] | None:
        """The prompt without the text that a cut falls in. The cut spares this, so every word keeps its role."""
        if not is_chat(prompt):
            return self._framed("") if self.tokenizer and isinstance(prompt, str) else []
        messages = read_messages(prompt)
        by_size = sorted(messages, key=lambda message: -len(message.text))
        longest_spoken = [message for message in by_size if message.role != "system"][:1]
        for cut in (*longest_spoken, by_size[0]):
            # One character stays, as some templates leave out a message that is empty.
            parts = ["§" if isinstance(part, str) else part for part in cut.parts] if cut.images else ["§"]
            emptied = replace(cut, parts=tuple(parts))
            frame = self.encode([emptied if each is cut else each for each in messages], options.template_args)
            if len(frame) < longest:
                return frame
        return None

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
        """Tokenise the two as one text; a token that spans the seam belongs to the continuation."""
        whole = self.encode(prompt + continuation, {})
        if not continuation:
            return whole, []
        alone = self.encode(head, {}) if (head := prompt.rstrip(" ")) else self._framed("")
        seam = common_start(alone, whole)
        check_range("the continuation", whole[seam:], self.backend.vocab_size)
        return whole[:seam] or self.start(), whole[seam:]

    def _framed(self, text: str) -> list[int]:
        """An encoder reads a finished text. A decoder continues it, so it gets no end token."""
        tokenizer = self.needs_tokenizer("a text prompt")
        tokens = tokenizer.encode(text, control=True, framed=True)
        return tokens[:-1] if tokenizer.appends_end and not self.backend.encoder_decoder else tokens

    def _adds_bos(self) -> bool:
        return self._framed("")[:1] == [self.bos_token]


def common_start(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))


def check_range(name: str, tokens: Sequence[int], size: int) -> None:
    if tokens and ((worst := min(tokens)) < 0 or (worst := max(tokens)) >= size):
        raise InputError(f"{name} holds id {worst}, out of range for the model's vocabulary (0 to {size - 1})")


def unpad(batch: Mapping[str, Any]) -> list[list[int]]:
    """The rows of a tokenizer's padded output, without their padding."""
    if unknown := set(batch) - {"input_ids", "attention_mask", "token_type_ids"}:
        raise InputError(f"a padded batch cannot carry {', '.join(sorted(unknown))}; use Request(ids, context=...)")
    if "input_ids" not in batch:
        raise InputError("a padded batch must have input_ids")
    rows = [token_ids("a row of input_ids", row) for row in batch["input_ids"]]
    if "attention_mask" not in batch:
        return rows
    masks = [list(mask) for mask in batch["attention_mask"]]
    if [len(mask) for mask in masks] != [len(row) for row in rows]:
        raise InputError("attention_mask must have the shape of input_ids")
    return [[t for t, kept in zip(row, mask, strict=True) if kept] for row, mask in zip(rows, masks, strict=True)]
