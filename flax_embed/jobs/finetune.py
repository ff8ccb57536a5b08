"""`finetune`: from a pretrained encoder and labelled data to a classifier, regressor or tagger."""

from typing import Any

from flax_embed._base.storage import PathLike
from flax_embed.runner.execution import describe, execute
from flax_embed.runner.opening import open_run
from flax_embed.runner.preparation.finetuning import prepare_finetuning
from flax_embed.training.loop import Progress


def finetune(
    model: PathLike,
    train: PathLike,
    out: PathLike,
    *,
    valid: PathLike | None = None,
    config: PathLike | None = None,
    progress: Progress | None = None,
    dry_run: bool = False,
    **settings: object,
) -> dict[str, Any]:
    """Fine-tunes a model and saves the step that scores best. The same call resumes a run.

    Args:
      model: A folder or a Hugging Face name.
      train: A CSV, TSV, JSON Lines or Parquet file of texts or pairs with labels, or a CoNLL file.
      out: The run's folder.
      valid: The same kind of file. By default a tenth of `train` is held out.
      config: A TOML file of settings.
      progress: Is called with each logged record and the number of steps.
      dry_run: Returns the plan, as `fe.dry_run` does, and leaves `out` alone.
      **settings: The flags of `flax-embed finetune --help`, which override `config`.

    Returns:
      The `task`, its `columns` and `labels`, the run's figures, and the scores that `predict` gets
      on the held-out examples.

    Raises:
      InputError: If a setting or a file is bad, the columns or the task are ambiguous, or `out`
        holds anything but this same run.
      DivergedError: If the gradient is not finite on three steps in a row.

    Example::

        fe.finetune("run", "reviews.csv", "tuned", epochs=5)["macro_f1"]
        fe.load("tuned").predict(["A fine film."])
    """
    with open_run("finetune", None if dry_run else out, config, settings) as run:
        setup = prepare_finetuning(run, model, train, valid)
        if dry_run:
            return describe(setup)
        trained = execute(setup, run.folder, progress)
        return {
            "out": str(out),
            "task": trained.plan.settings()["task"],
            "columns": dict(setup.task.splits.train.columns),
            "labels": list(trained.model.config.labels),
            "best_step": trained.result.kept_step,
            **trained.figures(),
            **setup.task.held_out_scores(trained.model),
        }
