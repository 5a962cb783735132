"""Whole jobs through the chat API of `unspool serve`, and of llama-server on Q8_0: their time and their accuracy.

Both get the same greedy requests on loopback, and take turns at every few of them. unspool has its defaults.
llama-server runs under each of its settings, and its fastest counts; LLAMA_SERVER is its path. The folder holds
labels.jsonl, extraction.jsonl and quotes.jsonl, as benchmarks.jobs describes them.
"""

import argparse
import json
import os
import shlex
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

from benchmarks import jobs
from benchmarks.accuracy import read_rows
from benchmarks.peers import note
from benchmarks.peers.gguf_types import quantised
from benchmarks.server import server_process
from benchmarks.timing import alternate, hardware, table, write_json
from unspool.checkpoint import open_checkpoint

OURS = "unspool"
SETTINGS = ("", "--parallel 4")
"""One cache for all slots, and one for each. Plain attention and n-gram drafts were no faster in a trial."""
_TURN = 20
_START_SECONDS = 120


@dataclass(frozen=True)
class Workload:
    title: str
    requests: list[dict]
    score: Callable[[list[str]], float]
    """From the answers' texts, out of 100."""
    in_turn: bool = False


@dataclass(frozen=True)
class Outcome:
    seconds: float
    score: float
    prompt_tokens: int
    new_tokens: int


def labels(folder: Path, count: int) -> Workload:
    """Rows with the same labels come together, and the labels come first, so that both servers can reuse them."""
    rows = sorted(jobs.spread(read_rows(folder / "labels.jsonl"), count), key=lambda row: row["labels"])
    requests = [
        {
            "messages": jobs.label_prompt(row["text"], row["labels"], text_first=False),
            "grammar": f"root ::= {' | '.join(map(json.dumps, row['labels']))}",
        }
        for row in rows
    ]

    def score(texts: list[str]) -> float:
        return 100 * sum(text == row["answer"] for text, row in zip(texts, rows, strict=True)) / len(rows)

    return Workload(f"{len(rows)} labels under a grammar, % right", requests, score)


def extraction(folder: Path, count: int) -> Workload:
    rows = jobs.spread(read_rows(folder / "extraction.jsonl"), count)
    requests = [
        {
            "messages": jobs.extraction_prompt(row),
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "fields", "schema": jobs.extraction_schema(row)},
            },
            "max_tokens": 400,
        }
        for row in rows
    ]

    def score(texts: list[str]) -> float:
        return jobs.slot_f1([jobs.parsed(text) for text in texts], rows)

    return Workload(f"{len(rows)} extractions under a schema, slot F1", requests, score)


def questions(folder: Path, count: int, passages: int) -> Workload:
    """One client asks in turn, since llama-server would compute the document again for each client at once."""
    english = [row for row in read_rows(folder / "quotes.jsonl") if row["id"].startswith("en-")]
    texts = list(dict.fromkeys(row["text"] for row in english))[:passages]
    rows = jobs.spread([row for row in english if row["text"] in texts], count)
    document = "\n\n".join(texts)
    requests = [{"messages": jobs.chat(jobs.question_prompt(document, row)), "max_tokens": 64} for row in rows]

    def score(texts: list[str]) -> float:
        return statistics.mean(jobs.word_f1(text, row["answer"]) for text, row in zip(texts, rows, strict=True))

    return Workload(f"{len(rows)} questions on one document, in turn, word F1", requests, score, in_turn=True)


def ask(port: int, request: dict) -> dict:
    body = json.dumps({"model": "any", "temperature": 0, **request})
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", body.encode(), {"content-type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"the server on port {port} answered {response.status}: {response.read()[:500]}")
        return json.load(response)


def is_healthy(port: int) -> bool:
    with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def llama_server(program: str, model: Path, setting: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "--model", model, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*command, *shlex.split(setting)], stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"llama-server did not start: {log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def warm_up(port: int) -> None:
    """A server's first constrained request loads code and indexes the vocabulary, which no job should pay for."""
    request = {"messages": jobs.chat("Is the sea salty?"), "max_tokens": 8}
    ask(port, request | {"grammar": 'root ::= "yes" | "no"'})
    ask(port, request | {"json_schema": {"type": "boolean"}})


def race(ports: dict[str, int], work: Workload, clients: int) -> dict[str, Outcome]:
    starts = range(0, len(work.requests), _TURN)
    answers = {name: [] for name in ports}

    def turns(name: str) -> Iterator[float]:
        for start in starts:
            began = time.perf_counter()
            answers[name] += pool.map(partial(ask, ports[name]), work.requests[start : start + _TURN])
            yield time.perf_counter() - began

    with ThreadPoolExecutor(1 if work.in_turn else clients) as pool:
        times = alternate({name: partial(next, turns(name)) for name in ports}, len(starts), warmups=0, pause=0.2)
    return {
        name: Outcome(
            seconds=sum(times[name].samples),
            score=work.score([answer["choices"][0]["message"]["content"] or "" for answer in own]),
            prompt_tokens=sum(answer["usage"]["prompt_tokens"] for answer in own),
            new_tokens=sum(answer["usage"]["completion_tokens"] for answer in own),
        )
        for name, own in answers.items()
    }


def markdown(results: dict[str, dict[str, Outcome]]) -> str:
    summary, details = [], []
    for title, outcomes in results.items():
        ours = outcomes[OURS]
        theirs = min((each for name, each in outcomes.items() if name != OURS), key=lambda each: each.seconds)
        ratio = f"{theirs.seconds / ours.seconds:.2f}×"
        summary.append([title, ours.seconds, theirs.seconds, ratio, ours.score, theirs.score])
        details += [[title.partition(",")[0], name, *vars(each).values()] for name, each in outcomes.items()]
    return "\n\n".join(
        [
            table(["Job", "unspool, s", "llama-server, s", "Ratio", "Our score", "Theirs"], summary),
            table(["Job", "Server", "Seconds", "Score", "Prompt tokens", "New tokens"], details),
        ]
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=jobs.MODEL)
    parser.add_argument("--labels", type=int, default=120, help="how many requests; 0 leaves a job out")
    parser.add_argument("--extractions", type=int, default=60)
    parser.add_argument("--questions", type=int, default=6)
    parser.add_argument("--passages", type=int, default=24, help="in the document; each has about 170 tokens")
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--setting", action="append", help="flags for llama-server, as --setting='-fa on'; repeatable")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if not (program := os.environ.get("LLAMA_SERVER")):
        raise SystemExit("set LLAMA_SERVER to the path of a llama-server that was compiled for this machine")
    counts = {
        labels: arguments.labels,
        extraction: arguments.extractions,
        partial(questions, passages=arguments.passages): arguments.questions,
    }
    workloads = [make(arguments.folder, count) for make, count in counts.items() if count]
    file = quantised(open_checkpoint(arguments.model), "Q8_0")
    results = {}
    with ExitStack() as servers:
        ports = {OURS: servers.enter_context(server_process(arguments.model))}
        for setting in arguments.setting or SETTINGS:
            ports[f"llama-server {setting}".strip()] = servers.enter_context(llama_server(program, file, setting))
        for port in ports.values():
            warm_up(port)
        for work in workloads:
            results[work.title] = race(ports, work, arguments.clients)
            note(f"{work.title}: {results[work.title]}")
    print(f"{arguments.model}, {arguments.clients} clients, on {hardware()}\n\n{markdown(results)}")
    if arguments.json:
        write_json(arguments.json, {"model": arguments.model, "clients": arguments.clients, "jobs": results})


if __name__ == "__main__":
    main()
