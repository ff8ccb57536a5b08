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
    rows: Rows, words: np.ndarray, keys: np.ndarray, tokenizer: Tokenizer, *, rate: float
) -> Batch:
    """Masks `rate` of each sequence's ordinary tokens, and at least one.

    As in BERT, 80% of the masked positions show [MASK], 10% a random token and 10% their own.

    Args:
      rows: The sequences.
      words: For each token, the index at which its word starts: a word is masked whole.
      keys: One integer for each sequence, on which alone its mask depends.
      tokenizer: Says which ids are special.
      rate: The fraction to mask.
    """
    if not 0 < rate <= 1:
        raise InputError(f"`mask_rate={rate}` must be above 0 and at most 1.")
    keys = keys[:, None]
    slots = math.ceil(rate * (rows.ids.shape[1] - 2))
    candidate = ~np.isin(rows.ids, tokenizer.special_ids)
    available = candidate.sum(1, keepdims=True)
    wanted = np.maximum(rate * available + uniform(keys, 0), 1).astype(int)  # Rounds at random.

    # A word's subwords share a score, so they sort together. A word across the cut is spared.
    scores = np.where(candidate, uniform(keys, 1, words), np.inf)
    order = np.argsort(scores, axis=1, kind="stable")[:, : slots + 1]
    ranked = np.take_along_axis(scores, order, axis=1)
    chosen = ranked[:, :slots] < np.take_along_axis(ranked, np.minimum(wanted, slots), axis=1)
    masked = order[:, :slots].astype(np.int32)

    labels = np.take_along_axis(rows.ids, masked, axis=1)
    draw = uniform(keys, 2, masked)
    random_ids = tokenizer.ordinary_ids[random_bits(keys, 3, masked) % len(tokenizer.ordinary_ids)]
    shown = np.select([draw < 0.8, draw < 0.9], [tokenizer.mask_id, random_ids], labels)
    ids = rows.ids.copy()
    np.put_along_axis(ids, masked, np.where(chosen, shown, labels), axis=1)
    return Batch(rows._replace(ids=ids), masked, labels, chosen.astype(np.float32))


def training_batch(
    text: PackedText,
    step: int,
    share: slice = slice(None),
    *,
    batch_size: int,
    rate: float,
    seed: int = 0,
) -> Batch:
    """Returns the masked-LM batch of a step, which depends on no earlier step.

    Each epoch has its own order, sequence boundaries and masks. As in BERT, 80% of the masked
    positions show [MASK], 10% a random token and 10% their own.

    Args:
      text: The packed corpus.
      step: The step's number, from 0.
      share: Which of the batch's sequences to make, where each process makes its own.
      batch_size: The number of sequences in the whole batch.
      rate: The fraction of the tokens to mask.
      seed: Seeds the order and the masks.

    Returns:
      A `Batch` of NumPy arrays, with room for `ceil(rate * (length - 2))` masked positions in
      each sequence.

    Raises:
      InputError: If `rate` is not above 0 and at most 1.

    Example:
      >>> from flax_embed.text.tokenizers.tokenizer import BERT_SPECIAL_TOKENS, wordpiece_backend
      >>> tokenizer = Tokenizer(wordpiece_backend([*BERT_SPECIAL_TOKENS, "a", "b"]))
      >>> ids = np.array([5, 6, 5])  # Two documents: "a b" and "a".
      >>> text = TokenizedText(ids, np.array([0, 2]), np.array([2, 3]), np.bincount(ids))
      >>> batch = training_batch(PackedText(text, tokenizer, 10), 0, batch_size=4, rate=0.25)
      >>> batch.rows.ids.shape, batch.targets.shape
      ((4, 10), (4, 2))
    """
    whole_batch = shuffled_indices(len(text), step, batch_size, seed)
    serials, epochs, indices = (x[share] for x in whole_batch)
    shifts = (random_bits(seed, _SHIFT, epochs) % text.length).astype(np.int64)
    rows, words = text.rows(indices, shifts)
    return mask(rows, words, random_bits(seed, _MASK, serials), text.tokenizer, rate=rate)


def evaluation_examples(
    text: TokenizedText, tokenizer: Tokenizer, max_length: int, *, truncate: bool = False
) -> Iterator[Example]:
    """Yields windows over every document, with a fixed 15% of the tokens replaced by [MASK].

    Which tokens are masked depends on the text alone, and each is predicted in exactly one window,
    so losses compare across models and lengths.

    Args:
      text: The held-out text.
      tokenizer: Gives the special tokens' ids.
      max_length: The longest window, special tokens included.
      truncate: Takes only the first window of each document.

    Yields:
      The examples that `score_tokens` takes. A window without a masked position is left out.

    Raises:
      InputError: If `max_length` is below 3.

    Example:
      >>> from flax_embed.text.tokenizers.tokenizer import BERT_SPECIAL_TOKENS, wordpiece_backend
      >>> tokenizer = Tokenizer(wordpiece_backend([*BERT_SPECIAL_TOKENS, "a", "b"]))
      >>> ids = np.array([5, 6, 5])  # Two documents: "a b" and "a".
      >>> text = TokenizedText(ids, np.array([0, 2]), np.array([2, 3]), np.bincount(ids))
      >>> example = next(evaluation_examples(text, tokenizer, 8))
      >>> tokenizer.decode(example.ids), tokenizer.decode(example.labels)
      ('[CLS] [MASK] b [SEP]', 'a')
    """
    special = np.isin(np.arange(tokenizer.size), tokenizer.special_ids)
    seen = 0
    for start, end in zip(text.starts, text.ends, strict=True):
        ids = text.ids[start:end].astype(np.int32)
        ordinary = np.flatnonzero(~special[ids])
        serials = seen + np.arange(len(ordinary))
        # The very first is always masked, so that even the shortest text has a loss.
        masked = ordinary[(uniform(_EVALUATION, serials) < EVALUATION_RATE) | (serials == 0)]
        labels = ids[masked]
        ids[masked] = tokenizer.mask_id
        seen += len(ordinary)
        covering = windows(len(ids), max_length, truncate=truncate)
        yield from token_examples(tokenizer, ids, covering, masked, labels)


def unigram_log_probabilities(counts: np.ndarray) -> np.ndarray:
    """Returns each token's log probability by `counts`, with add-one smoothing."""
    return np.log((counts + 1) / (counts + 1).sum())
