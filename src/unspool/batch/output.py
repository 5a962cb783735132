"""A job's output file, which is also its only record of progress.

Line n answers row n, and opens with a stamp of the format's version and digests of the model, the options and that row.
So a resumed job can tell, line by line, that the work is its own, and there is no second file to fall out of step.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from unspool.batch.job import BatchJob
from unspool.batch.rows import Row
from unspool.errors import InputError
from unspool.files import naming, try_lock

FORMAT_VERSION = 1
_OPENING = b'{"unspool_batch": '
_SYNC_SECONDS = 5.0
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".gz")


def encode_record(job: BatchJob, row: Row, answer: dict[str, Any]) -> bytes:
    record = {"unspool_batch": FORMAT_VERSION, "stamp": "-".join(_stamp(job, row)), "row": row.number, **answer}
    try:
        text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:  # A copied field such as 1e999 has no spelling in strict JSON, so it becomes null.
        text = json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None), ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # Some readers split lines at these.
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="replace") + b"\n"


def _stamp(job: BatchJob, row: Row) -> list[str]:
    return [job.model_digest, job.options_digest, row.digest()]


class Output:
    def __init__(self, file: IO[bytes], name: str, *, stored: bool) -> None:
        self.done = self.resumed = 0
        self.failed = 0
        self.cut = 0
        """The rows that ran into the token limit, whether or not their value was closed."""
        self.first_failure: str | None = None
        self._file, self._name, self._stored = file, name, stored
        self._synced = time.monotonic()

    def resume(self, job: BatchJob, rows: Iterator[Row]) -> None:
        """Count the finished rows, and drop a last line that was cut short. A refusal changes nothing."""
        if not self._stored:
            return
        self._file.seek(0)
        end = 0
        for line in self._file:
            if not line.endswith(b"\n"):
                torn = line.rstrip(b"\0")  # After a power cut, a file may end in zeros.
                if not (torn.startswith(_OPENING) or _OPENING.startswith(torn)):
                    raise self._foreign(f"its line {self.done + 1} is not a result of unspool batch")
                break
            self._count(self._check(line, job, next(rows, None)))
            end += len(line)
        self._file.seek(end)
        self._file.truncate()
        self.resumed = self.done

    def _check(self, line: bytes, job: BatchJob, row: Row | None) -> dict[str, Any]:
        number = self.done + 1
        try:
            record: dict[str, Any] = json.loads(line)
            version = record["unspool_batch"]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise self._foreign(f"its line {number} is not a result of unspool batch") from None
        if version != FORMAT_VERSION:
            raise self._foreign(f"it has format {version!r}, and this unspool knows only {FORMAT_VERSION}")
        if row is None:
            raise self._foreign("it has more results than the input has rows")
        if record.get("row") != number:
            raise self._foreign(f"its line {number} answers row {record.get('row')}, so lines were moved or removed")
        causes = ["was made with another model", "was made with other options", f"answers another row {number}"]
        for cause, ours, theirs in zip(causes, _stamp(job, row), f"{record.get('stamp')}--".split("-"), strict=False):
            if ours != theirs:
                raise self._foreign(f"it {cause}")
        return record

    def _foreign(self, reason: str) -> InputError:
        return InputError(f"cannot resume onto {self._name}: {reason}; choose another output, or delete this one")

    def append(self, line: bytes) -> None:
        with naming(self._name):
            self._file.write(line)
            self._file.flush()
        self._count(json.loads(line))
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        if self._stored:
            with naming(self._name):
                os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def summary(self, seconds: float) -> str:
        new = self.done - self.resumed
        line = f"{self.done:,} rows, {self.failed:,} failed; {new:,} in this run of {seconds:.1f} s."
        if self.cut:
            line += f"\nThe token limit cut off {self.cut:,} of them; their finish_reason is 'length' or 'closed'."
        return line if self.first_failure is None else f"{line}\nThe first failure is {self.first_failure}"

    def _count(self, record: dict[str, Any]) -> None:
        self.done += 1
        self.cut += _is_cut(record)
        if error := record.get("error"):
            self.failed += 1
            message = error["message"] if isinstance(error, dict) else error
            self.first_failure = self.first_failure or f"row {self.done}: {message}"


def _is_cut(record: dict[str, Any]) -> bool:
    """A row in OpenAI's batch format holds an API's whole answer, and each API says so in its own way."""
    body = record.get("response", {}).get("body", record)
    answers = [body, *body.get("choices", ()), *body.get("candidates", ())]
    if any(answer.get("finish_reason") in ("length", "closed") or answer.get("closed") for answer in answers):
        return True
    return "response" in record and (body.get("stop_reason") == "max_tokens" or body.get("status") == "incomplete")


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    """`-` is standard output which, like any pipe, cannot be resumed."""
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise InputError(f"results are written as plain JSON Lines, so {path} would be misnamed; use .jsonl")
    if str(path) == "-":
        yield Output(sys.stdout.buffer, "standard output", stored=False)
        return
    stored = path.is_file() or not path.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b" if stored else "wb") as file:
        if stored and try_lock(file) is False:
            raise InputError(f"another unspool batch is writing to {path}")
        output = Output(file, str(path), stored=stored)
        yield output
        output.sync()
