"""Many clients at once, some leaving and some malformed: python -m benchmarks.server_soak"""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import psutil

import unspool
from benchmarks.server_agents import claude_code, codex
from benchmarks.server_client import post, serving
from unspool.server import Limits, create_app
from unspool.wire import CHAT, COMPLETIONS, GENERATIONS, MESSAGES, RESPONSES

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
KINDS = [
    (COMPLETIONS, {}),
    (COMPLETIONS, {"n": 2, "logprobs": 2}),
    (COMPLETIONS, {"beams": 2, "temperature": 0}),
    (COMPLETIONS, {"echo": True, "logprobs": 1, "stop": "."}),
    (COMPLETIONS, {"negative_prompt": "The", "guidance_scale": 1.5}),
    (COMPLETIONS, {"regex": "[a-z ]{3,30}\\."}),
    (CHAT, {"top_p": 0.9, "logprobs": True}),
    (CHAT, {"schema": CITY}),
    (CHAT, {"tools": TOOLS, "tool_choice": "required", "max_tokens": 40}),
    (RESPONSES, {}),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}}}),
    (RESPONSES, {"tools": [{"type": "function", **TOOLS[0]["function"]}], "tool_choice": "required", "max_tokens": 40}),
    (MESSAGES, {"system": "Be brief.", "stop_sequences": ["."]}),
    (
        MESSAGES,
        {"tools": [{"name": "weather", "input_schema": CITY}], "tool_choice": {"type": "any"}, "max_tokens": 40},
    ),
    (f"{MESSAGES}/count_tokens", {}),
    ("/tokenize", {}),
    ("/detokenize", {}),
]
STORED_BYTES = 2**18
"""So little that the store of responses is full early in the run, and ids go missing."""
PLACES = ["Lisbon", "Oslo", "Kyoto", "Lima", "Cairo", "Perth", "Quebec"]
JUNK = [None, True, -1, 1e308, 2**70, "", "\ud800", "(", [], [[]], [10**9], [None], {}, {"type": 1}, {"$ref": "#/no"}]
FIELDS = ["prompt", "messages", "n", "beams", "temperature", "stop", "logit_bias", "schema", "regex", "tools", "seed"]
FIELDS += ["input", "previous_response_id", "text", "system", "thinking", "tokens"]
BROKEN = [b"", b"{", b"[1]", b"\xff\xfe", b'{"prompt": NaN}', b"[" * 5000, b'{"prompt": "a", "no_such": 1}']


@dataclass
class Report:
    statuses: Counter = field(default_factory=Counter)
    disconnects: int = 0
    compared: int = 0
    different: int = 0
    megabytes: list[float] = field(default_factory=list)
    """The process's resident memory, once a second."""
    cache_megabytes: list[float] = field(default_factory=list)
    """The part of that which the prefix cache may hold, as it fills."""
    response_ids: deque = field(default_factory=lambda: deque(maxlen=1000))
    leaked_bytes: int = 0
    stuck: int = 0

    @property
    def server_errors(self) -> int:
        return sum(count for status, count in self.statuses.items() if status >= 500)


def seeded_request(number: int) -> tuple[str, dict]:
    path, fields = KINDS[number % len(KINDS)]
    text = f"The weather in {PLACES[number % len(PLACES)]} on day {number} is"
    chat = {"messages": [{"role": "user", "content": text}]}
    prompts = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}, "/detokenize": {"tokens": [number, 500]}}
    sampling = {"seed": number, "temperature": 0.8, "max_tokens": 12} if path in GENERATIONS else {}
    return path, sampling | prompts.get(path, chat) | fields


def agent_requests(tools: int) -> list[tuple[str, dict]]:
    """Each turn of the two agents' conversations, cut short, and one in which a namespace's tool must be called."""
    steps = [*codex(tools, terse=True), *claude_code(tools, terse=True)]
    sampling = {"seed": 0, "temperature": 0.8, "max_tokens": 12, "stream": False}
    calling = {"tool_choice": {"type": "function", "name": "list_0"}, "max_tokens": 40, "reasoning": False}
    return [(step.path, step.body | sampling) for step in steps] + [(RESPONSES, steps[0].body | sampling | calling)]


def essence(choices: list[dict]) -> dict[int, Any]:
    """Each choice's text, tool calls, log-probabilities and ending, from whole choices or a stream's pieces alike."""
    answers: dict[int, Any] = {}
    for choice in choices:
        answer = answers.setdefault(choice["index"], {"text": "", "logprobs": []})
        message, logprobs = choice.get("message") or choice.get("delta") or {}, choice["logprobs"] or {}
        answer["text"] += choice.get("text") or message.get("content") or ""
        for call in message.get("tool_calls", ()):
            answer["text"] += call["function"].get("name", "") + call["function"]["arguments"]
        answer["logprobs"] += logprobs.get("token_logprobs") or logprobs.get("content") or []
        answer["finish_reason"] = choice["finish_reason"]
    return answers


def message_blocks(events: list[dict]) -> list[dict]:
    """The content of a streamed message, as a client gathers it."""
    blocks: list[dict] = []
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append(dict(event["content_block"]))
        elif event["type"] == "content_block_delta":
            [key] = event["delta"].keys() - {"type"}
            blocks[-1][key] = blocks[-1].get(key, "") + event["delta"][key]
        elif event["type"] == "content_block_stop" and "partial_json" in blocks[-1]:
            blocks[-1]["input"] = json.loads(blocks[-1].pop("partial_json"))
    return blocks


