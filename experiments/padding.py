"""Does it matter that padding stays out of the loss, and that its row stays at zero?

`fe.train` fills its rows, so this has a loop of its own, on rows that are cut short at random.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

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
    """Pads up to half of each row. Where padding is `counted`, it is a target like any token."""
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
    """Trains on rows of which a quarter is padding, and scores real tokens only."""
    tokenizer = fe.corpus_tokenizer(fe.Corpus(corpus), vocab_size)
    text, _ = models.split(corpus, tokenizer)
    packed, table_init = fe.PackedText(text, tokenizer, length), fe.from_contexts(text.sample())
    sizes: dict[str, Any] = {"size": size, "vocab_size": tokenizer.size, "max_length": length}
    config = fe.EncoderConfig.preset(padding_id=tokenizer.pad_id, **sizes)
    schedule = fe.optim.warmup_stable_decay(2e-3 * (128 / config.features) ** 0.5, steps)
    optimizer = fe.optim.embedding_groups(schedule, optimizer="muon", embedding_rate=0.75)

    def measure(seed: int, trained: bool = False, counted: bool = False) -> Figures:
        encoder = fe.Encoder(config, embedding_init=table_init, rngs=nnx.Rngs(seed))
        fe.start_at_unigram(encoder, text.counts)
        fe.start_at_neighbours(encoder)
        rng = np.random.default_rng(seed)
        if trained:
            layer, row = encoder.embed, rng.spawn(1)[0].normal(0, 0.05, config.features)
            layer.embedding[...] = layer.embedding[...].at[tokenizer.pad_id].set(row)
            layer.padding_id = None
        trainer = fe.Trainer(encoder, optimizer, partial(fe.task_loss, negatives=1024), seed=seed)
        for step in range(steps):
            batch = fe.training_batch(
                packed, step, batch_size=max(2048 // length, 1), rate=0.3, seed=seed
            )
            trainer.step(_padded(batch, tokenizer.pad_id, rng, counted=counted))
        return {"loss": models.score(fe.Model(trainer.whole_model(), tokenizer), corpus)["loss"]}

    lab.compare("padding", measure, VARIANTS, "loss")


if __name__ == "__main__":
    runner.main(question)
