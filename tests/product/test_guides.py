"""Each guide is followed as it is written, on the models that it names, and gives the output that it shows.

A `text` block is what the Python before it prints. A block after "Save this as `NAME`:" is a file for the reader to
write, and one after "this is `NAME`:" is a table that the guide's commands wrote.
"""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest

import unspool
from tests.product.test_docs import FENCE, GUIDES
from unspool import cli


def steps(guide):
    """Each block's language and text, after the sentence that leads to it."""
    text = guide.read_text("utf-8")
    for match in FENCE.finditer(text):
        yield text[: match.start()].rstrip().rpartition("\n")[2], match[1], match[2]


def run_commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line)
        assert program == "unspool"
        with pytest.raises(SystemExit) as exit:
            cli.main(words)
        assert exit.value.code == 0


def check_table(name, block):
    """Probabilities are shown rounded, and move a little with the machine that packed the weights."""
    Path("shown.csv").write_text(block, "utf-8")
    pd.testing.assert_frame_equal(pd.read_csv(name), pd.read_csv("shown.csv"), rtol=0, atol=0.05)


@pytest.mark.download
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.name)
def test_the_guide_gives_what_it_shows(guide, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    real_load, is_checked = unspool.load, False
    with ExitStack() as stack:
        monkeypatch.setattr(unspool, "load", lambda *given, **named: stack.enter_context(real_load(*given, **named)))
        for lead, language, block in steps(guide):
            if given := re.search(r"Save this as `(.+)`:$", lead):
                Path(given[1]).write_text(block, "utf-8")
            elif written := re.search(r"[Tt]his is `(.+)`:$", lead):
                check_table(written[1], block)
            elif language == "text":
                assert capsys.readouterr().out == block
            elif language == "sh":
                run_commands(block)
            else:
                assert language == "python"
                exec(compile(block, str(guide), "exec"), {"__name__": "__main__"})
            is_checked = bool(language == "text" or (not given and written))
    assert is_checked, "a guide ends with the output of its last example"
