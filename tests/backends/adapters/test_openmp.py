"""Idle OpenMP workers are let go, and torch goes on working."""

import os
import subprocess
import sys
import time

import pytest
import torch

from unspool.backends import openmp


@pytest.mark.skipif(openmp._find_pause() is None, reason="torch does not use GNU OpenMP here")
def test_the_calling_threads_team_ends_and_comes_back():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        values = torch.ones(1_000_000)
        assert values.sum() == 1_000_000
        with_team = set(os.listdir("/proc/self/task"))
        openmp.dismiss_idle_workers()
        deadline = time.monotonic() + 10
        while len(with_team - set(os.listdir("/proc/self/task"))) < 2:
            assert time.monotonic() < deadline, "the workers are still there"
            time.sleep(0.01)
        assert (torch.get_num_threads(), values.sum()) == (3, 1_000_000)
    finally:
        torch.set_num_threads(before)


FORKED = """
import os, signal, torch
{early}
torch.set_num_threads(3)
torch.ones(1_000_000).sum()
if not os.fork():
    signal.alarm(20)
    import unspool
    from unspool.backends import from_function
    os._exit(unspool.load(from_function(lambda tokens: [0, 1], 2)).generate([0], max_tokens=1).tokens != [1])
raise SystemExit(os.wait()[1] != 0)
"""


@pytest.mark.slow
@pytest.mark.skipif(openmp._find_pause() is None, reason="torch does not use GNU OpenMP here")
@pytest.mark.parametrize("early", ["", "import unspool.backends"])
def test_a_forked_child_does_not_wait_for_its_parents_workers(early):
    subprocess.run([sys.executable, "-c", FORKED.format(early=early)], check=True)
