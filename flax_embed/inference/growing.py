"""Gives an encoder embeddings for a tokenizer's new words."""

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
    """Grows every array that has an entry for each token. `tokenizer` is the one without `words`.

    A new embedding is the mean of its `neighbours`' if it has any, and otherwise of its subwords'.
    Under "shift", a spaced word's also gets the whole-word shift. Unused ids are taken first.
    """
    check_choice("start", start, NewRows)
    if not words:
        return encoder
    subwords = dict(zip(words, tokenizer.encode(list(words.values())), strict=True))
    for index, names in neighbours.items():
        encoded = tokenizer.encode([in_running_text(tokenizer, name) for name in names])
        subwords[index] = [i for ids in encoded for i in ids if i != tokenizer.unk_id]
        if not subwords[index]:
            word = words[index]
            raise InputError(f"The model knows none of the neighbours of {word!r}: {names}.")
    split_words = [i for i, ids in subwords.items() if len(ids) > 1 and i not in neighbours]
    shifted = {i: subwords[i] for i in split_words if not is_unspaced(words[i])}
    splits = forced_splits(tokenizer) if shifted and start == "shift" else {}

    size = max(encoder.config.vocab_size, max(words) + 1)
    grown = {}
    for path, old in surgery.vocabulary_weights(encoder).items():
        table = old.reshape(len(old), -1)  # The head's bias is an embedding of one feature.
        larger = tables.resize(table, size, sources=subwords)
        if splits:
            shift = tables.whole_word_shift(table, splits)
            larger = tables.resize(larger, size, sources=shifted, shift=shift)
        grown[path] = larger.reshape(size, *old.shape[1:])
    return surgery.rebuilt(encoder, grown, vocab_size=size)


def with_matched_bias(
    encoder: Encoder, examples: Sequence[Example], new: slice, shares: np.ndarray
) -> Encoder:
    """Moves the head's bias until the `new` tokens get these `shares` of the masked positions.

    A new word is common in its domain, yet starts out as unlikely as a rare one. At the learning
    rates that suit pretrained weights, its bias would take thousands of steps to make that up.
    """

    def apply_fn(encoder: Encoder, batch: Batch) -> Array:
        logits = engine.logits(encoder, batch)
        others = jax.nn.logsumexp(logits.at[..., new].set(-jnp.inf), -1, keepdims=True)
        return logits[..., new] - others

    outputs = engine.run(encoder, apply_fn, examples, share=0.25)
    ratios = np.exp(np.concatenate(outputs), dtype=float)
    gains = np.ones(len(shares))
    for _ in range(_MATCHING_ROUNDS):  # Iterative scaling.
        gains = shares / (ratios / (1 + ratios @ gains)[:, None]).mean(0)
    bias = surgery.weights(encoder)["head/bias"]
    return surgery.rebuilt(encoder, {"head/bias": bias.at[new].add(np.log(gains, dtype="f4"))})
