"""How should the token table, and attention, start?"""

from pathlib import Path
from typing import Any

import jax.numpy as jnp

import flax_embed as fe
from experiments import models, runner
from experiments.results import Figures

NORMAL = {"init": "normal"}
RANDOM_TABLES: runner.Variants = {
    "normal, 0.02": NORMAL,
    "normal, 0.005": NORMAL | {"init_stddev": 0.005},
    "normal, 0.05": NORMAL | {"init_stddev": 0.05},
    "Xavier": {"init": "xavier"},
    "by frequency, 1/√f": {"init": "inverse_sqrt"},
    "by frequency, relative": {"init": "frequency"},
    "pushed from the centre": NORMAL | {"push_from_centre": 0.3},
}
DEFAULTS: runner.Variants = {
    "contexts (default)": {},
    "contexts, no neighbour start": {"neighbour_init": False},
}


def question(
    lab: runner.Lab,
    corpus: Path,
    tagged: Path | None = None,
    tagged_valid: Path | None = None,
    vectors: Path | None = None,
    size: str = "tiny",
    steps: int = 600,
    length: int = 64,
    vocab_size: int = 4096,
) -> None:
    """Trains from each start.

    With --tagged, a CoNLL file, each model is then fine-tuned. --vectors is a GloVe or like file.
    """
    train = models.from_scratch(lab.work, corpus, size, steps, length, vocab_size)
    entity_f1 = models.entity_f1(lab.work, tagged, tagged_valid)

    def measure(seed: int, **settings: Any) -> Figures:
        run = train(seed=seed, **settings)
        model = fe.load(run.folder)
        cls = model.encoder.embed(jnp.array([[model.tokenizer.cls_id]]), deterministic=True)
        return {
            **run.figures(),
            **models.score(model, corpus),
            **entity_f1(run, seed),
            "cls_norm": float(jnp.linalg.norm(cls)),
        }

    variants = {**RANDOM_TABLES, **DEFAULTS}
    if vectors is not None:
        variants["word vectors, rescaled"] = {"word_vectors": vectors}
        variants["word vectors as they are"] = {"word_vectors": vectors, "rescale_vectors": False}
    lab.compare("starts", measure, variants, "loss", "f1")


if __name__ == "__main__":
    runner.main(question)
