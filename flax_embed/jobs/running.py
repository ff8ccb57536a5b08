"""What all training jobs share: the optimiser, the step count, and the call to the loop."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import optax

from flax_embed import optim
from flax_embed.data.batch import Batch
from flax_embed.diagnose.findings import worst_first
from flax_embed.diagnose.watch import Watch
from flax_embed.errors import InputError
from flax_embed.hardware import fastest_precision
from flax_embed.inference.model import Model
from flax_embed.jobs.doctor import Patient
from flax_embed.jobs.run_folder import RunFolder
from flax_embed.jobs.settings import RunSettings
from flax_embed.model.config import EncoderConfig
from flax_embed.model.encoder import Encoder
from flax_embed.model.losses import task_loss
from flax_embed.model.probe import probe
from flax_embed.training.checkpoints import Checkpoints
from flax_embed.training.loop import Outcome, Plan, Progress, fit, seconds_per_step
from flax_embed.training.mesh import check_batch_size, make_mesh
from flax_embed.training.metrics import Record, read_metrics
from flax_embed.training.step import Trainer

logger = logging.getLogger(__name__)


def gentle_optimizer(config: EncoderConfig, *, rate_factor: float = 1) -> dict[str, Any]:
    """Returns the defaults for trained weights. The rate is 3e-5 at `base`, and more below it."""
    rate = float(f"{3e-5 * (12 * 768 / (config.num_layers * config.features)) ** (2 / 3):.1g}")
    return {
        "optimizer": "adamw",
        "learning_rate": rate * rate_factor,
        "embedding_rate": 1.0,
        "embedding_warmup": 100,
    }


def whole_batch(rows: int, settings: RunSettings) -> int:
    """Rounds a number of rows up to one that the devices and micro-batches share evenly."""
    unit = make_mesh().size * settings.micro_batches
    return -(-max(rows, 1) // unit) * unit


def make_optimizer(settings: Any) -> optax.GradientTransformation:
    """Returns the optimiser at its peak rate, for settings that are all decided."""
    optimizer: optax.GradientTransformation = optim.embedding_groups(
        settings.learning_rate,
        optimizer=settings.optimizer,
        weight_decay=settings.weight_decay,
        clip_norm=settings.clip_norm or None,
        embedding_rate=settings.embedding_rate,
        embedding_warmup_steps=settings.embedding_warmup,
        embedding_warmup_factor=settings.embedding_warmup_factor,
        embedding_clip_norm=settings.embedding_clip_norm or None,
        muon_dtype=settings.precision,
        frozen=settings.freeze,
    )
    if settings.layer_decay != 1:
        optimizer = optim.layerwise_decay(optimizer, settings.layer_decay)
    return optimizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Course:
    """What a job wants trained, and its defaults for how long."""

    batch: Callable[[int], Batch]
    evaluate: Callable[[Encoder], Record]
    steps_per_epoch: float
    default_steps: int
    default_minutes: float | None = None
    """Caps `default_steps`."""
    decay_share: float = 0.4
    evaluations: int = 10
    best: str | None = None
    counts: np.ndarray | None = None
    """Of each token in the training text, for the report."""
    finish: Callable[[Encoder], Encoder] = lambda encoder: encoder
    """From the encoder in training to the one that is saved."""
    optimizer: Callable[[Any], optax.GradientTransformation] = make_optimizer
    decide: Callable[[Any, int], Any] = lambda settings, steps: settings
    """Decides those settings of the optimiser that depend on the number of steps."""


def _steps(folder: RunFolder[Any], settings: RunSettings, course: Course, trainer: Trainer) -> int:
    earlier = folder.earlier
    if settings.steps is not None:
        return settings.steps
    if earlier.get("steps") and settings.minutes is None:
        return int(earlier["steps"])
    if settings.minutes is not None and "minutes" in earlier:
        return max(round(earlier["steps"] * settings.minutes / earlier["minutes"]), 1)
    minutes = settings.minutes or course.default_minutes
    if minutes is None:
        return course.default_steps
    affordable = max(round(60 * minutes / seconds_per_step(trainer, course.batch)), 1)
    return affordable if settings.minutes else min(affordable, course.default_steps)


def run(
    folder: RunFolder[Any], settings: Any, model: Model, course: Course, progress: Progress | None
) -> tuple[Plan, Outcome]:
    """Trains `model` in place, or resumes its training, and records the run in `folder`."""
    settings = settings.decide(precision=fastest_precision())
    check_batch_size(make_mesh(), settings.batch_size, settings.micro_batches)

    def make_trainer(encoder: Encoder, settings: Any) -> Trainer:
        return Trainer(
            encoder.in_precision(settings.precision),
            course.optimizer(settings),
            task_loss,
            micro_batches=settings.micro_batches,
            seed=settings.seed,
            probe=probe,
        )

    provisional = course.decide(settings, settings.steps or course.default_steps)
    trainer = make_trainer(model.encoder, provisional)
    mesh = trainer.mesh
    logger.info(
        "Compiling for %d × %s, in %s",
        mesh.size,
        mesh.devices.flat[0].device_kind,
        settings.precision,
    )
    steps = _steps(folder, settings, course, trainer)
    settings = course.decide(settings, steps)
    if settings != provisional:
        trainer = make_trainer(trainer.model, settings)
    settings = settings.decide(
        steps=steps, warmup_steps=round(0.05 * steps), eval_every=-(-steps // course.evaluations)
    )
    plan = Plan(
        steps=steps,
        learning_rate=settings.learning_rate,
        warmup_steps=settings.warmup_steps,
        decay_steps=round(course.decay_share * steps),
        log_every=settings.log_every,
        eval_every=settings.eval_every,
        save_every=settings.save_every,
        best=course.best,
    )
    if folder.earlier and steps != folder.earlier["steps"]:
        _check_not_shortened(folder, steps)
        Checkpoints(folder.path / "checkpoints").discard_after(folder.earlier["decay_start"])
    elif "minutes" in folder.earlier:
        settings = settings.decide(minutes=folder.earlier["minutes"])
    folder.record(settings, decay_start=plan.decay_start)
    if not (folder.path / "tokenizer.json").exists():
        model.tokenizer.save(folder.path)
    outcome = fit(
        trainer,
        course.batch,
        plan,
        folder.path,
        evaluate=course.evaluate,
        progress=_watching(progress),
    )
    model.encoder = course.finish(trainer.model).in_precision("float32")
    model.save(folder.path)
    if settings.report:
        patient = Patient.of(model)
        patient.title, patient.records = folder.path.name, read_metrics(folder.path)
        findings = worst_first(patient.examine())
        patient.write_report(folder.path / "report.html", findings, course.counts, map_points=500)
    return plan, outcome


def _watching(progress: Progress | None) -> Progress:
    """Adds warnings about the run's health to a `progress` callback."""
    watch = Watch()

    def tell(record: Record, steps: int) -> None:
        for finding in watch.see(record):
            logger.warning("%s %s", finding.message, finding.fix)
        if progress is not None:
            progress(record, steps)

    return tell


def _check_not_shortened(folder: RunFolder[Any], steps: int) -> None:
    """A run may be shortened only while that throws no checkpoint away."""
    if steps < folder.earlier["steps"] and Checkpoints(folder.path / "checkpoints").steps():
        raise InputError(
            f"{folder.path} holds a run of {folder.earlier['steps']} steps, which cannot be "
            f"shortened to {steps}. Ask for as many or more, or choose a new folder."
        )
