"""Runs the sides of a comparison in turn, each in a process of its own."""

import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib import resources
from pathlib import Path

Work = Callable[[], object]
Side = Callable[[], Work]
"""Sets up, untimed, and returns the work to time."""

OURS = "flax_embed"
AUSTEN = Path(str(resources.files("flax_embed") / "corpora/austen.txt.gz"))
BERT_BASE = "google-bert/bert-base-uncased"

_work: list[Work] = []


def _prepare(side: Side, warm_up: bool) -> None:
    _work.append(side())
    if warm_up:
        _work[0]()


def _time() -> tuple[float, object]:
    started = time.perf_counter()
    result = _work[0]()
    return time.perf_counter() - started, result if isinstance(result, str) else ""


def compare(
    title: str, sides: Mapping[str, Side], rounds: int, *, tokens: int = 0, warm_up: bool = True
) -> None:
    """Prints each side's median, and how many times as fast as each peer we are."""
    results: dict[str, list[tuple[float, object]]] = {name: [] for name in sides}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in sides}
        for name, side in sides.items():
            pools[name].submit(_prepare, side, warm_up).result()
        for _ in range(rounds):
            for name, pool in pools.items():
                results[name].append(pool.submit(_time).result())
    medians = {name: statistics.median(seconds for seconds, _ in results[name]) for name in sides}
    print(f"\n{title}")
    for name, seconds in medians.items():
        figure = f"{tokens / seconds:,.0f} tokens/s" if tokens else f"{seconds:.3f} s"
        ratio = "" if name == OURS else f"{seconds / medians[OURS]:.2f}×"
        print(f"  {name:44}{figure:>18}{ratio:>8}  {results[name][-1][1]}", flush=True)


def process(*arguments: object) -> Work:
    """A side that is a whole Python process. Its last line of output goes beside its time."""

    def work() -> str:
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout.strip().rpartition("\n")[2][:60]

    return work
