"""Looks embeddings up in a table whose vocabulary is split over devices."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from flax_embed._base.arrays import AnyArray, pad_to_multiple
from flax_embed._base.sharding import constrain, split_mesh
from flax_embed.ops.functions import lookup


def sharded_lookup(table: Float[Array, "entries *rest"], ids: Int[AnyArray, "*batch"]) -> Array:
    """`ops.lookup` for a table that may be split by vocabulary, which no device then gathers."""
    mesh = split_mesh()
    if mesh is None or (parts := mesh.shape["vocab"]) == 1:
        return lookup(table, ids)
    even = pad_to_multiple(table, parts)  # To reshard an uneven array, XLA would gather it.
    split = constrain(even.reshape(parts, -1, *table.shape[1:]), "vocabulary")

    def own(part: Array, first: Array) -> Array:
        return part.at[ids - first].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    found = constrain(jax.vmap(own)(split, jnp.arange(parts) * split.shape[1]), "vocabulary").sum(0)
    known = (ids >= 0) & (ids < len(table))
    return jnp.where(known.reshape(ids.shape + (1,) * (table.ndim - 1)), found, jnp.nan)
