"""A network namespace with no route out, and a two-node Ray cluster inside one.

Ray tries outside addresses even with usage reporting off, so every process that uses Ray starts through `Cluster`.
"""

import os
import secrets
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

HEAD, SECOND = "10.203.0.1", "10.203.0.2"
ADDRESS = f"{HEAD}:6379"
TOOLS = Path(sys.executable).parent


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Cluster:
    def __init__(self, name, folder):
        self.name = name
        inherited = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        self.environment = inherited | {
            "RAY_TMPDIR": folder,
            "RAY_ADDRESS": ADDRESS,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_enable_worker_prestart": "0",
            # On a busy machine, Ray's usual patience would end workers that are only slow to start.
            "RAY_worker_register_timeout_seconds": "300",
            "RAY_raylet_start_wait_time_s": "300",
            "RAY_agent_register_timeout_ms": "300000",
        }

    @contextmanager
    def start(self, *command):
        inside = ["ip", "netns", "exec", self.name, *map(str, command)]
        with tempfile.TemporaryFile("w+") as log:
            process = subprocess.Popen(inside, env=self.environment, stdout=log, stderr=log)
            process.output = lambda: os.pread(log.fileno(), 1 << 24, 0).decode(errors="replace")
            try:
                yield process
            finally:
                process.kill()
                process.wait()
                print(process.output())

    def run(self, *command, status=0):
        with self.start(*command) as process:
            assert process.wait() == status
            return process.output()

    def processes(self):
        found = []
        for pid in ip("netns", "pids", self.name).split():
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return found

    def titled(self, title):
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                found += [process] if " ".join(process.cmdline()).startswith(title) else []
        return found

    def kill_all(self):
        """Only this namespace's processes: `ray stop` would end every Ray on the machine."""
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.1)


@contextmanager
def isolated_cluster():
    with isolated_network() as cluster:
        start = [TOOLS / "ray", "start", "--num-cpus=1", f"--object-store-memory={100 * 2**20}"]
        cluster.run(*start, "--head", f"--node-ip-address={HEAD}", "--include-dashboard=false")
        cluster.run(*start, f"--address={ADDRESS}", f"--node-ip-address={SECOND}")
        yield cluster


def is_isolated():
    """Whether this process runs inside such a namespace."""
    return f"{HEAD}/32" in ip("address") and not ip("route").strip()


@contextmanager
def isolated_network():
    """A `Cluster` that has no node yet."""
    name = f"unspool-test-{uuid.uuid4().hex[:8]}"
    reason = "Ray tries outside addresses, and a network namespace with no route out cannot be made here"
    try:
        ip("netns", "add", name)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(reason)
    # Ray's sockets need a short path, which pytest's own folders are not.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(name, folder)
        try:
            try:
                _add_addresses(name)
            except subprocess.CalledProcessError:
                pytest.skip(reason)
            yield cluster
        finally:
            cluster.kill_all()
            ip("netns", "delete", name)


def _add_addresses(name):
    """Both ends of the link stay inside the namespace."""
    ip("-n", name, "link", "set", "lo", "up")
    ip("-n", name, "link", "add", "head", "type", "veth", "peer", "name", "second")
    for device, address in (("head", HEAD), ("second", SECOND)):
        ip("-n", name, "address", "add", f"{address}/32", "dev", device)
        ip("-n", name, "link", "set", device, "up")
    assert not ip("-n", name, "route").strip()
