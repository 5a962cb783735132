"""`unspool generate` and `unspool chat`."""

import io
import json
import subprocess
import sys

import pytest

from tests.support.models import GPT2, SMOL
from unspool import Chunk, Result
from unspool.cli import main
from unspool.cli.display import show_stream

QUESTION = "What is the capital of France?"


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return exit.value.code, *capsys.readouterr()

    return run


def test_generate_runs_without_torch(smol):
    program = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; import unspool.__main__"
    command = [sys.executable, "-c", program, "generate", QUESTION, "--model", SMOL]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == smol.generate([{"role": "user", "content": QUESTION}]).text + "\n"
    assert "Paris" in done.stdout and "tokens/s" in done.stderr


@pytest.mark.parametrize("stdin", [b"One\ntwo\n", b"\xef\xbb\xbfOne\r\ntwo\r\n", "One\ntwo".encode("utf-16")])
def test_standard_input_and_json(run, smol, stdin):
    flags = ["--raw", "--json", "--beams", 2, "-n", 2, "--max-tokens", 4, "--logit-bias", '{"28": -5}']
    status, output, _ = run("generate", "-m", SMOL, *flags, stdin=stdin)
    expected = smol.generate("One\ntwo", beams=2, n=2, max_tokens=4, logit_bias={28: -5})
    assert status == 0
    assert [(c["text"], c["score"]) for c in json.loads(output)["candidates"]] == [
        (candidate.text, candidate.score) for candidate in expected.candidates
    ]


@pytest.mark.download
def test_constraint_flags(run, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "boolean"}', encoding="utf-8-sig")
    (grammar := tmp_path / "grammar.lark").write_text('start: "true" | "false"')
    choices = ["--choice", "true", "--choice", "false"]
    for flags in (["--schema", schema], ["--grammar", grammar], ["--regex", "true|false"], choices):
        assert run("generate", "Is it?", "-m", SMOL, *flags)[:2] in [(0, "true\n"), (0, "false\n")]


def test_chat_remembers_until_reset(run, smol):
    _, output, _ = run("chat", "-m", SMOL, "--max-tokens", 6, stdin=b"Hi\nWhy?\n/reset\nHi\n/exit\nignored\n")
    messages = [{"role": "user", "content": "Hi"}]
    first = smol.generate(messages, max_tokens=6).text
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "Why?"}]
    assert output == f"{first}\n{smol.generate(messages, max_tokens=6).text}\n{first}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "a", "--bogus"], "--bogus"),
        (["generate", "a", "--top-p", 3], "top_p"),
        (["generate", "a", "--beams", "many"], "--beams"),
        (["generate", "a", "--model", "./nowhere"], "unknown model"),
        (["generate", "a", "--schema", "nowhere.json"], "nowhere.json"),
        (["generate", "a", "--logit-bias", "{"], "--logit-bias"),
        (["generate", "a", "--budget", 2], "--workspace"),
        (["generate", "a", "--colour"], "--workspace"),
        (["generate", "a", "--workspace", "nowhere"], "no workspace at nowhere"),
        (["generate"], "prompt is empty"),
        pytest.param(["chat", "-m", GPT2], "no chat template", marks=pytest.mark.download),
        (["dance"], "dance"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(run, arguments, cause):
    status, output, error = run(*arguments)
    assert (status, output, error.count("\n")) == (2, "", 1) and cause in error


def test_each_token_of_a_chunk_has_the_colour_of_its_edits(gpt2, capsys):
    result = Result()
    trace = [{"edits": 0}, {"edits": 1}, {"edits": 9}]
    show_stream(
        [Chunk(0, " Wednesday, Thursday", [3583, 11, 3635], trace=trace, result=result)], colour_with=gpt2.tokenizer
    )
    assert capsys.readouterr().out == " Wednesday\x1b[36m,\x1b[0m\x1b[31m Thursday\x1b[0m\n"
