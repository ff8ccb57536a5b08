"""`finetune`: from a pretrained encoder and labelled data to a classifier, regressor or tagger."""

import logging
from typing import Any

from flax_embed._base.errors import IN_RESULT
from flax_embed._base.storage import PathLike
from flax_embed.diagnostics import scorecard
from flax_embed.diagnostics.report.details import Details
from flax_embed.hub.model_card import Training
from flax_embed.inference.model import Model
from flax_embed.runner.execution import describe, execute
from flax_embed.runner.opening import open_run
from flax_embed.runner.preparation.finetuning import prepare_finetuning
from flax_embed.text.in_memory import Data
from flax_embed.training.loop import Progress
from flax_embed.training.metrics import read_metrics

logger = logging.getLogger(__name__)


def finetune(
    model: Model | PathLike,
    train: Data,
    out: PathLike,
    *,
    valid: Data | None = None,
    config: PathLike | None = None,
    progress: Progress | None = None,
    dry_run: bool = False,
    **settings: object,
) -> dict[str, Any]:
    """Fine-tunes a model and saves the step that scores best. The same call resumes a run.

    Args:
      model: A folder, a Hugging Face name, or a `Model`, which is left as it is.
      train: A CSV, TSV, JSON Lines or Parquet file of texts or pairs with labels, or a CoNLL file.
        Or the same in memory: a list of `(text, label)` or of dictionaries, a dictionary of
        columns, a data frame or a Hugging Face data set.
      out: The run's folder.
      valid: The same kind of data. By default a tenth of `train` is held out.
      config: A TOML file of settings.
      progress: Is called with each logged record and the number of steps.
      dry_run: Returns the plan, as `fe.dry_run` does, and leaves `out` alone.
      **settings: The flags of `flax-embed finetune --help`, which override `config`.

    Returns:
      The `task`, its `columns` and `labels`, the run's figures, and the scores that `predict` gets
      on the held-out examples: overall, `per_class`, and beside a `baseline`. `still_improving`
      says that more epochs should help.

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
        task, epochs = setup.task, trained.plan.budget.epochs
        found = task.held_out(trained.model)
        sizes = {"train": len(task.splits.train), "held_out": len(task.splits.held_out)}
        result = {
            "out": str(out),
            "task": trained.plan.settings()["task"],
            "columns": dict(task.splits.train.columns),
            "labels": list(trained.model.config.labels),
            "examples": sizes,
            "epochs": epochs,
            "best_step": trained.result.kept_step,
            "still_improving": scorecard.still_improving(
                read_metrics(trained.folder), task.main_score
            ),
            **trained.figures(),
            **task.scores(trained.model, task.splits.held_out, found),
        }
        if result["still_improving"]:
            logger.warning(scorecard.still_improving_note(epochs), extra=IN_RESULT)
        facts = {
            "Training examples": f"{sizes['train']:,}",
            "Held-out examples": f"{sizes['held_out']:,}, which also chose the step to keep",
        }
        training = Training(facts, scorecard.score_table(result), scorecard.notes(result))
        trained.document(training, Details.of(found, result))
        return result
