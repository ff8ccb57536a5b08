"""The training loop, for any objective."""

import dataclasses
import itertools
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from flax_embed._base.errors import DivergedError
from flax_embed._base.streams import prefetched
from flax_embed._base.trees import named_leaves
from flax_embed.data.batch import Batch
from flax_embed.optim import warmup_stable_decay
from flax_embed.training import hosts
from flax_embed.training.checkpoint_files import DamagedCheckpointError
from flax_embed.training.checkpoints import FOLDER, Checkpoints, Schedule
from flax_embed.training.metrics import MetricsLog, Record
from flax_embed.training.step import StepMetrics
from flax_embed.training.trainer import Trainer

logger = logging.getLogger(__name__)

Progress = Callable[[Record, int], None]
"""Is told each logged record, and the number of steps in all."""

_SAVE_SECONDS = 120
_SKIPS_ALLOWED = 2


@dataclasses.dataclass(frozen=True)
class LoopConfig:
    """How long a run is, and what happens at which step."""

    steps: int
    learning_rate: float | None
    """The peak that the optimiser was built with, if known. The loop applies the schedule."""
    warmup_steps: int
    decay_steps: int
    log_every: int
    eval_every: int
    save_every: int = 0
    """0 saves every two minutes."""
    best: str | None = None
    """Ends with the evaluated step at which this metric was highest, not with the last."""
    lowest_is_best: bool = False
    batch_threads: int = 2
    """How many batches are made at a time, while the devices work. One keeps them in order."""

    @property
    def decay_start(self) -> int:
        """The last step that a longer run would have reached in the same way."""
        return self.steps - self.decay_steps

    @property
    def schedule(self) -> Schedule:
        """What decides which checkpoints this run can go on from."""
        return Schedule(self.steps, self.decay_start)

    def rates(self) -> np.ndarray:
        """Returns each step's learning rate, as a share of the peak."""
        schedule = warmup_stable_decay(
            1, self.steps, warmup_steps=self.warmup_steps, decay_steps=self.decay_steps
        )
        return np.asarray(jax.jit(schedule)(np.arange(self.steps)))


@dataclasses.dataclass(frozen=True)
class FitResult:
    """What a run did.

    Attributes:
      resumed_from: The step that it began at.
      tokens_per_second: On `fe.Batch`es, without padding; otherwise 0.
      kept_step: The step whose state the trainer now holds.
      records: The lines of metrics.jsonl, from step 0 on.
    """

    resumed_from: int
    tokens_per_second: float
    kept_step: int
    records: list[Record] = dataclasses.field(default_factory=list, repr=False)


def seconds_per_step(
    trainer: Trainer, batch_at: Callable[[int], Batch], *, seconds: float = 2
) -> float:
    """Times a few steps of a fresh trainer at learning rate 0, and leaves it fresh."""
    jax.block_until_ready(trainer.step(batch_at(0), 0))
    times = [time.perf_counter()]
    for batch in prefetched(batch_at, itertools.count()):
        jax.block_until_ready(trainer.step(batch, 0))
        times.append(time.perf_counter())
        if hosts.from_all(times[-1] - times[0] > seconds)[0] and len(times) > 3:
            break
    trainer.restart()
    return float(hosts.from_all(np.median(np.diff(times)))[0])


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C or SIGTERM into an event. A second one acts as it normally does."""
    stop = threading.Event()
    kinds = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )

    def restore() -> None:
        for kind, handler in previous.items():
            signal.signal(kind, handler)

    def request(*_: object) -> None:
        stop.set()
        restore()

    previous = {kind: signal.signal(kind, request) for kind in kinds}
    try:
        yield stop
    finally:
        restore()


class _Meter:
    """Gathers the steps since the last record, and reads the device only to make the next."""

    def __init__(self, seconds_before: float) -> None:
        self.pending: list[StepMetrics] = []
        self.origin = time.perf_counter() - seconds_before
        self.started: float | None = None
        self.has_tokens = False
        self.steps = self.tokens = self.skipped = 0
        self.tokens_per_second = self.waited = 0.0

    def timed(self, batches: Iterator[PyTree]) -> Iterator[PyTree]:
        """Passes batches on, and adds up the time that the loop spends waiting for them."""
        asked = time.perf_counter()
        for batch in batches:
            self.waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def add(self, metrics: StepMetrics, batch: PyTree) -> None:
        self.pending.append(metrics)
        self.has_tokens = isinstance(batch, Batch)
        if self.started is None:  # The clock starts when the first step, which compiles, is over.
            jax.block_until_ready(metrics)
            self.started = time.perf_counter()
        else:
            self.steps += 1
            self.tokens += int(np.count_nonzero(batch.rows.documents)) if self.has_tokens else 0

    def record(self, step: int, *, monitored: bool) -> Record:
        sums, figures, seen = jax.device_get(
            (
                [metrics[:3] for metrics in self.pending],
                [named_leaves(metrics.aux) for metrics in self.pending],
                self.pending[-1].monitors,
            )
        )
        loss_sums, counts, norms = np.array(sums, np.float64).T
        waited, self.waited, self.pending = self.waited, 0, []
        finite = np.isfinite(norms)
        for good in finite:
            self.skipped = 0 if good else self.skipped + 1
            if self.skipped > _SKIPS_ALLOWED:
                raise DivergedError(
                    f"By step {step} the gradient was not finite on {self.skipped} steps in a row. "
                    "The last checkpoint is intact. Try a lower `learning_rate` in a new folder."
                )
        now, count = time.perf_counter(), counts[finite].sum()
        tokens = float(hosts.from_all(float(self.tokens)).sum())
        seconds = now - (self.started or 0)
        self.tokens_per_second = tokens / seconds
        speed = {"steps_per_second": self.steps / seconds}
        if self.has_tokens:
            speed = {"tokens_per_second": self.tokens_per_second}
        return _means(figures, counts * finite) | {
            "step": step,
            "loss": float(loss_sums[finite].sum() / count) if count else math.nan,
            "gradient_norm": float(norms[-1]),
            "skipped_steps": int((~finite).sum()),
            **speed,
            "seconds": now - self.origin,
            "data_wait_seconds": waited,
            **{name: float(value) for name, value in seen.items() if monitored},
        }


def _means(figures: list[dict[str, np.ndarray]], weights: np.ndarray) -> Record:
    """Averages the steps' auxiliary scalars by their counts, as the loss is."""
    counted = np.flatnonzero(weights > 0)
    return {
        name or "aux": float(
            np.average([float(figures[i][name]) for i in counted], weights=weights[counted])
        )
        for name, first in figures[0].items()
        if len(counted) and np.ndim(first) == 0
    }


