"""A run's folder: who may write to it, and whether a command resumes what it holds."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import tomli_w

from flax_embed._base.errors import InputError
from flax_embed._base.scratch import clear_scratch
from flax_embed._base.storage import (
    LOCK,
    RUN_FILE,
    PathLike,
    contents,
    finish_replacing,
    local_path,
    run_lock,
    write_text,
)
from flax_embed.jobs.derived import BUDGETS, derived_settings
from flax_embed.jobs.finished import Finished, has_model, read_finished
from flax_embed.jobs.settings import RunSettings, read_toml
from flax_embed.training import hosts
from flax_embed.training.checkpoints import FOLDER, has_checkpoints

FORMAT = 3
# What the runs of each older format did, in the settings that came after them.
_IMPLIED: dict[int, dict[str, Any]] = {1: {"negatives": 0, "muon_head": False}}
_OTHER_BUDGETS = [name for name in BUDGETS if name != "steps"]  # Kept in `[run]`.
Value = TypeVar("Value")
Settings = TypeVar("Settings", bound=RunSettings)


class RunFolder(Generic[Settings]):
    """A folder that is new, or holds a run of the same command on the same inputs.

    Attributes:
      settings: Those asked for, with the earlier run's choices in place of undecided ones.
      earlier: The `[run]` table and the step count of the run being resumed; empty if it is new.
      format: That of the run being resumed, or else today's.
      finished: The run whose model the folder holds, which a longer one may be about to replace.
    """

    def __init__(
        self, path: Path, command: str, settings: Settings, inputs: dict[str, str]
    ) -> None:
        self.path, self.command, self.settings, self.inputs = path, command, settings, dict(inputs)
        self.earlier: dict[str, Any] = {}
        self._earlier_inputs: dict[str, str] = {}
        self._data: dict[str, Any] = {}
        self.format = FORMAT
        self.finished: Finished | None = None
        self._asked = set(settings.decided())
        self._document: dict[str, Any] = {}
        if not contents(path):
            return
        stored = read_toml(path / RUN_FILE)
        if stored.get("format", 0) > FORMAT:
            raise InputError(f"{path} was written by a newer flax_embed. Upgrade to resume it.")
        if stored.get("command") != command or not stored.keys() >= {"run", "inputs", "settings"}:
            raise InputError(f"{path} does not hold a run of `{command}`. Choose a new folder.")
        self.earlier = {**stored["run"], "steps": stored["settings"]["steps"]}
        self._earlier_inputs, self.format = stored["inputs"], stored["format"]
        self._data = stored.get("data", {})
        recorded = _IMPLIED.get(self.format, {}) | stored["settings"]
        derived = derived_settings(stored)
        has_work = has_model(path) or has_checkpoints(path / FOLDER)
        differences, inherited = [], {}
        for field in dataclasses.fields(settings):
            now, then = getattr(settings, field.name), recorded.get(field.name, field.default)
            # A derived value binds only once something has been saved that depends on it.
            if not field.metadata["free"] and (has_work or field.name not in derived):
                inherited[field.name] = then
                if now is not None and now != then:
                    differences.append(f"{field.name} was {then!r}, now {now!r}")
        self._refuse(differences + self._changed(inputs))
        self.settings = settings.decide(**inherited)
        self.finished = read_finished(path, stored)
        standing = {*inherited, "steps"} if self._asked.isdisjoint(BUDGETS) else set(inherited)
        self._asked |= standing.intersection(stored["settings"]).difference(derived)

    def _changed(self, inputs: dict[str, str]) -> list[str]:
        return [
            f"the {name} differs"
            for name in inputs
            if inputs[name] != self._earlier_inputs.get(name)
        ]

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(differences)}. "
                "Repeat its command to resume it, or choose a new folder."
            )

    def depends_on(self, **inputs: str) -> None:
        """Records the hashes of more inputs, which must be those of the earlier run."""
        self._refuse(self._changed(inputs) if self.earlier else [])
        self.inputs |= inputs

    def recall(self, name: str, decide: Callable[[], Value]) -> Value:
        """Returns a choice about the data as the run first made it, and keeps it for `record`.

        Format 2 recorded none, so there `decide` must choose as that format's runs did.
        """
        if name not in self._data:
            self._data[name] = decide()
        recalled: Value = self._data[name]
        return recalled

    def has_finished(self, steps: int) -> bool:
        """Whether the folder holds the model of a run of that length."""
        finished = self.finished
        return finished is not None and finished.steps == steps and finished.checksum is not None

    def record(self, settings: RunSettings, **run: Any) -> None:
        """Writes run.toml, which makes this a run's folder."""
        local = {field.name for field in dataclasses.fields(settings) if field.metadata["local"]}
        decided = {name: value for name, value in settings.decided().items() if name not in local}
        budgets = {name: decided.pop(name) for name in _OTHER_BUDGETS if name in decided}
        if not budgets and settings.steps == self.earlier.get("steps"):
            budgets = {name: self.earlier[name] for name in _OTHER_BUDGETS if name in self.earlier}
        self._document = {
            "format": FORMAT,
            "command": self.command,
            "run": run | budgets,
            "inputs": self.inputs,
            "settings": decided,
            "derived": {name: decided[name] for name in decided if name not in self._asked},
            "data": self._data,
        }
        text = tomli_w.dumps(self._document)
        if np.ptp(hosts.from_all(np.uint32(zlib.crc32(text.encode())))):
            raise InputError("The processes differ in their settings, their text or their model.")
        self._write()

    def record_finished(self, kept_step: int, checksum: str | None) -> None:
        """Adds to what `record` wrote that the folder's model is this run's."""
        steps, run = self._document["settings"]["steps"], self._document["run"]
        self.finished = Finished(steps, run["decay_start"], run.get("minutes"), kept_step, checksum)
        self._write()

    def _write(self) -> None:
        finished = {} if self.finished is None else {"finished": self.finished.table()}
        text = tomli_w.dumps(self._document | finished)
        hosts.on_leader(lambda: write_text(self.path / RUN_FILE, text))


@contextmanager
def claim(out: PathLike) -> Iterator[Path]:
    """Locks a run's folder. One that holds anything else is refused untouched."""
    path = local_path(out)
    with ExitStack() as stack:
        hosts.on_leader(lambda: stack.enter_context(_locked(path)))
        if not hosts.from_all((path / LOCK).exists()).all():
            raise InputError(f"{path} must be on a file system that all hosts share.")
        yield path


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    held = contents(path)
    if held and RUN_FILE not in held:
        raise InputError(
            f"{path} holds other files, such as {min(held)}, and no run. Choose a new folder."
        )
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.enter_context(run_lock(path))
        try:
            clear_scratch(path)
            finish_replacing(path)
            yield
        finally:
            stack.close()
            if not contents(path):  # A command that never started leaves nothing behind.
                (path / LOCK).unlink(missing_ok=True)
                for folder in created:
                    if not any(folder.iterdir()):
                        folder.rmdir()
