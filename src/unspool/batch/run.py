"""A job from start to finish: check the input, resume the output, and write the rest."""

import shutil
import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import TypeAlias

from unspool.batch.columns import plain_name
from unspool.batch.export import SUFFIXES, TableExport
from unspool.batch.job import BatchJob
from unspool.batch.output import Output, open_output
from unspool.batch.rows import FRAMING_FIELDS, OPTION_FIELDS
from unspool.batch.source import InputFile
from unspool.errors import InputError, warn
from unspool.options import check_options, settle

Answerer: TypeAlias = Callable[[BatchJob, InputFile, bytes], Generator[bytes]]
"""Yields the records of some of the source's rows, in order. The mask has a byte for each row: 1 if it is wanted."""

_FIELDS_NAMED = 8
_FIELDS_KEPT = 1000
_NOT_WRITTEN = (".gz", ".zip", ".xls", ".xlsm", ".ods")


def run_job(
    job: BatchJob, source: InputFile, path: Path, answer: Answerer, report: Callable[..., None], *, retry: bool = False
) -> Output:
    """`report(stage, done, total, remark)` is called at the start and after each row."""
    decoding = {name: value for name, value in job.options.items() if name not in (*FRAMING_FIELDS, "labels")}
    settle(check_options(decoding), {})
    if path.exists() and path.samefile(source.file.path):
        raise InputError(f"{path} is the input; choose another output")
    if path.suffix.lower() in _NOT_WRITTEN:
        raise InputError(f"cannot write {path.suffix} files; use .jsonl, {', '.join(SUFFIXES)}")
    is_table = path.suffix.lower() in SUFFIXES
    version = _version(source)
    total = _survey(job, source, is_table)
    source = replace(source, copies_data=not is_table)
    table = TableExport(path, source) if is_table else None
    results = path if table is None else table.progress

    def fill(output: Output, wanted: bytes = b"", kept: Iterable[bytes] = ()) -> None:
        """Append the rows that the output lacks: a new answer where one is wanted, and else the line that is kept."""
        if output.done:
            print(f"Resuming after {output.done:,} of {total:,} rows.", file=sys.stderr)
        wanted = bytes(output.done) + wanted.ljust(total, b"\1")[output.done :]
        report("rows", output.done, total, f"({output.failed:,} failed)")
        with closing(answer(job, source, wanted)) as answers:
            for is_wanted, old_line in islice(zip_longest(wanted, kept), output.done, None):
                line = next(answers, None) if is_wanted else old_line
                if line is None:
                    break
                output.append(line, is_new=bool(is_wanted))
                report("rows", output.done, total, f"({output.failed:,} failed)")
            if any(wanted):
                next(answers, None)  # This lets the answerer finish, and say what it has to.
        if output.done != total or _version(source) != version:
            raise InputError(f"{source.file.name} changed while the job ran; run it again to check the results")

    with open_output(results) as earlier:
        earlier.resume(job, source.rows(), retry=retry)
        if table is not None:
            table.check_is_ours(earlier.tables())
        if retry and earlier.done:
            # The earlier results stay whole until the new ones are, and a retry that was killed resumes from its draft.
            draft = Path(f"{results.resolve()}.retry")
            with open_output(draft) as output:
                shutil.copymode(results, draft)
                output.resume(job, source.rows())
                fill(output, bytes(earlier.unfinished), earlier.restamped(job))
                for digest in earlier.tables():
                    output.note_table(digest)
        else:
            output = earlier
            fill(output)
    if output is not earlier:
        draft.replace(results.resolve())
    if table is not None:
        with open_output(results) as finished:
            table.write(finished)
    return output


def _version(source: InputFile) -> tuple[int, int]:
    status = source.file.path.stat()
    return status.st_size, status.st_mtime_ns


def _survey(job: BatchJob, source: InputFile, is_table: bool) -> int:
    """Count the rows, and find what is wrong with the file as a whole before any work is done."""
    name = source.file.name
    total = usable = 0
    data: dict[str, None] = {}
    options: set[str] = set()
    first_fault = None
    for row in source.rows():
        total += 1
        usable += row.fault is None
        first_fault = first_fault or (row.fault and f"line {row.line}: {row.fault}")
        if len(data) < _FIELDS_KEPT:
            data |= dict.fromkeys(field for field in row.extra if not source.columns.uses(field))
        options.update(option for option in row.options if "_" not in option)
        if row.url is not None and job.options:
            flags = ", ".join(job.options)
            raise InputError(f"{name} is in OpenAI's batch format, so options go in each body, not in flags ({flags})")
        if row.url is not None and is_table:
            raise InputError(f"{name} is in OpenAI's batch format, whose results are JSON Lines; write .jsonl")
    if total and not usable:
        raise InputError(f"no row of {name} can run; {first_fault} (see --column and --format)")
    # Such a field may as well be meant as an option, and a constraint that is ignored would spoil every answer.
    is_unsaid = source.columns.template is None and not source.columns.options and "labels" not in job.options
    if source.header is None and is_unsaid and (unclear := [field for field in data if field in OPTION_FIELDS]):
        template = f'--template "{{{source.columns.column}}}"'
        raise InputError(
            f"{name} has fields that may be options or data: {_listed(unclear)}. Name each option with "
            f"--option-column, or give {template} in place of --column to keep them all as data"
        )
    if data and not is_table:
        warn(f"copied to each result's 'extra', and not shown to the model: {_listed(list(data))}")
    if like_options := [field for field in data if plain_name(field) in OPTION_FIELDS]:
        warn(f"read as data, unless --option-column names them: {_listed(like_options)}")
    if data and (unnamed := sorted(options - set(source.columns.options))):
        warn(f"read as decoding options, so rename any that is data: {_listed(unnamed)}")
    return total


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_FIELDS_NAMED]))
