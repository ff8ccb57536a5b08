"""A run's folder: whether a command resumes what it holds, and the record of what it does."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar, cast

import msgspec
import numpy as np
import tomli_w
from numpy.typing import ArrayLike

from flax_embed._base.errors import InputError
from flax_embed._base.storage import (
    RUN_FILE,
    UNFINISHED,
    contents,
    entries,
    file_checksum,
    write_text,
)
from flax_embed.hub import weights
from flax_embed.runner import recipe
from flax_embed.runner.migration.finished_model import inferred_finished
from flax_embed.runner.overrides import checked
from flax_embed.runner.recipe import BUDGETS
from flax_embed.runner.run_file import FORMAT, Finished, RunFile, read_run_file
from flax_embed.runner.settings import Overrides, Value
from flax_embed.training import hosts
from flax_embed.training.checkpoints import FOLDER, has_checkpoints

Choice = TypeVar("Choice", bound=Value)

_OTHER_BUDGETS = ("minutes", "epochs")  # Kept in `[run]`, beside the steps that they came to.


class RunFolder:
    """A folder that is new, or holds a run of the same command on the same inputs.

    Attributes:
      overrides: What was asked for, and for the rest whatever binds the run being resumed.
      earlier: The run.toml of that run, if there is one.
      finished: The run whose model the folder holds, which a longer one may be about to replace.
    """

    def __init__(self, path: Path, asked: Overrides) -> None:
        self.path = path
        self.overrides = asked
        self.earlier = read_run_file(path / RUN_FILE) if contents(path) else None
        self.finished: Finished | None = None
        self._asked = set(asked.values)
        self._inputs: dict[str, str] = {}
        self._data = dict(self.earlier.data) if self.earlier else {}
        if self.earlier is None:
            return
        if self.earlier.command != asked.command:
            raise InputError(
                f"{path} does not hold a run of `{asked.command}`. Choose a new folder."
            )
        inherited = self._binding_settings(self.earlier)
        self.finished = self._read_finished(self.earlier)
        standing = {*inherited, "steps"} if self._asked.isdisjoint(BUDGETS) else set(inherited)
        self._asked |= standing.intersection(self.earlier.asked())
        self.overrides = asked.over(inherited | self._known_steps(self.earlier))

    @property
    def has_model(self) -> bool:
        """Whether the folder holds a model's weights."""
        return weights.FILE in entries(self.path)

    @property
    def began_in_format_2(self) -> bool:
        """Whether the run goes on with that format's ways, which are in `migration`."""
        return self._data.get("first_format") == 2

    def _binding_settings(self, earlier: RunFile) -> dict[str, Value]:
        """Returns the settings that the run must keep, and refuses overrides that differ."""
        asked = self.overrides
        # A derived value binds only once something has been saved that depends on it.
        has_work = self.has_model or has_checkpoints(self.path / FOLDER)
        recorded = earlier.settings if has_work else earlier.asked()
        begins_training = not earlier.steps and asked.get("steps", 1) > 0
        binding, differences = {}, []
        for name, declaration in recipe.declared(asked.command).items():
            if declaration.scope != "fixed":
                continue
            if name in recorded:
                binding[name] = recorded[name]
            elif name in earlier.settings or begins_training:
                continue
            then = recorded.get(name, declaration.default)
            if asked.get(name, then) != then:
                differences.append(f"{name} was {then!r}, now {asked.values[name]!r}")
        self._refuse(differences)
        return checked(asked.command, binding)

    def _known_steps(self, earlier: RunFile) -> dict[str, Value]:
        """Returns the run's length where the earlier run settles it, so that no step is timed."""
        minutes = self.overrides.get("minutes", 0.0)
        if not earlier.steps or "epochs" in self.overrides:
            return {}
        if not minutes:
            return {"steps": earlier.steps}
        if self.finished and minutes == self.finished.minutes:
            return {"steps": self.finished.steps}
        if "minutes" in earlier.run:
            return {"steps": max(round(earlier.steps * minutes / earlier.run["minutes"]), 1)}
        return {}

    def _read_finished(self, earlier: RunFile) -> Finished | None:
        """Returns the run whose model the folder holds, and refuses someone else's model."""
        if not self.has_model:
            return None
        if (finished := earlier.finished) is None:
            return inferred_finished(self.path, earlier)
        model = self.path / weights.FILE
        if finished.checksum and finished.checksum != file_checksum(model):
            raise InputError(
                f"{model} is no longer the one that the run wrote, and the run would write over "
                "it. Choose a new folder, or move that file away to have it written again."
            )
        whole = "config.json" in entries(self.path)
        return finished if whole else dataclasses.replace(finished, checksum="")

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(differences)}. "
                "Repeat its command to resume it, or choose a new folder."
            )

    def depends_on(self, digests: Mapping[str, str]) -> None:
        """Records the digests of some inputs, which must be those of the earlier run."""
        then = self.earlier.inputs if self.earlier else digests
        self._refuse([f"the {name} differs" for name in digests if digests[name] != then.get(name)])
        self._inputs |= digests

    def recall(self, name: str, choose: Callable[[], Choice]) -> Choice:
        """Returns a choice about the data as the run first made it, and keeps it for `record`."""
        if name not in self._data:
            self._data[name] = choose()
        return cast(Choice, self._data[name])

    def recall_numbers(self, name: str, choose: Callable[[], ArrayLike]) -> np.ndarray:
        """`recall` for a list of integers."""
        spelled = self.recall(name, lambda: " ".join(map(str, np.asarray(choose()))))
        return np.array(spelled.split(), np.int64)

    def has_finished(self, steps: int) -> bool:
        """Whether the folder holds the model of a run of that length."""
        return bool(self.finished and self.finished.steps == steps and self.finished.checksum)

    def record(self, settings: Mapping[str, Value], *, decay_start: int) -> None:
        """Writes run.toml, which makes this a run's folder."""
        asked, earlier = self.overrides, self.earlier
        declared = recipe.declared(asked.command)
        kept = {
            name: value
            for name, value in settings.items()
            if declared[name].scope != "local" and name not in _OTHER_BUDGETS
        }
        budgets = {name: asked.get(name, 0.0) for name in _OTHER_BUDGETS if name in asked}
        if not budgets and earlier and earlier.steps == settings["steps"]:
            budgets = {name: earlier.run[name] for name in _OTHER_BUDGETS if name in earlier.run}
        derived = {name: value for name, value in kept.items() if name not in self._asked}
        run = {"decay_start": decay_start} | budgets
        self._recorded = RunFile(
            FORMAT, asked.command, run, self._inputs, kept, derived, self._data
        )
        if np.ptp(hosts.from_all(np.uint32(zlib.crc32(msgspec.json.encode(self._recorded))))):
            raise InputError("The processes differ in their settings, their text or their model.")
        self._write()

    def record_finished(self, kept_step: int, checksum: str) -> None:
        """Adds to what `record` wrote that the folder's model is this run's."""
        run = self._recorded
        minutes = run.run.get("minutes", 0.0)
        self.finished = Finished(run.steps, run.decay_start, minutes, kept_step, checksum)
        self._write()

    def mark(self, *, unfinished: bool) -> None:
        """Tells other writers whether the run still has a model to write."""
        marker = self.path / UNFINISHED
        hosts.on_leader(marker.touch if unfinished else lambda: marker.unlink(missing_ok=True))

    def _write(self) -> None:
        whole = msgspec.structs.replace(self._recorded, finished=self.finished)
        text = tomli_w.dumps(msgspec.to_builtins(whole))
        hosts.on_leader(lambda: write_text(self.path / RUN_FILE, text))
