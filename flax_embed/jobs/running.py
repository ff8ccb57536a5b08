"""What all training jobs share: the optimiser, the step count, and the call to the loop."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optax
from jax.sharding import Mesh

from flax_embed import optim
from flax_embed._base.compute import Compute
from flax_embed._base.hardware import Hardware
from flax_embed.data.batch import Batch
from flax_embed.diagnostics.findings import worst_first
from flax_embed.diagnostics.subject import Subject
from flax_embed.diagnostics.watch import Watch
from flax_embed.encoder.attention.kernels import choose_compute
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.encoder import Encoder, abstract_encoder
from flax_embed.encoder.losses import task_loss
from flax_embed.encoder.probe import probe
from flax_embed.inference.model import Model, load
from flax_embed.jobs.fitting import check_batch, choose_mesh, fit_memory
from flax_embed.jobs.resuming import begin, publish
from flax_embed.jobs.run_folder import RunFolder
from flax_embed.jobs.settings import MOST_STEPS, RunSettings
from flax_embed.jobs.starting import with_head_dropout
from flax_embed.optim.matching import LAYER_MATRICES
from flax_embed.training import hosts
from flax_embed.training.loop import Outcome, Plan, Progress, fit, seconds_per_step
from flax_embed.training.mesh import check_batch_size
from flax_embed.training.metrics import Record, best_step, read_metrics
from flax_embed.training.step import Objective
from flax_embed.training.trainer import Trainer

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


def make_optimizer(settings: Any, compute: Compute) -> optax.GradientTransformation:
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
        muon_dtype=compute,
        matrices=LAYER_MATRICES + "|^head/dense/kernel$" * bool(settings.muon_head),
        frozen=settings.freeze,
    )
    if settings.layer_decay != 1:
        optimizer = optim.layerwise_decay(optimizer, settings.layer_decay)
    return optimizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Course:
    """What a job wants trained, and its defaults for how long."""

    batch: Callable[[int, slice], Batch]
    """From a step and a share of the rows."""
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
    objective: Objective = task_loss
    optimizer: Callable[[Any, Compute], optax.GradientTransformation] = make_optimizer
    decide: Callable[[Any, int], Any] = lambda settings, steps: settings
    """Decides those settings of the optimiser that depend on the number of steps."""


def make_trainer(
    course: Course, hardware: Hardware, mesh: Mesh, encoder: Encoder, settings: Any
) -> Trainer:
    """Returns the trainer for settings that are all decided. It takes the encoder's arrays."""
    compute = Compute(settings.precision, hardware.platform, settings.attention, settings.remat)
    return Trainer(
        encoder.with_compute(compute),
        course.optimizer(settings, compute),
        course.objective,
        micro_batches=settings.micro_batches,
        seed=settings.seed,
        mesh=mesh,
        probe=probe,
        platform=compute.platform,
        donate=True,
    )


def fit_devices(
    settings: Any, config: EncoderConfig, course: Course, hardware: Hardware
) -> tuple[Mesh, Any]:
    """Returns the mesh, and the settings with all that depends on the devices decided."""
    mesh = choose_mesh(settings, config, hardware)
    check_batch_size(mesh.size, settings.batch_size, settings.micro_batches or 1)
    check_batch(settings.batch_size, course.steps_per_epoch, partial(course.batch, 0))
    settings = settings.decide(precision=hardware.precision)
    compute = choose_compute(
        config,
        settings.precision,
        settings.attention,
        dropout=config.attention_dropout > 0,
        platform=hardware.platform,
        on_every_host=lambda here: bool(hosts.from_all(here).all()),
    )
    settings = dataclasses.replace(settings, attention=compute.attention)
    batch = course.batch(0, hosts.share(settings.batch_size))

    def trial(encoder: Encoder, settings: Any) -> Trainer:
        decided = course.decide(settings, course.default_steps)
        return make_trainer(course, hardware, mesh, encoder, decided)

    return mesh, fit_memory(settings, config, batch, hardware, trial)


def rehearse(
    settings: Any, config: EncoderConfig, course: Course, hardware: Hardware
) -> tuple[Trainer, Batch, Any]:
    """Returns the trainer that `run` would use, holding only shapes; a batch; and the settings."""
    mesh, settings = fit_devices(settings, config, course, hardware)
    trainer = make_trainer(course, hardware, mesh, abstract_encoder(config), settings)
    return trainer, course.batch(0, hosts.share(settings.batch_size)), settings


