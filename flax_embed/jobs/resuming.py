"""A run's first and last changes to its folder, in the order that loses no work.

Nothing changes until a checkpoint has loaded. A model is replaced only by that of a longer run.
"""

from typing import Any

from flax_embed._base.errors import InputError
from flax_embed._base.storage import UNFINISHED
from flax_embed.hub.model_folder import write_folder
from flax_embed.inference.model import Model
from flax_embed.jobs.finished import has_model, model_checksum
from flax_embed.jobs.run_folder import RunFolder
from flax_embed.jobs.settings import RunSettings
from flax_embed.training import hosts
from flax_embed.training.checkpoints import FOLDER, Checkpoints, Schedule
from flax_embed.training.loop import Plan
from flax_embed.training.trainer import Trainer


def begin(
    folder: RunFolder[Any], settings: RunSettings, plan: Plan, trainer: Trainer
) -> Checkpoints:
    """Restores the newest checkpoint that `plan` can go on from, if any, and records the run."""
    earlier = None
    if folder.earlier:
        earlier = Schedule(folder.earlier["steps"], folder.earlier["decay_start"])
    checkpoints = Checkpoints(folder.path / FOLDER, plan.schedule, earlier)
    if earlier and not folder.has_finished(plan.steps):
        _check_reachable(folder, plan, earlier, checkpoints)
    if checkpoints.steps():
        trainer.state = checkpoints.resume(trainer.release())
    checkpoints.add_missing_histories()
    folder.record(settings, decay_start=plan.decay_start)
    _mark(folder, unfinished=not folder.has_finished(plan.steps))
    return checkpoints


def _check_reachable(
    folder: RunFolder[Any], plan: Plan, earlier: Schedule, checkpoints: Checkpoints
) -> None:
    """Refuses a run that would throw work away: one that ends sooner, or starts from nothing."""
    finished, saved = folder.finished, checkpoints.saved()
    if not saved and not has_model(folder.path):
        return
    # Where the learning rate falls from the start, step 0 is the one to go on from.
    schedules = [finished or earlier, *(checkpoint.schedule for checkpoint in saved)]
    can_go_on = checkpoints.steps() or any(schedule.decay_start == 0 for schedule in schedules)
    if finished and plan.steps < finished.steps:
        raise InputError(
            f"{folder.path} holds a finished run of {finished.steps} steps, which cannot be "
            f"shortened to {plan.steps}. Ask for as many or more, or choose a new folder."
        )
    warms_up_to_the_end = not finished and plan.warmup_steps > plan.decay_start
    if plan.steps < earlier.steps and saved and (warms_up_to_the_end or not can_go_on):
        raise InputError(
            f"{folder.path} holds a run of {earlier.steps} steps, which cannot be shortened to "
            f"{plan.steps}: its warm-up or its checkpoints lie past step {plan.decay_start}, where "
            "the learning rate would begin to fall. Ask for more, or choose a new folder."
        )
    if not can_go_on:
        raise InputError(
            f"{folder.path} has no checkpoint from which a run of {plan.steps} steps can go on, "
            "and starting again would replace what it holds. Choose a new folder."
        )


def publish(folder: RunFolder[Any], model: Model, kept_step: int) -> None:
    """Writes the model of the recorded run, which has trained to its end.

    run.toml says first that the model is changing, so that a kill at any moment leaves it true.
    """
    folder.record_finished(kept_step, checksum=None)
    hosts.on_leader(lambda: write_folder(folder.path, model.stored(), own_run=True))
    # Only the leader writes run.toml, and another host's view of the new file may lag.
    folder.record_finished(kept_step, model_checksum(folder.path) if hosts.is_leader() else "")
    _mark(folder, unfinished=False)


def _mark(folder: RunFolder[Any], *, unfinished: bool) -> None:
    marker = folder.path / UNFINISHED
    hosts.on_leader(marker.touch if unfinished else lambda: marker.unlink(missing_ok=True))
