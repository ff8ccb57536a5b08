"""Gives an encoder rows for a tokenizer's new words."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from flax_embed import tables
from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.options import NewRows
from flax_embed.data.batch import Batch
from flax_embed.data.examples import Example
from flax_embed.encoder import surgery
from flax_embed.encoder.encoder import Encoder
from flax_embed.inference import engine
from flax_embed.text.tokenizers.extending import forced_splits, in_running_text, is_unspaced
from flax_embed.text.tokenizers.tokenizer import Tokenizer

_MATCHING_ROUNDS = 10


def with_new_embeddings(
    encoder: Encoder,
    tokenizer: Tokenizer,
    words: Mapping[int, str],
    neighbours: Mapping[int, Sequence[str]],
    start: NewRows,
) -> Encoder:
    """Grows every array that has a row for each token. `tokenizer` is the one without `words`.

    A new row is the mean of its `neighbours`' rows if it has any, and otherwise of its pieces'.
    Under "shift", pieces of a spaced word also get the whole-word shift. Spare rows are used first.
    """
    check_choice("start", start, NewRows)
    if not words:
        return encoder
    pieces = dict(zip(words, tokenizer.encode(list(words.values())), strict=True))
    for index, names in neighbours.items():
        encoded = tokenizer.encode([in_running_text(tokenizer, name) for name in names])
        pieces[index] = [i for ids in encoded for i in ids if i != tokenizer.unk_id]
        if not pieces[index]:
            raise InputError(
                f"The model knows none of the neighbours of {words[index]!r}: {names}."
            )
    shifted = {
        index: ids
        for index, ids in pieces.items()
        if start == "shift"
        and len(ids) > 1
        and index not in neighbours
        and not is_unspaced(words[index])
    }
    splits = forced_splits(tokenizer) if shifted else {}

    rows, grown = max(encoder.config.vocab_size, max(words) + 1), {}
    for path, old in surgery.vocabulary_weights(encoder).items():
        table = old.reshape(len(old), -1)  # The head's bias is a table of one column.
        larger = tables.resize(table, rows, sources=pieces)
        if splits:
            larger = tables.resize(
                larger, rows, sources=shifted, shift=tables.whole_word_shift(table, splits)
            )
        grown[path] = larger.reshape(rows, *old.shape[1:])
    return surgery.rebuilt(encoder, grown, vocab_size=rows)


def with_matched_bias(
    encoder: Encoder, examples: Sequence[Example], new: slice, shares: np.ndarray
) -> Encoder:
    """Moves the head's bias until, over the examples' targets, the `new` tokens get these `shares`.

    A new word is common in its domain, yet starts out as unlikely as a rare one. At the rates that
    suit trained weights, its bias would take thousands of steps to make that up.
    """

    def reading(encoder: Encoder, batch: Batch) -> Array:
        logits = engine.logits(encoder, batch)
        others = jax.nn.logsumexp(logits.at[..., new].set(-jnp.inf), -1, keepdims=True)
        return logits[..., new] - others

    odds = np.exp(np.concatenate(engine.run(encoder, reading, examples, share=0.25)), dtype=float)
    gains = np.ones(len(shares))
    for _ in range(_MATCHING_ROUNDS):  # Iterative scaling.
        gains = shares / (odds / (1 + odds @ gains)[:, None]).mean(0)
    bias = surgery.weights(encoder)["head/bias"]
    return surgery.rebuilt(encoder, {"head/bias": bias.at[new].add(np.log(gains, dtype="f4"))})