def _steps(
    folder: RunFolder[Any], settings: RunSettings, course: Course, step_seconds: Callable[[], float]
) -> int:
    earlier = folder.earlier
    if settings.steps is not None:
        return settings.steps
    if earlier.get("steps") and settings.minutes is None:
        return int(earlier["steps"])
    if folder.finished and settings.minutes and settings.minutes == folder.finished.minutes:
        return folder.finished.steps
    if settings.minutes is not None and "minutes" in earlier:
        return max(round(earlier["steps"] * settings.minutes / earlier["minutes"]), 1)
    minutes = settings.minutes or course.default_minutes
    if minutes is None:
        return course.default_steps
    affordable = min(max(round(60 * minutes / step_seconds()), 1), MOST_STEPS)
    return affordable if settings.minutes else min(affordable, course.default_steps)


def run(
    folder: RunFolder[Any],
    settings: Any,
    model: Model,
    course: Course,
    hardware: Hardware,
    progress: Progress | None,
) -> tuple[Plan, Outcome]:
    """Trains `model` in place, or resumes its training, and records the run in `folder`."""
    model.encoder = with_head_dropout(model.encoder, settings, folder)
    mesh, settings = fit_devices(settings, model.config, course, hardware)
    share = hosts.share(settings.batch_size)

    def batch(step: int) -> Batch:
        return course.batch(step, share)

    provisional = course.decide(settings, settings.steps or course.default_steps)
    trainer = make_trainer(course, hardware, mesh, model.encoder, provisional)
    model.encoder = trainer.model  # Lets go of any copy that is not sharded.
    logger.info(
        "Compiling for %d × %s%s, in %s%s",
        mesh.size,
        mesh.devices.flat[0].device_kind,
        "".join(f", {axis}={size}" for axis, size in mesh.shape.items() if size > 1),
        settings.precision,
        "" if settings.attention == "plain" else f" with {settings.attention} attention",
    )
    steps = _steps(folder, settings, course, lambda: seconds_per_step(trainer, batch))
    settings = course.decide(settings, steps)
    if settings != provisional:
        trainer = make_trainer(course, hardware, mesh, trainer.model, settings)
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
    checkpoints = begin(folder, settings, plan, trainer)
    hosts.on_leader(lambda: _keep_tokenizer(model, folder.path))
    outcome = Outcome(resumed_from=steps, tokens_per_second=0, kept_step=steps)
    if checkpoints.steps() or not folder.has_finished(steps):
        outcome = fit(
            trainer,
            batch,
            plan,
            folder.path,
            evaluate=course.evaluate,
            progress=_watching(progress),
        )
    if folder.has_finished(steps):
        logger.info("The run has finished, and its model stays as it is")
        trainer.release()
        saved = load(folder.path)
        model.encoder, model.inputs = saved.encoder.in_precision("float32"), saved.inputs
        outcome = _earlier_outcome(folder, plan, outcome.resumed_from)
    else:
        model.encoder = course.finish(trainer.whole_model()).in_precision("float32")
        publish(folder, model, outcome.kept_step)
        checkpoints.prune(keep={outcome.kept_step})
    if settings.report:
        hosts.on_leader(lambda: _write_report(model, folder.path, course.counts))
    return plan, outcome


def _earlier_outcome(folder: RunFolder[Any], plan: Plan, resumed_from: int) -> Outcome:
    """Format 2 recorded the step that it kept only in its metrics."""
    records = read_metrics(folder.path)
    kept = folder.finished and folder.finished.kept_step
    best = plan.best and best_step(records, plan.best)
    speed = records[-1].get("tokens_per_second", 0) if records else 0
    return Outcome(resumed_from, speed, kept or best or plan.steps)


def _keep_tokenizer(model: Model, folder: Path) -> None:
    if not (folder / "tokenizer.json").exists():
        model.tokenizer.save(folder)


def _write_report(model: Model, folder: Path, counts: np.ndarray | None) -> None:
    subject = dataclasses.replace(
        Subject.of(model), title=folder.name, records=read_metrics(folder)
    )
    findings = worst_first(subject.examine())
    subject.write_report(folder / "report.html", findings, counts, map_points=500)


def _watching(progress: Progress | None) -> Progress:
    """Adds warnings about the run's health to a `progress` callback."""
    watch = Watch()

    def tell(record: Record, steps: int) -> None:
        for finding in watch.see(record):
            logger.warning("%s %s", finding.message, finding.fix)
        if progress is not None:
            progress(record, steps)

    return tell
