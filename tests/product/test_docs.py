"""The README and the manual: their Python runs, and their links lead somewhere."""

import json
import re
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest

import unspool
from benchmarks.server_client import serving
from tests.product.manual import PAGES
from tests.product.readers import PRELUDES
from tests.product.test_manual import WITH_OUTPUT
from tests.support.models import SMOL
from unspool.server import create_app

ROOT = Path(__file__).parents[2]
GUIDES = WITH_OUTPUT
"""test_manual.py runs these on the real models, since they show their output."""
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ADDRESS = "127.0.0.1:8000"


def blocks(page, *languages):
    """Each block, after as many empty lines as make a traceback give the page's own line."""
    text = page.read_text("utf-8")
    found = (match for match in FENCE.finditer(text) if match[1] in languages)
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in found]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def pages_with(what):
    return pytest.mark.parametrize("page", [page for page in PAGES if what(page)], ids=lambda page: page.name)


def serve_once(app):
    """Stands in for `uvicorn.run`, which never returns."""
    with serving(app) as port, urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/models") as response:
        assert json.load(response)["data"]


@pages_with(lambda page: page not in GUIDES and blocks(page, "python"))
def test_the_python_runs(page, tmp_path, monkeypatch, smol):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("uvicorn.run", serve_once)
    real_load, names = unspool.load, {"__name__": "__main__"}
    with ExitStack() as stack:

        def load(model, **settings):
            is_large = isinstance(model, str) and "SmolLM2-360M" in model
            return stack.enter_context(real_load(SMOL if is_large else model, **settings))

        monkeypatch.setattr(unspool, "load", load)
        givens = PRELUDES.get(page.name, dict)()
        for block in blocks(page, "python"):
            for cue in [cue for cue in givens if cue in block]:
                names |= givens.pop(cue)
            if ADDRESS in block:
                block = block.replace(ADDRESS, f"127.0.0.1:{stack.enter_context(serving(create_app(smol)))}")
            exec(compile(block, str(page), "exec"), names)
        assert not givens, "the prelude serves a block that is gone"


@pages_with(prose)
def test_the_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if not link.startswith(("https://", "http://")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(link)
    assert broken == []


@pages_with(prose)
def test_the_scripts_and_tests_that_it_names_exist(page):
    text = page.read_text("utf-8")
    paths = re.findall(r"(?<![\w/])(?:examples|tests|csrc|src)/[\w/.]*\w", text)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_example_of_a_native_family_is_the_real_file():
    source = (ROOT / "src/unspool/backends/native/families/smollm3.py").read_text("utf-8")
    assert source in (ROOT / "docs/architecture.md").read_text("utf-8")
    assert source.count("\n") < 80
