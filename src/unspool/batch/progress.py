"""Show a job's progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from typing import Self

from rich import progress
from rich.console import Console

from unspool.batch.output import Output

_SECONDS_BETWEEN_LINES = 10.0


class Progress:
    def __init__(self) -> None:
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("rows, {task.fields[failed]} failed"),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=300,
        )
        self._task: progress.TaskID | None = None
        self._started = self._last_line = time.monotonic()
        self._resumed = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def report(self, output: Output, total: int) -> None:
        if self._task is None:
            self._resumed = output.done
            if output.done:
                print(f"Resuming after {output.done:,} of {total:,} rows.", file=sys.stderr)
            self._task = self._bar.add_task("", total=total, completed=output.done, failed=output.failed)
            if sys.stderr.isatty():
                self._bar.start()
        if self._bar.live.is_started:
            self._bar.update(self._task, completed=output.done, failed=output.failed)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(f"{output.done:,} of {total:,} rows, {output.failed:,} failed", file=sys.stderr)

    def summary(self, output: Output) -> str:
        seconds, new = time.monotonic() - self._started, output.done - self._resumed
        line = f"{output.done:,} rows, {output.failed:,} failed; {new:,} in this run of {seconds:.1f} s."
        if output.cut:
            line += f"\nThe token limit cut off {output.cut:,} of them; their finish_reason is 'length' or 'closed'."
        return line if output.first_failure is None else f"{line}\nThe first failure is {output.first_failure}"
