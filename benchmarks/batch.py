"""`unspool batch`: rows that share a document, memory over many rows, and a workbook past the limit.

python -m benchmarks.batch sharing TEXT_FILE
python -m benchmarks.batch memory [--rows 20000 1000000]
python -m benchmarks.batch workbook
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import unspool
from benchmarks.peers import SMALL_MODEL
from benchmarks.timing import alternate, hardware, paired_ratio, seconds, table
from unspool.batch.answers import answer_rows
from unspool.batch.job import plan_job
from unspool.batch.order import by_shared_start
from unspool.batch.rows import Row

DOCUMENTS, QUESTIONS, CACHED_DOCUMENTS = 20, 10, 5
COMMAND = """
import atexit, resource, sys, time
from benchmarks.timing import status_bytes
from unspool.cli import main
if cap := int(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
atexit.register(lambda: print(time.process_time(), status_bytes("VmHWM") / 1e6))
main(["batch", *sys.argv[2:]])
"""


def sharing(arguments: argparse.Namespace) -> str:
    words, length = arguments.text.read_text("utf-8").split(), arguments.words
    documents = [" ".join(words[at * length : (at + 1) * length]) for at in range(DOCUMENTS)]
    prompts = [f"{text}\n\nWhat is fact {number} of this text?" for text in documents for number in range(QUESTIONS)]
    random.Random(0).shuffle(prompts)
    rows = [Row(number, number, number, prompt) for number, prompt in enumerate(prompts, 1)]
    job = plan_job({"model": arguments.model}, {"max_tokens": 4}, concurrency=64)
    with unspool.load(arguments.model) as engine:
        chat = [{"role": "user", "content": max(prompts, key=len)}]
        size = engine.generate(chat, max_tokens=4).stats.cache_bytes
    outputs, fed = [], {}

    def run(name: str, order: object) -> float:
        with (
            unspool.load(arguments.model, cache_bytes=CACHED_DOCUMENTS * size) as engine,
            mock.patch("unspool.batch.answers.by_shared_start", order),
            mock.patch.object(engine.backend, "forward", wraps=engine.backend.forward) as forward,
        ):
            took = seconds(lambda: outputs.append(list(answer_rows(engine, job, rows))))
            fed[name] = sum(len(feed.tokens) for call in forward.call_args_list for feed in call.args[0])
            return took

    orders = {"Input order": list, "By shared start": by_shared_start}
    runs = {name: lambda name=name, order=order: run(name, order) for name, order in orders.items()}
    times = alternate(runs, arguments.repeats, warmups=0)
    assert all(output == outputs[0] for output in outputs)
    lines = [[name, fed[name], took, paired_ratio(times["Input order"], took)] for name, took in times.items()]
    return table(["Order", "Tokens computed", "Seconds", "Speed-up"], lines)


def run_command(*arguments: object, cap: int = 0) -> tuple[float, float, subprocess.CompletedProcess[str]]:
    """Its CPU seconds, and its peak resident memory in MB."""
    command = [sys.executable, "-c", COMMAND, str(cap), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    took, peak = map(float, done.stdout.split())
    return took, peak, done


def memory(arguments: argparse.Namespace) -> str:
    import pyarrow as arrow
    import pyarrow.csv
    import pyarrow.parquet

    from tests.batch.jobs import write_tiny_llama

    lines = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = ["-m", write_tiny_llama(folder / "toy"), "--threads", 1, "--cache-bytes", 2**23, "--max-tokens", 1]
        flags += ["--raw", "--speculate", "off"]
        for suffix in arguments.formats:
            write = {"csv": pyarrow.csv.write_csv, "parquet": pyarrow.parquet.write_table}[suffix]
            for count in arguments.rows:
                numbers = range(count)
                columns = {
                    "id": numbers,
                    "text": [f"é{n}" for n in numbers],
                    "note": [f"Note {n} " * 5 for n in numbers],
                }
                source, output = folder / f"in.{suffix}", folder / f"out{count}.{suffix}"
                write(arrow.table(columns), source)
                took, peak, done = run_command(source, "-o", output, "--column", "text", *flags)
                assert done.returncode == 0 and f"{count:,} rows, 0 failed" in done.stderr, done.stderr
                read = pyarrow.parquet.read_table if suffix == "parquet" else _read_csv
                assert read(output)["text"].to_pylist() == columns["text"]
                lines.append([suffix, f"{count:,}", took, peak])
                print(json.dumps(lines[-1]), file=sys.stderr)
    return table(["In and out", "Rows", "CPU seconds", "Peak, MB"], lines)


def _read_csv(path: Path) -> object:
    import pyarrow.csv

    return pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True))


def workbook(_: argparse.Namespace) -> str:
    """A real workbook with a list of strings that unpacks to 1 GB."""
    import openpyxl

    with tempfile.TemporaryDirectory() as name:
        path, book = Path(name, "in.xlsx"), openpyxl.Workbook()
        book.active.append(["prompt"])
        book.save(Path(name, "small.xlsx"))
        with (
            zipfile.ZipFile(Path(name, "small.xlsx")) as small,
            zipfile.ZipFile(path, "w", 8, compresslevel=1) as large,
        ):
            for member in set(small.namelist()) - {"xl/sharedStrings.xml"}:
                large.writestr(member, small.read(member))
            with large.open("xl/sharedStrings.xml", "w") as strings:
                strings.write(b'<sst xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main">')
                strings.writelines(b"<si><t>%b</t></si>" % (b"a" * 10**6) for _ in range(1000))
                strings.write(b"</sst>")
        took, peak, done = run_command(path, "-o", Path(name, "out.csv"), cap=512 * 10**6)
        assert done.returncode == 2 and "over the limit" in done.stderr, done.stderr
        return table(
            ["File, MB", "CPU seconds", "Peak under a cap of 512 MB"], [[path.stat().st_size / 1e6, took, peak]]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    parsers = {measure: commands.add_parser(measure.__name__) for measure in (sharing, memory, workbook)}
    for measure, own in parsers.items():
        own.set_defaults(measure=measure)
    parsers[sharing].add_argument("text", type=Path)
    parsers[sharing].add_argument("--model", default=SMALL_MODEL)
    parsers[sharing].add_argument("--words", type=int, default=300, help="in a document")
    parsers[sharing].add_argument("--repeats", type=int, default=1)
    parsers[memory].add_argument("--rows", type=int, nargs="+", default=[20_000, 1_000_000])
    parsers[memory].add_argument("--formats", nargs="+", default=["csv", "parquet"])
    arguments = parser.parse_args()
    print(f"{arguments.measure(arguments)}\n\n{hardware()}")


if __name__ == "__main__":
    main()
