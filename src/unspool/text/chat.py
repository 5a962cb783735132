"""Read a model's chat template, and render messages with it."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from types import GeneratorType
from typing import TYPE_CHECKING, Any, NoReturn

from unspool.checkpoint import read_json
from unspool.errors import InputError
from unspool.text import names_pattern
from unspool.text.capabilities import USER, TemplateCapabilities
from unspool.text.messages import Marked, Message
from unspool.text.piece_cache import PieceCache, overlapping_pieces

if TYPE_CHECKING:
    from jinja2 import Template

    from unspool.text.tokenizer import Tokenizer

_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_STAND_IN = f"q{secrets.token_hex(8)}"
"""While a chat is rendered, a marker in the caller's text is hidden as this, its name in hex, and an x."""
_HIDDEN_MARKER = re.compile(_STAND_IN + "((?:[0-9a-f]{2})+)x")


class ChatTemplate:
    def __init__(
        self, source: str | Mapping[str, str], named_tokens: Mapping[str, str], markers: Iterable[str]
    ) -> None:
        """`markers` are the names of the tokens that only the template may write."""
        self.sources = {"default": source} if isinstance(source, str) else dict(source)
        self.source = self.sources.get("default") or next(iter(self.sources.values()))
        self._named_tokens = dict(named_tokens)
        self.markers = names_pattern(markers)
        self.start = ""
        """Goes before every chat that does not begin with it."""
        self._pieces = PieceCache()

    @cached_property
    def capabilities(self) -> TemplateCapabilities:
        return TemplateCapabilities(self.sample, self.markers)

    @cached_property
    def _no_tools(self) -> list[Any] | None:
        """A template that is meant for tools alone fails on None, which is what transformers passes."""
        return None if self.sample(USER, tools=None) or not self.sample(USER, tools=[]) else []

    def has_control_token(self, text: str) -> bool:
        return self.markers.search(text) is not None

    def render(self, messages: Sequence[Mapping[str, Any]], /, **template_args: Any) -> str:
        source = self.sources.get("tool_use", self.source) if template_args.get("tools") else self.source
        arguments = {"add_generation_prompt": True, "documents": None} | template_args
        if "tools" not in arguments:
            arguments["tools"] = self._no_tools
        try:
            text = _compile(source).render(self._named_tokens | arguments | {"messages": messages})
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"the chat template cannot render these messages: {error}") from error
        return text if text.lstrip().startswith(self.start) else self.start + text

    def render_chat(self, messages: Sequence[Message], template_args: Mapping[str, Any]) -> str:
        """Only the template's own markers are in the text. Those in the caller's are hidden until `encode`."""
        if template_args.get("continue_final_message"):
            raise InputError("continue_final_message is not a template argument; pass that text as prefix")
        shown, arguments = self._with_markers_hidden([self.capabilities.present(messages), template_args])
        return self.render(shown, **arguments)

    def encode(self, text: str, tokenizer: "Tokenizer", salt: str | None) -> list[int]:
        """The template's markers become their tokens, while the hidden ones are tokenized as plain text."""
        if _STAND_IN not in text:
            return self._encode_whole(text, tokenizer, salt)
        tokens: list[int] = []
        for number, piece in enumerate(self.markers.split(text)):
            if number % 2:
                tokens.append(tokenizer.markers[piece])
            elif _STAND_IN in piece:
                restored = _HIDDEN_MARKER.sub(lambda hidden: bytes.fromhex(hidden[1]).decode(errors="replace"), piece)
                tokens += self._pieces.tokens(tokenizer.encode_plainly, restored, salt)
            elif piece:
                encode = tokenizer.encode_continuation if tokens else tokenizer.encode
                tokens += self._pieces.tokens(encode, piece, salt)
        return tokens

    def _with_markers_hidden(self, value: Any) -> Any:
        hide = self._with_markers_hidden
        if isinstance(value, Marked):
            return "".join(text if is_markup else hide(text) for text, is_markup in value.pieces)
        if isinstance(value, str):
            return self.markers.sub(lambda marker: f"{_STAND_IN}{marker[0].encode().hex()}x", value)
        if isinstance(value, Mapping):
            return {hide(key): hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [hide(item) for item in value]
        return value

    def _encode_whole(self, text: str, tokenizer: "Tokenizer", salt: str | None) -> list[int]:
        tokens: list[int] = []
        for piece, marker in overlapping_pieces(text, self.markers):
            own = self._pieces.tokens(tokenizer.encode_markup, piece, salt)
            is_cut_cleanly = marker is None or own[-1:] == [tokenizer.markers.get(marker)]
            if not is_cut_cleanly or (tokens and own[:1] != tokens[-1:]):
                return tokenizer.encode_markup(text)  # This tokenizer does not always read a marker as its token.
            tokens[-1:] = own
        return tokens

    def sample(self, *messages: Mapping[str, Any], **template_args: Any) -> str:
        """A made-up conversation, to learn from. Empty where the template refuses it."""
        try:
            return self.render(deepcopy(list(messages)), **{"add_generation_prompt": False} | deepcopy(template_args))
        except InputError:
            return ""


def read_template(folder: Path, tokenizer_config: Mapping[str, Any]) -> str | dict[str, str] | None:
    """As in transformers, template files replace whatever the configs hold."""
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        paths = {"default": default} | paths
    if paths:
        return {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items()}
    template = tokenizer_config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    return {entry["name"]: entry["template"] for entry in template} if isinstance(template, list) else template


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping | Message) for item in prompt[:1])


def frame_prompt(prompt: Any, system: Any, chats: bool) -> Any:
    """Make text a user's message if `chats`, and give messages a system message if they have none."""
    if chats and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if system is None:
        return prompt
    if not is_chat(prompt):
        raise InputError("system needs a model with a chat template, a prompt of text or messages, and no raw")
    has_own = prompt[0].get("role") == "system"
    return prompt if has_own else [{"role": "system", "content": system}, *prompt]


@lru_cache(maxsize=16)
def _compile(source: str) -> "Template":
    from jinja2.sandbox import SandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise InputError(message)

    def to_json(value: Any, **style: Any) -> str:
        return json.dumps(
            list(value) if isinstance(value, GeneratorType) else value, **{"ensure_ascii": False, **style}
        )

    # Templates that were written for llama.cpp append to lists, so every template gets a copy of what it renders.
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    # Jinja's own tojson escapes for HTML and sorts keys, which no model was trained on.
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    # The `generation` block only marks spans for training.
    plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
    return environment.from_string(plain)
