"""`vectors`: a model's token embeddings, as a file of word vectors."""

from pathlib import Path
from typing import Any

import numpy as np

from flax_embed.inference.model import Model
from flax_embed.text.word_vectors import write_word_vectors


def save_vectors(model: Model, out: Path) -> dict[str, Any]:
    """Writes the embedding of each token of the vocabulary."""
    tokenizer = model.tokenizer
    table = np.asarray(model.encoder.embed.embedding[...])[: tokenizer.size]
    files = write_word_vectors(out, [tokenizer.token(i) for i in range(tokenizer.size)], table)
    return {"files": list(map(str, files)), "rows": len(table), "features": table.shape[1]}
