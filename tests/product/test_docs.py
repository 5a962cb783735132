"""The README and the manual: their links lead somewhere, and the files that they name exist."""

import re

import pytest

from tests.product.manual import FENCE, PAGES, ROOT

each_page = pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_the_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if not link.startswith(("https://", "http://")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(link)
    assert broken == []


@each_page
def test_the_scripts_and_tests_that_it_names_exist(page):
    text = page.read_text("utf-8")
    paths = re.findall(r"(?<![\w/])(?:examples|tests|csrc|src)/[\w/.]*\w", text)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_example_of_a_native_family_is_the_real_file():
    source = (ROOT / "src/unspool/backends/native/families/smollm3.py").read_text("utf-8")
    assert source in (ROOT / "docs/architecture.md").read_text("utf-8")
    assert source.count("\n") < 80
