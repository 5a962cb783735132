"""Follows a page of the manual as its reader would, and compares each example's output with what the page shows.

The sentence before a block says what the block is:

| The sentence ends with     | The block is                                        |
| -------------------------- | --------------------------------------------------- |
| Save this as `NAME`:       | a file for the reader to write                      |
| prints:                    | what the example before it wrote to standard output |
| this is `NAME`:            | a file that the example before it wrote             |

Any other `python` or `sh` block is an example, and its output must come next. In an output, `...` stands for any text,
such as a time. The models are the ones that the page names.

A server has no output to show. One that `unspool serve` or `uvicorn.run` starts runs beside the later examples, on a
free port that stands for 8000, until the page ends or starts another.
"""

import doctest
import importlib
import io
import json
import logging
import os
import re
import shlex
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest

import unspool
from benchmarks.server_client import serving
from tests.cluster.namespace import is_isolated
from unspool import cli, loading

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RAY_PAGE = ROOT / "docs/ray.md"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ADDRESS = "127.0.0.1:8000"
INSTALLERS = ("make ", "pip ", "git ")
"""install.sh runs these, in a new environment."""


@dataclass
class Block:
    lead: str
    language: str
    text: str
    line: int

    @property
    def file_to_write(self):
        return _name(r"[Ss]ave this as `(.+)`:$", self.lead)

    @property
    def file_written(self):
        return _name(r"[Tt]his is `(.+)`:$", self.lead)

    @property
    def is_output(self):
        return self.lead.endswith("prints:") or self.file_written is not None

    @property
    def is_example(self):
        is_code = self.language in ("python", "sh") and not self.text.startswith(INSTALLERS)
        return is_code and not self.is_output and self.file_to_write is None


def _name(pattern, lead):
    found = re.search(pattern, lead)
    return found[1] if found else None


def blocks(page):
    text = page.read_text("utf-8")
    for match in FENCE.finditer(text):
        paragraph = text[: match.start()].rstrip().rpartition("\n\n")[2]
        yield Block(" ".join(paragraph.split()), match[1], match[2], text.count("\n", 0, match.start(2)))


def examples(page, language):
    return [block.text for block in blocks(page) if block.is_example and block.language == language]


def follow(page):
    """Runs the page in the current folder, which should be empty."""
    assert page.name != RAY_PAGE.name or is_isolated(), "Ray starts only in a network with no route out"
    with ExitStack() as stack:
        reader = Reader(page, stack)
        unchecked = None
        for block in blocks(page):
            if block.is_output:
                reader.compare(block)
                unchecked = None
            elif block.file_to_write:
                Path(block.file_to_write).write_text(block.text, "utf-8")
            elif block.is_example:
                assert unchecked is None, f"{page.name} does not show the output of line {unchecked.line}"
                server = reader.server
                reader.run(block)
                unchecked = block if reader.server is server else None
        assert unchecked is None, f"{page.name} does not show the output of line {unchecked.line}"
        assert not reader.givens, "the prelude serves an example that is gone"


class Server:
    """Runs an example that never returns in a thread, so that whatever the example has opened stays open."""

    def __init__(self, example):
        self.port, self.stopping = Future(), threading.Event()
        self.threads = ThreadPoolExecutor(1)
        with patch("uvicorn.run", self.listen), patch("unspool.server.run.run", self.listen):
            self.example = self.threads.submit(example)
            wait([self.port, self.example], return_when=FIRST_COMPLETED)
        if not self.port.done():
            self.stop()
            raise AssertionError("the example ended without serving")
        self.address = f"127.0.0.1:{self.port.result()}"

    def listen(self, app, *_, **__):
        with serving(app) as port:
            self.port.set_result(port)
            self.stopping.wait()

    def stop(self):
        self.stopping.set()
        self.threads.shutdown()
        self.example.result()


class Reader:
    def __init__(self, page, stack):
        self.page, self.stack = page, stack
        self.names = {"__name__": "__main__"}
        self.server, self.printed = None, ""
        self.real_load = loading.load
        stack.enter_context(patch.dict("os.environ", no_proxy="127.0.0.1"))
        stack.enter_context(patch.object(unspool, "load", self.load))
        # `unspool serve` takes over this logger, which later tests read.
        stack.enter_context(patch.multiple(logging.getLogger("unspool.server"), handlers=[], propagate=True))
        self.givens = prelude(page)

    def load(self, *arguments, **settings):
        return self.stack.enter_context(self.real_load(*arguments, **settings))

    def serve(self, example):
        if self.server:
            self.server.stop()
        self.server = Server(example)
        self.stack.callback(self.server.stop)
        with urllib.request.urlopen(f"http://{self.server.address}/health") as response:
            assert json.load(response) == {"status": "ok"}

    def run(self, block):
        text = block.text.replace(ADDRESS, self.server.address) if self.server else block.text
        with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as output:
            if block.language == "python":
                self.run_python(text, block.line)
            else:
                self.run_shell(text)
        self.printed = output.buffer.getvalue().decode()

    def run_python(self, text, line):
        for cue in [cue for cue in self.givens if cue in text]:
            self.names |= self.givens.pop(cue)
        # The empty lines make a traceback give the page's own line.
        program = compile("\n" * line + text, str(self.page), "exec")
        if "uvicorn.run(" in text:
            self.serve(partial(exec, program, self.names))
        else:
            exec(program, self.names)

    def run_shell(self, text):
        for line in text.replace("\\\n", " ").splitlines():
            program, *words = shlex.split(line, comments=True)
            if program == "unspool" and words[0] == "serve":
                self.serve(partial(run_unspool, [*words, "--port", "0"]))
            elif program == "unspool":
                with patch("sys.stdin", io.TextIOWrapper(io.BytesIO())):
                    run_unspool(words)
            else:
                print(subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout, end="")

    def compare(self, block):
        name = block.file_written
        if name and block.language == "csv":
            compare_table(name, block.text)
            return
        got = Path(name).read_text("utf-8") if name else self.printed
        assert block.text.replace("...", "").strip(), "an output must show something"
        matches = doctest.OutputChecker().check_output(block.text.rstrip(), got.rstrip(), doctest.ELLIPSIS)
        assert matches, f"{self.page.name}, line {block.line}, shows:\n{block.text}\nbut the output is:\n{got}"


def run_unspool(words):
    """It runs in this process, which saves starting Python for every line."""
    with pytest.raises(SystemExit) as exit:
        cli.main(words)
    assert exit.value.code == 0, words


def compare_table(name, shown):
    """Probabilities are shown rounded, and move a little with the machine that packed the weights."""
    written = pd.read_excel(name) if name.endswith(".xlsx") else pd.read_csv(name)
    pd.testing.assert_frame_equal(written, pd.read_csv(io.StringIO(shown)), rtol=0, atol=0.05)


def prelude(page):
    """What the page's reader already has. `preludes/__init__.py` describes it."""
    if not (Path(__file__).parent / "preludes" / f"{page.stem}.py").exists():
        return {}
    return importlib.import_module(f"tests.product.preludes.{page.stem}").prepare()


if __name__ == "__main__":
    page, folder = sys.argv[1:]
    os.chdir(folder)
    follow(Path(page))
