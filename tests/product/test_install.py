"""Advice on installing works for a package that is on no index."""

import shlex
import tomllib
from pathlib import Path

import pytest

from unspool.errors import MissingExtraError, require

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"dev"}))
def test_a_missing_extra_gives_a_command_that_installs_its_packages(extra, tmp_path, monkeypatch):
    lines = [f'Requires-Dist: {package}; extra == "{name}"' for name in EXTRAS for package in EXTRAS[name]]
    (installed := tmp_path / "unspool-0.dist-info").mkdir()
    (installed / "METADATA").write_text("\n".join(["Name: unspool", "Requires-Dist: numpy", *lines]))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MissingExtraError) as raised:
        require("no_such_module", extra, "a feature")
    assert shlex.split(str(raised.value).rpartition(": ")[2]) == ["pip", "install", *EXTRAS[extra]]


def test_no_page_installs_unspool_from_an_index():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for line in page.read_text("utf-8").splitlines():
            command = line.partition("pip install")[2]
            assert not command.lstrip(" '\"").startswith("unspool") or " @ " in command, page
