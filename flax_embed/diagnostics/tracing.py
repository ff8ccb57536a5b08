"""Follows one text through the tokenizer and the input layer."""

from typing import Any

import numpy as np

from flax_embed._base.files import well_formed
from flax_embed.inference.model import Model


def trace(model: Model, text: str, pair: str | None = None) -> dict[str, Any]:
    """Returns the `cleaned` text, the `changes` that made it, and its `tokens`.

    A token has its piece, id, source `text`, and the lengths of its vectors: None for a vector that
    the layer does not add, and for a token past the last position.
    """
    tokenizer, layer = model.tokenizer, model.encoder.embed
    texts = [well_formed(part) for part in (text, pair) if part is not None]
    normalizer = tokenizer.backend.normalizer
    clean = str if normalizer is None else normalizer.normalize_str
    encodings = tokenizer.encode_with_offsets(texts)
    ids, segments = tokenizer.wrap(*(encoding.ids for encoding in encodings))
    sources = iter(
        part[start:end]
        for part, encoding in zip(texts, encodings, strict=True)
        for start, end in encoding.offsets
    )

    fitting = slice(layer.max_length)
    inputs = np.array(ids[fitting]), np.array(segments[fitting])
    parts = layer.parts(inputs[0], segments=inputs[1])
    present = [part for part in parts if part is not None]
    joined = sum(present) if layer.combine == "add" else np.hstack([sum(present[:-1]), present[-1]])
    output = layer(inputs[0], segments=inputs[1], deterministic=True)
    names = ("token", "segment", "position", "sum", "output")
    norms: dict[str, list[float]] = {
        f"{name}_norm": [] if x is None else np.linalg.norm(x, axis=-1).tolist()
        for name, x in zip(names, (*parts, joined, output), strict=True)
    }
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
                **{
                    k: values[place] if place < len(values) else None for k, values in norms.items()
                },
            }
            for place, (index, segment) in enumerate(zip(ids, segments, strict=True))
        ],
    }
