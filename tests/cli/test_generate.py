"""`unspool generate` and `unspool chat`."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.batch.jobs import shared_model, write_rows, write_tiny_llama
from tests.support.models import GPT2, SMOL
from unspool import Chunk, Engine, Result
from unspool.cli import main
from unspool.cli.display import show_stream
from unspool.cli.stdin import with_piped_text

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


@pytest.fixture
def echo(monkeypatch, tmp_path_factory):
    """The flags of a tiny model, and the last message of each prompt that it gets."""
    stream, asked = Engine.stream, []

    def recorded(engine, prompt, **options):
        content = prompt[-1]["content"]
        asked.append(content if isinstance(content, str) else content[0]["text"])
        return stream(engine, prompt, **options)

    monkeypatch.setattr(Engine, "stream", recorded)
    return ["-m", shared_model(tmp_path_factory.getbasetemp()), "--max-tokens", 1], asked


def test_piped_text_comes_before_the_prompt(run, echo):
    flags, asked = echo
    for stdin in (b"The code is 4471.\r\n", b"", b"\n"):
        assert run("generate", "What is it?", *flags, stdin=stdin)[0] == 0
    assert asked == ["The code is 4471.\n\nWhat is it?", "What is it?", "What is it?"]


@pytest.fixture
def pipe(monkeypatch):
    """The other end of a standard input that has been silent for too long."""
    monkeypatch.setattr("unspool.cli.stdin._IDLE_SECONDS", 0)
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


@pytest.fixture
def inherited(pipe, monkeypatch):
    """The same, where the command's parent has that input too, as a script or `uv run` does."""
    if not Path("/proc/self/fd").exists():
        pytest.skip("only Linux tells whose pipe it is")
    with subprocess.Popen(["sleep", "60"], stdin=sys.stdin) as parent:
        monkeypatch.setattr("os.getppid", lambda: parent.pid)
        yield pipe
        parent.kill()


def test_a_slow_pipe_that_was_made_for_the_command_is_awaited_aloud(pipe, monkeypatch):
    notes = []
    monkeypatch.setattr("unspool.cli.stdin.say", lambda note: (notes.append(note), pipe.write(b"Late"), pipe.close()))
    assert with_piped_text("What?", None) == "Late\n\nWhat?" and "waiting for standard input" in notes[0]


def test_a_slow_pipeline_is_awaited_behind_a_script(inherited, monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=inherited) as producer:
        inherited.close()
        monkeypatch.setattr("unspool.cli.stdin.say", lambda note: producer.communicate(b"Late"))
        assert with_piped_text("What?", None) == "Late\n\nWhat?"


def test_an_input_that_was_only_left_open_is_skipped_aloud(inherited, capsys):
    assert with_piped_text("What?", None) == "What?" and "stays unread" in capsys.readouterr().err
    inherited.write(b"Early")
    inherited.close()
    assert with_piped_text("What?", None) == "Early\n\nWhat?"


@pytest.mark.parametrize("command", ["generate", "chat"])
@pytest.mark.parametrize(("text", "encoding"), [("Да", "cp1251"), ("谢谢", "gbk"), ("café", "mac_roman")])
def test_standard_input_in_an_unsure_encoding(run, echo, command, text, encoding):
    flags, asked = echo
    status, _, error = run(command, *flags, stdin=text.encode(encoding))
    assert (status, asked) == (2, []) and "--encoding" in error
    assert run(command, *flags, "--encoding", encoding, stdin=text.encode(encoding))[0] == 0
    assert asked == [text]


def test_commands_in_a_chat_never_reach_the_model(run, echo):
    flags, asked = echo
    _, output, error = run("chat", *flags, stdin=b"/help\n/rest\n/image\n/etc/hosts is what?\n")
    assert "/reset" in output and "/rest is no command" in error
    assert asked == ["/etc/hosts is what?"]


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_hidden_states_that_would_not_be_shown_are_refused(run, command):
    status, _, error = run(command, "-m", "./nowhere", "--hidden-states", 0, stdin=b"Hi")
    assert status == 2 and "--json" in error


@pytest.mark.parametrize("command", ["generate", "chat", "batch"])
def test_a_model_that_embeds_is_refused(run, tmp_path, command):
    folder = write_tiny_llama(tmp_path / "model")
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode_lasttoken": true}')
    output = tmp_path / "out.jsonl"
    files = [write_rows(tmp_path / "in.jsonl", ["a"]), "-o", output] if command == "batch" else []
    status, _, error = run(command, *files, "-m", folder, stdin=b"Hi")
    assert status == 2 and "made to embed" in error and "needs a language model" in error
    assert not (output.exists() and output.read_bytes())
