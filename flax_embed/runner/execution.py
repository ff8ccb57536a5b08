"""Executes a plan, or only describes it."""

import dataclasses
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flax_embed.diagnostics.report.details import Details
from flax_embed.diagnostics.watch import watching
from flax_embed.encoder import surgery
from flax_embed.hub.model_card import Training
from flax_embed.hub.model_folder import write_card
from flax_embed.inference.model import Model
from flax_embed.runner import publishing, resuming
from flax_embed.runner.plan import Plan
from flax_embed.runner.run_folder import RunFolder
from flax_embed.runner.setup import Setup
from flax_embed.training import hosts
from flax_embed.training.loop import FitResult, Progress, run_loop, seconds_per_step
from flax_embed.training.trainer import Trainer

logger = logging.getLogger(__name__)


class Trained(NamedTuple):
    """The model that a run's folder now holds, the plan as it was executed, and how that went."""

    model: Model
    plan: Plan
    result: FitResult
    folder: Path
    token_counts: np.ndarray | None

    def document(self, training: Training, details: Details | None = None) -> None:
        """Writes the model card and, unless the plan says not to, the report."""
        facts = {
            **training.facts,
            "Steps": f"{self.plan.budget.steps:,}, which is {self.plan.budget.epochs:.3g} epochs",
        }
        training = dataclasses.replace(training, facts=facts)
        hosts.on_leader(lambda: write_card(self.folder, self.model.stored(), training))
        if self.plan.schedule.report:
            hosts.on_leader(
                lambda: publishing.write_report(
                    self.model, self.folder, self.token_counts, training, details
                )
            )

    def figures(self) -> dict[str, Any]:
        """Returns the figures that every training command reports."""
        return {
            "steps": self.plan.budget.steps,
            "resumed_from": self.result.resumed_from,
            "tokens_per_second": self.result.tokens_per_second,
        }


def describe(setup: Setup) -> dict[str, object]:
    """Returns what `--dry-run` prints. It compiles the step, and allocates no weights."""
    plan, trainer = setup.plan, setup.trainer()
    return {
        "settings": plan.settings(),
        "budget": plan.budget.limits(),
        "parameters": plan.parameters,
        "table_parameters": surgery.weights(trainer.model)["embed/embedding"].size,
        "mesh": dict(setup.mesh.shape),
        "bytes_per_device": trainer.memory(setup.batch(0)),
    }


def execute(setup: Setup, folder: RunFolder, progress: Progress | None) -> Trained:
    """Trains, or resumes training, and publishes the model in `folder`."""
    model, task = setup.model(), setup.task
    trainer = setup.trainer(model.encoder)
    model.encoder = trainer.model  # Lets go of any copy that is not sharded.
    _announce(setup)
    if setup.plan.budget.minutes:
        setup, trainer = _timed(setup, trainer)
    plan = setup.plan
    loop = plan.loop(task.metric)

    checkpoints = resuming.begin(folder, plan.settings(), loop, trainer)
    hosts.on_leader(lambda: publishing.keep_tokenizer(model, folder.path))
    result = FitResult(resumed_from=loop.steps, tokens_per_second=0, kept_step=loop.steps)
    if checkpoints.steps() or not folder.has_finished(loop.steps):
        result = run_loop(
            trainer,
            setup.batch,
            loop,
            folder.path,
            evaluate=lambda: task.evaluate(trainer.whole_model()),
            progress=watching(progress),
        )

    if folder.has_finished(loop.steps):
        logger.info("The run has finished, and its model stays as it is")
        trainer.release()
        result = publishing.reopen(folder, model, loop, result.resumed_from)
    else:
        model.encoder = task.export(trainer.whole_model()).in_precision("float32")
        publishing.publish(folder, model, result.kept_step)
        checkpoints.prune(keep={result.kept_step})
    return Trained(model, plan, result, folder.path, task.token_counts)


def _announce(setup: Setup) -> None:
    mesh, placement = setup.mesh, setup.plan.placement
    logger.info(
        "Compiling for %d × %s%s, in %s%s",
        mesh.size,
        mesh.devices.flat[0].device_kind,
        "".join(f", {axis}={size}" for axis, size in mesh.shape.items() if size > 1),
        placement.precision,
        "" if placement.attention == "plain" else f" with {placement.attention} attention",
    )


def _timed(setup: Setup, trainer: Trainer) -> tuple[Setup, Trainer]:
    """Times a few steps, to turn a budget of minutes into one of steps."""
    plan = setup.plan
    affordable = round(60 * plan.budget.minutes / seconds_per_step(trainer, setup.batch))
    setup = dataclasses.replace(setup, plan=plan.lasting(min(affordable or 1, plan.budget.steps)))
    if setup.plan.schedule.new_rows_steps != plan.schedule.new_rows_steps:  # It is compiled in.
        trainer = setup.trainer(trainer.model)
    return setup, trainer
