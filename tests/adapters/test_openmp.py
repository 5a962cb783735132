"""Idle OpenMP workers are let go, and torch goes on working."""

import os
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
