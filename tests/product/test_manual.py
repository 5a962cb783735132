"""Every example in the README and the manual runs as it is written, and gives the output that its page shows."""

import pytest

from tests.product.manual import PAGES, blocks, follow

WITH_OUTPUT = [page for page in PAGES if any(block.is_output for block in blocks(page))]


@pytest.mark.download
@pytest.mark.parametrize("page", WITH_OUTPUT, ids=lambda page: page.name)
def test_the_page_gives_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow(page)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```python\nprint(1)\n```\n\nIt prints:\n\n```text\n2\n```\n", "but the output is"),
        ("```python\nprint(1)\n```\n", "does not show the output"),
        ("```python\nprint(1)\n```\n\nIt prints:\n\n```text\n...\n```\n", "must show something"),
    ],
)
def test_a_wrong_or_missing_output_fails(text, cause, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(AssertionError, match=cause):
        follow(page)
