"""Runs the sides of a comparison in turn, each in a process of its own."""

import multiprocessing
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib import resources
from pathlib import Path
from typing import NamedTuple

Work = Callable[[], object]
Side = Callable[[], Work]
"""Sets up, untimed, and returns the work to time."""

OURS = "flax_embed"
AUSTEN = Path(str(resources.files("flax_embed") / "corpora/austen.txt.gz"))
COMMAND = ("-m", "flax_embed")
PEERS = Path(__file__).with_name("peers.py")
BERT_BASE = "google-bert/bert-base-uncased"

_work: list[Work] = []


def _prepare(side: Side, warm_up: bool) -> None:
    _work.append(side())
    if warm_up:
        _work[0]()


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int
    note: str


def _time() -> Timing:
    started = time.perf_counter()
    result = _work[0]()
    seconds = time.perf_counter() - started
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = max(resource.getrusage(who).ru_maxrss for who in whose)
    unit = 1 if sys.platform == "darwin" else 1024
    return Timing(seconds, peak * unit, result if isinstance(result, str) else "")


def compare(
    title: str,
    sides: Mapping[str, Side],
    rounds: int,
    *,
    tokens: int = 0,
    seconds_at_limit: float = 0,
    warm_up: bool = True,
    prepare_together: bool = False,
) -> None:
    """Prints each side's median and peak memory, and how many times as fast the first side is.

    `seconds_at_limit` is what the work's matrix products would take at the machine's best rate.
    `prepare_together` lets the sides compile at the same time. They are still timed in turn.
    """
    results: dict[str, list[Timing]] = {name: [] for name in sides}
    with ExitStack() as stack:
        # A plain fork or spawn would start each side's peak memory at this process's.
        context = multiprocessing.get_context("forkserver")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in sides}
        preparing = (pools[name].submit(_prepare, side, warm_up) for name, side in sides.items())
        for prepared in list(preparing) if prepare_together else preparing:
            prepared.result()
        for _ in range(rounds):
            for name, pool in pools.items():
                results[name].append(pool.submit(_time).result())
    medians = {name: statistics.median(t.seconds for t in results[name]) for name in sides}
    first = next(iter(medians.values()))
    share = f": {seconds_at_limit / first:.0%} of the matrix limit" if seconds_at_limit else ""
    print(f"\n{title}{share}")
    for name, seconds in medians.items():
        figure = f"{tokens / seconds:,.0f} tokens/s" if tokens else f"{seconds:.3f} s"
        _, peak, note = results[name][-1]
        print(
            f"  {name:40}{figure:>18}{seconds / first:7.2f}×{peak / 1e6:8,.0f} MB  {note}",
            flush=True,
        )


def output_of(*arguments: object) -> str:
    """Runs a Python process, and returns its last line of output."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout.strip().rpartition("\n")[2]


def process(*arguments: object) -> Work:
    """A side that is a whole Python process. Its last line of output goes beside its time."""
    return lambda: output_of(*arguments)[:40]
