"""`adapt`: new words, longer texts and more training for a domain, with a before and an after."""

import logging
from typing import Any

from flax_embed._base.errors import InputError
from flax_embed._base.storage import PathLike
from flax_embed.diagnostics.comparison import before_and_after
from flax_embed.hub.model_card import Training
from flax_embed.hub.model_folder import write_card
from flax_embed.inference.model import Model
from flax_embed.runner.execution import describe, execute
from flax_embed.runner.opening import open_run
from flax_embed.runner.preparation.adaptation import Adaptation
from flax_embed.text.corpus import Paths
from flax_embed.training import hosts
from flax_embed.training.loop import Progress

logger = logging.getLogger(__name__)


def adapt(
    model: Model | PathLike,
    corpus: Paths,
    out: PathLike,
    *,
    valid: Paths | None = None,
    config: PathLike | None = None,
    progress: Progress | None = None,
    dry_run: bool = False,
    **settings: object,
) -> dict[str, Any]:
    """Adapts a masked language model to a corpus and saves it in `out`. The same call resumes.

    Args:
      model: A folder, a Hugging Face name, or a `Model`, which is left as it is.
      corpus: See `train`.
      out: The run's folder.
      valid: See `train`.
      config: A TOML file of settings.
      progress: Is called with each logged record and the number of steps.
      dry_run: Returns the plan, as `fe.dry_run` does, and leaves `out` alone.
      **settings: The flags of `flax-embed adapt --help`, which override `config`.

    Returns:
      The number of `new_tokens`, their `neighbours`, and the held-out text's `tokens_per_word`,
      `unknown_rate` and `fair_loss`, both `before` and `after`. `margin` is two standard errors
      of the change in `fair_loss`.

    Raises:
      InputError: If a setting or a file is bad, the model has no masked-LM head, or `out` holds
        anything but this same run.
      DivergedError: If the gradient is not finite on three steps in a row.

    Example::

        result = fe.adapt("google-bert/bert-base-uncased", "notes.txt", "adapted", minutes=5)
        print(result["before"]["fair_loss"], result["after"]["fair_loss"])
    """
    with open_run("adapt", None if dry_run else out, config, settings) as run:
        untrained = run.asked.get("steps", 1) == 0
        if dry_run and untrained:
            raise InputError("`steps=0` trains nothing, so there is no plan for `dry_run` to show.")
        adaptation = Adaptation(run, model, corpus, valid)
        if dry_run:
            return describe(adaptation.set_up())
        trained = None
        if untrained:
            adaptation.publish_untrained()
        else:
            trained = execute(adaptation.set_up(), run.folder, progress)
        logger.info("Comparing the two models on held-out text")
        models = adaptation.original, adaptation.model
        compared = before_and_after(
            *models, adaptation.held_out, adaptation.length, quick=untrained
        )
        training = _training(compared, adaptation.training_tokens)
        if trained is None:
            stored = adaptation.model.stored()
            hosts.on_leader(lambda: write_card(run.folder.path, stored, training))
            return {
                "out": str(out),
                "steps": 0,
                "resumed_from": 0,
                "tokens_per_second": 0,
                **compared,
            }
        trained.document(training)
        return {"out": str(out), **trained.figures(), **compared}


def _training(compared: dict[str, Any], tokens: int) -> Training:
    facts = {
        "New tokens": f"{compared['new_tokens']:,}",
        "Training tokens": f"{tokens:,}",
        "Held-out tokens": f"{compared['after']['tokens']:,}",
    }
    rows = [
        [name, f"{side['fair_loss']:.3f}", f"{side['tokens_per_word']:.2f}"]
        for name, side in (("this model", compared["after"]), ("its base", compared["before"]))
    ]
    return Training(facts, [["", "fair loss a character", "tokens a word"], *rows])
