"""Parameter trees, the same for NNX, Linen and plain dictionaries: their leaves' names and norm."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey, KeyPath, keystr
from jaxtyping import Array, PyTree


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


def squared_norm(tree: PyTree) -> Array:
    """Returns the sum of all squares, in float32, with one kernel for each matrix and one more.

    >>> float(squared_norm([jnp.ones((2, 3)), jnp.full(1, 2.0)]))
    10.0
    """
    squares = [jnp.square(jnp.asarray(x, jnp.float32)) for x in jax.tree.leaves(tree)]
    parts = [x.sum(-1) if x.ndim > 1 else x for x in squares]
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *map(jnp.ravel, parts)]).sum()


def map_named(function: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
    """Maps `function(path, leaf)` over `tree`."""
    return jax.tree.map_with_path(lambda path, leaf: function(_name(path), leaf), tree)