def message_essence(events: list[dict]) -> tuple[list[Any], str]:
    """Each block's text or arguments and the ending, from a whole message or its stream alike."""
    is_whole = events[0]["type"] == "message"
    blocks, ending = (events[0]["content"], events[0]) if is_whole else (message_blocks(events), events[-2]["delta"])
    return [block.get("input", block.get("text")) for block in blocks], ending["stop_reason"]


def comparable(path: str, events: list[dict], report: Report) -> Any:
    if path in (CHAT, COMPLETIONS):
        return essence([choice for event in events for choice in event["choices"]])
    if path == MESSAGES:
        return message_essence(events)
    if path == RESPONSES:
        response = events[-1].get("response", events[-1])
        report.response_ids.append(response["id"])
        return [item.get("arguments", item.get("input", item.get("content"))) for item in response["output"]], response[
            "status"
        ]
    return events


async def ask(port: int, path: str, body: Any, report: Report) -> Any:
    async with post(port, path, body) as connection:
        status = await connection.status()
        if status == 200 and path in GENERATIONS and isinstance(body, dict) and body.get("stream"):
            events = [event async for event in connection.events()]
            status = 500 if any("error" in event for event in events) else 200
        else:
            events = [await connection.json()]
    report.statuses[status] += 1
    if status >= 500:
        print("server error:", events[-1], "for", str(body)[-2000:])
    return comparable(path, events, report) if status == 200 else None


async def client(
    port: int, rng: random.Random, deadline: float, solo: list[tuple[str, dict, Any]], report: Report
) -> None:
    while time.monotonic() < deadline:
        (path, body, expected), roll = rng.choice(solo), rng.random()
        if path in GENERATIONS:
            body = body | {"stream": rng.random() < 0.5}
        if roll < 0.1:
            await ask(port, path, rng.choice(BROKEN), report)
        elif roll < 0.25:
            await ask(port, path, body | {rng.choice(FIELDS): rng.choice(JUNK)}, report)
        elif roll < 0.45:
            async with post(port, path, body | {"max_tokens": 300, "ignore_eos": True}) as connection:
                if body.get("stream") and rng.random() < 0.5:
                    report.statuses[await connection.status()] += 1
                await asyncio.sleep(rng.choice([0, 0.01, 0.3]))
            report.disconnects += 1
        elif roll < 0.6 and path == RESPONSES and report.response_ids:
            await ask(port, path, body | {"previous_response_id": rng.choice(report.response_ids)}, report)
        else:
            answer = await ask(port, path, body, report)
            report.compared += 1
            if answer != expected:
                report.different += 1
                print("differs:", json.dumps(body)[-2000:], answer, expected)


async def crowd(
    engine: unspool.Engine, port: int, clients: int, seconds: float, requests: list[tuple[str, dict]]
) -> Report:
    report = Report()
    solo = [(path, body, await ask(port, path, body, Report())) for path, body in requests]
    assert all(answer for _, _, answer in solo)
    deadline = time.monotonic() + seconds
    work = asyncio.gather(*(client(port, random.Random(seed), deadline, solo, report) for seed in range(clients)))
    while not work.done():
        report.megabytes.append(psutil.Process().memory_info().rss / 2**20)
        report.cache_megabytes.append(engine.load_report().used_bytes / 2**20)
        await asyncio.wait([work], timeout=1)
    await work
    return report


def soak(engine: unspool.Engine, clients: int, seconds: float, requests: int, tools: int) -> Report:
    seeded = [*map(seeded_request, range(requests)), *agent_requests(tools)]
    with serving(create_app(engine, limits=Limits(stored_bytes=STORED_BYTES))) as port:
        report = asyncio.run(crowd(engine, port, clients, seconds, seeded))
        # Measured while the server is still up, since its shutdown would cancel whatever was left.
        patience = time.monotonic() + 10
        while (load := engine.load_report()).running + load.waiting and time.monotonic() < patience:
            time.sleep(0.01)
        report.stuck = load.running + load.waiting
        engine.clear_cache()
        with engine.borrow_backend() as backend:
            report.leaked_bytes = backend.used_bytes()
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--requests", type=int, default=3 * len(KINDS), help="different seeded requests")
    parser.add_argument("--cache-bytes", type=int, default=288 * 2**20, help="it must hold the prompts of both agents")
    parser.add_argument("--tools", type=int, default=150, help="in the coding agents' requests")
    args = parser.parse_args()
    with unspool.load(args.model, cache_bytes=args.cache_bytes) as engine:
        report = soak(engine, args.clients, args.seconds, args.requests, args.tools)
    fifth = max(len(report.megabytes) // 5, 1)
    print(f"statuses: {dict(sorted(report.statuses.items()))}; disconnects: {report.disconnects}")
    print(f"seeded answers: {report.compared}, of which {report.different} differ from their solo run")
    for name, megabytes in ("resident", report.megabytes), ("cache", report.cache_megabytes):
        medians = [statistics.median(megabytes[at : at + fifth]) for at in range(0, len(megabytes), fifth)]
        print(f"{name} MiB, by fifth of the run: {', '.join(f'{value:.0f}' for value in medians[:5])}")
    print(f"afterwards: {report.stuck} requests and {report.leaked_bytes} bytes of cache pages held")
    raise SystemExit(bool(report.server_errors or report.different or report.stuck or report.leaked_bytes))


if __name__ == "__main__":
    main()
