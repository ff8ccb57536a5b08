"""Who may attend to whom, and the softmax over one stretch of keys."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from flax_embed import ops
from flax_embed._base.arrays import AnyArray, pad_to_multiple
from flax_embed._base.compute import Compute
from flax_embed.ops.matmul import matmul
from flax_embed.positions import alibi_bias

LOWEST = float(jnp.finfo(jnp.float32).min)
NO_DOCUMENT = -1  # Of keys that only fill up a shape.
_FEW_ROWS = 8

Queries = Float[Array, "batch queries heads features"]
Keys = Float[Array, "batch keys key_heads features"]


class Coordinates(NamedTuple):
    """Where some queries or keys stand: in their sequence, in which document, and where in it."""

    indices: Int[Array, "*batch tokens"]
    documents: Int[Array, "*batch tokens"]
    positions: Int[Array, "*batch tokens"]


CoordinatePair = tuple[Coordinates, Coordinates]  # Of the queries, and of the keys.


def padded(
    query: Array, key: Array, value: Array, coordinates: CoordinatePair, unit: int
) -> tuple[Array, Array, Array, CoordinatePair]:
    """Fills up both lengths to multiples of `unit`. No query sees an added key."""
    pad = partial(pad_to_multiple, multiple=unit, axis=1)
    # An added query stands where the last one does, so that it too has a key.
    queries = Coordinates(*(pad(x, mode="edge") for x in coordinates[0]))
    keys = Coordinates(*(pad(x, constant_values=NO_DOCUMENT) for x in coordinates[1]))
    return pad(query), pad(key), pad(value), (queries, keys)


class SoftmaxSums(NamedTuple):
    """Sums over some keys, of the weights `exp(score - shift)`: with the values, and alone."""

    mixed: Float[Array, "*batch heads queries features"]
    total: Float[Array, "*batch heads queries 1"]
    shift: Float[Array, "*batch heads queries 1"]


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """What is fixed about one layer's attention."""

    compute: Compute = dataclasses.field(default_factory=Compute)
    window: int | None = None
    """Tokens seen to each side."""
    alibi: bool = False
    dropout: float = 0.0
    causal: bool = False
    scale: float | None = None
    """Of the scores; by default `1 / sqrt(features)`."""
    packed: bool = True
    """Whether a sequence may hold padding or several documents."""
    learned_bias: Callable[[Array, Array], Array] | None = None
    """From the queries' and keys' positions to a bias whose weights need a gradient."""

    def scaled(self, query: Array) -> Array:
        """Returns the query whose products with the keys are the scores."""
        return query / math.sqrt(query.shape[-1]) if self.scale is None else query * self.scale

    def allowed(
        self, queries: Coordinates, keys: Coordinates
    ) -> Bool[AnyArray, "*batch 1 queries keys"]:
        """Attention stays within a document. Padding is one too, so every query has a key."""
        mask = queries.documents[..., :, None] == keys.documents[..., None, :]
        if self.window is not None:
            mask &= abs(queries.indices[..., :, None] - keys.indices[..., None, :]) <= self.window
        if self.causal:
            mask &= queries.indices[..., :, None] >= keys.indices[..., None, :]
        return mask[..., None, :, :]

    def bias(self, heads: int, queries: Coordinates, keys: Coordinates) -> Array | None:
        """Returns what is added to the scores, if anything."""
        if self.learned_bias is not None:
            return self.learned_bias(queries.positions, keys.positions)
        return alibi_bias(heads, queries.positions, keys.positions) if self.alibi else None

    def attend(
        self,
        query: Float[Array, "*batch heads queries features"],
        key: Float[Array, "*batch key_heads keys features"],
        value: Float[Array, "*batch key_heads keys features"],
        coordinates: CoordinatePair,
        dropout_key: PRNGKeyArray | None,
        shift: Array | None = None,
    ) -> SoftmaxSums:
        """Attends with a scaled `query`. The softmax is float32, and its division left undone.

        Dividing the result, not the weights, spares passes over the largest array.
        """

        def grouped_matmul(left: Array, right: Array, *, transpose_right: bool = False) -> Array:
            """The heads that share a key head act as more queries of it, so no key is copied."""
            merged = left.reshape(*right.shape[:-2], -1, left.shape[-1])
            multiply = partial(
                matmul, compute=self.compute, transpose_right=transpose_right, wide=True
            )
            # A CPU repacks the right operand, which for a few queries costs more than multiplying.
            flipped = transpose_right and self.compute.on_cpu and merged.shape[-2] <= _FEW_ROWS
            product = multiply(right, merged).mT if flipped else multiply(merged, right)
            return product.reshape(*left.shape[:-1], -1)

        scores = grouped_matmul(query, key, transpose_right=True)
        if (bias := self.bias(query.shape[-3], *coordinates)) is not None:
            scores += bias
        scores = jnp.where(self.allowed(*coordinates), scores, LOWEST)
        if shift is None:
            shift = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - shift)
        kept = weights if dropout_key is None else ops.dropout(weights, self.dropout, dropout_key)
        mixed = grouped_matmul(kept, value)
        return SoftmaxSums(mixed, weights.sum(-1, keepdims=True), shift)
