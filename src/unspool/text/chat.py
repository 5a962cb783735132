"""Chat messages to tokens, through the model's template."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from unspool.checkpoint import read_json
from unspool.errors import InputError

if TYPE_CHECKING:
    from jinja2 import Template

    from unspool.text.tokenizer import Tokenizer

_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class ChatTemplate:
    def __init__(
        self, source: str | Mapping[str, str], named_tokens: Mapping[str, str], control_tokens: Iterable[str]
    ) -> None:
        self._sources = {"default": source} if isinstance(source, str) else dict(source)
        self.source = self._sources.get("default") or next(iter(self._sources.values()))
        self._named_tokens = dict(named_tokens)
        names = sorted(control_tokens, key=len, reverse=True)
        self.control = re.compile("(" + ("|".join(map(re.escape, names)) or "(?!)") + ")")

    def has_control_token(self, text: str) -> bool:
        return self.control.search(text) is not None

    def render(self, messages: Sequence[Mapping[str, Any]], /, **template_args: Any) -> str:
        source = self._sources.get("tool_use", self.source) if template_args.get("tools") else self.source
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return _compile(source).render(self._named_tokens | defaults | template_args | {"messages": messages})
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"the chat template cannot render these messages: {error}") from error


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
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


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


def check_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """Return copies, with content that is all text parts joined into one string."""
    checked = []
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"message {number} must be a mapping with a 'role' and a 'content'")
        content = message.get("content")
        if isinstance(content, list | tuple):
            if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
                raise InputError(f"message {number} has a part that is not text; pass other inputs as ids and context")
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise InputError(f"the content of message {number} must be text, not {type(content).__name__}")
        checked.append({**message, "content": content})
    return checked


def encode_chat(
    tokenizer: "Tokenizer", template: ChatTemplate, messages: Sequence[Any], template_args: Mapping[str, Any]
) -> list[int]:
    """Only the template's own control tokens become control tokens; those named in the caller's text stay text."""
    control, marker = template.control, f"q{secrets.token_hex(8)}"
    hidden: list[str] = []

    def hide(match: re.Match[str]) -> str:
        hidden.append(match[0])
        return f"{marker}x{len(hidden) - 1}x"

    safe_messages, safe_args = _map_strings([messages, template_args], lambda text: control.sub(hide, text))
    rendered = template.render(safe_messages, **safe_args)
    if not hidden:
        return tokenizer.encode(rendered, control=True)
    tokens: list[int] = []
    for number, piece in enumerate(control.split(rendered)):
        if number % 2:
            tokens.append(tokenizer.control_tokens[piece])
        elif piece:
            text = re.sub(rf"{marker}x(\d+)x", lambda match: hidden[int(match[1])], piece)
            tokens += tokenizer.encode_continuation(text) if tokens else tokenizer.encode(text)
    return tokens


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value


@lru_cache(maxsize=16)
def _compile(source: str) -> "Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise InputError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own tojson escapes for HTML and sorts keys, which no model was trained on.
    environment.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False, **style})
    environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    # The `generation` block only marks spans for training.
    plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
    return environment.from_string(plain)
