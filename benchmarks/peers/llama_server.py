"""llama.cpp's converter and its server, from LLAMA_CPP_CONVERTER and LLAMA_SERVER."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks.timing import usable_cores


def converted(folder: Path, target: Path, kind: str, *flags: str) -> Path:
    if not target.exists():
        command = [sys.executable, os.environ["LLAMA_CPP_CONVERTER"], folder, "--outfile", target, "--outtype", kind]
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return target


@contextmanager
def llama_server(*flags: Any) -> Iterator[Callable[[str, Any], Any]]:
    """Give a function that posts a body to a route of a server on the loopback address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(route: str, body: Any) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", data, {"content-type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    command = [os.environ["LLAMA_SERVER"], "--port", port, "--threads", usable_cores(), "--cache-ram", 0, *flags]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    post("/health", None)
                    break
                time.sleep(0.1)
            yield post
        finally:
            process.kill()
