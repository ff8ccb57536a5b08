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
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple

from orbax.checkpoint.experimental.v1.training import preservation_policies as policies

from flax_embed._base.errors import InputError
from flax_embed._base.scratch import remove
from flax_embed._base.storage import entries, local_path, move_files
from flax_embed.training import checkpoint_files, hosts, migration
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


class Checkpoint(NamedTuple):
    """A checkpoint: its step, its folder, and the schedule of the run that saved it."""

    step: int
    path: Path
    schedule: Schedule

    def serves(self, schedule: Schedule) -> bool:
        """Whether a run on `schedule` passes through this very state."""
        shared = min(self.schedule.decay_start, schedule.decay_start)
        return self.schedule == schedule or self.step <= shared

    def records(self) -> list[Record]:
        """Returns the metrics up to this step: its own copy, or else the run folder's."""
        holder = self.path if METRICS_FILE in entries(self.path) else self.path.parent.parent
        return [record for record in read_metrics(holder) if record["step"] <= self.step]

    def history(self, records: Sequence[Record]) -> dict[str, str]:
        """Returns the text files that go beside the arrays, by name."""
        schedule = json.dumps(self.schedule._asdict())
        return {METRICS_FILE: as_lines(records), _SCHEDULE_FILE: schedule}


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

    def saved(self) -> list[Checkpoint]:
        """Returns the checkpoints of every schedule, oldest first."""
        found = _committed(self.folder).items()
        return sorted(Checkpoint(step, path, self._schedule_of(path)) for path, step in found)

    def _schedule_of(self, path: Path) -> Schedule:
        try:
            return Schedule(**json.loads((path / _SCHEDULE_FILE).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return self._earlier

    def _usable(self) -> dict[int, Checkpoint]:
        return {saved.step: saved for saved in self.saved() if saved.serves(self.schedule)}

    def steps(self) -> list[int]:
        """Returns the steps that this run can go on from, oldest first."""
        return list(self._usable())

    def records(self, step: int) -> list[Record]:
        """Returns the metrics up to one of `steps`, and none for another step."""
        saved = self._usable().get(step)
        return [] if saved is None else saved.records()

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
        history = Checkpoint(step, path, self.schedule).history(records)
        try:
            self._pending = checkpoint_files.start_saving(path, state, history), step, keep
        except Exception as error:
            raise _save_failure(step, error) from error

    def wait(self) -> None:
        """Finishes the save in progress, and raises `OSError` if it failed."""
        if self._pending is None:
            return
        saving, step, keep = self._pending
        self._pending = None
        try:
            if not hosts.is_leader():
                saving.result()
            hosts.on_leader(saving.result)  # It has more to do, and so to fail at.
        except Exception as error:
            raise _save_failure(step, error) from error
        hosts.on_leader(partial(self._delete_superseded, keep, finished=False))

    def prune(self, *, keep: Collection[int] = ()) -> None:
        """Deletes what a finished run supersedes, which is nothing past its last step."""
        hosts.on_leader(partial(self._delete_superseded, keep, finished=True))

    def _delete_superseded(self, keep: Collection[int], *, finished: bool) -> None:
        usable = list(self._usable().values())
        superseded = []
        if finished:
            passed = [saved for saved in self.saved() if saved.step <= self.schedule.steps]
            superseded = [saved for saved in passed if not saved.serves(self.schedule)]
        else:  # Each schedule keeps the step that runs longer than it go on from.
            keep = [*keep, *(s.step for s in usable if s.step == s.schedule.decay_start)]
        for saved in superseded + _unpreserved(usable, [*keep, self.schedule.decay_start]):
            self._mark_unfinished(saved.path)
        self._sweep()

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
        return checkpoint_files.load(self._usable()[step].path, like)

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
        hosts.on_leader(lambda: migration.add_missing_histories(self.saved()))


def _unpreserved(checkpoints: Sequence[Checkpoint], steps: Sequence[int]) -> list[Checkpoint]:
    """Returns those, given oldest first, that are neither among the newest nor at `steps`."""
    newest = policies.LatestN(_KEEP_NEWEST)
    policy = policies.AnyPreservationPolicy([newest, policies.CustomSteps(steps)])
    # These two policies read only `step`.
    preserved = policy.should_preserve(checkpoints, context=policies.PreservationContext())
    return [saved for saved, kept in zip(checkpoints, preserved, strict=True) if not kept]


def _save_failure(step: int, error: Exception) -> OSError:
    return OSError(
        f"Could not save step {step}: {checkpoint_files.describe(error)}. "
        "The earlier checkpoints are intact, and the same command goes on from them."
    )
