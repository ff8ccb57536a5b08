"""Results on standard output; notes and progress on standard error."""

import io
import json
import logging
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_PLAIN_PROGRESS_SECONDS = 10


def inert(text: object) -> str:
    """Spells out control characters, so that a user's text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "in_result"):
            # The stream is looked up now, because a progress bar swaps it.
            print(inert(record.getMessage()), file=sys.stderr)


def start(*, computes: bool = True) -> None:
    """Shows the library's notes, and tunes the process for a command that `computes` with JAX."""
    logger = logging.getLogger("flax_embed")
    logger.handlers, logger.propagate = [_Notes()], False
    logger.setLevel(logging.INFO)
    # Orbax logs a traceback from each thread for a failure that we then report once.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if computes:
        from flax_embed._base.hardware import tune_process

        tune_process()


def _leave_if_follower() -> None:
    """Ends a training command quietly on all processes but the one that prints the result."""
    from flax_embed.training.hosts import is_leader

    if not is_leader():
        raise SystemExit(0)


def say(*lines: object) -> None:
    """Prints lines of a result."""
    for line in lines:
        print(inert(line))


def print_json(result: dict[str, Any]) -> None:
    """Prints one JSON object, with null for a number that is not finite."""
    finite = json.loads(json.dumps(result), parse_constant=lambda _: None)
    print(json.dumps(finite))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table whose cells are plain text, whatever they hold."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(Text(inert(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    Console().print(table)


def print_plan(plan: dict[str, Any]) -> None:
    """Prints the result of a dry run."""
    settings = plan.pop("settings")
    budget = [(f"{name}, at most", limit) for name, limit in plan.pop("budget").items()]
    memory = [(f"{name}, MB a device", n / 1e6) for name, n in plan.pop("bytes_per_device").items()]
    print_table(["", ""], [*settings.items(), *budget, *plan.items(), *memory])


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else inert(value)


@contextmanager
def progress_bar() -> Iterator[Callable[..., None]]:
    """Yields `show(done, total, note)`: a bar on a terminal, and an occasional line elsewhere."""
    from rich import progress
    from rich.console import Console

    remaining = progress.TimeRemainingColumn()
    bar = progress.Progress(
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
        remaining,
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        speed_estimate_period=math.inf,
    )
    shown_at = -math.inf

    def show(done: int, total: int, note: str = "") -> None:
        nonlocal shown_at
        if not bar.tasks:  # A resumed run's earlier steps must not count towards its speed.
            bar.add_task(note, total=total, completed=done)
        (task,) = bar.tasks
        bar.update(task.id, completed=done, description=note)
        if bar.console.is_terminal:
            bar.start()
            bar.refresh()
        elif time.monotonic() - shown_at > _PLAIN_PROGRESS_SECONDS or done == total:
            left = f"{remaining.render(task)} left" if task.time_remaining else ""
            print(*filter(None, (f"{done}/{total}", note, left)), sep="  ", file=sys.stderr)
            shown_at = time.monotonic()

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def training_progress() -> Iterator[Callable[[dict[str, float], int], None]]:
    """Yields a `progress` callback for a training job. After it, only the leader goes on."""
    with progress_bar() as show:
        yield lambda record, steps: show(
            int(record["step"]),
            steps,
            f"loss {record.get('loss', math.nan):.3f}  {record['tokens_per_second']:,.0f} tokens/s",
        )
    _leave_if_follower()
