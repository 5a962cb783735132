import errno
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.batch.jobs import (
    COMMAND,
    batch,
    count_lines,
    mixed_rows,
    read_records,
    wait_for_lines,
    write_rows,
    write_tiny_llama,
)
from unspool.batch.columns import Columns
from unspool.batch.job import plan_job
from unspool.batch.output import Output, open_output
from unspool.batch.source import open_source
from unspool.constraints import Choice

FIXTURE = Path(__file__).parents[1] / "fixtures" / "batch_v1"


@pytest.fixture
def finished(tiny, tmp_path):
    """The arguments of a job that has run, its output, and that output's bytes."""
    source, output = write_rows(tmp_path / "in.jsonl", mixed_rows(6)), tmp_path / "out.jsonl"
    arguments = [source, "-o", output, "-m", tiny]
    assert batch(*arguments) == 0
    return arguments, output, output.read_bytes()


@pytest.mark.slow
def test_ten_thousand_rows_survive_three_kills(tiny, large_job, tmp_path):
    source, expected = large_job
    output = tmp_path / "out.jsonl"
    command = [*COMMAND, source, "-o", output, "-m", tiny]
    for lines, concurrency in [(1000, "64"), (4000, "7"), (7000, "200")]:
        with subprocess.Popen([*command, "--concurrency", concurrency]) as process:
            try:
                wait_for_lines(process, output, lines)
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        assert lines <= count_lines(output) < 10_000
    done = count_lines(output)
    last = subprocess.run(command, check=True, capture_output=True, text=True)
    assert f"10,000 rows, 100 failed; {10_000 - done:,} in this run" in last.stderr
    assert [record["id"] for record in read_records(output)] == [f"r{i}" for i in range(10_000)]
    assert output.read_bytes() == expected


@pytest.mark.slow
def test_a_line_cut_anywhere_is_written_again(finished):
    arguments, output, whole = finished
    second = whole.index(b"\n") + 1
    for cut in (0, 3, second - 1, second, second + 1, second + 40, len(whole) - 1, len(whole)):
        for padding in (b"", bytes(50)):
            output.write_bytes(whole[:cut] + padding)
            assert batch(*arguments) == 0
            assert output.read_bytes() == whole


def test_a_job_goes_on_with_added_rows_a_moved_model_and_other_threads(finished, tiny, tmp_path, capsys):
    (source, *_), output, whole = finished
    write_rows(source, mixed_rows(8))
    moved = shutil.copytree(tiny, tmp_path / "moved")
    assert batch(source, "-o", output, "-m", moved, "--threads", 2, "--max-sequences", 3, "--speculate", "off") == 0
    assert "8 rows, 0 failed; 2 in this run" in capsys.readouterr().err
    assert output.read_bytes().startswith(whole)


def test_another_jobs_output_is_refused_and_left_alone(finished, tiny, tmp_path, capsys):
    (source, *_), output, whole = finished
    lines = whole.splitlines(keepends=True)
    edited = mixed_rows(6)
    edited[3]["prompt"] += "!"
    cases = [
        (source, [tiny, "--top-k", 5], whole, "other options"),
        (source, [tiny, "--raw"], whole, "other options"),
        (source, [tiny, "--precision", "exact"], whole, "another model"),
        (source, [write_tiny_llama(tmp_path / "other", seed=1)], whole, "another model"),
        (write_rows(tmp_path / "edited.jsonl", edited), [tiny], whole + b'{"uns', "another row 4"),
        (write_rows(tmp_path / "short.jsonl", mixed_rows(5)), [tiny], whole, "more results"),
        (source, [tiny], b"".join(lines[:2] + lines[3:]), "moved or removed"),
        (source, [tiny], whole.replace(b'batch": 1', b'batch": 2'), "format 2"),
        (source, [tiny], b'{"my": "data"}\n', "not a result"),
        (source, [tiny], b"notes with no line end", "not a result"),
    ]
    for rows, flags, content, reason in cases:
        output.write_bytes(content)
        assert batch(rows, "-o", output, "-m", *flags) == 2
        assert reason in capsys.readouterr().err
        assert output.read_bytes() == content


@pytest.mark.parametrize("flag", ["--schema", "--grammar"])
def test_an_edited_constraint_file_makes_another_job(tiny, tmp_path, capsys, flag):
    rule = tmp_path / "rule"
    template = '{"const": "WORD"}' if flag == "--schema" else 'start: "WORD"'
    arguments = [write_rows(tmp_path / "in.jsonl", ["a"]), "-o", tmp_path / "out.jsonl", "-m", tiny, flag, rule]
    for word, status in [("one", 0), ("one", 0), ("two", 2)]:
        rule.write_text(template.replace("WORD", word))
        assert batch(*arguments) == status
    assert "other options" in capsys.readouterr().err


def test_the_input_and_a_running_jobs_output_are_refused(finished, tiny, capsys):
    arguments, output, whole = finished
    assert batch(arguments[0], "-o", arguments[0], "-m", tiny) == 2
    assert "is the input" in capsys.readouterr().err
    with open_output(output):
        assert batch(*arguments) == 2
    assert "another unspool batch is writing" in capsys.readouterr().err
    assert output.read_bytes() == whole


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_job_leaves_only_its_output_with_or_without_locks(tiny, tmp_path, monkeypatch, has_locks):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    output = tmp_path / "results" / "out.jsonl"
    assert batch(write_rows(tmp_path / "in.jsonl", ["a"]), "-o", output, "-m", tiny, "--max-tokens", "2") == 0
    assert (count_lines(output), list(output.parent.iterdir())) == (1, [output])


