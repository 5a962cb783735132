"""A job's output file, which is also its only record of progress.

Line n answers row n, and opens with a stamp of the format's version and digests of the model, the options and that row.
So a resumed job can tell, line by line, that the work is its own, and there is no second file to fall out of step.
Where the results are exported as a table, a further line holds the digest of each table that was written.
"""

import json
import os
import re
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
_TABLE_NOTE = b'{"unspool_batch": 1, "table": "'


def encode_record(job: BatchJob, row: Row, answer: dict[str, Any]) -> bytes:
    record = {
        "unspool_batch": FORMAT_VERSION,
        "stamp": f"{job.model_digest}-{job.options_digest}-{row.digest()}",
        "row": row.number,
        **answer,
    }
    try:
        text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:  # A copied field such as 1e999 has no spelling in strict JSON, so it becomes null.
        text = json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None), ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # Some readers split lines at these.
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="replace") + b"\n"


class Output:
    def __init__(self, file: IO[bytes], name: str, *, stored: bool) -> None:
        self.done = self.new = self.failed = self.closed = 0
        self.cut = 0
        """The rows that ran into the token limit, whether or not their value was closed."""
        self.unfinished = bytearray()
        """For each row, 1 if it failed or was cut off."""
        self.first_failure: str | None = None
        self._accepted: set[tuple[str, str]] = set()
        """Digests of a model and of options that are known to be this job's."""
        self._file, self._name, self._stored = file, name, stored
        self._synced = time.monotonic()

    def resume(self, job: BatchJob, rows: Iterator[Row], *, retry: bool = False) -> None:
        """Count the finished rows, and drop a last line that was cut short. A refusal changes nothing.

        For a `retry`, unfinished rows may have been edited, and `max_tokens` raised.
        """
        if not self._stored:
            return
        self._file.seek(0)
        end = 0
        for line in self._file:
            if not line.endswith(b"\n"):
                torn = line.rstrip(b"\0")  # After a power cut, a file may end in zeros.
                if not (torn.startswith(_OPENING) or _OPENING.startswith(torn)):
                    raise self._refusal(f"its line {self.done + 1} is not a result of unspool batch")
                break
            if not line.startswith(_TABLE_NOTE):
                self._count(self._check(line, job, next(rows, None), retry))
            end += len(line)
        self._file.seek(end)
        self._file.truncate()

    def records(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, self._lines())

    def restamped(self, job: BatchJob) -> Iterator[bytes]:
        """The lines, as if the job's present options had made them."""
        stamp = f'"stamp": "{job.model_digest}-{job.options_digest}-'.encode()
        return (re.sub(rb'"stamp": ?"\w+-\w+-', stamp, line, count=1) for line in self._lines())

    def tables(self) -> set[str]:
        """The digests of the tables that were written from these results."""
        self._file.seek(0)
        return {
            line[len(_TABLE_NOTE) : -3].decode(errors="replace") for line in self._file if line.startswith(_TABLE_NOTE)
        }

    def note_table(self, digest: str) -> None:
        if digest not in self.tables():
            self._write(_TABLE_NOTE + digest.encode() + b'"}\n')
            self.sync()

    def _lines(self) -> Iterator[bytes]:
        self._file.seek(0)
        yield from (line for line in self._file if not line.startswith(_TABLE_NOTE))

    def _check(self, line: bytes, job: BatchJob, row: Row | None, retry: bool) -> dict[str, Any]:
        number = self.done + 1
        try:
            record: dict[str, Any] = json.loads(line)
            version = record["unspool_batch"]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise self._refusal(f"its line {number} is not a result of unspool batch") from None
        if version != FORMAT_VERSION:
            raise self._refusal(f"it has format {version!r}, and this unspool knows only {FORMAT_VERSION}")
        if row is None:
            raise self._refusal("it has more results than the input has rows")
        if record.get("row") != number:
            raise self._refusal(f"its line {number} answers row {record.get('row')}, so lines were moved or removed")
        model, options, content, *_ = f"{record.get('stamp')}--".split("-")
        if (model, options) not in self._accepted:
            if not job.has_model(model):
                raise self._refusal("it was made with another model")
            if options != job.options_digest and not (retry and job.raises_limit_of(options)):
                raise self._refusal("it was made with other options (--retry allows only a larger --max-tokens)")
            self._accepted.add((model, options))
        is_unfinished = bool(record.get("error") or _cut_reasons(record))
        # A row that could not be read, and still cannot, has the same result whatever it holds.
        if content != row.digest() and not (retry and is_unfinished) and not (row.fault and record.get("error")):
            hint = "--retry runs it as edited" if is_unfinished else "or other columns make its prompt and options"
            raise self._refusal(f"it answers another row {number} ({hint})")
        return record

    def _refusal(self, reason: str) -> InputError:
        files = "this file and its table" if self._name.endswith(".progress") else "this one"
        return InputError(f"cannot resume onto {self._name}: {reason}; choose another output, or delete {files}")

    def _write(self, line: bytes) -> None:
        with naming(self._name):
            self._file.write(line)
            self._file.flush()

    def append(self, line: bytes, *, is_new: bool = True) -> None:
        self._write(line)
        self._count(json.loads(line))
        self.new += is_new
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        if self._stored:
            with naming(self._name):
                os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def summary(self, seconds: float) -> list[str]:
        closed = f", {self.closed:,} closed" if self.closed else ""
        lines = [f"{self.done:,} rows, {self.failed:,} failed{closed}; {self.new:,} in this run of {seconds:.1f} s."]
        if self.cut:
            lines.append(f"The token limit cut off {self.cut:,} of them; their finish_reason is 'length' or 'closed'.")
        if self.first_failure is not None:
            lines.append(f"The first failure is {self.first_failure}")
        if self._stored and (self.cut or self.failed):
            limit = " or with a larger --max-tokens" if self.cut else ""
            lines.append(f"--retry runs those rows again, also after an edit{limit}.")
        return lines

    def _count(self, record: dict[str, Any]) -> None:
        reasons = _cut_reasons(record)
        self.done += 1
        self.cut += bool(reasons)
        self.closed += "closed" in reasons
        self.unfinished.append(bool(reasons or record.get("error")))
        if error := record.get("error"):
            self.failed += 1
            message = error["message"] if isinstance(error, dict) else error
            self.first_failure = self.first_failure or f"row {self.done}: {message}"


def _cut_reasons(record: dict[str, Any]) -> set[str]:
    """How the token limit ended a row's answers, if it did. In OpenAI's batch format, each API has its own words."""
    body = record.get("response", {}).get("body", record)
    answers = [body, *body.get("choices", ()), *body.get("candidates", ())]
    reasons = {"closed" if answer.get("closed") else answer.get("finish_reason") for answer in answers}
    if "response" in record and (body.get("stop_reason") == "max_tokens" or body.get("status") == "incomplete"):
        reasons.add("length")
    return reasons & {"length", "closed"}


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    """`-` is standard output which, like any pipe, cannot be resumed."""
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
