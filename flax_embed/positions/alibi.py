"""ALiBi: attention scores that fall linearly with distance."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from flax_embed._base.errors import InputError


def alibi_slopes(heads: int) -> Float[Array, " {heads}"]:
    """Computes ALiBi's slope for each attention head (Press et al. 2022).

    Args:
      heads: The number of heads.

    Returns:
      A geometric sequence. Heads beyond the largest power of two take every other slope of the
      next power.

    Raises:
      InputError: If `heads` is below 1.

    Example:
      >>> alibi_slopes(3).tolist()
      [0.0625, 0.00390625, 0.25]
    """
    if heads < 1:
        raise InputError(f"`heads={heads}` must be at least 1.")
    whole = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
    return jnp.asarray(2 ** (-8 * steps / whole), jnp.float32)


def alibi_bias(
    heads: int,
    positions: Real[ArrayLike, "*#batch queries"],
    key_positions: Real[ArrayLike, "*#batch keys"] | None = None,
) -> Float[Array, "*#batch {heads} queries keys"]:
    """Computes ALiBi's symmetric bias, to add to attention scores.

    Args:
      heads: The number of heads.
      positions: The queries' positions.
      key_positions: The keys' positions; by default the same.

    Returns:
      `-slope * |query position - key position|`, in float32.

    Raises:
      InputError: If `positions` is a scalar, or `heads` is below 1.

    Example:
      >>> alibi_bias(8, jnp.arange(3))[0, 2].tolist()
      [-1.0, -0.5, -0.0]
    """
    queries = jnp.asarray(positions, jnp.float32)
    keys = queries if key_positions is None else jnp.asarray(key_positions, jnp.float32)
    if queries.ndim == 0:
        raise InputError(f"`positions={positions}` must be an array, such as `jnp.arange(length)`.")
    distance = jnp.abs(queries[..., None, :, None] - keys[..., None, None, :])
    return -alibi_slopes(heads).reshape((1,) * (distance.ndim - 3) + (heads, 1, 1)) * distance
