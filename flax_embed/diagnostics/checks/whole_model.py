"""Checks of a whole model: its weights, its size, and what it predicts."""

import itertools
from collections.abc import Iterator

import numpy as np

from flax_embed._base.streams import chunked
from flax_embed.data.masking import evaluation_examples
from flax_embed.data.tokenized import TokenizedText
from flax_embed.diagnostics.checks.embedding_table import NON_FINITE_FIX
from flax_embed.diagnostics.findings import Finding, counted, some_of
from flax_embed.encoder import surgery
from flax_embed.inference.model import Model
from flax_embed.inference.scoring import score_tokens

_TABLE = "embed/embedding"
_SCORED_TOKENS = 3000
_SCORED_LENGTH = 128
_LEAST_MASKED = 50


def check_weights(model: Model) -> Iterator[Finding]:
    """Looks for NaN and infinity outside the token embeddings, and adds up the sizes."""
    weights = surgery.weights(model.encoder)
    if bad := [p for p, w in weights.items() if p != _TABLE and not np.isfinite(w).all()]:
        message = f"NaN or infinity in {counted(len(bad), 'weight')}: {some_of(bad)}."
        yield Finding("non_finite", "error", message, NON_FINITE_FIX)
    total = sum(weight.size for weight in weights.values())
    table = weights[_TABLE]
    message = (
        f"{total:,} parameters, {table.size / total:.0%} of them in the embedding table of "
        f"{len(table):,} × {table.shape[1]}. In float32 the weights take {4 * total / 1e6:,.1f} "
        f"MB, with gradients and Adam's state {16 * total / 1e6:,.1f} MB. The layer's output for "
        f"16 × 128 tokens takes {4 * 2048 * model.config.features / 1e6:.1f} MB."
    )
    yield Finding("size", "info", message, "`train --dry-run` gives the memory of a whole step.")


def check_predictions(model: Model, text: TokenizedText) -> Iterator[Finding]:
    """Sets a masked LM's loss on a sample of a text beside that of guessing by frequency."""
    examples = evaluation_examples(text, model.tokenizer, min(model.max_length, _SCORED_LENGTH))
    spaced = itertools.islice(examples, 0, None, min(text.num_tokens // _SCORED_TOKENS + 1, 50))
    sample = next(chunked(spaced, lambda example: len(example.ids), _SCORED_TOKENS), [])
    if sum(len(example.labels) for example in sample) < _LEAST_MASKED:
        return
    scores = score_tokens(model.masked_lm_encoder(), sample)
    loss = scores.summary()["loss"]
    unigram = scores.unigram_loss(text.counts)
    bands = [f"{b['accuracy']:.0%} at ranks {r}" for r, b in scores.bands(text.counts).items()]
    message = (
        f"The loss on a sample of the corpus is {loss:.2f}, where guessing by frequency alone "
        f"gives {unigram:.2f}. Accuracy by frequency: {', '.join(bands)}."
    )
    if loss < unigram - 0.2:
        yield Finding("predictions", "info", message)
    else:
        fix = "The model gains nothing from context here. Train it on such text, or for longer."
        yield Finding("predictions", "warning", message, fix)
