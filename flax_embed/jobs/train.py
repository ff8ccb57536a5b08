"""`train`: from a corpus to a masked language model."""

import dataclasses
from typing import Any

from flax_embed._base.storage import PathLike
from flax_embed.hub.model_card import Training
from flax_embed.runner.execution import describe, execute
from flax_embed.runner.opening import open_run
from flax_embed.runner.preparation.pretraining import prepare_pretraining
from flax_embed.runner.setup import Setup
from flax_embed.runner.tasks.masked_lm import MaskedLM
from flax_embed.text.corpus import Paths
from flax_embed.training.loop import Progress


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """What a run achieved. The losses are in nats, over the same masked tokens of held-out text."""

    out: str
    steps: int
    resumed_from: int
    epochs: float
    tokens_per_second: float
    valid_loss: float
    valid_accuracy: float
    unigram_loss: float
    parameters: int
    vocab_size: int


def train(
    corpus: Paths,
    out: PathLike,
    *,
    valid: Paths | None = None,
    config: PathLike | None = None,
    progress: Progress | None = None,
    **settings: object,
) -> TrainResult:
    """Trains a masked language model and saves it in `out`. The same call resumes the run.

    Args:
      corpus: Text files, CSV, JSON Lines or Parquet files, and folders of them. Or the documents
        in memory; see `Corpus`.
      out: The run's folder.
      valid: Held-out text. By default part of the corpus is held out.
      config: A TOML file of settings.
      progress: Is called with each logged record and the number of steps.
      **settings: The flags of `flax-embed train --help`, which override `config`. `from_model` may
        be a `Model`, which is left as it is.

    Returns:
      The run's figures, and its held-out loss beside the unigram loss.

    Raises:
      InputError: If a setting or a file is bad, or `out` holds anything but this same run.
      DivergedError: If the gradient is not finite on three steps in a row.

    Example::

        result = fe.train("corpus.txt", "run", size="mini", minutes=5)
        print(result.valid_loss, result.unigram_loss)
    """
    with open_run("train", out, config, settings) as run:
        setup = prepare_pretraining(run, corpus, valid, settings.get("from_model"))
        trained = execute(setup, run.folder, progress)
        result = TrainResult(
            out=str(out),
            epochs=trained.plan.budget.epochs,
            parameters=trained.plan.parameters,
            vocab_size=trained.model.tokenizer.size,
            **trained.figures(),
            **setup.task.final_scores(trained.model.encoder),
        )
        trained.document(_training(result, setup.task))
        return result


def _training(result: TrainResult, task: MaskedLM) -> Training:
    facts = {
        "Training tokens": f"{task.size.tokens:,}",
        "Held-out tokens": f"{task.held_out.num_tokens:,}",
    }
    scores = [
        ["", "masked-LM loss"],
        ["this model", f"{result.valid_loss:.3f}"],
        ["guessing by frequency", f"{result.unigram_loss:.3f}"],
    ]
    return Training(facts, scores)


def prepare(
    corpus: Paths, *, valid: Paths | None = None, config: PathLike | None = None, **settings: object
) -> Setup[MaskedLM]:
    """Returns the parts that `train` would run, for a loop of your own. It writes only to caches.

    Args:
      corpus: See `train`.
      valid: See `train`.
      config: See `train`.
      **settings: See `train`. Give `steps`, since only `train` turns minutes into steps.

    Returns:
      The `plan` and the `task`, with the methods `model()`, `trainer(encoder)` and `batch(step)`.

    Raises:
      InputError: If a setting or a file is bad.

    Example::

        setup = fe.prepare("corpus.txt", steps=100)
        trainer = setup.trainer(setup.model().encoder)
        for step in range(100):
            trainer.step(setup.batch(step))
    """
    with open_run("train", None, config, settings) as run:
        return prepare_pretraining(run, corpus, valid, settings.get("from_model"))


def dry_run(
    corpus: Paths, *, valid: Paths | None = None, config: PathLike | None = None, **settings: object
) -> dict[str, Any]:
    """Returns the plan that `train` would execute, without making its model.

    Args:
      corpus: See `train`.
      valid: See `train`.
      config: See `train`.
      **settings: See `train`.

    Returns:
      `settings`, `budget`, `parameters`, `table_parameters`, `mesh` and `bytes_per_device`.

    Raises:
      InputError: If a setting or a file is bad, or the step cannot fit the devices.

    Example::

        fe.dry_run("corpus.txt", size="base")["settings"]["learning_rate"]  # 0.00082
    """
    return describe(prepare(corpus, valid=valid, config=config, **settings))
