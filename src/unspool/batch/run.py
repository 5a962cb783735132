"""A job from start to finish: check the input, resume the output, and write the rest."""

import sys
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import TypeAlias

from unspool.batch.job import BatchJob
from unspool.batch.output import Output, open_output
from unspool.batch.rows import FRAMING_FIELDS
from unspool.batch.source import InputFile
from unspool.errors import InputError, warn
from unspool.options import check_options, settle

Answerer: TypeAlias = Callable[[BatchJob, InputFile, range], Generator[bytes]]
"""Yields the records of the source's rows at some positions (from 0), in order."""

_FIELDS_NAMED = 8


def run_job(job: BatchJob, source: InputFile, path: Path, answer: Answerer, report: Callable[..., None]) -> Output:
    """`report(stage, done, total, remark)` is called at the start and after each row."""
    settle(check_options({name: value for name, value in job.options.items() if name not in FRAMING_FIELDS}), {})
    if path.exists() and path.samefile(source.path):
        raise InputError(f"{path} is the input; choose another output")
    version = _version(source)
    total = _survey(job, source)
    with open_output(path) as output:
        output.resume(job, source.rows())
        if output.done:
            print(f"Resuming after {output.done:,} of {total:,} rows.", file=sys.stderr)
        report("rows", output.done, total, f"({output.failed:,} failed)")
        if output.done < total:
            with closing(answer(job, source, range(output.done, total))) as records:
                for record in records:
                    output.append(record)
                    report("rows", output.done, total, f"({output.failed:,} failed)")
    if output.done != total or _version(source) != version:
        raise InputError(f"{source.name} changed while the job ran; run the command again to check the results")
    return output


def _version(source: InputFile) -> tuple[int, int]:
    status = source.path.stat()
    return status.st_size, status.st_mtime_ns


def _survey(job: BatchJob, source: InputFile) -> int:
    """Count the rows, and find what is wrong with the file as a whole before any work is done."""
    total = usable = 0
    copied: dict[str, None] = {}
    obeyed: set[str] = set()
    first_fault = None
    for row in source.rows():
        total += 1
        usable += row.fault is None
        first_fault = first_fault or (row.fault and f"line {row.line}: {row.fault}")
        if len(copied) < _FIELDS_NAMED:
            copied |= dict.fromkeys(row.extra)
        obeyed.update(name for name in row.options if "_" not in name)
        if row.url is not None and job.options:
            raise InputError(
                f"{source.name} is in OpenAI's batch format, where options go in each body, "
                f"not in flags ({', '.join(job.options)})"
            )
    if total and not usable:
        raise InputError(f"no row of {source.name} can run; {first_fault} (see --column and --format)")
    if copied:
        names = ", ".join(map(repr, list(copied)[:_FIELDS_NAMED]))
        warn(f"copied to each result's 'extra', and not shown to the model: {names}")
    if obeyed and (copied or source.column != "prompt"):
        # In a file that was made for something else, "Prefix" or "Temperature" may be data like the rest.
        warn(f"read as decoding options, so rename any that is data: {', '.join(map(repr, sorted(obeyed)))}")
    return total
