"""Whole conversations in the shapes that Codex CLI and Claude Code send, for tests and benchmarks.

The shapes follow Codex's source, Anthropic's SDK and public reports on Claude Code. All the text is ours.
"""

import json
from dataclasses import dataclass
from typing import Any

from unspool.wire import MESSAGES, RESPONSES

RULES = "You work in a user's repository. Read a file before you change it, and run the tests after each change. "
SERVICES = ["tracker", "calendar", "wiki", "metrics", "mail"]
VERBS = ["list", "get", "create", "close", "search"]
PATCH_GRAMMAR = r"""
start: "*** Begin Patch\n" change+ "*** End Patch" "\n"?
change: "*** Update File: " PATH "\n" line+
line: ("@@" | "+" | "-" | " ") REST? "\n"
PATH: /[^\n]+/
REST: /[^\n]+/
"""
PATCH = '*** Begin Patch\n*** Update File: tax.py\n@@\n-NOTE = "a\\\\b"\n+NOTE = "Müller 🦉"\n*** End Patch\n'


@dataclass
class Step:
    path: str
    body: dict[str, Any]
    thought: str
    text: str
    calls: list[tuple[str, dict[str, Any]]]
    """What a model might answer, with the tools under the names that it sees."""
    answer: list[dict[str, Any]]
    """The same in the API's shape, which the next request sends back."""


