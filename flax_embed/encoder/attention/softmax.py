"""Who may attend to whom, and the softmax over one stretch of keys."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from flax_embed import ops
from flax_embed._base.compute import Compute
from flax_embed.ops.matmul import matmul
from flax_embed.positions import alibi_bias

LOWEST = float(jnp.finfo(jnp.float32).min)
NO_DOCUMENT = -1  # Of keys that only fill up a shape.


class Places(NamedTuple):
    """Where some queries or keys stand."""

    columns: Int[Array, "*rows tokens"]
    documents: Int[Array, "*rows tokens"]
    positions: Int[Array, "*rows tokens"]


def padded(
    query: Array, key: Array, value: Array, places: tuple[Places, Places], unit: int
) -> tuple[Array, Array, Array, tuple[Places, Places]]:
    """Fills up both lengths to multiples of `unit`. No query sees an added key."""

    def pad(x: Array, **how: Any) -> Array:
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % unit)] + [(0, 0)] * (x.ndim - 2), **how)

    # An added query stands where the last one does, so that it too has a key.
    queries = Places(*(pad(x, mode="edge") for x in places[0]))
    keys = Places(*(pad(x, constant_values=NO_DOCUMENT) for x in places[1]))
    return pad(query), pad(key), pad(value), (queries, keys)


class Partial(NamedTuple):
    """Sums over some keys, of the weights `exp(score - shift)`: with the values, and alone."""

    mixed: Float[Array, "*rows heads queries features"]
    total: Float[Array, "*rows heads queries 1"]
    shift: Float[Array, "*rows heads queries 1"]


@dataclasses.dataclass(frozen=True)
class Rule:
    """What is fixed about one layer's attention."""

    compute: Compute = dataclasses.field(default_factory=Compute)
    window: int | None = None
    """Columns seen to each side."""
    alibi: bool = False
    dropout: float = 0.0

    def allowed(self, queries: Places, keys: Places) -> Bool[Array, "*rows 1 queries keys"]:
        """Attention stays within a document. Padding is one too, so every query has a key."""
        mask = queries.documents[..., :, None] == keys.documents[..., None, :]
        if self.window is not None:
            mask &= abs(queries.columns[..., :, None] - keys.columns[..., None, :]) <= self.window
        return mask[..., None, :, :]

    def bias(self, heads: int, queries: Places, keys: Places) -> Array | None:
        """Returns what is added to the scores, if anything."""
        return alibi_bias(heads, queries.positions, keys.positions) if self.alibi else None

    def partial(
        self,
        query: Float[Array, "*rows heads queries features"],
        key: Float[Array, "*rows heads keys features"],
        value: Float[Array, "*rows heads keys features"],
        places: tuple[Places, Places],
        dropout_key: PRNGKeyArray | None,
        shift: Array | None = None,
    ) -> Partial:
        """Attends with a scaled `query`. The softmax is float32, and its division left undone.

        Dividing the result, not the weights, spares passes over the largest array.
        """
        scores = matmul(query, key, self.compute, transpose_right=True, wide=True)
        if (bias := self.bias(query.shape[-3], *places)) is not None:
            scores += bias
        scores = jnp.where(self.allowed(*places), scores, LOWEST)
        if shift is None:
            shift = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - shift)
        kept = weights if dropout_key is None else ops.dropout(weights, self.dropout, dropout_key)
        mixed = matmul(kept, value, self.compute, wide=True)
        return Partial(mixed, weights.sum(-1, keepdims=True), shift)
