"""Every example in the README and the manual runs as it is written, and gives the output that its page shows."""

import json
import os
import sys

import pytest

from tests.cluster.namespace import TOOLS, isolated_network
from tests.product.manual import PAGES, RAY_PAGE, ROOT, blocks, follow

WITH_EXAMPLES = [page for page in PAGES if any(block.is_example for block in blocks(page))]


@pytest.mark.download
@pytest.mark.parametrize("page", [page for page in WITH_EXAMPLES if page != RAY_PAGE], ids=lambda page: page.name)
def test_the_page_gives_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow(page)


@pytest.mark.parametrize("page", [RAY_PAGE], ids=lambda page: page.name)
def test_the_page_on_ray_gives_what_it_shows_and_its_replicas_answer_as_one_engine_does(page, smol, tmp_path):
    pytest.importorskip("ray")
    with isolated_network() as network:
        network.environment |= {
            "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}",
            "HF_HUB_OFFLINE": "1",
            "RAY_OVERRIDE_RESOURCES": '{"CPU": 2}',
        }
        network.run(sys.executable, "-m", "tests.product.manual", page, tmp_path)
        network.run(sys.executable, ROOT / "tests/cluster/serve_client.py", tmp_path / "report.json")
    messages = [{"role": "user", "content": "Hello"}]
    answers = [smol.generate(messages, max_tokens=8, temperature=1, seed=seed).text for seed in range(16)]
    assert json.loads((tmp_path / "report.json").read_text()) == {
        "answers": answers,
        "streamed": answers[0],
        "statuses": [200, 400, 401],
        "origins": [200, 200, 403],
        "continued": True,
        "replicas": 2,
    }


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
