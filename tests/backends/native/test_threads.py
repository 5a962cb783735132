"""The pool's size, and its behaviour beside other threads, engines and processes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from numpy.testing import assert_array_equal

import unspool
from tests.backends.native.checkpoints import INSTRUCTION_SETS, all_logits, load, random_tokens, write
from tests.support.toys import toy_engine
from unspool import machine
from unspool.backends.native import cost
from unspool.errors import InputError

PRELUDE = """
import os, sys, threading
from unspool.backends import native
from unspool.backends.protocol import Feed
from unspool.checkpoint import open_checkpoint
backend = native.load(open_checkpoint(sys.argv[1]), "int8", 3)
def run():
    return backend.forward([Feed(backend.open(None), [1] * 100)])[0].tobytes()
"""
SCRIPTS = {
    "a daemon thread is still decoding": """
started = threading.Event()
def forever():
    while run():
        started.set()
threading.Thread(target=forever, daemon=True).start()
started.wait()
""",
    "a forked child uses the model": """
expected = run()
if hasattr(os, "fork") and (child := os.fork()):
    assert os.waitpid(child, 0)[1] == 0
assert run() == expected
backend.shutdown()
""",
    "a child is forked in the middle of a step": """
import signal, time
expected, busy = run(), [True]
def work():
    while busy:
        backend.forward([Feed(backend.open(None), [1] * 700)])
threading.Thread(target=work, daemon=True).start()
for _ in range(3 * hasattr(os, "fork")):
    time.sleep(0.01)
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(run() != expected)
    assert os.waitpid(child, 0)[1] == 0
busy.clear()
""",
}


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "model")


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_process_exits_cleanly(folder, name):
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", PRELUDE + SCRIPTS[name], folder], capture_output=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_callers_and_engines_with_more_threads_than_cores_do_not_disturb_each_other(folder):
    texts = [random_tokens(10 + 9 * seed, seed) for seed in range(12)]
    backends = [load(folder, "int8", 8), load(folder, "int8", 5)]
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(all_logits, backends * 6, texts))
    alone = load(folder, "int8", 1)
    for text, logits in zip(texts, results, strict=True):
        assert_array_equal(logits, all_logits(alone, text))


def test_shutdown_ends_the_workers(folder):
    def running():
        return {thread.id for thread in psutil.Process().threads()}

    load(folder)
    before = running()
    backend = load(folder, threads=4)
    workers = running() - before
    backend.shutdown()
    assert len(workers) == 3
    # The system may list a thread for a moment after it was joined.
    assert any(not workers & running() for _ in range(10_000))


def test_a_draft_model_shares_the_threads(folder):
    def running():
        return {thread.id for thread in psutil.Process().threads()}

    load(folder, "int8")
    before = running()
    with unspool.load(folder, draft_model=folder, threads=4) as engine:
        assert engine.generate([5, 6], max_tokens=9, speculate=3).stats.accepted_tokens
        assert len(running() - before) == 3 + 1  # The workers, and the loop's own thread.


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 2),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            3,
        ),
        ({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
    ],
)
def test_the_default_follows_affinity_cores_and_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max\n"}, None),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "5000000\n"}, 5_000_000),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/memory.max": "70", "sys/fs/cgroup/a/b/memory.max": "90"}, 70),
        ({"proc/self/cgroup": "5:memory:/docker/x", "sys/fs/cgroup/memory/memory.limit_in_bytes": "3000\n"}, 3000),
        ({"proc/self/cgroup": "5:memory:/", "sys/fs/cgroup/memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
    ],
)
def test_the_default_cache_follows_a_containers_memory(tmp_path, monkeypatch, files, limit):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("unspool.loading.usable_memory", lambda: machine.usable_memory(tmp_path))
    with toy_engine() as engine:
        assert engine.info.cache_bytes == min(2**31, (limit or psutil.virtual_memory().total) // 2)


def test_settings(folder, monkeypatch):
    monkeypatch.setenv("UNSPOOL_THREADS", "3")
    assert (load(folder, threads=None).threads, load(folder, threads=2).threads) == (3, 2)
    assert [load(folder, instruction_set=name).instruction_set for name in INSTRUCTION_SETS] == INSTRUCTION_SETS
    for threads in (0, 10**6, 1.5, True):
        with pytest.raises(InputError, match="threads must be an integer from 1 to 1024"):
            load(folder, threads=threads)
    monkeypatch.setenv("UNSPOOL_THREADS", "many")
    with pytest.raises(InputError, match=r"UNSPOOL_THREADS .* not 'many'"):
        load(folder, threads=None)
    with pytest.raises(InputError, match=r"UNSPOOL_ISA is 'mmx'.*portable"):
        load(folder, instruction_set="mmx")


def test_steps_shrink_as_attention_grows_dear(folder, monkeypatch):
    monkeypatch.setattr(cost, "_PACE", {INSTRUCTION_SETS[0]: (1.5e8, 1.5e8)})
    backend = load(folder)
    assert backend.step_tokens == 384
    all_logits(backend, random_tokens(600))
    assert 16 <= backend.step_tokens < 256
    all_logits(backend, [1])
    assert backend.step_tokens == 384
