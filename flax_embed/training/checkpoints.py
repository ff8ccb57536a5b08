"""A run's checkpoints: which of them count, which to go on from, and which to delete.

A mounted bucket cannot rename folders, so a step is written and deleted in place, with a marker
file beside it. A marked step counts only while it holds its commit file. An unmarked one is never
taken for a leftover, whatever it lacks.

Each checkpoint holds its schedule and its metrics so far. So changing a run's length deletes
nothing: the new run passes over the checkpoints of other schedules, and they can be gone back to.
"""

import json
import logging
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple

from flax_embed._base.errors import InputError
from flax_embed._base.scratch import remove
from flax_embed._base.storage import entries, local_path, move_files, write_text
from flax_embed._base.trees import map_named, named_leaves
from flax_embed.training import checkpoint_files, hosts
from flax_embed.training.checkpoint_files import COMMIT_FILE, DamagedCheckpointError
from flax_embed.training.metrics import METRICS_FILE, Record, as_lines, read_metrics
from flax_embed.training.step import TrainState

logger = logging.getLogger(__name__)

FOLDER = "checkpoints"
_KEEP_NEWEST = 2
_SCHEDULE_FILE = "schedule.json"
_MARKER = ".unfinished-tmp"
_NAME = re.compile(r"([0-9]+)(-of-[0-9]+)?")
_LEFTOVER = re.compile(_NAME.pattern + r"\.(unfinished|marker|deleted|orbax-checkpoint)-tmp.*")


class Schedule(NamedTuple):
    """A run's length, and the last step before its learning rate begins to fall."""

    steps: int
    decay_start: int


class Saved(NamedTuple):
    """A checkpoint that was saved to the end."""

    step: int
    path: Path
    schedule: Schedule

    def serves(self, schedule: Schedule) -> bool:
        """Whether a run on `schedule` passes through this very state."""
        shared = min(self.schedule.decay_start, schedule.decay_start)
        return self.schedule == schedule or self.step <= shared


def has_checkpoints(folder: Path) -> bool:
    """Whether a folder holds any checkpoint, of any schedule."""
    return bool(_committed(folder))


def _committed(folder: Path) -> dict[Path, int]:
    names = entries(folder)
    return {
        folder / name: int(match[1])
        for name in names
        if (match := _NAME.fullmatch(name))
        and (name + _MARKER not in names or COMMIT_FILE in entries(folder / name))
    }


