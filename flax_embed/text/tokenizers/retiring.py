"""Takes tokens out of use, so that text is read in their subwords. No id changes its meaning."""

import json
from collections.abc import Collection

import tokenizers

from flax_embed.text.tokenizers.tokenizer import Tokenizer

_UNMATCHABLE = "\ufdd0"  # Unicode sets it aside never to occur in text.


def without_tokens(tokenizer: Tokenizer, ids: Collection[int]) -> Tokenizer:
    """Returns a tokenizer of the same size that no longer gives these ids."""
    if not ids:
        return tokenizer
    description = json.loads(tokenizer.backend.to_str())
    model, spellings = description["model"], {tokenizer.token(index) for index in ids}

    def renamed(token: str) -> str:
        return _UNMATCHABLE + token if token in spellings else token

    if tokenizer.kind == "unigram":
        model["vocab"] = [[renamed(piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {renamed(piece): index for piece, index in model["vocab"].items()}
    if tokenizer.kind == "bpe":
        model["merges"] = [
            pair for pair in model["merges"] if spellings.isdisjoint([*pair, "".join(pair)])
        ]
    for token in description["added_tokens"]:
        if token["id"] in ids:  # A normaliser might strip the mark.
            token |= {"content": _UNMATCHABLE + token["content"], "normalized": False}
    return tokenizer.with_backend(tokenizers.Tokenizer.from_str(json.dumps(description)))
