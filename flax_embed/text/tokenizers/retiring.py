"""Takes tokens out of use, so that text is read in their subwords. No id changes its meaning."""

from collections.abc import Collection

from flax_embed.text.tokenizers.editing import describe, hide_tokens, rebuild
from flax_embed.text.tokenizers.tokenizer import Tokenizer

_UNMATCHABLE = "\ufdd0"  # Unicode sets it aside never to occur in text.


def without_tokens(tokenizer: Tokenizer, ids: Collection[int]) -> Tokenizer:
    """Returns a tokenizer of the same size that no longer gives these ids."""
    if not ids:
        return tokenizer
    description = hide_tokens(describe(tokenizer.backend), ids, _UNMATCHABLE)
    return tokenizer.with_backend(rebuild(description))
