"""The `[finished]` table of run.toml: which run the model in a run's folder came from."""

import dataclasses
from pathlib import Path
from typing import Any

from flax_embed._base.errors import InputError
from flax_embed._base.storage import RUN_FILE, entries, file_checksum
from flax_embed.hub import weights
from flax_embed.training.checkpoints import FOLDER, has_checkpoints
from flax_embed.training.metrics import METRICS_FILE, read_metrics


@dataclasses.dataclass(frozen=True)
class Finished:
    """A run that has trained to its end."""

    steps: int
    decay_start: int
    minutes: float | None = None
    kept_step: int | None = None
    checksum: str | None = None
    """Of the model's weights; None while the model is still to be written."""

    def table(self) -> dict[str, Any]:
        """Returns the fields that have a value."""
        return {name: value for name, value in vars(self).items() if value is not None}


def has_model(folder: Path) -> bool:
    """Whether a folder holds a model's weights."""
    return weights.FILE in entries(folder)


def model_checksum(folder: Path) -> str:
    """Returns what `Finished` knows a folder's model by."""
    return file_checksum(folder / weights.FILE)


def read_finished(folder: Path, document: dict[str, Any]) -> Finished | None:
    """Returns the run whose model `folder` holds, and refuses a model that is someone else's."""
    if not has_model(folder):
        return None
    if "finished" not in document:
        return _inferred(folder, document)
    finished = Finished(**document["finished"])
    if finished.checksum and finished.checksum != model_checksum(folder):
        raise InputError(
            f"{folder / weights.FILE} is no longer the one that the run wrote, and the run would "
            "write over it. Choose a new folder, or move that file away to have it written again."
        )
    if "config.json" not in entries(folder):
        return dataclasses.replace(finished, checksum=None)
    return finished


def _inferred(folder: Path, document: dict[str, Any]) -> Finished | None:
    """Format 2 has no such table, and its model may be of a shorter run than run.toml's."""
    steps, run, held = document["settings"]["steps"], document["run"], entries(folder)
    reached = max((record["step"] for record in read_metrics(folder)), default=0)
    if "config.json" not in held or (METRICS_FILE in held and reached != steps):
        return None
    older = (folder / weights.FILE).stat().st_mtime < (folder / RUN_FILE).stat().st_mtime
    # A longer run may have died just before it wrote its model, which its checkpoints then can.
    checksum = None if older and has_checkpoints(folder / FOLDER) else model_checksum(folder)
    return Finished(steps, run["decay_start"], run.get("minutes"), checksum=checksum)
