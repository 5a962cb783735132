"""Show progress on standard error: a bar for each stage on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bars(log_seconds: float) -> Iterator[Callable[..., None]]:
    """Yields `report(stage, done, total, remark="")`."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TaskID, TextColumn

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[remark]}"))
    bars = Progress(*columns, console=console, redirect_stdout=False, speed_estimate_period=300)
    tasks: dict[str, TaskID] = {}
    logged_at = 0.0

    def report(stage: str, done: int, total: int, remark: str = "") -> None:
        nonlocal logged_at
        is_new = stage not in tasks
        if is_new:
            tasks[stage] = bars.add_task(stage, total=total, completed=done, remark=remark)
        if console.is_terminal:
            bars.start()
            bars.update(tasks[stage], completed=done, remark=remark)
        elif is_new or done == total or time.monotonic() - logged_at >= log_seconds:
            print(f"{stage}: {done}/{total} {remark}".rstrip(), file=sys.stderr)
            logged_at = time.monotonic()

    try:
        yield report
    finally:
        if console.is_terminal:
            bars.stop()
