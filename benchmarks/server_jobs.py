"""Whole jobs through `unspool serve`, and through llama-server on Q8_0: their time and their accuracy.

Both get the same greedy requests on loopback, and take turns at every few of them. unspool has its defaults, and does
each job a second time with the feature that it has for it. llama-server runs under each of its settings, and its
fastest counts; LLAMA_SERVER is its path. The folder holds labels.jsonl, extraction.jsonl and quotes.jsonl, as
benchmarks.jobs describes them.
"""

import argparse
import json
import os
import shlex
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import jobs
from benchmarks.accuracy import read_rows
from benchmarks.peers import note
from benchmarks.peers.gguf_types import quantised
from benchmarks.peers.llama_server import llama_server, post
from benchmarks.server import server_process
from benchmarks.timing import alternate, hardware, table, usable_cores, write_json
from unspool.checkpoint import open_checkpoint

OURS, FEATURED = "unspool", "unspool with its feature"
SETTINGS = ("", "--parallel 4")
"""One cache for all slots, and one for each. Plain attention and n-gram drafts were no faster in a trial."""
_TURN = 20


@dataclass(frozen=True)
class Workload:
    title: str
    measure: str
    requests: list[dict]
    feature: str
    featured_requests: list[dict]
    """The same job with unspool's feature for it, which llama-server lacks."""
    score: Callable[[list[str]], float]
    """From the answers' texts, out of 100."""
    in_turn: bool = False


@dataclass(frozen=True)
class Outcome:
    seconds: float
    score: float


Results = list[tuple[Workload, dict[str, Outcome]]]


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

    classified = [{"input": row["text"], "labels": row["labels"]} for row in rows]
    return Workload(f"Label {len(rows)} texts", "% right", requests, "classify", classified, score)


def extraction(folder: Path, count: int) -> Workload:
    rows = jobs.spread(read_rows(folder / "extraction.jsonl"), count)

    def request(row: dict, **keywords: bool) -> dict:
        schema = {"name": "fields", "schema": jobs.extraction_schema(row, **keywords)}
        response_format = {"type": "json_schema", "json_schema": schema}
        return {"messages": jobs.extraction_prompt(row), "response_format": response_format, "max_tokens": 400}

    def score(texts: list[str]) -> float:
        return jobs.slot_f1([jobs.parsed(text) for text in texts], rows)

    requests = [request(row) for row in rows]
    quoted = [request(row, **{"x-quote": True}) for row in rows]
    return Workload(f"Extract {len(rows)} records", "Slot F1", requests, "x-quote", quoted, score)


def questions(folder: Path, count: int, passages: int) -> Workload:
    """One client asks in turn, since llama-server would compute the document again for each client at once."""
    english = [row for row in read_rows(folder / "quotes.jsonl") if row["id"].startswith("en-")]
    texts = list(dict.fromkeys(row["text"] for row in english))[:passages]
    rows = jobs.spread([row for row in english if row["text"] in texts], count)
    document = "\n\n".join(texts)
    requests = [{"messages": jobs.chat(jobs.question_prompt(document, row)), "max_tokens": 64} for row in rows]

    def score(texts: list[str]) -> float:
        return statistics.mean(jobs.word_f1(text, row["answer"]) for text, row in zip(texts, rows, strict=True))

    quoted = [request | {"quote": document} for request in requests]
    title = f"Ask a document {len(rows)} questions"
    return Workload(title, "Word F1", requests, "quote", quoted, score, in_turn=True)


def ask(port: int, request: dict) -> str:
    if "labels" in request:
        return post(port, "/v1/classify", request)["data"][0]["value"]
    answer = post(port, "/v1/chat/completions", {"model": "any", "temperature": 0, **request})
    return answer["choices"][0]["message"]["content"] or ""


def warm_up(port: int) -> None:
    """A server's first constrained request loads code and indexes the vocabulary, which no job should pay for."""
    request = {"messages": jobs.chat("Is the sea salty?"), "max_tokens": 8}
    ask(port, request | {"grammar": 'root ::= "yes" | "no"'})
    ask(port, request | {"json_schema": {"type": "boolean"}})


def race(ports: dict[str, int], work: Workload, clients: int) -> dict[str, Outcome]:
    starts = range(0, len(work.requests), _TURN)
    answers = {name: [] for name in ports}

    def turns(name: str) -> Iterator[float]:
        requests = work.featured_requests if name == FEATURED else work.requests
        for start in starts:
            began = time.perf_counter()
            answers[name] += pool.map(partial(ask, ports[name]), requests[start : start + _TURN])
            yield time.perf_counter() - began

    with ThreadPoolExecutor(1 if work.in_turn else clients) as pool:
        times = alternate({name: partial(next, turns(name)) for name in ports}, len(starts), warmups=0, pause=0.2)
    return {name: Outcome(sum(times[name].samples), work.score(texts)) for name, texts in answers.items()}


