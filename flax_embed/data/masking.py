"""Masked-LM batches, each a pure function of a seed and a step."""

import math
from collections.abc import Iterator

import numpy as np

from flax_embed.data.batch import Batch, Rows
from flax_embed.data.packing import PackedText
from flax_embed.data.randomness import permute, random_bits, uniform
from flax_embed.errors import InputError
from flax_embed.text.tokenizer import Tokenizer

EVALUATION_RATE = 0.15
_ORDER, _SHIFT, _MASK, _EVALUATION = range(4)  # Keep the uses of one seed apart.


def mask(
    rows: Rows,
    words: np.ndarray | None,
    keys: np.ndarray,
    tokenizer: Tokenizer,
    *,
    rate: float,
    disguise: bool = True,
) -> Batch:
    """Picks `rate` of each row's ordinary tokens, and at least one, as targets and hides them.

    Args:
      rows: The text.
      words: For each token, the column at which its word starts: a word is hidden whole. None
        treats each token by itself.
      keys: One integer for each row, on which alone that row's mask depends.
      tokenizer: Says which ids are special.
      rate: The share to hide.
      disguise: BERT's rule: 80% of the targets show [MASK], 10% a random token and 10%
        themselves. If false, all show [MASK].
    """
    if not 0 < rate <= 1:
        raise InputError(f"`mask_rate={rate}` must be above 0 and at most 1.")
    keys, length = keys[:, None], rows.ids.shape[1]
    words = np.broadcast_to(np.arange(length), rows.ids.shape) if words is None else words
    slots = math.ceil(rate * (length - 2))
    candidate = ~np.isin(rows.ids, tokenizer.special_ids)
    available = candidate.sum(1, keepdims=True)
    wanted = np.maximum(rate * available + uniform(keys, 0), 1).astype(int)  # Rounds at random.

    # A word's pieces share a score, so they sort together; the word that straddles the cut is spared.
    scores = np.where(candidate, uniform(keys, 1, words), np.inf)
    targets = np.argsort(scores, axis=1, kind="stable")[:, : slots + 1]
    ranked = np.take_along_axis(scores, targets, axis=1)
    cut = np.take_along_axis(ranked, np.minimum(wanted, slots), axis=1)
    targets, chosen = targets[:, :slots], ranked[:, :slots] < cut

    labels = np.take_along_axis(rows.ids, targets, axis=1)
    shown = np.full_like(labels, tokenizer.mask_id)
    if disguise:
        draw, ordinary = uniform(keys, 2, targets), tokenizer.ordinary_ids
        random_ids = ordinary[random_bits(keys, 3, targets) % len(ordinary)]
        shown = np.select([draw < 0.8, draw < 0.9], [shown, random_ids], labels)
    ids = rows.ids.copy()
    np.put_along_axis(ids, targets, np.where(chosen, shown, labels), axis=1)
    return Batch(rows._replace(ids=ids), targets.astype(np.int32), labels, chosen.astype(np.float32))


def training_batch(
    text: PackedText, step: int, *, batch_size: int, rate: float, seed: int = 0
) -> Batch:
    """Returns the batch for `step`. Each epoch has its own order, row boundaries and masks."""
    serials = step * batch_size + np.arange(batch_size)
    epochs, places = np.divmod(serials, len(text))
    numbers = permute(places, len(text), seed, _ORDER, epochs)
    shifts = (random_bits(seed, _SHIFT, epochs) % text.length).astype(np.int64)
    rows, words = text.rows(numbers, shifts)
    return mask(rows, words, random_bits(seed, _MASK, serials), text.tokenizer, rate=rate)


def evaluation_batches(
    text: PackedText, batch_size: int, *, most_rows: int | None = None
) -> Iterator[Batch]:
    """Yields every row once, or `most_rows` spread over the text, with a fixed 15% behind [MASK]."""
    numbers = np.arange(0, len(text), math.ceil(len(text) / (most_rows or len(text))))
    padded = np.pad(numbers, (0, -len(numbers) % batch_size), constant_values=len(text))
    for group in padded.reshape(-1, batch_size):
        rows, keys = text.rows(group)[0], random_bits(_EVALUATION, group)
        yield mask(rows, None, keys, text.tokenizer, rate=EVALUATION_RATE, disguise=False)


def unigram_log_probabilities(counts: np.ndarray) -> np.ndarray:
    """Returns each token's log share of `counts`, with one added so that none is impossible."""
    return np.log((counts + 1) / (counts + 1).sum())
