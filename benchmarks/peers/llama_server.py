"""llama.cpp's converter and its server, from LLAMA_CPP_CONVERTER and LLAMA_SERVER."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from benchmarks.timing import usable_cores

UNCACHED = ("--threads", usable_cores(), "--cache-ram", 0)
"""Flags for a benchmark in which no prompt comes twice, so that saving prompts would only cost time."""
_START_SECONDS = 120


def converted(folder: Path, target: Path, kind: str, *flags: str) -> Path:
    if not target.exists():
        command = [sys.executable, os.environ["LLAMA_CPP_CONVERTER"], folder, "--outfile", target, "--outtype", kind]
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return target


def post(port: int, route: str, body: Any) -> Any:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", route, json.dumps(body).encode(), {"content-type": "application/json"})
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
def llama_server(*flags: Any) -> Iterator[int]:
    """Start a server on the loopback address, and give its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [os.environ["LLAMA_SERVER"], "--host", "127.0.0.1", "--port", port, "--offline", *flags]
    with tempfile.TemporaryFile() as log, subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process:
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