def fastest_peer(outcomes: dict[str, Outcome]) -> Outcome:
    peers = [outcome for name, outcome in outcomes.items() if name not in (OURS, FEATURED)]
    return min(peers, key=lambda outcome: outcome.seconds)


def markdown(results: Results) -> str:
    lines = [
        [work.title, name, outcome.seconds, f"{fastest_peer(outcomes).seconds / outcome.seconds:.2f}×", outcome.score]
        for work, outcomes in results
        for name, outcome in outcomes.items()
    ]
    return table(["Job", "Server", "Seconds", "Speed over llama-server", "Score"], lines)


def draw(path: Path, title: str, results: Results) -> None:
    from matplotlib.figure import Figure

    chart = Figure(figsize=(10, 3.3), layout="constrained")
    chart.suptitle(title, x=0.01, ha="left", fontsize=10)
    for axes, (work, outcomes) in zip(chart.subplots(1, len(results), squeeze=False)[0], results, strict=True):
        points = [
            ("llama-server", fastest_peer(outcomes), "#6b7078", "#6b7078", 9),
            ("unspool, same requests", outcomes[OURS], "#1f6fb2", "white", -17),
            (f"unspool\nwith {work.feature}", outcomes[FEATURED], "#1f6fb2", "#1f6fb2", 9),
        ]
        longest = max(outcome.seconds for _, outcome, *_ in points)
        for name, outcome, colour, fill, rise in points:
            axes.plot(outcome.seconds, outcome.score, "o", color=colour, markerfacecolor=fill, markersize=8)
            is_right = outcome.seconds > longest / 2
            place = {"xytext": (8 if is_right else -8, rise), "ha": "right" if is_right else "left"}
            axes.annotate(name, (outcome.seconds, outcome.score), color=colour, textcoords="offset points", **place)
        axes.set(xlabel="Seconds for the job", ylabel=work.measure, xlim=(0, 1.1 * longest), ylim=(0, 100))
        axes.set_title(work.title, loc="left", fontsize=11, fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path, dpi=110)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=jobs.MODEL)
    parser.add_argument("--labels", type=int, default=120, help="how many requests; 0 leaves a job out")
    parser.add_argument("--extractions", type=int, default=60)
    parser.add_argument("--questions", type=int, default=20)
    parser.add_argument("--passages", type=int, default=24, help="in the document; each has about 170 tokens")
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--setting", action="append", help="flags for llama-server, as --setting='-fa on'; repeatable")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--chart", type=Path, help="draw the figures into this .png or .svg file")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if not os.environ.get("LLAMA_SERVER"):
        raise SystemExit("set LLAMA_SERVER to the path of a llama-server that was compiled for this machine")
    counts = {
        labels: arguments.labels,
        extraction: arguments.extractions,
        partial(questions, passages=arguments.passages): arguments.questions,
    }
    workloads = [make(arguments.folder, count) for make, count in counts.items() if count]
    file = quantised(open_checkpoint(arguments.model), "Q8_0")
    results = []
    with ExitStack() as servers:
        # Each of our two runs has its own server, so that neither finds the other's prompts in its cache.
        ports = {name: servers.enter_context(server_process(arguments.model)) for name in (OURS, FEATURED)}
        for setting in arguments.setting or SETTINGS:
            peer = llama_server("--model", file, *shlex.split(setting))
            ports[f"llama-server {setting}".strip()] = servers.enter_context(peer)
        for port in ports.values():
            warm_up(port)
        for work in workloads:
            outcomes = race(ports, work, arguments.clients)
            results.append((work, outcomes))
            note(f"{work.title}: {outcomes}")
    print(f"{arguments.model}, {arguments.clients} clients, on {hardware()}\n\n{markdown(results)}")
    if arguments.json:
        figures = {work.title: outcomes for work, outcomes in results}
        write_json(arguments.json, {"model": arguments.model, "clients": arguments.clients, "jobs": figures})
    if arguments.chart:
        title = f"{Path(arguments.model).name} at 8 bits on {usable_cores()} cores. Higher and further left is better."
        draw(arguments.chart, title, results)


if __name__ == "__main__":
    main()
