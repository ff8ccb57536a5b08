"""How should a pretrained model read texts of twice its length?"""

from functools import partial
from pathlib import Path
from typing import Any

import flax_embed as fe
from experiments import models, runner
from experiments.results import Figures

STRETCHED: runner.Variants = {
    "interpolated": {"extend": "interpolate"},
    "tiled": {"extend": "tile"},
    "hierarchical": {"extend": "hierarchical"},
}
WAYS: runner.Variants = {"windows (default)": {}, "truncated": {"long": "truncate"}, **STRETCHED}


def question(
    lab: runner.Lab, labelled: Path, valid: Path, model: str = models.BERT_TINY, steps: int = 320
) -> None:
    """Trains a classifier on --labelled at the model's own length, and scores it on --valid.

    Each way of reading is scored as it is, and after an eighth as many steps more. So is the
    masked-LM loss.
    """
    length, little = fe.load(model).max_length, -(-steps // 8)

    def stretched(source: Any, extend: Any) -> fe.Model:
        return fe.load(source, max_length=extend and 2 * length, extend=extend)

    def shape(extend: Any) -> dict[str, Any]:
        """Every step has the same room for tokens."""
        rows = {"max_length": 2 * length, "extend": extend, "batch_size": 4}
        return rows if extend else {"max_length": length, "batch_size": 8}

    def classifier(source: str, **settings: Any) -> Path:
        return models.finish(lab.work, fe.finetune, source, labelled, dropout=0, **settings).folder

    def accuracy(seed: int, trained: bool, extend: Any = None, long: Any = "windows") -> Figures:
        folder = classifier(model, steps=steps, learning_rate=6e-4, seed=seed, **shape(None))
        if trained:
            # The first classifier's rate would knock it about more than these few steps can mend.
            more = {"steps": little, "learning_rate": 1e-4, "long": long, **shape(extend)}
            folder, extend = classifier(str(folder), seed=seed, **more), None
        return {"accuracy": fe.evaluate(stretched(folder, extend), valid, long=long)["accuracy"]}

    def untrained_loss(extend: Any = None) -> Figures:
        return {"loss": models.score(stretched(model, extend), valid)["loss"]}

    def trained_loss(seed: int, extend: Any = None, steps: int = little) -> Figures:
        settings = {"from_model": model, "seed": seed, "dropout": 0, **shape(extend)}
        run = models.finish(lab.work, fe.train, valid, steps=steps, **settings)
        return {"loss": run.result["valid_loss"]}

    for table, trained in {"classifier, as it is": False, "classifier, trained on": True}.items():
        variants = {row: {"trained": trained, **way} for row, way in WAYS.items()}
        lab.compare(table, accuracy, variants, "accuracy")
    whole = {"windows (default)": {}, **STRETCHED}
    lab.once("masked LM, as it is", untrained_loss, whole)
    lab.compare("masked LM, trained on", trained_loss, whole, "loss")
    lab.once("masked LM, trained for all the steps", partial(trained_loss, 0, steps=steps), whole)


if __name__ == "__main__":
    runner.main(question)
