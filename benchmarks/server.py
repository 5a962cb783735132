"""Throughput and latency over HTTP, against the library: python -m benchmarks.server"""

import argparse
import asyncio
import itertools
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import unspool
from benchmarks.server_client import post
from benchmarks.timing import alternate, hardware, paired_ratio, seconds, table

TEXT = "The harbour was quiet that morning, and the first ferry had not yet left. On the pier, an old man was telling"


@contextmanager
def server_process(model: str) -> Iterator[int]:
    command = [sys.executable, "-c", "from unspool.cli import main; main()", "serve", "--model", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if ready := re.search(r"at http://127\.0\.0\.1:(\d+)", line):
                    # The log goes on, and a full pipe would stop the server.
                    threading.Thread(target=process.stderr.read, daemon=True).start()
                    yield int(ready[1])
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("the server did not start")
        finally:
            process.terminate()


async def client(port: int, body: dict) -> list[float]:
    """The seconds from the request to each piece of text."""
    start = time.perf_counter()
    async with post(port, "/v1/completions", body) as connection:
        assert await connection.status() == 200
        if not body["stream"]:
            assert (await connection.json())["usage"]["completion_tokens"] == body["max_tokens"]
            return []
        times = []
        async for event in connection.events():
            if event["choices"] and event["choices"][0]["text"]:
                times.append(time.perf_counter() - start)
        assert event["usage"]["completion_tokens"] == body["max_tokens"]
        return times


async def clients(port: int, bodies: list[dict]) -> list[list[float]]:
    return await asyncio.gather(*(client(port, body) for body in bodies))


def latency_row(name: str, streams: list[list[float]]) -> list[object]:
    first = [1000 * times[0] for times in streams]
    between = 1000 * np.concatenate([np.diff(times) for times in streams])
    return [name, *np.percentile(first, [50, 99]).tolist(), *np.percentile(between, [50, 99]).tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    # Every prompt is new and nothing is drafted, so that all contenders do the same work.
    options = {"max_tokens": args.tokens, "temperature": 0, "ignore_eos": True, "speculate": False}
    prompts = (f"{str(number)[::-1]}. {TEXT}" for number in itertools.count(1000))
    tokens = args.clients * args.tokens
    streams: list[list[float]] = []

    with server_process(args.model) as port, unspool.load(args.model) as engine:

        def bodies(count: int, stream: bool) -> list[dict]:
            fields = options | {"stream": stream, "stream_options": {"include_usage": True}}
            return [fields | {"prompt": prompt} for prompt in itertools.islice(prompts, count)]

        def library() -> float:
            batch = list(itertools.islice(prompts, args.clients))
            return tokens / seconds(lambda: engine.generate_batch(batch, **options))

        def http(stream: bool) -> float:
            start = time.perf_counter()
            streams.extend(filter(None, asyncio.run(clients(port, bodies(args.clients, stream)))))
            return tokens / (time.perf_counter() - start)

        contenders = {"library": library, "HTTP": lambda: http(False), "HTTP, streamed": lambda: http(True)}
        speeds = alternate(contenders, args.repeats, pause=0.05)
        alone = [asyncio.run(client(port, body)) for body in bodies(args.repeats, True)]
        length = len(engine.encode(next(prompts)))

    print(f"{args.model}, {args.clients} prompts of {length} tokens, {args.tokens} new tokens each; {hardware()}\n")
    rows = [(name, speed, paired_ratio(speed, speeds["library"])) for name, speed in speeds.items()]
    print(table(["", "Tokens a second", "Share of the library's"], rows), end="\n\n")
    header = ["Clients", "First token, median ms", "99th percentile", "Between tokens, median ms", "99th percentile"]
    print(table(header, [latency_row("1", alone), latency_row(str(args.clients), streams[args.clients :])]))


if __name__ == "__main__":
    main()
