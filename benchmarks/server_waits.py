"""How long clients wait, beside coding agents and other clients' large requests.

python -m benchmarks.server_waits planning   from an agent's request with 150 tools to the status of its stream
python -m benchmarks.server_waits retries    a client with a timeout of 5 s, and a prompt that takes 20
python -m benchmarks.server_waits beside     a request of two tokens beside 64 prompts, and after clients that left
"""

import argparse
import asyncio
import gc
import itertools
import json
import random
import statistics
import time
from contextlib import AsyncExitStack

import openai

import unspool
from benchmarks.server_agents import claude_code, codex, schema
from benchmarks.server_client import post, serving
from benchmarks.timing import hardware, table
from unspool.server import create_app
from unspool.wire import CHAT, COMPLETIONS

WORDS = ["harbour", "ferry", "quiet", "morning", "pier", "old", "man", "told", "the", "of", "and", "boat", "rope"]


async def settled(engine: unspool.Engine) -> None:
    await asyncio.sleep(0.2)
    while (load := engine.load_report()).running + load.waiting:
        await asyncio.sleep(0.01)


async def planning(engine: unspool.Engine, port: int) -> None:
    """The model stands still, so that only reading, parsing and planning are timed. Each round has new tools."""
    rows = []
    for client in codex, claude_code:
        rounds = []
        for number in range(5):
            rounds.append([])
            with engine.borrow_backend():
                for step in client():
                    body = json.dumps(step.body).replace("collection", f"{client.__name__} {number}").encode()
                    start = time.perf_counter()
                    async with post(port, step.path, body) as connection:
                        assert await connection.status() == 200, await connection.json()
                        rounds[-1].append(1000 * (time.perf_counter() - start))
                    await asyncio.sleep(0.05)
            await settled(engine)
        first, later = [times[0] for times in rounds], [each for times in rounds for each in times[1:]]
        rows.append(
            [client.__name__, len(body) // 1000, statistics.median(first), statistics.median(later), max(later)]
        )
    print(table(["Client", "Body, kB", "First turn, median ms", "Later turns, median ms", "Longest"], rows))


def retries(engine: unspool.Engine, port: int, words: int, timeout: float) -> None:
    question = [{"role": "user", "content": " ".join(random.Random(0).choices(WORDS, k=words))}]
    request = {"model": "any", "messages": question, "max_tokens": 4, "temperature": 0}
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0, http_client=http) as client:
        start = time.perf_counter()
        expected = client.chat.completions.create(**request)
        print(f"Without a timeout: {expected.usage.prompt_tokens} tokens in {time.perf_counter() - start:.1f} s")
        engine.clear_cache()
        start = time.perf_counter()
        answer = client.with_options(timeout=timeout, max_retries=10).chat.completions.with_raw_response.create(
            **request
        )
        seconds, completion = time.perf_counter() - start, answer.parse()
    cached = completion.usage.prompt_tokens_details.cached_tokens
    print(
        f"With one of {timeout:g} s: try {answer.retries_taken + 1} is answered after {seconds:.1f} s, {cached} cached"
    )
    assert completion.choices[0].message.content == expected.choices[0].message.content


async def beside(engine: unspool.Engine, port: int) -> None:
    numbers = itertools.count()

    def many_tools() -> tuple[str, dict]:
        fields = ({f"field_{next(numbers)}": {"type": "string"} for _ in range(8)} for _ in range(100))
        functions = [{"name": f"tool_{at}", "parameters": schema(each)} for at, each in enumerate(fields)]
        tools = [{"type": "function", "function": function} for function in functions]
        return CHAT, {"messages": [{"role": "user", "content": "Hi"}], "tools": tools}

    def many_prompts() -> tuple[str, dict]:
        prompts = [f"{next(numbers)}." for _ in range(64)]
        return COMPLETIONS, {"prompt": prompts, "n": 8, "max_tokens": 200, "ignore_eos": True}

    async def wait(others: list[tuple[str, dict]], *, leave: bool) -> float:
        async with AsyncExitStack() as connections:
            for other in others:
                await connections.enter_async_context(post(port, *other))
            await asyncio.sleep(0.1 if leave else 1)
            if leave:
                await connections.aclose()
            start = time.perf_counter()
            async with post(port, COMPLETIONS, {"prompt": f"{next(numbers)} is", "max_tokens": 2}) as connection:
                assert await connection.status() == 200
            milliseconds = 1000 * (time.perf_counter() - start)
        await settled(engine)
        return milliseconds

    cases = {
        "Alone": lambda: wait([], leave=True),
        "Beside 64 prompts with n=8": lambda: wait([many_prompts()], leave=False),
        "After six clients with 100 new tools each have left": lambda: wait(
            [many_tools() for _ in range(6)], leave=True
        ),
    }
    rows = [[name, statistics.median([await case() for _ in range(3)])] for name, case in cases.items()]
    print(table(["A request of two tokens", "Median ms"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["planning", "retries", "beside"])
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--words", type=int, default=6600, help="in the prompt that is retried")
    parser.add_argument("--timeout", type=float, default=5)
    args = parser.parse_args()
    print(f"{args.model}; {hardware()}\n")
    with unspool.load(args.model) as engine, serving(create_app(engine)) as port:
        gc.freeze()  # As `unspool serve` does.
        if args.case == "retries":
            retries(engine, port, args.words, args.timeout)
        else:
            asyncio.run({"planning": planning, "beside": beside}[args.case](engine, port))


if __name__ == "__main__":
    main()
