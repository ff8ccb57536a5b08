"""Picks parameters by path."""

import re
from collections.abc import Callable

from jaxtyping import Array, PyTree

from flax_embed._base.errors import InputError
from flax_embed._base.trees import named_leaves

Match = str | Callable[[str, Array], bool]

TOKEN_TABLE = r"(^|/)embedding$"  # Ours, and that of `nnx.Embed` and `linen.Embed`.
LAYER_NUMBER = r"(?i)(?:layer|block)s?[/_](\d+)"
LAYER_MATRICES = LAYER_NUMBER + r"/(.*/)?kernel$"


def layer_matrices(path: str, leaf: Array) -> bool:
    """Picks the kernels in numbered layers, and those of scanned layers, which are stacked."""
    scanned = leaf.ndim > 2 and re.search(r"(?i)(layer|block)s?/(.*/)?kernel$", path)
    return bool(scanned or re.search(LAYER_MATRICES, path))


def select(match: Match, params: PyTree, *, required: bool = True) -> set[str]:
    """Returns the paths that `match` picks. Picking none is an error, since it is likely a typo."""
    leaves = named_leaves(params)
    try:
        chosen = {
            path
            for path, leaf in leaves.items()
            if (re.search(match, path) if isinstance(match, str) else match(path, leaf))
        }
    except re.error as error:
        raise InputError(f"`{match}` is not a regular expression: {error}.") from None
    if required and not chosen:
        raise InputError(f"`{match}` matches no parameter. The paths are: {', '.join(leaves)}.")
    return chosen
