"""Cores are counted on macOS and Windows too. Their answers are imitated here."""

import subprocess
from types import SimpleNamespace

import psutil
import pytest

from unspool import machine


@pytest.mark.parametrize(
    ("platform", "sysctl", "physical", "cores"),
    [("darwin", b"6\n", 10, 6), ("darwin", b"", 10, 10), ("win32", b"6\n", 10, 10), ("win32", b"", None, 1)],
)
def test_physical_cores_and_on_a_mac_only_the_fast_ones(monkeypatch, platform, sysctl, physical, cores):
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=sysctl))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 20 if logical else physical)
    assert machine.usable_cores() == cores
