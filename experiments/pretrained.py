"""What do trained tables look like, and what do the advised edits do to a trained BERT?"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import flax_embed as fe
from experiments import models, runner
from experiments.results import Figures

HEALTHY = "google-bert/bert-base-uncased,FacebookAI/roberta-base,answerdotai/ModernBERT-base"


def _sinusoids(encoder: Any, counts: np.ndarray) -> None:
    rows, width = encoder.embed.position_table.shape
    encoder.embed.position_table[...] = fe.positions.sinusoidal(jnp.arange(rows), width)


def _small_sinusoids(encoder: Any, counts: np.ndarray) -> None:
    """The same as scaling the tokens up by √width, since a norm follows."""
    _sinusoids(encoder, counts)
    encoder.embed.position_table[...] /= math.sqrt(encoder.config.features)


def _zero_segments(encoder: Any, counts: np.ndarray) -> None:
    encoder.embed.segment_table[...] *= 0


def _push(encoder: Any, counts: np.ndarray) -> None:
    table, frequent = encoder.embed.embedding, np.argsort(-counts)[: len(counts) // 10]
    table[...] = fe.tables.push_from_centre(table[...], 0.3, rows=frequent)


def _correct(encoder: Any, counts: np.ndarray) -> None:
    encoder.head.bias[...] -= 0.5 * np.log1p(counts, dtype=np.float32)


EDITS = {
    "none": lambda encoder, counts: None,
    "sinusoids for its positions": _sinusoids,
    "sinusoids, divided by √width": _small_sinusoids,
    "segments zeroed": _zero_segments,
    "frequent rows pushed from the centre": _push,
    "logits less 0.5 · log(count)": _correct,
}


def question(
    lab: runner.Lab, corpus: Path, model: str = models.BERT_TINY, healthy: str = HEALTHY
) -> None:
    """Edits --model and scores it untrained. --healthy names models, with commas between."""

    def edited(edit: Callable[[fe.Encoder, np.ndarray], None]) -> Figures:
        bert = fe.load(model)
        edit(bert.encoder, models.split(corpus, bert.tokenizer)[0].counts)
        return models.score(bert, corpus, min(bert.max_length, 128))

    def described(name: str) -> Figures:
        trained = fe.load(name)
        norms = np.linalg.norm(trained.encoder.embed.embedding[...], axis=1)
        (text,) = models.opening(corpus, 1)
        ids = jnp.array(trained.ids(text)[: trained.max_length])
        return {
            "row_norm": float(norms.mean()),
            "rows_within": float(np.mean((norms >= 0.5) & (norms <= 2))),
            "output_spread": float(trained.encoder.embed(ids, deterministic=True).std()),
        }

    lab.once("edits", edited, {row: {"edit": edit} for row, edit in EDITS.items()})
    names = healthy.split(",")
    lab.once("trained layers", described, {Path(name).name: {"name": name} for name in names})


if __name__ == "__main__":
    runner.main(question)
