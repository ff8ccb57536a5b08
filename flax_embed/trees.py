"""Names for the leaves of a parameter tree, the same for NNX, Linen and plain dictionaries."""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import GetAttrKey, KeyPath, keystr
from jaxtyping import PyTree


def _name(path: KeyPath) -> str:
    if path and path[-1] == GetAttrKey("value"):  # The box that Flax puts round an array.
        path = path[:-1]
    return keystr(path, simple=True, separator="/")


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """Returns each leaf under its path.

    >>> named_leaves({"layers": [{"bias": 1}, {"bias": 2}]})
    {'layers/0/bias': 1, 'layers/1/bias': 2}
    """
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def map_named(function: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
    """Maps `function(path, leaf)` over `tree`."""
    return jax.tree.map_with_path(lambda path, leaf: function(_name(path), leaf), tree)
