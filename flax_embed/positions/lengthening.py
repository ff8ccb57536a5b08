"""Makes learned position embeddings serve longer sequences."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flax_embed._base.arrays import AnyArray
from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.options import Extension
from flax_embed._base.partitioning import keeps_partitioning
from flax_embed.ops import lookup


def _trained_length(table: AnyArray, length: int, reserved: int) -> int:
    if table.ndim != 2 or not 0 <= reserved < len(table):
        raise InputError(
            f"`table` of shape {table.shape} must be a matrix with more than "
            f"`reserved={reserved}` embeddings."
        )
    if length < 1:
        raise InputError(f"`length={length}` must be at least 1.")
    return len(table) - reserved


def _blend(
    table: AnyArray, reserved: int, first: np.ndarray, second: np.ndarray, weight: np.ndarray
) -> Array:
    """Returns the reserved embeddings, then `first + weight * (second - first)` for the others."""
    kept = np.arange(reserved)
    ids = [np.r_[kept, positions + reserved] for positions in (first, second)]
    start, end = (lookup(table, x).astype(jnp.float32) for x in ids)
    share = np.r_[np.zeros(reserved), weight].astype(np.float32)[:, None]
    return (start + share * (end - start)).astype(table.dtype)


@keeps_partitioning
def interpolate(
    table: Float[AnyArray, "entries features"], length: int, *, reserved: int = 0
) -> Float[Array, "{reserved}+{length} features"]:
    """Stretches position embeddings linearly, with both ends aligned.

    Args:
      table: Learned position embeddings.
      length: The number of positions wanted.
      reserved: How many leading embeddings are not positions (two in RoBERTa). They are kept.

    Returns:
      The reserved embeddings, then `length` others.

    Raises:
      InputError: If `length` is below 1, or `table` has no position to stretch.

    Example:
      >>> interpolate(jnp.array([[0.0], [1.0], [2.0]]), 5).ravel().tolist()
      [0.0, 0.5, 1.0, 1.5, 2.0]
    """
    last = _trained_length(table, length, reserved) - 1
    points = np.linspace(0, last, length)
    below = points.astype(int)
    return _blend(table, reserved, below, np.minimum(below + 1, last), points - below)


@keeps_partitioning
def tile(
    table: Float[AnyArray, "entries features"], length: int, *, reserved: int = 0
) -> Float[Array, "{reserved}+{length} features"]:
    """Repeats position embeddings from the first.

    Args:
      table: Learned position embeddings.
      length: The number of positions wanted.
      reserved: How many leading embeddings are not positions (two in RoBERTa). They are kept.

    Returns:
      The reserved embeddings, then `length` others.

    Raises:
      InputError: If `length` is below 1, or `table` has no position to repeat.

    Example:
      >>> tile(jnp.array([[9.0], [1.0], [2.0]]), 4, reserved=1).ravel().tolist()
      [9.0, 1.0, 2.0, 1.0, 2.0]
    """
    positions = np.arange(length) % _trained_length(table, length, reserved)
    return lookup(table, np.r_[np.arange(reserved), positions + reserved])


@keeps_partitioning
def hierarchical(
    table: Float[AnyArray, "entries features"],
    length: int,
    *,
    reserved: int = 0,
    alpha: float = 0.4,
) -> Float[Array, "{reserved}+{length} features"]:
    """Extends `n` position embeddings to as many as `n ** 2` by hierarchical decomposition.

    Position `i * n + j` gets `p[j] + alpha / (1 - alpha) * (p[i] - p[0])`, so the first `n` stay.

    Args:
      table: Learned position embeddings.
      length: The number of positions wanted.
      reserved: How many leading embeddings are not positions (two in RoBERTa). They are kept.
      alpha: The weight of the coarse position `i`.

    Returns:
      The reserved embeddings, then `length` others.

    Raises:
      InputError: If `length` is past `n ** 2`, or `alpha` is 0.5 or not between 0 and 1.

    Example:
      >>> hierarchical(jnp.array([[0.0], [3.0]]), 4).ravel().round().tolist()
      [0.0, 3.0, 2.0, 5.0]
    """
    trained = _trained_length(table, length, reserved)
    if length > trained**2:
        raise InputError(f"`length={length}` is past {trained**2}, the square of {trained}.")
    if not 0 < alpha < 1 or alpha == 0.5:
        raise InputError(f"`alpha={alpha}` must lie between 0 and 1; 0.5 makes positions collide.")
    coarse = np.r_[np.zeros(reserved, int), np.arange(length) // trained] + reserved
    wide = table.astype(jnp.float32)
    shift = lookup(wide, coarse) - lookup(wide, np.array([reserved]))
    tiled = tile(wide, length, reserved=reserved)
    return (tiled + alpha / (1 - alpha) * shift).astype(table.dtype)


@keeps_partitioning
def extend(
    table: Float[AnyArray, "entries features"], length: int, method: Extension, *, reserved: int = 0
) -> Float[Array, "{reserved}+{length} features"]:
    """Calls `interpolate`, `tile` or `hierarchical` by name.

    Args:
      table: Learned position embeddings.
      length: The number of positions wanted.
      method: The function's name.
      reserved: How many leading embeddings are not positions (two in RoBERTa). They are kept.

    Returns:
      The reserved embeddings, then `length` others.

    Raises:
      InputError: If `method` is unknown, or refuses the arguments.

    Example:
      >>> extend(jnp.array([[1.0], [2.0]]), 3, "tile").ravel().tolist()
      [1.0, 2.0, 1.0]
    """
    check_choice("method", method, Extension)
    methods: Any = {"interpolate": interpolate, "tile": tile, "hierarchical": hierarchical}
    return methods[method](table, length, reserved=reserved)
