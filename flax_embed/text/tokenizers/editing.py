"""Edits to a `tokenizers.Tokenizer` for which that library has no method."""

import json
from collections.abc import Collection
from typing import Any

import tokenizers
from tokenizers import normalizers

Description = dict[str, Any]
"""The contents of tokenizer.json."""


def describe(backend: tokenizers.Tokenizer) -> Description:
    """Returns a tokenizer's description, to edit and then `rebuild`."""
    return json.loads(backend.to_str())


def rebuild(description: Description) -> tokenizers.Tokenizer:
    """Returns the tokenizer that a description stands for."""
    return tokenizers.Tokenizer.from_str(json.dumps(description))


def normalize_first(backend: Any, *steps: normalizers.Normalizer) -> None:
    """Puts `steps` before a tokenizer's own normaliser."""
    own = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([*steps, *own])


def hide_tokens(description: Description, ids: Collection[int], mark: str = " ") -> Description:
    """Puts `mark` in front of some tokens, so that no text gives them. All ids stay.

    The default suits the model's own tokens, since pre-tokenizers leave no space in a word. Added
    tokens are matched before that, so ordinary ones need a mark that text does not hold.
    """
    model = description["model"]
    ids = set(ids)
    if model["type"] == "Unigram":
        for index in (i for i in ids if i < len(model["vocab"])):
            model["vocab"][index][0] = mark + model["vocab"][index][0]
    else:
        hidden = {token for token, index in model["vocab"].items() if index in ids}
        for token in hidden:
            model["vocab"][mark + token] = model["vocab"].pop(token)
        if model["unk_token"] in hidden:
            model["unk_token"] = mark + model["unk_token"]
        prefix = model.get("continuing_subword_prefix") or ""
        if merges := model.get("merges"):
            model["merges"] = [
                (a, b) for a, b in merges if hidden.isdisjoint([a, b, a + b.removeprefix(prefix)])
            ]
    for added in description["added_tokens"]:
        if added["id"] in ids:  # A normaliser might strip the mark.
            added |= {"content": mark + added["content"], "normalized": False}
    return description
