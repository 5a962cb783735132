"""Compare unspool with llama.cpp, ik_llama.cpp, mistral.rs, CTranslate2, OpenVINO GenAI and transformers.

Engines take turns, each in its own process, with the same threads, prompts and token counts and a cold prefix cache.
Speculation is off except for chat and JSON. A peer runs under each of its settings, and its best counts. Cells give the
median and the range; one without a range is a peer that was far behind and so was timed once.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import quality
from benchmarks.peers import DEFAULT_MODEL, ENGINES, note, tasks, workers
from benchmarks.peers.bandwidth import BandwidthProbe, weights_per_token
from benchmarks.peers.fresh_process import PROMPT, run_fresh
from benchmarks.peers.race import Contenders, Entry, contenders, race, race_chats
from benchmarks.peers.runner import Job
from benchmarks.peers.worker import Worker
from benchmarks.random_models import open_model
from benchmarks.speculation import sample_prompts
from benchmarks.timing import alternate, figure, hardware, table, usable_cores, write_json
from unspool.checkpoint import Checkpoint

INT8, INT6, INT4 = "unspool-int8", "unspool-int6", "unspool-int4"
FILE8, FILE4, Q8, Q4 = "unspool-Q8_0", "unspool-Q4_K_M", "llama.cpp-Q8_0", "llama.cpp-Q4_K_M"
PYTHON, PYTHON4 = "llama-cpp-python", "llama-cpp-python-Q4_K_M"
OTHERS = ("ctranslate2-int8", "openvino-Q8_0", "transformers-float32")
IK4, RUST8, RUST4 = "ik_llama.cpp-Q4_K_M", "mistral.rs-Q8_0", "mistral.rs-Q4_K_M"
GGML8, GGML4 = (Q8, "ik_llama.cpp-Q8_0", "ik_llama.cpp-Q8_K_R8"), (Q4, IK4, "ik_llama.cpp-IQ4_KS")
BATCHING = (INT8, INT6, INT4, FILE8, FILE4, *GGML8, *GGML4, *OTHERS)
ONE_STREAM = (*BATCHING, RUST8, RUST4)
LIMIT, TOP_P = "read bandwidth", "unspool-int8, top-p 0.9"
_CHAT_TOKENS = 64


@dataclass(frozen=True)
class Row:
    title: str
    engines: tuple[str, ...]
    ratios: tuple[tuple[str, ...], ...]
    """One of ours, and those whose fastest it is set against."""


SPEED = ((INT8, Q8), (INT8, *GGML8, RUST8, *OTHERS), (INT4, *GGML4, RUST4), (FILE8, Q8), (FILE4, Q4))
FRESH = (INT8, FILE8, FILE4, PYTHON, PYTHON4), ((INT8, PYTHON), (FILE8, PYTHON), (FILE4, PYTHON4))
CHAT = (
    (INT8, INT6, FILE4, *GGML8, RUST8, Q4, IK4, RUST4),
    ((INT8, *GGML8, RUST8), (INT6, *GGML8, RUST8), (FILE4, Q4), (FILE4, Q4, IK4, RUST4)),
)
ROWS = {
    "chat": Row("Real chat prompts, one stream, tokens/s", *CHAT),
    "stream": Row("One stream, 16 in and 64 out, tokens/s", ONE_STREAM, (*SPEED, (INT8, LIMIT))),
    "prefill": Row("Prefill of 512, tokens/s", ONE_STREAM, SPEED),
    "streams": Row("16 streams, 64 in and 64 out, tokens/s", BATCHING, SPEED),
    "beams": Row("4 beams, 64 in and 64 out, tokens/s", (INT8, *OTHERS), ((INT8, *OTHERS),)),
    "json": Row("JSON extraction of five fields, objects/s", (INT8, PYTHON, Q8), ((INT8, PYTHON), (INT8, Q8))),
    "top-p": Row("Greedy and sampled, 128 out, tokens/s", (INT8,), ((TOP_P, INT8),)),
    "start": Row("Process start to first token, s (less is better)", *FRESH),
    "memory": Row("Peak memory of one stream, MB (less is better)", *FRESH),
}


@dataclass
class Comparison:
    checkpoint: Checkpoint
    workers: dict[str, Worker]
    threads: int
    repeats: int
    thorough: bool
    chats: list[str]

    def measure(self, key: str) -> dict[str, Entry]:
        engines = {name: self.workers[name] for name in ROWS[key].engines if name in self.workers}
        if key in ("start", "memory"):
            return self._fresh_processes(key, engines)
        if key == "chat":
            prompts, end = list(map(self._chat, self.chats)), self._encode("<|im_end|>")[0]
            return race_chats(engines, prompts, _CHAT_TOKENS, end) if prompts else {}
        always = {name for pair in ROWS[key].ratios if len(pair) == 2 for name in pair}
        return race(self._field(key, engines), self.repeats, always=always, thorough=self.thorough)

    def _field(self, key: str, engines: dict[str, Worker]) -> Contenders:
        def synthetic(task: Callable[..., float], count: int, length: int, new_tokens: int, beams: int = 1):
            prompts = tasks.random_prompts(count, length, self.checkpoint.config["vocab_size"])
            return contenders(engines, task, Job(prompts, new_tokens, beams))

        match key:
            case "stream":
                return synthetic(tasks.output_rate, 1, 16, 64) | self._limit()
            case "prefill":
                return synthetic(tasks.prefill_rate, 1, 512, 1)
            case "streams":
                return synthetic(tasks.output_rate, 16, 64, 64)
            case "beams":
                return synthetic(tasks.output_rate, 1, 64, 64, beams=4)
            case "json":
                prompts = [self._chat(f"{tasks.INSTRUCTION}\n\n{passage}") for passage in tasks.PASSAGES]
                return contenders(engines, tasks.extraction_rate, prompts)
        # Real text, because the cost of top-p depends on how flat the distribution is.
        greedy = Job([self._encode(PROMPT)], 128)
        sampled = contenders({TOP_P: engines[INT8]} if engines else {}, tasks.output_rate, replace(greedy, top_p=0.9))
        return contenders(engines, tasks.output_rate, greedy) | sampled

    def _limit(self) -> Contenders:
        """The tokens a second at which reading one byte a weight would use all the bandwidth."""
        size = weights_per_token(self.checkpoint)
        probe = BandwidthProbe(size, self.threads)
        return {(LIMIT, ""): lambda: probe.bytes_per_second() / size}

    def _fresh_processes(self, key: str, engines: dict[str, Worker]) -> dict[str, Entry]:
        def run(worker: Worker) -> float:
            return run_fresh(worker, 1)[0] if key == "start" else run_fresh(worker, 64)[1] / 1e6

        for worker in engines.values():
            run_fresh(worker, 1)  # Packs the weights, and brings the files into the page cache.
        runs = {name: partial(run, worker) for name, worker in engines.items()}
        measured = alternate(runs, self.repeats if key == "start" else 1, warmups=0)
        return {name: Entry(value) for name, value in measured.items()}

    def _encode(self, text: str) -> list[int]:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self.checkpoint.folder / "tokenizer.json")).encode(text).ids

    def _chat(self, content: str) -> list[int]:
        """One user turn, in ChatML, the format of SmolLM2."""
        return self._encode(f"<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n")


def ratios(results: dict[str, dict[str, Entry]]) -> list[dict]:
    found = []
    for key, entries in results.items():
        medians = {name: entry.measured.median for name, entry in entries.items()}
        for ours, *rivals in ROWS[key].ratios:
            if ours in medians and (theirs := max(medians.keys() & rivals, key=medians.get, default=None)):
                ratio = {"row": key, "of": ours, "to": theirs, "ratio": medians[ours] / medians[theirs]}
                found += [ratio] * (ratio not in found)
    return found


def markdown(results: dict[str, dict[str, Entry]], divergences: dict[str, quality.Quality], weights: int) -> str:
    seen = [name for entries in (*results.values(), divergences) for name in entries]
    names = [name for name in ENGINES if name in seen]
    lines = [
        [ROWS[key].title, *(entries[name].measured if name in entries else None for name in names)]
        for key, entries in results.items()
        if key != "top-p"
    ]
    if divergences:
        lines.append(["Mean KL from float32, nats", *(divergences[n].kl if n in divergences else None for n in names)])
    ratio_lines = [[ROWS[r["row"]].title, r["of"], r["to"], f"{r['ratio']:.2f}×"] for r in ratios(results)]
    parts = [table(["Work", *names], lines), table(["Work", "Of", "To", "Ratio"], ratio_lines)]
    if limit := results.get("stream", {}).get(LIMIT):
        bandwidth = f"{figure(limit.measured.median * weights / 1e9)} GB/s"
        parts.append(f"Read bandwidth: {bandwidth}, or {limit.measured} tokens/s of {weights / 1e6:.1f} MB each.")
    if sampled := results.get("top-p"):
        parts.append("; ".join(f"{name}: {entry.measured} tokens/s" for name, entry in sampled.items()) + ".")
    for name in names:
        if chosen := [
            f"{key}: {row[name].setting}" for key, row in results.items() if name in row and row[name].setting
        ]:
            parts.append(f"Fastest settings of {name}: {'; '.join(chosen)}.")
    return "\n\n".join(parts)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    choices = [*ONE_STREAM, PYTHON, PYTHON4]
    parser.add_argument("--engines", nargs="+", choices=choices, default=[INT8, INT4, *GGML8, *GGML4])
    parser.add_argument("--prompts", type=Path, help="for the chat row, as in benchmarks.speculation: one of each kind")
    parser.add_argument("--categories", nargs="+", help="the kinds of prompt for the chat row; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--thorough", action="store_true", help="also repeat peers and settings that are far behind")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--text", type=Path, help="also measure each engine's KL on this text, as benchmarks.quality")
    parser.add_argument("--json", type=Path, help="write every sample to this file")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    checkpoint = open_model(arguments.model)
    names = [name for key in arguments.rows for name in ROWS[key].engines if name in arguments.engines]
    results, divergences = {}, {}
    sample = sample_prompts(arguments.prompts, 1, arguments.categories) if arguments.prompts else {}
    chats = [prompt for (prompt,) in sample.values()]
    with workers(checkpoint, names, arguments.threads) as engines:
        comparison = Comparison(checkpoint, engines, arguments.threads, arguments.repeats, arguments.thorough, chats)
        for key in arguments.rows:
            if entries := comparison.measure(key):
                results[key] = entries
                note(f"{key}: " + ", ".join(f"{name} {entry.measured}" for name, entry in entries.items()))
        if arguments.text:
            scored = {name: worker for name, worker in engines.items() if worker.runner.gives_logits}
            divergences = quality.measure(
                checkpoint, scored, arguments.text, quality.DEFAULT_WINDOWS, arguments.threads
            )
    versions = {worker.runner.package: worker.runner.version() for worker in engines.values()}
    title = f"{arguments.model}, {arguments.threads} threads on {hardware()}"
    weights = weights_per_token(checkpoint)
    print(f"{title}; {', '.join(map(' '.join, versions.items()))}\n\n{markdown(results, divergences, weights)}")
    if arguments.json:
        setup = {"model": arguments.model, "threads": arguments.threads, "versions": versions, "weights": weights}
        write_json(arguments.json, {**setup, "rows": results, "ratios": ratios(results), "quality": divergences})


if __name__ == "__main__":
    main()