def schema(required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    properties = required | optional
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def service_tools(count: int, terse: bool) -> list[tuple[str, str, dict[str, Any], dict[str, Any]]]:
    """Tools of MCP servers: the server, the name, the description if any, and a schema that no other tool has."""
    tools = []
    for number in range(count):
        service, verb = SERVICES[number % 5], VERBS[number // 5 % 5]
        key = {"type": "string", "description": f"The key of the entry in collection {number}."}
        limit = {"type": "integer", "minimum": 1, "maximum": 100 + number}
        parameters = schema({"key": key}, limit=limit, order={"enum": ["oldest", "newest"]})
        about = {"description": f"{verb.capitalize()} the entries of collection {number} of the {service}."}
        tools.append((service, f"{verb}_{number}", *(({}, {"type": "object"}) if terse else (about, parameters))))
    return tools


def codex(tool_count: int = 150, *, terse: bool = False) -> list[Step]:
    """`terse` leaves the prompt short enough for a small model."""
    command = schema({"cmd": {"type": "string"}}, yield_time_ms={"type": "number"})
    patch_format = {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR}
    tools: list[dict[str, Any]] = [
        {"type": "function", "name": "exec_command", "description": "Runs it.", "strict": False, "parameters": command},
        {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": patch_format},
        {"type": "web_search", "external_web_access": False},
    ]
    namespaces: dict[str, list[dict[str, Any]]] = {}
    for service, name, about, parameters in service_tools(tool_count - 2, terse):
        namespaces.setdefault(service, []).append({"type": "function", "name": name, **about, "parameters": parameters})
    for service, members in namespaces.items():
        tools.append({"type": "namespace", "name": f"mcp__{service}", "description": service, "tools": members})
    request = {
        "model": "local",
        "instructions": RULES * (2 if terse else 100),
        "tools": tools,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "high", "summary": "auto"},
        "store": False,
        "stream": True,
        "stream_options": {"reasoning_summary_delivery": "sequential_cutoff"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread-1",
        "text": {"verbosity": "low"},
    }
    items: list[dict[str, Any]] = []
    steps: list[Step] = []

    def say(role: str, *texts: str) -> None:
        parts = [{"type": "input_text", "text": text} for text in texts]
        items.append({"type": "message", "role": role, "content": parts})

    def answer(thought: str, text: str, *calls: dict[str, Any]) -> None:
        body = request | {"input": items.copy(), "client_metadata": {"turn_id": str(len(steps))}}
        summary, content = ([{"type": kind, "text": thought}] for kind in ("summary_text", "reasoning_text"))
        output = [{"type": "reasoning", "summary": summary, "content": content, "encrypted_content": None}]
        if text:
            output.append({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]})
        seen = []
        for call in calls:
            name = "__".join(filter(None, [call.get("namespace"), call["name"]]))
            seen.append((name, {"input": call["input"]} if "input" in call else json.loads(call["arguments"])))
        steps.append(Step(RESPONSES, body, thought, text, seen, [*output, *calls]))
        items.extend([*output, *calls])

    def function(call_id: str, name: str, arguments: dict[str, Any], **more: str) -> dict[str, Any]:
        return {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments), **more}

    say("developer", "<permissions>You may write in the workspace.</permissions>", "<skills>None.</skills>")
    say("user", "<environment_context><cwd>/srv/shop</cwd></environment_context>")
    say("user", "Fix the note in tax.py, as entry T-7 asks.")
    read = function("call_a", "exec_command", {"cmd": "cat tax.py"})
    look_up = function("call_b", "list_0", {"key": "T-7"}, namespace="mcp__tracker")
    answer("I need the file and the entry.", "I will read both.", read, look_up)
    items.append({"type": "function_call_output", "call_id": "call_a", "output": 'NOTE = "a\\\\b"\n'})
    entry = [{"type": "input_text", "text": "The note should name Müller."}]
    items.append({"type": "function_call_output", "call_id": "call_b", "output": entry})
    patch = {"type": "custom_tool_call", "call_id": "call_c", "name": "apply_patch", "input": PATCH}
    answer("One line changes.", "", patch)
    items.append({"type": "custom_tool_call_output", "call_id": "call_c", "output": "Updated tax.py"})
    answer("That is all.", "The note now names Müller.")
    say("developer", "<permissions>You may now run the tests.</permissions>")
    say("user", "Run the tests.")
    answer("They are under tests.", "", function("call_d", "exec_command", {"cmd": "pytest", "yield_time_ms": 500}))
    items.append({"type": "function_call_output", "call_id": "call_d", "output": "4 passed"})
    answer("All pass.", "All four tests pass.")
    return steps


def claude_code(tool_count: int = 150, *, terse: bool = False) -> list[Step]:
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    text = {"type": "string"}
    own = {
        "Read": schema({"file_path": text}),
        "Bash": schema({"command": text}),
        "ToolSearch": schema({"query": text}),
    }
    tools = [{"name": name, "description": f"The {name} tool.", "input_schema": own[name] | draft} for name in own]
    for service, name, about, parameters in service_tools(tool_count - len(own), terse):
        tools.append({"name": f"mcp__{service}__{name}", **about, "input_schema": parameters, "defer_loading": True})
    tools.append({"type": "web_search_20250305", "name": "web_search", "max_uses": 8})
    request = {
        "model": "local",
        "tools": tools,
        "max_tokens": 32000,
        "metadata": {"user_id": '{"session_id": "1"}'},
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high", "task_budget": {"type": "tokens", "total": 100_000}},
        "stream": True,
    }
    cached = {"cache_control": {"type": "ephemeral"}}
    messages: list[dict[str, Any]] = []
    steps: list[Step] = []

    def block(text: str) -> dict[str, Any]:
        return {"type": "text", "text": text}

    def reminder(text: str) -> dict[str, Any]:
        return block(f"<system-reminder>\n{text}\n</system-reminder>")

    def say(role: str, *blocks: dict[str, Any]) -> None:
        messages.append({"role": role, "content": list(blocks)})

    def answer(thought: str, text: str, *calls: tuple[str, str, dict[str, Any]]) -> None:
        number = len(steps)
        header = f"x-anthropic-billing-header: cc_version=2.1.{number}; cc_entrypoint=cli; cch={number * 7919:05x};"
        budget = f"\n\n<total_tokens>{100_000 - number} tokens left</total_tokens>" * number
        rules = RULES * (2 if terse else 100)
        system = [block(header), block("You are a coding agent.") | cached, block(rules + budget) | cached]
        *earlier, last = messages  # The last block's mark for the cache moves on with each request.
        last = last | {"content": [*last["content"][:-1], last["content"][-1] | cached]}
        blocks = [{"type": "thinking", "thinking": thought, "signature": "a"}, *([block(text)] if text else [])]
        blocks += [{"type": "tool_use", "id": key, "name": name, "input": given} for key, name, given in calls]
        body = request | {"system": system, "messages": [*earlier, last]}
        steps.append(Step(MESSAGES, body, thought, text, [call[1:] for call in calls], blocks))
        say("assistant", *blocks)

    def result(call_id: str, content: Any, **more: Any) -> dict[str, Any]:
        return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}

    say("user", reminder("The repository is at /srv/shop."), block("What does entry T-7 ask of tax.py?"))
    say("system", block("No subagent is set up."))
    read, find = ("toolu_a", "Read", {"file_path": "tax.py"}), ("toolu_b", "ToolSearch", {"query": "tracker"})
    answer("I need the file and a tool for the tracker.", "I will look.", read, find)
    found = [{"type": "tool_reference", "tool_name": "mcp__tracker__list_0"}]
    say("user", result("toolu_a", '1\tNOTE = "a"'), result("toolu_b", found), reminder("Your list of tasks is empty."))
    answer("Now the entry.", "", ("toolu_c", "mcp__tracker__list_0", {"key": "T-7"}))
    entry = {"type": "search_result", "source": "tracker/T-7", "title": "Note", "content": [block("Name Müller.")]}
    say("user", result("toolu_c", [entry]))
    say("system", block("<total_tokens>99000 tokens left</total_tokens>"))
    answer("That answers it.", "It asks that the note name Müller.")
    say("user", reminder("The user opened tax.py."), block("Run the tests."))
    answer("They are under tests.", "", ("toolu_d", "Bash", {"command": "pytest"}))
    say("user", result("toolu_d", "pytest: not found", is_error=True))
    say("system", block("The user is away."))
    answer("It is missing.", "pytest is not installed.")
    return steps
