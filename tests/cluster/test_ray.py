import importlib.util
import sys

import pytest

from tests.batch import jobs
from tests.batch.jobs import COMMAND, count_lines, wait_for_lines, write_rows
from tests.cluster.namespace import ADDRESS, HEAD, isolated_cluster

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="ray is not installed"),
]


@pytest.fixture(scope="module")
def cluster():
    with isolated_cluster() as running:
        yield running


@pytest.fixture
def tiny(tmp_path_factory):
    return jobs.shared_model(tmp_path_factory.getbasetemp())


def test_a_job_survives_a_killed_worker_and_equals_the_local_run(cluster, tiny, tmp_path, tmp_path_factory):
    source, expected = jobs.shared_large_job(tmp_path_factory.getbasetemp())
    output = tmp_path / "out.jsonl"
    output.write_bytes(expected[:1000])  # As if a local run had been killed in the middle of a line.
    with cluster.start(*COMMAND, source, "-o", output, "-m", tiny, "--ray", ADDRESS) as process:
        wait_for_lines(process, output, 2000)
        workers = cluster.titled("ray::MapWorker")
        assert len({worker.ppid() for worker in workers}) == len(workers) == 2, "one engine on each node"
        workers[0].kill()
        assert count_lines(output) < 8000
        assert process.wait() == 0
    assert output.read_bytes() == expected


def test_a_table_is_labelled_and_retried_as_on_one_machine(cluster, tiny, tmp_path):
    """Rows that start alike travel together, and so out of order."""
    source, lines = tmp_path / "in.csv", [f"{str(number % 5) * 200};Q{number}\n" for number in range(40)]
    command = [source, "-m", tiny, "--template", "{text} {question}", "--label", "yes", "--label", "no"]
    source.write_text(
        "text;question\n" + "".join(line if at % 3 else "x" * 600 + line for at, line in enumerate(lines))
    )
    assert jobs.batch(*command, "-o", tmp_path / "ray.csv") == 0
    source.write_text("text;question\n" + "".join(lines * 2))
    printed = cluster.run(*COMMAND, *command, "-o", tmp_path / "ray.csv", "--retry", "--ray", ADDRESS)
    assert "80 rows, 0 failed; 54 in" in printed
    assert "deprecated" not in printed
    assert jobs.batch(*command, "-o", tmp_path / "local.csv") == 0
    assert (tmp_path / "ray.csv").read_bytes() == (tmp_path / "local.csv").read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ray", ADDRESS, "--workers", 3], "room for 2 workers"),
        (["--ray", ADDRESS, "--workers", 1, "--precision", "int3"], "cannot load the model: precision"),
        (["--ray", f"{HEAD}:1"], "no Ray cluster answers"),
    ],
)
def test_a_job_that_cannot_run_says_why_instead_of_waiting(cluster, tiny, tmp_path, flags, message):
    source = write_rows(tmp_path / "in.jsonl", ["a"])
    printed = cluster.run(*COMMAND, source, "-o", tmp_path / "out.jsonl", "-m", tiny, *flags, status=2)
    assert message in printed
    assert "Traceback" not in printed


DEADLY = """
import os
from unspool.cli import main
from unspool.cluster import dataset

class DeadlyEngine:
    def __getattr__(self, name):
        os._exit(1)

class DeadlyWorker(dataset.Worker):
    def __call__(self, batch):
        self._engine = DeadlyEngine()
        return super().__call__(batch)

dataset.Worker, dataset._RETRIES = DeadlyWorker, 0
main()
"""


def test_a_chunk_that_kills_its_workers_ends_the_job(cluster, tiny, tmp_path):
    flags = [write_rows(tmp_path / "in.jsonl", ["a"]), "-o", tmp_path / "out.jsonl", "-m", tiny, "--ray", ADDRESS]
    with cluster.start(sys.executable, "-c", DEADLY, "batch", *flags) as process:
        assert process.wait() != 0
        assert "workers keep dying on the chunk with row 1" in process.output()
