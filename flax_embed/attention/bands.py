"""Attention over long sequences in a fixed number of blocks.

A GPU's host would have to wait on a loop whose length depends on the data. Each function here wraps
an attention over short sequences.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from flax_embed.attention.softmax import NO_DOCUMENT, CoordinatePair, Coordinates, padded

Attend = Callable[[Array, Array, Array, CoordinatePair, PRNGKeyArray | None], Array]
"""From queries, keys, values, their coordinates and a key for dropout to the mixed values."""


def band_keys(window: int) -> int:
    """Returns how many keys `in_bands` scores for each query."""
    return 4 * max(window, 32)


def in_bands(attend: Attend, window: int) -> Attend:
    """Makes a sequence of each block of queries and the keys within `window` of it."""
    block = band_keys(window) // 2

    def blocks(x: Array) -> Array:
        return x.reshape(-1, block, *x.shape[2:])

    def bands(x: Array, fill: int = 0) -> Array:
        widths = [(0, 0), (block // 2, block // 2)] + [(0, 0)] * (x.ndim - 2)
        x = jnp.pad(x, widths, constant_values=fill)
        return jnp.concatenate([blocks(x[:, :-block]), blocks(x[:, block:])], axis=1)

    def banded(query: Array, key: Array, value: Array, pair: Any, dropout_key: Any) -> Array:
        batch, length, *rest = query.shape
        query, key, value, (queries, keys) = padded(query, key, value, pair, block)
        pair = jax.tree.map(blocks, queries), jax.tree.map(lambda x: bands(x, NO_DOCUMENT), keys)
        mixed = attend(blocks(query), bands(key), bands(value), pair, dropout_key)
        return mixed.reshape(batch, -1, *rest)[:, :length]

    return banded


def in_query_tiles(attend: Attend, tile: int) -> Attend:
    """Scores a tile of queries at a time, and again in the backward pass, to keep memory linear."""

    def tiles(x: Array) -> Array:
        return x.reshape(len(x), -1, tile, *x.shape[2:]).swapaxes(0, 1)

    def tiled(query: Array, key: Array, value: Array, pair: Any, dropout_key: Any) -> Array:
        batch, length, *rest = query.shape
        query, key, value, (queries, keys) = padded(query, key, value, pair, tile)
        dropout_keys = None
        if dropout_key is not None:
            dropout_keys = jax.random.split(dropout_key, query.shape[1] // tile)

        def one_tile(inputs: tuple[Array, Coordinates, Any]) -> Array:
            query, queries, dropout_key = inputs
            return attend(query, key, value, (queries, keys), dropout_key)

        inputs = *jax.tree.map(tiles, (query, queries)), dropout_keys
        mixed = jax.lax.map(jax.checkpoint(one_tile, prevent_cse=False), inputs)
        return mixed.swapaxes(0, 1).reshape(batch, -1, *rest)[:, :length]

    return tiled
