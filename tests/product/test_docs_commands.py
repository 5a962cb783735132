"""Every `unspool` command in the README and the manual runs, on a tiny model and made-up files."""

import io
import json
import re
import shlex
import shutil
from pathlib import Path
from string import Template

import numpy as np
import pandas as pd
import pytest
import transformers
import typer
from PIL import Image

import unspool
from tests.actions import test_lerobot as lerobot
from tests.backends.native.checkpoints import write
from tests.backends.native.configs import LLAMA
from tests.batch.test_tables import as_libreoffice_opens
from tests.checkpoint.lora.adapters import read_base, write_adapter
from tests.product.test_docs import GUIDES, ROOT, blocks, pages_with, serve_once
from tests.support.models import SMOL
from unspool import cli


def commands(page):
    variables = {}
    for block in blocks(page, "sh", "console"):
        for line in block.replace("\\\n", " ").splitlines():
            if setting := re.fullmatch(r"(\w+)=(\S+)", line):
                variables[setting[1]] = setting[2]
            elif (line := line.removeprefix("$ ")).startswith("unspool "):
                yield [Template(word).safe_substitute(variables) for word in shlex.split(line, comments=True)[1:]]


@pytest.fixture(scope="module")
def model(hub, tmp_path_factory):
    """It stands in for whichever model a command names."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 24, "max_position_embeddings": 1024}
    folder = write(tmp_path_factory.mktemp("docs") / "model", LLAMA | sizes)
    tokenizer.save_pretrained(folder)
    return folder


def write_files(model):
    """What the commands expect their reader to have."""
    Path("reviews.csv").write_text("review\nA fine film.\nDull.\n")
    tickets = pd.DataFrame({"Subject": ["Café card", "Größe"], "Body": ["I was charged twice.", "It crashes: 東京"]})
    tickets.to_excel("tickets.xlsx", index=False, engine="openpyxl")
    for name, numbers in {"train.txt": range(100, 230), "test.txt": range(300, 430)}.items():
        Path(name).write_text("".join(f"Crate {number} holds figs .\n" for number in numbers))
    frames = np.concatenate(lerobot.EPISODES)
    offsets = range(0, len(frames) + 1, len(lerobot.EPISODES[0]))
    np.savez("lila_franka.npz", q=frames[:, :2], gripper_open=frames[:, 2], episode_offsets=offsets, fps=10)
    lerobot.write(Path("my_lerobot_dataset"), [lerobot.frames_of(range(12))], ["roll", "pitch", "yaw"])
    np.savetxt("run.csv", lerobot.EPISODES[0], delimiter=",")
    Image.new("RGB", (8, 8)).save("photo.jpg")
    shutil.copytree(ROOT / "examples", "examples")
    write_adapter(read_base(model), "my-lora", target_modules=["q_proj"])


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    def load(**settings):
        return real_load(**settings | {"model": model, "precision": "exact"})

    def run(words):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
        with pytest.raises(SystemExit) as exit:
            cli.main(words)
        assert exit.value.code == 0, (words, capsys.readouterr().err)

    real_load = unspool.load
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UNSPOOL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("unspool.loading.load", load)
    monkeypatch.setattr("unspool.server.run.run", lambda app, *_: serve_once(app))
    write_files(model)
    return run


@pages_with(lambda page: page not in GUIDES and list(commands(page)))
def test_the_commands_run(page, run):
    for words in commands(page):
        if "--ray" in words or "--image" in words:
            # tests/cluster runs the first in a network namespace, and the second needs a model that sees.
            typer.main.get_command(cli.build()).commands[words[0]].make_context("unspool", words[1:])
        else:
            run([*words, "--port", "0"] if words[0] == "serve" else words)


def test_the_batch_rows_give_lines_like_the_one_shown(run):
    rows, shown = blocks(ROOT / "docs/batch.md", "json")
    Path("rows.jsonl").write_text(rows)
    run(["batch", "rows.jsonl", "-o", "out.jsonl", "--max-tokens", "8"])
    lines = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [(line["id"], line["error"]) for line in lines] == [("a", None), ("b", None), ("c", None)]
    assert lines[1].keys() == json.loads(shown).keys()


def test_the_first_batch_example_labels_a_spreadsheet(run, tmp_path):
    run(next(commands(ROOT / "docs/batch.md")))
    given, table = pd.read_excel("tickets.xlsx"), pd.read_excel("labelled.xlsx")
    assert list(table) == [*given, "label", "probability"] and table[list(given)].equals(given)
    assert set(table.label) <= {"billing", "bug report", "shipping"} and table.probability.between(1 / 3, 1).all()
    (sheet,) = as_libreoffice_opens([tmp_path / "labelled.xlsx"], tmp_path)
    assert list(sheet.values) == [tuple(table), *((*row[:3], pytest.approx(row[3])) for row in table.values)]
