"""Small array functions that the layers share, each exact in low precision."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from flax_embed._base.arrays import AnyArray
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
    table: Float[AnyArray, "entries ..."], ids: Int[ArrayLike, "*batch"], *, name: str = "ids"
) -> Float[Array, "..."]:
    """Gathers embeddings, on any sharding, without clamping or wrapping a bad id.

    Args:
      table: An embedding table.
      ids: Which embeddings to take.
      name: What errors call `ids`.

    Returns:
      `table[ids]`. Under `jit`, an id that is out of range gives NaN. An embedding's gradient is
      summed in float32.

    Raises:
      InputError: If an id is out of range and its value is known.
      TypeError: If `ids` are not integers.

    Example:
      >>> jax.jit(lookup)(jnp.array([[1.0], [2.0]]), jnp.array([1, -1, 2])).tolist()
      [[2.0], [nan], [nan]]
    """
    check_ids(ids, len(table), name=name)
    table, ids = jnp.asarray(table), jnp.asarray(ids)
    return (_gather if table.itemsize >= 4 else _gather_narrow)(table, ids)


def _gather(table: Array, ids: Array) -> Array:
    mesh = jax.typeof(table).sharding.mesh
    # On a mesh with explicit axes a gather must be told its sharding, which is that of the ids.
    spec = PartitionSpec(*jax.typeof(ids).sharding.spec)
    sharding = NamedSharding(mesh, spec) if mesh.explicit_axes else None
    found = table.at[ids]
    return found.get(
        mode="fill", fill_value=math.nan, wrap_negative_indices=False, out_sharding=sharding
    )


_gather_narrow = jax.custom_jvp(_gather)


@_gather_narrow.defjvp
def _gather_narrow_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    """Its transpose sums each embedding's gradient in float32; bfloat16 would stop at 256."""
    table, ids = primals
    wide = _gather(tangents[0].astype(jnp.float32), ids)
    return _gather_narrow(table, ids), wide.astype(table.dtype)


def layer_norm(
    x: Float[AnyArray, "*batch features"],
    scale: Float[AnyArray, " features"] | None = None,
    bias: Float[AnyArray, " features"] | None = None,
    *,
    epsilon: float,
) -> Float[Array, "*batch features"]:
    """Normalises the last axis. The variance is taken about the mean, so it cannot cancel to zero.

    Args:
      x: The vectors, in any floating-point dtype.
      scale: Multiplies each feature afterwards.
      bias: Is then added.
      epsilon: Added to the variance.

    Returns:
      `(x - mean) / sqrt(variance + epsilon) * scale + bias`, in float32.

    Example:
      >>> layer_norm(jnp.array([9999.0, 10001.0]), epsilon=1e-12).tolist()
      [-1.0, 1.0]
    """
    y = x.astype(jnp.float32)
    centred = y - y.mean(-1, keepdims=True)
    return scale_and_shift(rms_norm(centred, epsilon=epsilon), scale, bias)


def rms_norm(
    x: Float[AnyArray, "*batch features"],
    scale: Float[AnyArray, " features"] | None = None,
    *,
    epsilon: float,
) -> Float[Array, "*batch features"]:
    """Scales the last axis to a root mean square of 1 (Zhang and Sennrich 2019).

    Args:
      x: The vectors, in any floating-point dtype.
      scale: Multiplies each feature afterwards.
      epsilon: Added to the mean square.

    Returns:
      `x / sqrt(mean(x²) + epsilon) * scale`, in float32.

    Example:
      >>> rms_norm(jnp.array([4.0, 0.0, 0.0, 0.0]), epsilon=1e-12).tolist()
      [2.0, 0.0, 0.0, 0.0]
    """
    y = jnp.asarray(x, jnp.float32)
    y *= lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + epsilon)
    return scale_and_shift(y, scale, None)


def scale_and_shift(x: Array, scale: AnyArray | None, shift: AnyArray | None) -> Array:
    """Returns `x * scale + shift` in float32. None stands for 1 or 0."""
    y = x.astype(jnp.float32)
    if scale is not None:
        y *= jnp.broadcast_to(scale.astype(jnp.float32), y.shape)
    return y if shift is None else y + jnp.broadcast_to(shift.astype(jnp.float32), y.shape)


def dropout(x: Float[AnyArray, "*shape"], rate: float, key: PRNGKeyArray) -> Float[Array, "*shape"]:
    """Applies dropout.

    The mask hashes each entry's index with the key, which is many times cheaper on a CPU than
    drawing from Threefry, and the same however `x` is sharded.

    Args:
      x: Any array.
      rate: The probability of dropping an entry, below 1.
      key: Decides the mask.

    Returns:
      `x` with the dropped entries zero, and the others divided by `1 - rate`.

    Example:
      >>> set(dropout(jnp.ones(100), 0.5, jax.random.key(0)).tolist())
      {0.0, 2.0}
    """
    bits = lax.iota(jnp.uint32, x.size).reshape(x.shape)
    for word in jax.random.bits(key, (2,), jnp.uint32):
        bits ^= word
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)  # MurmurHash3's multipliers.
        bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return jnp.where(bits >= jnp.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)


def gelu(x: Float[AnyArray, "*shape"]) -> Float[Array, "*shape"]:
    """Applies the exact GELU that checkpoints were trained with; Flax defaults to the tanh form.

    Args:
      x: Any array.

    Returns:
      `x Φ(x)`, computed in float32 and rounded to the dtype of `x`.

    Example:
      >>> round(float(gelu(jnp.array(1.0))), 6)
      0.841345
    """
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + lax.erf(wide * math.sqrt(0.5)))).astype(x.dtype)


def unit_length(x: Float[AnyArray, "*batch features"]) -> Float[Array, "*batch features"]:
    """Scales each vector to a Euclidean norm of 1.

    Args:
      x: Vectors along the last axis.

    Returns:
      The unit vectors. A zero vector stays zero, with a finite gradient.

    Example:
      >>> unit_length(jnp.array([[0.0, 4.0], [0.0, 0.0]])).tolist()
      [[0.0, 1.0], [0.0, 0.0]]
    """
    wide = x.astype(jnp.float32)
    square = jnp.square(wide).sum(-1, keepdims=True)
    return (wide * lax.rsqrt(jnp.where(square > 0, square, 1))).astype(x.dtype)


def unit_length_numpy(
    x: Float[np.ndarray, "*batch features"], out: np.ndarray | None = None
) -> np.ndarray:
    """`unit_length` on the host, with nothing to compile and no copy of `x` but `out`.

    >>> unit_length_numpy(np.array([[3.0, 4.0], [0.0, 0.0]])).tolist()
    [[0.6, 0.8], [0.0, 0.0]]
    """
    norms = np.sqrt(np.einsum("...f,...f->...", x, x))[..., None]
    return np.divide(x, np.where(norms == 0, 1, norms), out=out)
