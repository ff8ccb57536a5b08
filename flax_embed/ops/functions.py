"""Small array functions that the layers share, each exact in low precision."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from flax_embed._base.errors import InputError


def check_ids(ids: ArrayLike, rows: int, *, name: str = "ids") -> None:
    """Raises unless `ids` are integers and, where their values are known, lie in `[0, rows)`."""
    dtype = jnp.result_type(ids)
    if not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"`{name}` must hold integers, got {dtype}.")
    if isinstance(ids, jax.core.Tracer):
        return
    values = np.asarray(ids)
    outside = values[(values < 0) | (values >= rows)]
    if outside.size:
        raise InputError(f"`{name}` holds {outside[0]}, but its table covers only 0 to {rows - 1}.")


def lookup(
    table: Float[Array, "rows features"], ids: Int[ArrayLike, "*batch"], *, name: str = "ids"
) -> Float[Array, "*batch features"]:
    """Returns the rows of `table`. An id out of range is an error, or a row of NaN under `jit`.

    >>> jax.jit(lookup)(jnp.array([[1.0], [2.0]]), jnp.array([1, -1, 2])).tolist()
    [[2.0], [nan], [nan]]
    """
    check_ids(ids, len(table), name=name)
    ids, mesh = jnp.asarray(ids), jax.typeof(table).sharding.mesh
    # On a mesh with explicit axes a gather must be told its layout: rows go where their ids are.
    layout = PartitionSpec(*jax.typeof(ids).sharding.spec)
    return (
        jnp.asarray(table)
        .at[ids]
        .get(
            mode="fill",
            fill_value=math.nan,
            wrap_negative_indices=False,
            out_sharding=NamedSharding(mesh, layout) if mesh.explicit_axes else None,
        )
    )


def layer_norm(
    x: Float[Array, "*batch features"],
    scale: Float[Array, " features"] | None = None,
    bias: Float[Array, " features"] | None = None,
    *,
    epsilon: float,
) -> Float[Array, "*batch features"]:
    """Normalises in float32. The variance is taken about the mean, so it cannot cancel to zero.

    >>> layer_norm(jnp.array([9999.0, 10001.0]), epsilon=1e-12).tolist()
    [-1.0, 1.0]
    """
    y = x.astype(jnp.float32)
    y -= y.mean(-1, keepdims=True)
    y *= lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + epsilon)
    if scale is not None:
        y *= jnp.broadcast_to(scale.astype(jnp.float32), y.shape)
    if bias is not None:
        y += jnp.broadcast_to(bias.astype(jnp.float32), y.shape)
    return y


def dropout(x: Float[Array, "*shape"], rate: float, key: PRNGKeyArray) -> Float[Array, "*shape"]:
    """Zeroes each entry with probability `rate` and rescales the rest.

    The mask hashes each entry's index with the key, which is many times cheaper on a CPU than
    drawing from Threefry, and the same however `x` is sharded.
    """
    bits = lax.iota(jnp.uint32, x.size).reshape(x.shape)
    for word in jax.random.bits(key, (2,), jnp.uint32):
        bits ^= word
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)  # MurmurHash3's multipliers.
        bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return jnp.where(bits >= jnp.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The exact GELU that checkpoints were trained with; Flax defaults to the tanh form.

    >>> round(float(gelu(jnp.array(1.0))), 6)
    0.841345
    """
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + lax.erf(wide * math.sqrt(0.5)))).astype(x.dtype)


def unit_length(x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:
    """Scales each vector to length 1. A zero vector stays zero, with a finite gradient."""
    wide = x.astype(jnp.float32)
    square = jnp.square(wide).sum(-1, keepdims=True)
    return (wide * lax.rsqrt(jnp.where(square > 0, square, 1))).astype(x.dtype)
