"""run.toml: what a run was asked for, what it derived, and what it depends on."""

import dataclasses
import tomllib
from pathlib import Path

import msgspec

from flax_embed._base.errors import InputError
from flax_embed._base.files import read_lines
from flax_embed.runner.migration.settings_file import to_format_3
from flax_embed.runner.recipe import BUDGETS
from flax_embed.runner.settings import Value

FORMAT = 3
_FIRST_RELEASED_FORMAT = 2


@dataclasses.dataclass(frozen=True)
class Finished:
    """A run that has trained to its end.

    Attributes:
      minutes: Its budget, or 0 if that was not a time.
      kept_step: The step that its model is from, or 0 if that was not recorded.
      checksum: Of the model's weights; empty while the model is still to be written.
    """

    steps: int
    decay_start: int
    minutes: float = 0.0
    kept_step: int = 0
    checksum: str = ""


class RunFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """The tables of run.toml, which docs/training.md describes."""

    format: int
    command: str
    run: dict[str, int | float]
    inputs: dict[str, str]
    settings: dict[str, Value]
    derived: dict[str, Value]
    data: dict[str, Value]
    finished: Finished | None = None

    @property
    def steps(self) -> int:
        """The length of the run."""
        return int(self.settings["steps"])

    @property
    def decay_start(self) -> int:
        """The last step before its learning rate begins to fall."""
        return int(self.run["decay_start"])

    def asked(self) -> dict[str, Value]:
        """Returns the settings that were not derived. One that was edited since counts as asked."""
        return {
            name: value for name, value in self.settings.items() if self.derived.get(name) != value
        }


def read_run_file(path: Path) -> RunFile:
    """Returns a run.toml of any released format, in today's."""
    document = _read_toml(path)
    version = document.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{path.parent} was written by a newer flax_embed. Upgrade to resume it.")
    if isinstance(version, int) and version < _FIRST_RELEASED_FORMAT:
        raise InputError(
            f"{path.parent} holds a run of format {version}, which cannot be resumed. Its model "
            "still loads: give this folder as the model to start from, and choose a new `out`."
        )
    try:
        return msgspec.convert(to_format_3(document) if version == 2 else document, RunFile)
    except (msgspec.ValidationError, KeyError) as error:
        raise InputError(f"{path} does not hold a run: {error}. Choose a new folder.") from None


def read_config(path: Path) -> dict[str, object]:
    """Returns what a file of settings asks for. Of a run.toml, that leaves out what was derived."""
    document = _read_toml(path)
    settings = document.get("settings", document)
    if document.keys() >= {"format", "run", "settings"}:
        run = read_run_file(path)
        settings = run.asked()
        if settings.keys().isdisjoint(BUDGETS):
            settings |= {name: value for name, value in run.run.items() if name in BUDGETS}
    if not isinstance(settings, dict):
        raise InputError(f"`settings` in {path} must be a table.")
    return {name.replace("-", "_"): value for name, value in settings.items()}


def _read_toml(path: Path) -> dict[str, object]:
    try:
        return tomllib.loads("\n".join(read_lines(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
