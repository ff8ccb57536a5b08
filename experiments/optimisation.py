"""Do a slower start and a gradient limit of its own help the token table?"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import flax_embed as fe
from experiments import models, runner
from experiments.results import Figures

WARM_UP = {"embedding_warmup": 100}
CLIPPING: runner.Variants = {
    "table not clipped alone": {"embedding_clip_norm": 0},
    "nothing clipped": {"embedding_clip_norm": 0, "clip_norm": 0},
}
SCRATCH: runner.Variants = {
    "clipped, no warm-up (default)": {},
    "warm-up": WARM_UP,
    **CLIPPING,
}
TRAINED: runner.Variants = {
    "clipped, warm-up": WARM_UP,
    "no warm-up": {"embedding_warmup": 0},
    **{row: {**WARM_UP, **limits} for row, limits in CLIPPING.items()},
}


def question(
    lab: runner.Lab,
    corpus: Path,
    tagged: Path | None = None,
    tagged_valid: Path | None = None,
    general: Path | None = None,
    model: str = models.BERT_TINY,
    size: str = "tiny",
    steps: int = 600,
    length: int = 64,
    vocab_size: int = 4096,
) -> None:
    """Trains from scratch, and fine-tunes --model on --tagged, a CoNLL file.

    It also goes on training --model on the corpus: briefly on rows of its whole length, and for all
    the steps on short ones. --general is text like the model's own, to show what it forgets.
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
        run = models.finish(lab.work, fe.train, corpus, from_model=model, log_every=1, **settings)
        every = run.figures()
        figures = {key: every[key] for key in ("loss", "skipped_steps", "table_gradient")}
        if general is not None:
            figures["general_loss"] = models.score(fe.load(run.folder), general)["loss"]
        return figures | drift(run)

    lab.compare("from scratch", lambda **settings: train(**settings).figures(), SCRATCH, "loss")
    if tagged is not None:
        lab.compare("fine-tuning", partial(fine_tuned, tagged), TRAINED, "f1")
    long = partial(continued, steps=-(-steps // 4), max_length=original.max_length)
    lab.compare("continued training on long rows", long, TRAINED, "loss")
    warm_ups = {row: TRAINED[row] for row in TRAINED if row not in CLIPPING}
    lab.compare("continued training", partial(continued, steps=steps), warm_ups, "loss")


if __name__ == "__main__":
    runner.main(question)