class Checkpoints:
    """The checkpoints in one folder. A save runs in the background until the next call.

    Args:
      folder: Where they are. The run's metrics are beside it.
      schedule: That of the run at hand.
      earlier: That of the checkpoints which name none, as in format 2. By default `schedule`.
    """

    def __init__(self, folder: Path, schedule: Schedule, earlier: Schedule | None = None) -> None:
        self.folder = local_path(folder).absolute()
        checkpoint_files.check_path(self.folder)
        self.schedule = schedule
        self._earlier = earlier or schedule
        self._pending: tuple[Future[None], int, Collection[int]] | None = None

    def saved(self) -> list[Saved]:
        """Returns the checkpoints of every schedule, oldest first."""
        found = _committed(self.folder).items()
        return sorted(Saved(step, path, self._schedule_of(path)) for path, step in found)

    def _schedule_of(self, path: Path) -> Schedule:
        try:
            return Schedule(**json.loads((path / _SCHEDULE_FILE).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return self._earlier

    def _usable(self) -> dict[int, Saved]:
        return {saved.step: saved for saved in self.saved() if saved.serves(self.schedule)}

    def steps(self) -> list[int]:
        """Returns the steps that this run can go on from, oldest first."""
        return list(self._usable())

    def records(self, step: int) -> list[Record]:
        """Returns the metrics up to one of `steps`, or up to step 0."""
        return self._records_of(self._usable()[step]) if step else []

    def _records_of(self, saved: Saved) -> list[Record]:
        holder = saved.path if METRICS_FILE in entries(saved.path) else self.folder.parent
        return [record for record in read_metrics(holder) if record["step"] <= saved.step]

    def save(
        self, state: TrainState, records: Sequence[Record] = (), *, keep: Collection[int] = ()
    ) -> None:
        """Starts a save. Once it is whole, the steps that it supersedes are deleted, but `keep`."""
        self.wait()
        step = int(state.step)
        if step <= max(self.steps(), default=-1):
            raise InputError(f"Cannot save step {step}: {self.folder} holds {self.steps()[-1]}.")
        hosts.on_leader(self._sweep)  # A failed save of this step would be in the way.
        taken = str(step) in entries(self.folder)
        path = self.folder / (f"{step}-of-{self.schedule.steps}" if taken else str(step))
        hosts.on_leader(partial(self._mark_unfinished, path))
        try:
            saving = checkpoint_files.start_saving(
                path, named_leaves(state), _history(self.schedule, records)
            )
        except Exception as error:
            raise _save_failure(step, error) from error
        self._pending = saving, step, keep

    def wait(self) -> None:
        """Finishes the save in progress, and raises `OSError` if it failed."""
        if self._pending is None:
            return
        (saving, step, keep), self._pending = self._pending, None
        try:
            if not hosts.is_leader():
                saving.result()
            hosts.on_leader(saving.result)  # It has more to do, and so to fail at.
        except Exception as error:
            raise _save_failure(step, error) from error
        # Until this run ends, each schedule keeps the step that runs longer than it go on from.
        self._delete(lambda: [s for s in self._older(keep) if s.step != s.schedule.decay_start])

    def prune(self, *, keep: Collection[int] = ()) -> None:
        """Deletes what a finished run supersedes, which is nothing past its last step."""

        def superseded() -> list[Saved]:
            passed = [saved for saved in self.saved() if saved.step <= self.schedule.steps]
            return self._older(keep) + [s for s in passed if not s.serves(self.schedule)]

        self._delete(superseded)

    def _older(self, keep: Collection[int]) -> list[Saved]:
        kept = {*keep, self.schedule.decay_start}
        older = list(self._usable().values())[:-_KEEP_NEWEST]
        return [saved for saved in older if saved.step not in kept]

    def _delete(self, choose: Callable[[], Iterable[Saved]]) -> None:
        def delete() -> None:
            for saved in choose():
                self._mark_unfinished(saved.path)
            self._sweep()

        hosts.on_leader(delete)

    def _mark_unfinished(self, path: Path) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        path.with_name(path.name + _MARKER).touch()
        (path / COMMIT_FILE).unlink(missing_ok=True)

    def _sweep(self) -> None:
        """Deletes what an interrupted save or deletion left, and only then the markers."""
        names = entries(self.folder)
        for name in filter(_NAME.fullmatch, names):
            if name + _MARKER in names and COMMIT_FILE not in entries(self.folder / name):
                shutil.rmtree(self.folder / name)
        for name in filter(_LEFTOVER.fullmatch, names):
            remove(self.folder / name)

    def load(self, step: int, like: TrainState) -> TrainState:
        """Returns one of `steps`, laid out as `like`, which need hold only shapes."""
        arrays = checkpoint_files.load(self._usable()[step].path, named_leaves(like))
        return map_named(lambda name, _: arrays[name], like)

    def resume(self, like: TrainState) -> TrainState:
        """Returns the newest of `steps` that is not damaged, and moves the newer ones aside.

        Nothing is moved or deleted until one has loaded.
        """
        damaged: dict[Path, str] = {}
        for saved in reversed(self._usable().values()):
            try:
                state = self.load(saved.step, like)
            except DamagedCheckpointError as error:
                damaged[saved.path] = str(error)
                continue
            for path, damage in damaged.items():
                logger.warning("Skipping a damaged checkpoint: %s", damage)
                hosts.on_leader(partial(self._set_aside, path))
            hosts.on_leader(self._sweep)
            return state
        raise DamagedCheckpointError(
            f"No checkpoint can be loaded: {'; '.join(damaged.values())}. Nothing was changed. "
            f"Put back a copy, or delete {self.folder} to do without."
        )

    def _set_aside(self, path: Path) -> None:
        aside = path.with_name(f"{path.name}.damaged")
        remove(aside)
        self._mark_unfinished(path)
        move_files(path, aside)

    def add_missing_histories(self) -> None:
        """Gives format 2's checkpoints their schedule and metrics, before the run's own change."""

        def add() -> None:
            for saved in self.saved():
                if _SCHEDULE_FILE not in entries(saved.path):
                    for name, text in _history(saved.schedule, self._records_of(saved)).items():
                        write_text(saved.path / name, text)

        hosts.on_leader(add)


def _history(schedule: Schedule, records: Sequence[Record]) -> dict[str, str]:
    return {METRICS_FILE: as_lines(records), _SCHEDULE_FILE: json.dumps(schedule._asdict())}


def _save_failure(step: int, error: Exception) -> OSError:
    return OSError(
        f"Could not save step {step}: {checkpoint_files.describe(error)}. "
        "The earlier checkpoints are intact, and the same command goes on from them."
    )
