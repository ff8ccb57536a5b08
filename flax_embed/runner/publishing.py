"""Writes what a finished run leaves: its model and its report."""

import dataclasses
from pathlib import Path

import numpy as np

from flax_embed._base.storage import file_checksum
from flax_embed.diagnostics.findings import worst_first
from flax_embed.diagnostics.report.details import Details
from flax_embed.diagnostics.subject import Subject
from flax_embed.hub import weights
from flax_embed.hub.model_card import Training
from flax_embed.hub.model_folder import write_folder
from flax_embed.inference.loading import load
from flax_embed.inference.model import Model
from flax_embed.runner.migration.finished_model import inferred_kept_step
from flax_embed.runner.run_folder import RunFolder
from flax_embed.training import hosts
from flax_embed.training.loop import FitResult, LoopConfig
from flax_embed.training.metrics import read_metrics


def keep_tokenizer(model: Model, folder: Path) -> None:
    """Saves the tokenizer as a run begins: a later release might learn another from its corpus."""
    if not (folder / "tokenizer.json").exists():
        model.tokenizer.save(folder)


def publish(folder: RunFolder, model: Model, kept_step: int) -> None:
    """Writes the model of the recorded run, which has trained to its end.

    run.toml says first that the model is changing, so that a kill at any moment leaves it true.
    """
    folder.record_finished(kept_step, checksum="")
    hosts.on_leader(lambda: write_folder(folder.path, model.stored(), own_run=True))
    # Only the leader writes run.toml, and another host's view of the new file may lag.
    checksum = file_checksum(folder.path / weights.FILE) if hosts.is_leader() else "the leader's"
    folder.record_finished(kept_step, checksum)
    folder.mark(unfinished=False)


def reopen(folder: RunFolder, model: Model, loop: LoopConfig, resumed_from: int) -> FitResult:
    """Gives `model` the weights that were published before, and returns what that run did."""
    saved = load(folder.path)
    model.encoder = saved.encoder.in_precision("float32")
    model.inputs = saved.inputs
    records = read_metrics(folder.path)
    kept = folder.finished and folder.finished.kept_step
    best = loop.best and inferred_kept_step(folder.path, loop.best)
    speed = records[-1].get("tokens_per_second", 0) if records else 0
    return FitResult(resumed_from, speed, kept or best or loop.steps)


def write_report(
    model: Model,
    folder: Path,
    token_counts: np.ndarray | None,
    training: Training,
    details: Details | None,
) -> None:
    """Writes report.html."""
    records = read_metrics(folder)
    subject = dataclasses.replace(Subject.of(model), title=folder.name, records=records)
    findings = worst_first(subject.examine())
    subject.write_report(
        folder / "report.html",
        findings,
        token_counts,
        map_points=500,
        training=training,
        details=details,
    )
