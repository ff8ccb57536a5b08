"""Does it matter that padding stays out of the loss, and that its row stays at zero?

`fe.train` fills its sequences, so this has a loop of its own, which cuts them short at random.
"""

from pathlib import Path
from typing import Any

import numpy as np

import flax_embed as fe
from experiments import models, runner
from experiments.results import Figures

VARIANTS: runner.Variants = {
    "out of the loss, row zero (default)": {},
    "row random and trained": {"trained": True},
    "counted in the loss": {"counted": True},
    "counted, and the row trained": {"counted": True, "trained": True},
}


def _padded(batch: fe.Batch, pad_id: int, rng: np.random.Generator, *, counted: bool) -> fe.Batch:
    """Pads up to half of each sequence. Padding that is `counted` is a target like any token."""
    rows, length = batch.rows.ids.shape
    ends = rng.integers(length // 2, length, (rows, 1), endpoint=True)
    real, real_target = np.arange(length) < ends, batch.targets < ends
    shown = batch.rows._replace(
        ids=np.where(real, batch.rows.ids, pad_id), documents=batch.rows.documents * real
    )
    labels = np.where(real_target, batch.labels, pad_id)
    return fe.Batch(shown, batch.targets, labels, batch.weights * (real_target | counted))


def question(
    lab: runner.Lab,
    corpus: Path,
    size: str = "tiny",
    steps: int = 600,
    length: int = 64,
    vocab_size: int = 4096,
) -> None:
    """Trains on sequences of which a quarter is padding, and scores real tokens only."""
    settings: dict[str, Any] = {"size": size, "max_length": length, "vocab_size": vocab_size}

    def measure(seed: int, trained: bool = False, counted: bool = False) -> Figures:
        setup = fe.prepare(corpus, steps=steps, seed=seed, muon_head=False, **settings)
        model, rng = setup.model(), np.random.default_rng(seed)
        pad_id, layer = model.tokenizer.pad_id, model.encoder.embed
        if trained:
            embedding = rng.spawn(1)[0].normal(0, 0.05, model.config.features)
            layer.embedding[...] = layer.embedding[...].at[pad_id].set(embedding)
            layer.padding_id = None
        trainer = setup.trainer(model.encoder)
        for step, rate in enumerate(setup.plan.loop().rates()):
            trainer.step(_padded(setup.batch(step), pad_id, rng, counted=counted), rate)
        model.encoder = trainer.whole_model()
        return {"loss": models.score(model, corpus)["loss"]}

    lab.compare("padding", measure, VARIANTS, "loss")


if __name__ == "__main__":
    runner.main(question)
