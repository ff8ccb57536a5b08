"""Checks of a whole model: its weights, its size, and what it predicts."""

import itertools
from collections.abc import Iterator

import numpy as np

from flax_embed._base.streams import chunked
from flax_embed.data.masking import evaluation_examples
from flax_embed.data.tokenized import TokenizedText
from flax_embed.diagnostics.findings import Finding, counted, some_of
from flax_embed.encoder import surgery
from flax_embed.inference.model import Model
from flax_embed.inference.scoring import score_tokens

_TABLE = "embed/embedding"
_SCORED_TOKENS, _SCORED_LENGTH, _LEAST_TARGETS = 3000, 128, 50


def check_weights(model: Model) -> Iterator[Finding]:
    """Looks for numbers that are not finite outside the token table, and adds up the sizes."""
    weights, config = surgery.weights(model.encoder), model.config
    if bad := [p for p, w in weights.items() if p != _TABLE and not np.isfinite(w).all()]:
        yield Finding(
            "non_finite",
            "error",
            f"NaN or infinity in {counted(len(bad), 'weight')}: {some_of(bad)}.",
            "Go back to an earlier checkpoint, and train with a lower rate or without float16.",
        )
    total, table = sum(weight.size for weight in weights.values()), weights[_TABLE].size
    yield Finding(
        "size",
        "info",
        f"{total:,} parameters, {table / total:.0%} of them in the token table of "
        f"{config.vocab_size:,} × {weights[_TABLE].shape[1]}. In float32 the weights take "
        f"{4 * total / 1e6:,.1f} MB, with gradients and Adam's state {16 * total / 1e6:,.1f} MB. "
        f"The layer's output for 16 × 128 tokens takes {4 * 2048 * config.features / 1e6:.1f} MB.",
        "`train --dry-run` gives the memory of a whole step.",
    )


def check_predictions(model: Model, text: TokenizedText) -> Iterator[Finding]:
    """Sets a masked LM's loss on a sample of a text beside that of guessing by frequency."""
    examples = evaluation_examples(text, model.tokenizer, min(model.max_length, _SCORED_LENGTH))
    spread = itertools.islice(examples, 0, None, min(text.num_tokens // _SCORED_TOKENS + 1, 50))
    sample = next(chunked(spread, lambda example: len(example.ids), _SCORED_TOKENS), [])
    if sum(len(example.labels) for example in sample) < _LEAST_TARGETS:
        return
    scores = score_tokens(model.for_task("masked_lm"), sample)
    loss, unigram = scores.summary()["loss"], scores.unigram_loss(text.counts)
    bands = ", ".join(
        f"{band['accuracy']:.0%} at ranks {ranks}"
        for ranks, band in scores.bands(text.counts).items()
    )
    learned = loss < unigram - 0.2
    yield Finding(
        "predictions",
        "info" if learned else "warning",
        f"The loss on a sample of the corpus is {loss:.2f}, where guessing by frequency alone "
        f"gives {unigram:.2f}. Accuracy by frequency: {bands}.",
        "Nothing to do."
        if learned
        else "The model gains nothing from context here. Train it on such text, or for longer.",
    )
