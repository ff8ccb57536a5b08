"""Format 2 did not record which run its folder's model came from."""

from pathlib import Path

from flax_embed._base.storage import RUN_FILE, entries, file_checksum
from flax_embed.hub import weights
from flax_embed.runner.run_file import Finished, RunFile
from flax_embed.training.checkpoints import FOLDER, has_checkpoints
from flax_embed.training.metrics import METRICS_FILE, best_step, read_metrics


def inferred_finished(folder: Path, run: RunFile) -> Finished | None:
    """Returns the recorded run if the folder's model is its own, and not that of a shorter one."""
    held, model = entries(folder), folder / weights.FILE
    reached = max((record["step"] for record in read_metrics(folder)), default=0)
    if "config.json" not in held or (METRICS_FILE in held and reached != run.steps):
        return None
    older = model.stat().st_mtime < (folder / RUN_FILE).stat().st_mtime
    # A longer run may have died just before it wrote its model, which its checkpoints then can.
    checksum = "" if older and has_checkpoints(folder / FOLDER) else file_checksum(model)
    return Finished(run.steps, run.decay_start, run.run.get("minutes", 0.0), checksum=checksum)


def inferred_kept_step(folder: Path, metric: str) -> int | None:
    """Returns the step that a fine-tuning kept: the first with the best score."""
    return best_step(read_metrics(folder), metric)