def run_loop(
    trainer: Trainer,
    batch_at: Callable[[int], PyTree],
    config: LoopConfig,
    folder: Path,
    *,
    evaluate: Callable[[], Record],
    progress: Progress | None = None,
) -> FitResult:
    """Trains to `config.steps`, from step 0 or from the checkpoint that the trainer has restored.

    `batch_at` is a pure function of the step, so the checkpoint needs no iterator state. Ctrl-C and
    SIGTERM save, then raise `KeyboardInterrupt`.
    """
    checkpoints = Checkpoints(folder / FOLDER, config.schedule)
    start = int(trainer.state.step)
    if start:
        logger.info("Resuming from step %d of %d", start, config.steps)
    log = MetricsLog(folder, start, checkpoints.records(start))
    last = log.records[-1] if log.records else {}
    rates = config.rates()
    meter, saved_at = _Meter(last.get("seconds", 0)), time.monotonic()

    def best_step(latest: int) -> int | None:
        """A step that has lost its checkpoint, as to a change of length, is out of the running."""
        if config.best is None:
            return None
        among = {*checkpoints.steps(), latest}
        return log.best_step(config.best, among=among, lowest=config.lowest_is_best)

    with _stop_requests() as stop, closing(log):
        try:
            batches = prefetched(batch_at, range(start, config.steps), ahead=config.batch_threads)
            for step, batch in enumerate(meter.timed(batches), start + 1):
                evaluating = step % config.eval_every == 0 or step == config.steps
                monitored = evaluating or step % config.log_every == 0
                # The first step compiles the monitors too, before the meter's clock starts.
                monitor = monitored or step == start + 1
                meter.add(trainer.step(batch, rates[step - 1], monitor=monitor), batch)
                # Processes must agree, so where there are several they ask only at logging steps.
                stopping = overdue = False
                if monitored or jax.process_count() == 1:
                    wishes = stop.is_set(), time.monotonic() - saved_at > _SAVE_SECONDS
                    stopping, overdue = map(any, hosts.from_all(wishes).T)
                due = step % config.save_every == 0 if config.save_every else overdue
                saving = stopping or due or step in (config.decay_start, config.steps)
                if not (saving or monitored):
                    continue
                record = meter.record(step, monitored=monitored)
                if config.learning_rate is not None:
                    record["learning_rate"] = config.learning_rate * float(rates[step - 1])
                log.add(record | (evaluate() if evaluating else {}))
                if saving or (evaluating and config.best):
                    checkpoints.wait()  # So that all processes see the same steps.
                    best = best_step(step)
                    if saving or step == best:
                        checkpoints.save(trainer.state, log.records, keep={best or 0})
                        saved_at = time.monotonic()
                if progress is not None and hosts.is_leader():
                    progress(log.records[-1], config.steps)
                if stopping:
                    logger.warning("Stopped at step %d. The same command goes on from there.", step)
                    raise KeyboardInterrupt
        finally:
            checkpoints.wait()

    kept = best_step(config.steps) or config.steps
    if kept != config.steps:
        try:
            trainer.state = checkpoints.load(kept, trainer.release())
        except DamagedCheckpointError as error:
            raise OSError(
                f"{error}, and is the best step. Put back a copy, or delete it to end with the "
                "best of the others."
            ) from error
    speed = meter.tokens_per_second or last.get("tokens_per_second", 0)
    return FitResult(start, speed, kept, log.records)
