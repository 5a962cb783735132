"""The tools of all three APIs as the engine's, and the engine's calls under the names that the client knows."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Literal, NamedTuple

from unspool.text.messages import Call, to_json_text
from unspool.wire.failures import WireError
from unspool.wire.items import Item, Json

ToolKind = Literal["function", "custom", "tool_search"]
_BUILT_IN = re.compile(
    r"(web_search|file_search|tool_search|code_interpreter|image_generation|computer|mcp|video_read)\w*"
    r"|(local_)?shell|apply_patch|clock|programmatic_tool_calling|\w+_\d{8}"
)
"""The types of tool that only OpenAI or Anthropic can run or describe. Anthropic's end in a date."""
_TOP_NAMESPACE = "functions"
"""OpenAI's name for the tools outside all other namespaces."""
_LONGEST_NAME = 128


class ClientTool(NamedTuple):
    name: str
    kind: ToolKind = "function"
    namespace: str | None = None


class Toolbox:
    def __init__(self) -> None:
        self.definitions: dict[str, Json] = {}
        """By the name that the model sees."""
        self.withdrawn: set[str] = set()
        """Those of them that may no longer be called."""
        self._tools: dict[str, ClientTool] = {}
        self._namesakes: defaultdict[str, set[str]] = defaultdict(set)
        self._left_out: dict[str, str] = {}
        """The types of the built-in tools, by their names."""

    def __getitem__(self, name: str) -> ClientTool:
        return self._tools[name]

    def leaves_out(self, tool: Item) -> bool:
        """Agents offer built-in tools beside their own as a matter of course, and manage without them."""
        kind = tool.get("type", str) or ""
        is_searching_client = kind == "tool_search" and tool.fields.get("execution") == "client"
        if is_searching_client or not _BUILT_IN.fullmatch(kind):
            return False
        self._left_out[tool.get("name", str) or kind] = kind
        return True

    def add(self, tool: ClientTool, fields: Json, *, replaces: bool = False) -> str:
        """`fields` are those of the definition, as Chat Completions has them. Return the name that the model sees."""
        name = self._name(tool)
        if name in self.definitions and not replaces:
            raise WireError(f"two tools are named {name[:_LONGEST_NAME]}", param="tools")
        key = "custom" if tool.kind == "custom" else "function"
        self.definitions[name] = {"type": key, key: fields if "name" in fields else {"name": name} | fields}
        self._tools[name] = tool
        self._namesakes[tool.name].add(name)
        self.withdrawn.discard(name)
        return name

    def call(self, tool: ClientTool, written: str, call_id: str) -> Call:
        """An earlier call as the model would have made it."""
        return Call(self._find(tool), custom_arguments(written) if tool.kind == "custom" else written, call_id)

    def demand(self, tool: ClientTool) -> Json:
        """The engine's `tool_choice` for one tool."""
        name = self._find(tool)
        if name not in self.definitions and tool.name in self._left_out:
            raise _not_served(self._left_out[tool.name])
        return {"type": "function", "function": {"name": name}}

    def allow(self, mode: str, tools: list[ClientTool], namespaces: Collection[str] = ()) -> Json | str:
        """The engine's `tool_choice` for some of the tools."""
        tools = tools + [tool for tool in self._tools.values() if tool.namespace in namespaces]
        if not tools and self._left_out:
            if mode == "required":
                raise _not_served(min(self._left_out.values()))
            return "none"
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(self.demand, tools))}}

    def refuse_built_in(self, choice: Item) -> None:
        if self.leaves_out(choice):
            raise _not_served(choice.need("type", str))

    def options(self, choice: str | Json | None, parallel: bool) -> Json:
        """The engine's `tools` and `tool_choice`."""
        offered = [tool for name, tool in self.definitions.items() if name not in self.withdrawn]
        if not offered:
            if choice in (None, "none", "auto"):
                return {}
            if self._left_out:
                raise _not_served(min(self._left_out.values()))
            raise WireError("tool_choice needs tools", param="tool_choice")
        if not parallel:
            choice = {**(choice if isinstance(choice, dict) else {"type": choice or "auto"}), "parallel": False}
        return {"tools": offered, "tool_choice": choice}

    def _find(self, tool: ClientTool) -> str:
        """OpenAI's `tool_choice` has no place for a namespace, and older clients drop that of a call."""
        name, namesakes = self._name(tool), self._namesakes[tool.name]
        return min(namesakes) if name not in self.definitions and not tool.namespace and len(namesakes) == 1 else name

    def _name(self, tool: ClientTool) -> str:
        """Models know one flat list of names. A hash keeps a name apart where it is taken or has to be changed."""
        name = tool.name
        if tool.namespace not in (None, _TOP_NAMESPACE):
            name = f"{str(tool.namespace).rstrip('_')}__{tool.name}"
        known = self._tools.get(name, tool)
        is_taken = (known.name, known.namespace or _TOP_NAMESPACE) != (tool.name, tool.namespace or _TOP_NAMESPACE)
        plain = re.sub(r"[^A-Za-z0-9_.-]", "_", name[-_LONGEST_NAME:])
        if not is_taken and (plain == name or tool.namespace is None):
            return name
        digest = hashlib.sha256(repr((tool.namespace, tool.name)).encode()).hexdigest()[:8]
        return f"{plain[9 - _LONGEST_NAME :]}_{digest}"


def custom_arguments(text: str) -> str:
    """To the model, a custom tool is a function of one string."""
    return to_json_text({"input": text})


def availability(names: list[str]) -> str:
    """What the model is told when tools arrive in mid-conversation. Their definitions join the others."""
    return f"You can now call: {', '.join(names)}." if names else "No tool was found."


def _not_served(kind: str) -> WireError:
    message = f"tool_choice demands a built-in tool, and {kind[:80]} is not supported"
    return WireError(message, param="tool_choice", code="unsupported_value")
