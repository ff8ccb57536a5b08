"""Takes up a run where its folder left it. Nothing changes until a checkpoint has loaded."""

from collections.abc import Mapping

from flax_embed._base.errors import InputError
from flax_embed.runner.run_folder import RunFolder
from flax_embed.runner.settings import Value
from flax_embed.training.checkpoints import FOLDER, Checkpoints, Schedule
from flax_embed.training.loop import LoopConfig
from flax_embed.training.trainer import Trainer


def begin(
    folder: RunFolder, settings: Mapping[str, Value], loop: LoopConfig, trainer: Trainer
) -> Checkpoints:
    """Restores the newest checkpoint that `loop` can go on from, if any, and records the run."""
    earlier = Schedule(folder.earlier.steps, folder.earlier.decay_start) if folder.earlier else None
    checkpoints = Checkpoints(folder.path / FOLDER, loop.schedule, earlier)
    if earlier and not folder.has_finished(loop.steps):
        _check_reachable(folder, loop, earlier, checkpoints)
    if checkpoints.steps():
        trainer.state = checkpoints.resume(trainer.release())
    checkpoints.add_missing_histories()
    folder.record(settings, decay_start=loop.decay_start)
    folder.mark(unfinished=not folder.has_finished(loop.steps))
    return checkpoints


def _check_reachable(
    folder: RunFolder, loop: LoopConfig, earlier: Schedule, checkpoints: Checkpoints
) -> None:
    """Refuses a run that would throw work away: one that ends sooner, or starts from nothing."""
    finished, saved = folder.finished, checkpoints.saved()
    if not saved and not folder.has_model:
        return
    # Where the learning rate falls from the start, step 0 is the one to go on from.
    schedules = [finished or earlier, *(checkpoint.schedule for checkpoint in saved)]
    can_go_on = checkpoints.steps() or any(schedule.decay_start == 0 for schedule in schedules)
    if finished and loop.steps < finished.steps:
        raise InputError(
            f"{folder.path} holds a finished run of {finished.steps} steps, which cannot be "
            f"shortened to {loop.steps}. Ask for as many or more, or choose a new folder."
        )
    warms_up_to_the_end = not finished and loop.warmup_steps > loop.decay_start
    if loop.steps < earlier.steps and saved and (warms_up_to_the_end or not can_go_on):
        raise InputError(
            f"{folder.path} holds a run of {earlier.steps} steps, which cannot be shortened to "
            f"{loop.steps}: its warm-up or its checkpoints lie past step {loop.decay_start}, where "
            "the learning rate would begin to fall. Ask for more, or choose a new folder."
        )
    if not can_go_on:
        raise InputError(
            f"{folder.path} has no checkpoint from which a run of {loop.steps} steps can go on, "
            "and starting again would replace what it holds. Choose a new folder."
        )
