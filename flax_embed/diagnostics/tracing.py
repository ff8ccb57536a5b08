"""Follows one text through the tokenizer and the input layer."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from flax_embed._base.files import well_formed
from flax_embed.embedding import TransformerEmbedding
from flax_embed.inference.model import Model


def trace(model: Model, text: str, pair: str | None = None) -> dict[str, Any]:
    """Returns the `cleaned` text, the `changes` that made it, and its `tokens`.

    A token has its subword, id, source `text`, and the norms of its vectors: None for a vector that
    the layer does not add, and for a token past the last position.
    """
    tokenizer = model.tokenizer
    clean = tokenizer.normalize
    texts = [well_formed(part) for part in (text, pair) if part is not None]
    encodings = tokenizer.encode_with_offsets(texts)
    ids, segments = tokenizer.wrap(*(encoding.ids for encoding in encodings))
    sources = (t[a:b] for t, e in zip(texts, encodings, strict=True) for a, b in e.offsets)
    norms = _norms(model.encoder.embed, ids, segments)
    changed = {c: clean(c) for c in dict.fromkeys("".join(texts)) if clean(c).strip() != c.strip()}
    return {
        "cleaned": [" ".join(clean(part).split()) for part in texts],
        "changes": [{"from": old, "to": new.strip()} for old, new in changed.items()],
        "tokens": [
            {
                "token": tokenizer.token(index),
                "id": index,
                "text": "" if index in (tokenizer.cls_id, tokenizer.sep_id) else next(sources),
                "unknown": index == tokenizer.unk_id,
                "segment": segment,
                **{f"{name}_norm": next(values, None) for name, values in norms.items()},
            }
            for index, segment in zip(ids, segments, strict=True)
        ],
    }


def _norms(layer: TransformerEmbedding, *inputs: list[int]) -> dict[str, Iterator[float]]:
    """Takes ids and segments, and returns the norms of each kind of vector, as far as they fit."""
    ids, segments = np.array(inputs)[:, : layer.max_length]
    parts = layer.parts(ids, segments=segments)
    present = [part for part in parts if part is not None]
    joined = sum(present) if layer.combine == "add" else np.hstack([sum(present[:-1]), present[-1]])
    output = layer(ids, segments=segments, deterministic=True)
    names = ("token", "segment", "position", "sum", "output")
    vectors = zip(names, (*parts, joined, output), strict=True)
    return {k: iter([] if x is None else np.linalg.norm(x, axis=-1).tolist()) for k, x in vectors}
