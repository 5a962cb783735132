"""`workspace train`, `workspace eval` and `generate --workspace`, one after the other on a real model."""

import json

import pytest

from tests.support.models import SMOL
from unspool.cli import main


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main([*map(str, arguments), "--model", SMOL, "--threads", "1"])
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.mark.download
def test_train_eval_and_generate(command, tmp_path):
    text, folder, plot = tmp_path / "text.txt", tmp_path / "workspace", tmp_path / "plot.png"
    text.write_text("".join(f"Crate {number} holds @@ figs .\n" for number in range(30)))
    status, out, err = command("workspace", "train", "--text", text, "-o", folder, "--window", 16, "--max-tokens", 200)
    assert (status, out) == (0, "")
    assert "controller: 100/100" in err

    text.write_text("".join(f"Crate {number} holds @@ figs .\n" for number in range(30, 40)))
    arguments = ("workspace", "eval", "--text", text, "--workspace", folder, "--max-tokens", 33, "--lambda-cost", "0,9")
    status, out, _ = command(*arguments, "--json")
    report = json.loads(out)
    assert (status, report["model"], report["tokens"]) == (0, SMOL, 32)
    fixed = [point["loss"] for point in report["points"] if point["kind"] == "fixed"]
    assert fixed[4] < fixed[0]
    status, out, _ = command(*arguments, "--plot", plot)
    assert f"{fixed[4]:.4f}" in next(line for line in out.splitlines() if "Fixed budget 4" in line)
    assert plot.read_bytes().startswith(b"\x89PNG")

    status, out, _ = command(
        "generate", "Crate 3", "--raw", "--json", "--max-tokens", 4, "--workspace", folder, "--budget", 1
    )
    assert [len(entry["actions"]) for entry in json.loads(out)["trace"]] == [1] * 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        pytest.param(["train", "-o", "{}/out"], "cannot read the text file", marks=pytest.mark.download),
        (["eval", "--workspace", "{}"], "holds no workspace"),
        (["eval", "--workspace", "{}", "--cost", "1,x"], "--cost"),
        (["eval", "--workspace", "{}", "--plot", "{}/plot.doc"], ".png"),
        (["eval", "--workspace", "{}", "--plot", "{}/no/plot.png"], "no folder"),
    ],
)
def test_a_mistake_gives_one_line(command, tmp_path, arguments, cause):
    status, out, err = command("workspace", *(item.format(tmp_path) for item in arguments), "--text", tmp_path / "none")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.download
@pytest.mark.parametrize(("flags", "cause"), [([], "--encoding"), (["--encoding", "cp1251"], "needs two windows")])
def test_a_text_in_an_unsure_encoding_is_read_only_once_it_is_named(command, tmp_path, flags, cause):
    (tmp_path / "text").write_text("Да", "cp1251")
    status, _, err = command("workspace", "train", "--text", tmp_path / "text", "-o", tmp_path / "out", *flags)
    assert status == 2 and cause in err
