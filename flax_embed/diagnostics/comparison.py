"""How well a tokenizer fits a text, and what adapting a model to that text changed."""

import re
from typing import Any

import numpy as np

from flax_embed.data.tokenized import tokenize
from flax_embed.inference.comparing import fair_losses
from flax_embed.inference.model import Model
from flax_embed.ops.functions import unit_length_numpy
from flax_embed.text.corpus import Corpus
from flax_embed.text.tokenizers.extending import HAN
from flax_embed.text.tokenizers.tokenizer import Tokenizer

_NEIGHBOURS = 3
_WORD = re.compile(rf"[{HAN}]|[^\s{HAN}]+")


def tokenizer_fit(tokenizer: Tokenizer, corpus: Corpus) -> dict[str, Any]:
    """Returns token counts. A word is what spaces divide, or one Chinese character."""
    corpus = corpus.for_lengths()
    text = tokenize(corpus, tokenizer)
    words = sum(len(_WORD.findall(passage)) for passage, _ in corpus.passages())
    return {
        "vocab_size": tokenizer.size,
        "tokens": text.num_tokens,
        "tokens_per_word": text.num_tokens / words,
        "unknown_rate": text.unknown_rate(tokenizer),
        "documents": " or ".join(text.units),
        "document_lengths": text.length_percentiles(),
    }


def before_and_after(
    original: Model, adapted: Model, held_out: Corpus, length: int, *, quick: bool
) -> dict[str, Any]:
    """Returns each model's `tokenizer_fit` and fair loss, and the new tokens' neighbours.

    The losses are of passages from all over the text: if `quick`, fewer for a large model.
    """
    before, after = (tokenizer_fit(model.tokenizer, held_out) for model in (original, adapted))
    cost = original.config.num_layers * original.config.features**2
    tokens = min(65_536, 4e10 / cost) if quick else 65_536
    stride = max(round(before["tokens"] / tokens), 1)
    passages = [passage for passage, _ in held_out.passages()][::stride]
    losses = fair_losses([original, adapted], passages, length)
    neighbours = _nearest_old_tokens(adapted, original.tokenizer)
    return {
        "new_tokens": len(neighbours),
        "before": before | {"fair_loss": float(losses[0].sum())},
        "after": after | {"fair_loss": float(losses[1].sum())},
        "margin": float(2 * np.std(losses[1] - losses[0]) * losses.shape[1] ** 0.5),
        "neighbours": neighbours,
    }


def _nearest_old_tokens(model: Model, before: Tokenizer) -> list[dict[str, Any]]:
    """A new token's own subwords are left out: it starts from them, so they say nothing."""
    tokenizer, table = model.tokenizer, np.array(model.encoder.embed.embedding[...])
    old = tokenizer.ordinary_ids[tokenizer.ordinary_ids < before.size]
    table -= table[old].mean(0)  # All share a direction, which says nothing about any of them.
    unit_length_numpy(table, out=table)
    candidates, listing = table[old].T, []
    for start in range(before.size, tokenizer.size, 256):
        block = table[start : min(start + 256, tokenizer.size)] @ candidates
        for index, cosines in enumerate(block, start):
            word = tokenizer.decode([index])
            cosines[np.isin(old, before.encode([word])[0])] = -1
            best = np.argpartition(-cosines, _NEIGHBOURS)[:_NEIGHBOURS]
            nearest = [tokenizer.decode([i]).strip() for i in old[best[np.argsort(-cosines[best])]]]
            listing.append({"id": index, "token": word.strip(), "nearest": nearest})
    return listing