@pytest.mark.slow
def test_ctrl_c_leaves_a_job_that_resumes(tiny, tmp_path):
    source, output = write_rows(tmp_path / "in.jsonl", ["a"] * 50_000), tmp_path / "out.jsonl"
    command = [*COMMAND, source, "-o", output, "-m", tiny, "--max-tokens", "4"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  A background shell ignores it.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        try:
            wait_for_lines(process, output, 10)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    total = count_lines(output) + 5
    assert batch(write_rows(source, ["a"] * total), "-o", output, "-m", tiny, "--max-tokens", 4) == 0
    assert [record["id"] for record in read_records(output)] == list(range(1, total + 1))


def test_an_output_of_format_1_still_resumes(tmp_path):
    model = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    job = plan_job(model, {"max_tokens": 8, "constraint": Choice(["yes", "no"])}, concurrency=1)
    path = Path(shutil.copy(FIXTURE / "output.jsonl", tmp_path))
    with open_source(FIXTURE / "input.jsonl") as source, open_output(path) as output:
        output.resume(job, source.rows())
    assert (output.done, output.failed) == (3, 1)


def test_an_output_of_format_1_for_a_table_still_resumes(tmp_path):
    """Its digests cover --max-sequences, and the columns that were options then."""
    job = plan_job({"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_sequences": 2}, {}, concurrency=1)
    path = Path(shutil.copy(FIXTURE / "table_output.jsonl", tmp_path))
    columns = Columns("review", options=("max_tokens",))
    with open_source(FIXTURE / "table.csv", columns=columns) as source, open_output(path) as output:
        output.resume(job, source.rows())
    assert (output.done, output.failed) == (4, 2)


ROWS = [{"prompt": "a", "choice": ["x"]}, {"prompt": "b", "top_p": 2}, {"prompt": "c", "regex": "a{2,30}b"}, "d"]
MENDED = [ROWS[0], {"prompt": "b", "choice": ["y"]}, *ROWS[2:], {"prompt": "e", "choice": ["z"]}]


@pytest.fixture
def unfinished(tiny, tmp_path, capsys):
    """A job with a failed, a closed and a cut row; its input is then mended. Also the bytes of a fresh run."""
    source, output = write_rows(tmp_path / "in.jsonl", ROWS), tmp_path / "out.jsonl"
    arguments = [source, "-m", tiny, "--logit-bias", '{"66": 50}']
    assert batch(*arguments, "-o", output, "--max-tokens", 4) == 0
    assert "4 rows, 1 failed, 1 closed; 4 in this run" in capsys.readouterr().err
    write_rows(source, MENDED)
    assert batch(*arguments, "-o", tmp_path / "fresh.jsonl", "--max-tokens", 40) == 0
    return [*arguments, "-o", output], output, (tmp_path / "fresh.jsonl").read_bytes()


def test_a_retry_runs_only_unfinished_rows_and_equals_a_fresh_run(unfinished, capsys):
    arguments, output, fresh = unfinished
    output.chmod(0o600)
    assert batch(*arguments, "--max-tokens", 40, "--retry") == 0
    assert "5 rows, 0 failed; 4 in this run" in capsys.readouterr().err
    assert (output.read_bytes(), output.stat().st_mode & 0o777) == (fresh, 0o600)
    assert sorted(path.name for path in output.parent.iterdir()) == ["fresh.jsonl", "in.jsonl", "out.jsonl"]
    assert batch(*arguments, "--max-tokens", 40) == 0


def test_a_retry_allows_no_other_change(unfinished, capsys):
    arguments, output, _ = unfinished
    before = output.read_bytes()
    for flags, reason in [
        ([4], "--retry runs it as edited"),
        ([40], "other options"),
        ([3, "--retry"], "other options"),
        ([40, "--retry", "--top-k", 2], "other options"),
    ]:
        assert batch(*arguments, "--max-tokens", *flags) == 2
        assert reason in capsys.readouterr().err
    write_rows(arguments[0], [{"prompt": "edited", "choice": ["x"]}, *MENDED[1:]])
    assert batch(*arguments, "--max-tokens", 40, "--retry") == 2
    assert "another row 1" in capsys.readouterr().err
    assert output.read_bytes() == before


@pytest.mark.parametrize("written", range(5))
def test_a_retry_that_is_stopped_loses_nothing_and_resumes(unfinished, monkeypatch, written):
    def append(self, line, **how):
        if self.done == written:
            self._write(line[:30])
            raise KeyboardInterrupt
        real(self, line, **how)

    arguments, output, fresh = unfinished
    before, real = output.read_bytes(), Output.append
    with monkeypatch.context() as patch:
        patch.setattr(Output, "append", append)
        assert batch(*arguments, "--max-tokens", 40, "--retry") == 130
    assert output.read_bytes() == before
    assert batch(*arguments, "--max-tokens", 40, "--retry") == 0
    assert output.read_bytes() == fresh
