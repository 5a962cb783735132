"""A job from start to finish: check the input, resume the output, and write the rest."""

import shutil
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, compress, islice, repeat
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
from unspool.tables import cell_text

Answerer: TypeAlias = Callable[[BatchJob, InputFile, bytes], Generator[bytes]]
"""Yields the records of some of the source's rows, in order. The mask has a byte for each row: 1 if it is wanted."""

_FIELDS_NAMED = 8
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
    source = replace(source, copies_data=path.suffix.lower() not in SUFFIXES)
    version = _version(source)
    total = _survey(job, source)
    table = None if source.copies_data else TableExport(path, source)
    results = path if table is None else table.progress

    def fill(output: Output, wanted: bytes, kept: Iterator[bytes]) -> None:
        """Append the rows that the output lacks: a new answer where one is wanted, and else the line that is kept."""
        if output.done:
            print(f"Resuming after {output.done:,} of {total:,} rows.", file=sys.stderr)
        wanted = bytes(output.done) + wanted.ljust(total, b"\1")[output.done :]
        report("rows", output.done, total, f"({output.failed:,} failed)")
        with closing(answer(job, source, wanted)) as answers:
            for is_wanted, line in islice(zip(wanted, chain(kept, repeat(b"")), strict=False), output.done, None):
                if not (line := next(answers, b"") if is_wanted else line):
                    break
                output.append(line, is_new=bool(is_wanted))
                report("rows", output.done, total, f"({output.failed:,} failed)")
            if any(wanted):
                next(answers, None)  # This lets the answerer finish, and say what it has to.
        if output.done != total or _version(source) != version:
            raise InputError(
                f"{source.file.name} changed while the job ran; run the command again to check the results"
            )

    with open_output(results) as output:
        output.resume(job, source.rows(), retry=retry)
        if table is not None:
            table.check_is_ours(output.tables)
        if not (retry and output.done):
            fill(output, b"", iter(()))
            return _exported(table, output)
        # The earlier results stay whole until their replacement is, and a retry that was killed resumes from its draft.
        earlier, draft = output, Path(f"{results.resolve()}.retry")
        with open_output(draft) as output:
            shutil.copymode(results, draft)
            output.resume(job, source.rows())
            fill(output, bytes(earlier.unfinished), earlier.restamped(job))
            for digest in earlier.tables - output.tables:
                output.note_table(digest)
    draft.replace(results.resolve())
    with open_output(results) as renamed:
        renamed.tables = output.tables
        _exported(table, renamed)
    return output


def _exported(table: TableExport | None, output: Output) -> Output:
    if table is not None:
        table.write(output)
    return output


def _version(source: InputFile) -> tuple[int, int]:
    status = source.file.path.stat()
    return status.st_size, status.st_mtime_ns


def _survey(job: BatchJob, source: InputFile) -> int:
    """Count the rows, and find what is wrong with the file as a whole before any work is done."""
    name = source.file.name
    total = usable = 0
    copied: dict[str, None] = {}
    obeyed: set[str] = set()
    never_filled = set(source.columns.pieces[1::2])
    first_fault = None
    for row in source.rows():
        total += 1
        usable += row.fault is None
        first_fault = first_fault or (row.fault and f"line {row.line}: {row.fault}")
        if len(copied) < _FIELDS_NAMED:
            copied |= dict.fromkeys(field for field in row.extra if not source.columns.uses(field))
        if never_filled and row.pieces:
            never_filled -= set(compress(source.columns.wanted, row.pieces[1::2]))
        obeyed.update(option for option in row.options if "_" not in option)
        if row.url is not None and job.options:
            flags = ", ".join(job.options)
            raise InputError(
                f"{name} is in OpenAI's batch format, where options go in each body, not in flags ({flags})"
            )
        if row.url is not None and not source.copies_data:
            raise InputError(f"{name} is in OpenAI's batch format, whose results are JSON Lines; write .jsonl")
    if total and not usable:
        raise InputError(f"no row of {name} can run; {first_fault} (see --column and --format)")
    if total and never_filled:
        warn(f"empty in every row, as a formula is until a spreadsheet has saved it: {_listed(sorted(never_filled))}")
    if copied:
        warn(f"copied to each result's 'extra', and not shown to the model: {_listed(list(copied))}")
    if source.header is not None:
        names = [text for text in map(cell_text, source.header.cells) if not source.columns.uses(text)]
        if data := [text for text in names if plain_name(text) in OPTION_FIELDS - set(source.columns.options)]:
            warn(f"read as data, unless --option-column names them: {_listed(data)}")
    elif obeyed and (copied or not source.columns.takes_messages):
        # In a file that was made for something else, "prefix" or "temperature" may be data like the rest.
        warn(f"read as decoding options, so rename any that is data: {_listed(sorted(obeyed))}")
    return total


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_FIELDS_NAMED]))
