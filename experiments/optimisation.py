"""Do a slower start and a gradient limit of its own help the token table?"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import flax_embed as fe
from experiments import models, runner
from experiments.results import Figures

CLIPPING: runner.Variants = {
    "table not clipped alone": {"embedding_clip_norm": 0},
    "nothing clipped": {"embedding_clip_norm": 0, "clip_norm": 0},
}
SCRATCH: runner.Variants = {
    "clipped, no warm-up (default)": {},
    "warm-up": {"embedding_warmup": 100},
    **CLIPPING,
}
TRAINED: runner.Variants = {
    "clipped, warm-up (default)": {},
    "no warm-up": {"embedding_warmup": 0},
    **CLIPPING,
}


def question(
    lab: runner.Lab,
    corpus: Path,
    tagged: Path | None = None,
    tagged_valid: Path | None = None,
    model: str = models.BERT_TINY,
    size: str = "tiny",
    steps: int = 600,
    length: int = 64,
    vocab_size: int = 4096,
) -> None:
    """Trains from scratch, and fine-tunes --model on --tagged, a CoNLL file.

    It also goes on training --model on rows of its whole length, for a quarter of the steps.
    """
    train = models.from_scratch(lab.work, corpus, size, steps, length, vocab_size)
    original = fe.load(model)

    def drift(run: models.Run) -> Figures:
        before, after = (m.encoder.embed.embedding[...] for m in (original, fe.load(run.folder)))
        return {"table_drift": float(np.linalg.norm(after - before) / np.linalg.norm(before))}

    def fine_tuned(tagged: Path, **settings: Any) -> Figures:
        run = models.tagger(lab.work, model, tagged, tagged_valid, steps, **settings)
        largest = float(run.curve("embed/embedding/gradient_norm").max())
        return {"f1": run.result["f1"], "table_gradient": largest, **drift(run)}

    def continued(**settings: Any) -> Figures:
        settings |= {"steps": -(-steps // 4), "max_length": original.max_length, "log_every": 1}
        run = models.finish(lab.work, fe.train, corpus, from_model=model, **settings)
        kept = ("loss", "skipped_steps", "table_gradient")
        return {name: run.figures()[name] for name in kept} | drift(run)

    lab.compare("from scratch", lambda **settings: train(**settings).figures(), SCRATCH, "loss")
    if tagged is not None:
        lab.compare("fine-tuning", partial(fine_tuned, tagged), TRAINED, "f1")
    lab.compare("continued training on long rows", continued, TRAINED, "loss")


if __name__ == "__main__":
    runner.main(question)
