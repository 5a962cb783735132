"""The digits example runs from training to pictures. Its quality is measured by its own evaluate.py."""

import runpy
import sys
from pathlib import Path

import PIL.Image
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "digits"


@pytest.mark.slow
def test_a_barely_trained_model_gives_every_picture(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    for script, *flags in (["train.py", "--steps", "2"], ["draw.py"]):
        monkeypatch.setattr(sys, "argv", [script, str(tmp_path), *flags])
        runpy.run_path(str(EXAMPLE / script), run_name="__main__")
    for name, size in {"digits.png": (770, 532), "seven.png": (128, 128), "two.gif": (128, 128)}.items():
        with PIL.Image.open(tmp_path / name) as picture:
            assert picture.size == size
