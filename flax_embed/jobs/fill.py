"""`fill`: the likeliest tokens for each [MASK] in a text."""

from pathlib import Path
from typing import Any

from flax_embed.data.tokenized import tokenize
from flax_embed.inference.model import Model
from flax_embed.text.corpus import Corpus


def fill(
    model: Model, text: str, *, counts: Path | None = None, encoding: str = "utf-8", **options: Any
) -> list[list[dict[str, Any]]]:
    """Returns `model.fill`, corrected for the tokens' frequencies in the corpus `counts`."""
    if counts is not None:
        options["counts"] = tokenize(Corpus(counts, encoding=encoding), model.tokenizer).counts
    return model.fill(text, **options)
