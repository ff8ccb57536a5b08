"""Masked-LM batches, each a pure function of a seed and a step."""

import math
from collections.abc import Iterator

import numpy as np

from flax_embed._base.errors import InputError
from flax_embed.data.batch import Batch, Rows
from flax_embed.data.examples import Example, token_examples, windows
from flax_embed.data.packing import PackedText
from flax_embed.data.randomness import random_bits, shuffled_indices, uniform
from flax_embed.data.tokenized import TokenizedText
from flax_embed.text.tokenizers.tokenizer import Tokenizer

EVALUATION_RATE = 0.15
_SHIFT, _MASK, _EVALUATION = range(1, 4)  # Keep the uses of one seed apart.


def mask(
    rows: Rows,
    words: np.ndarray,
    keys: np.ndarray,
    tokenizer: Tokenizer,
    *,
    rate: float,
) -> Batch:
    """Picks `rate` of each row's ordinary tokens, and at least one, as targets and hides them.

    As in BERT, 80% of the targets show [MASK], 10% a random token and 10% themselves.

    Args:
      rows: The text.
      words: For each token, the column at which its word starts: a word is hidden whole.
      keys: One integer for each row, on which alone that row's mask depends.
      tokenizer: Says which ids are special.
      rate: The share to hide.
    """
    if not 0 < rate <= 1:
        raise InputError(f"`mask_rate={rate}` must be above 0 and at most 1.")
    keys, length = keys[:, None], rows.ids.shape[1]
    slots = math.ceil(rate * (length - 2))
    candidate = ~np.isin(rows.ids, tokenizer.special_ids)
    available = candidate.sum(1, keepdims=True)
    wanted = np.maximum(rate * available + uniform(keys, 0), 1).astype(int)  # Rounds at random.

    # A word's pieces share a score, so they sort together. A word across the cut is spared.
    scores = np.where(candidate, uniform(keys, 1, words), np.inf)
    targets = np.argsort(scores, axis=1, kind="stable")[:, : slots + 1]
    ranked = np.take_along_axis(scores, targets, axis=1)
    cut = np.take_along_axis(ranked, np.minimum(wanted, slots), axis=1)
    targets, chosen = targets[:, :slots], ranked[:, :slots] < cut

    labels = np.take_along_axis(rows.ids, targets, axis=1)
    draw, ordinary = uniform(keys, 2, targets), tokenizer.ordinary_ids
    random_ids = ordinary[random_bits(keys, 3, targets) % len(ordinary)]
    shown = np.select([draw < 0.8, draw < 0.9], [tokenizer.mask_id, random_ids], labels)
    ids = rows.ids.copy()
    np.put_along_axis(ids, targets, np.where(chosen, shown, labels), axis=1)
    return Batch(
        rows._replace(ids=ids), targets.astype(np.int32), labels, chosen.astype(np.float32)
    )


def training_batch(
    text: PackedText,
    step: int,
    share: slice = slice(None),
    *,
    batch_size: int,
    rate: float,
    seed: int = 0,
) -> Batch:
    """Returns the batch for `step`, or one process's `share` of its rows.

    Each epoch has its own order, row boundaries and masks.
    """
    serials, epochs, numbers = (
        x[share] for x in shuffled_indices(len(text), step, batch_size, seed)
    )
    shifts = (random_bits(seed, _SHIFT, epochs) % text.length).astype(np.int64)
    rows, words = text.rows(numbers, shifts)
    return mask(rows, words, random_bits(seed, _MASK, serials), text.tokenizer, rate=rate)


def evaluation_examples(
    text: TokenizedText, tokenizer: Tokenizer, max_length: int, *, truncate: bool = False
) -> Iterator[Example]:
    """Yields windows over every document, with a fixed 15% of the tokens behind [MASK].

    Which tokens are hidden depends on the text alone, and each is a target in exactly one window.
    """
    special = np.isin(np.arange(tokenizer.size), tokenizer.special_ids)
    seen = 0
    for start, end in zip(text.starts, text.ends, strict=True):
        ids = text.ids[start:end].astype(np.int32)
        ordinary = np.flatnonzero(~special[ids])
        serials = seen + np.arange(len(ordinary))
        # The very first is always hidden, so that even the shortest text has a loss.
        places = ordinary[(uniform(_EVALUATION, serials) < EVALUATION_RATE) | (serials == 0)]
        labels, ids[places] = ids[places], tokenizer.mask_id
        seen += len(ordinary)
        covering = windows(len(ids), max_length, truncate=truncate)
        yield from token_examples(tokenizer, ids, covering, places, labels)


def unigram_log_probabilities(counts: np.ndarray) -> np.ndarray:
    """Returns each token's log share of `counts`, with one added so that none is impossible."""
    return np.log((counts + 1) / (counts + 1).sum())
