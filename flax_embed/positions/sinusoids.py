"""Positions as angles: sinusoids to add to tokens, and RoPE to rotate queries and keys by."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Real

from flax_embed._base.arrays import AnyArray
from flax_embed._base.errors import InputError, check_choice, check_positive
from flax_embed._base.options import Layout

BASE = 10_000.0


def pair_frequencies(features: int, base: float = BASE) -> np.ndarray:
    """Returns each pair's angle per position, `base ** (-2i / features)`, fastest first.

    >>> pair_frequencies(4).tolist()
    [1.0, 0.01]
    """
    if features < 2 or features % 2:
        raise InputError(f"`features={features}` must be even: features rotate in pairs.")
    if base <= 0:
        raise InputError(f"`base={base}` must be positive.")
    return base ** (-np.arange(0, features, 2) / features)


def join_pairs(first: Array, second: Array, layout: Layout) -> Array:
    """Lays the two members of each pair out along the last axis."""
    check_choice("layout", layout, Layout)
    if layout == "halves":
        return jnp.concatenate([first, second], axis=-1)
    return jnp.stack([first, second], axis=-1).reshape(*first.shape[:-1], 2 * first.shape[-1])


def _angles(positions: ArrayLike, frequencies: AnyArray, scale: float) -> Array:
    """Angles stay float32: bfloat16 cannot tell position 256 from 257."""
    check_positive(scale=scale)
    steps = jnp.asarray(frequencies / scale, jnp.float32)
    return jnp.tensordot(jnp.asarray(positions, jnp.float32), steps, axes=0, precision="highest")


def sinusoidal(
    positions: Real[ArrayLike, "*batch"],
    features: int,
    *,
    base: float = BASE,
    layout: Layout = "interleaved",
    scale: float = 1.0,
    dtype: DTypeLike = jnp.float32,
) -> Float[Array, "*batch {features}"]:
    """Computes sinusoidal position embeddings (Vaswani et al. 2017).

    Args:
      positions: Any real numbers.
      features: The width, which must be even.
      base: Of the wavelengths.
      layout: Whether sines and cosines alternate ("interleaved") or fill the two "halves".
      scale: Divides the positions: 2 fits twice as many of them into the same range.
      dtype: Of the result. Angles are float32 regardless.

    Returns:
      The sine and cosine of `position / scale * base ** (-2i / features)`.

    Raises:
      InputError: If `features` is odd, `base` or `scale` is not positive, or `layout` is unknown.

    Example:
      >>> sinusoidal(jnp.arange(1), 4).tolist()
      [[0.0, 1.0, 0.0, 1.0]]
    """
    angles = _angles(positions, pair_frequencies(features, base), scale)
    return join_pairs(jnp.sin(angles), jnp.cos(angles), layout).astype(dtype)


def rope(
    x: Float[AnyArray, "*tokens features"],
    positions: Real[ArrayLike, "..."],
    *,
    base: float = BASE,
    layout: Layout = "halves",
    scale: float = 1.0,
    frequencies: Float[AnyArray, " pairs"] | None = None,
    amplitude: float = 1.0,
    rotary_features: int | None = None,
) -> Float[Array, "*tokens features"]:
    """Applies rotary position embeddings, RoPE (Su et al. 2021).

    Args:
      x: Queries or keys in Flax's layout, `(*batch, length, heads, features)`. They may lack the
        heads axis if `positions` has the shape `x.shape[:-1]`.
      positions: Of shape `(length,)` or `(*batch, length)`.
      base: Of the wavelengths; `rope_theta` in transformers.
      layout: Which features form a pair. Only one fits a given checkpoint: transformers uses
        "halves", and the paper "interleaved".
      scale: Divides the positions, as in linear position interpolation.
      frequencies: Each pair's angle per position, from `rope_frequencies`, in place of `base`.
      amplitude: Multiplies the rotated features; also from `rope_frequencies`.
      rotary_features: Rotates only so many leading features, as GPT-NeoX and Phi do. By default
        two for each of `frequencies`, or else all.

    Returns:
      `x`, with each pair of features rotated by an angle proportional to its position.

    Raises:
      InputError: If `positions` do not fit `x`, the rotated width is odd or too large, or an
        option is out of range or contradicts another.

    Example:
      >>> rope(jnp.array([1.0, 0, 0, 0]), jnp.pi / 2).round().tolist()
      [-0.0, 0.0, 1.0, 0.0]
      >>> rope(jnp.array([1.0, 0, 7, 7]), jnp.pi / 2, rotary_features=2).round().tolist()
      [-0.0, 1.0, 7.0, 7.0]
    """
    shape = np.shape(positions)
    frequencies = _rotary_frequencies(x.shape[-1], base, frequencies, rotary_features)
    half = len(frequencies)
    angles = _angles(positions, frequencies, scale)
    if shape != x.shape[:-1]:
        if not 0 < len(shape) <= x.ndim - 2 or shape[-1] != x.shape[-3]:
            raise InputError(
                f"`positions` of shape {shape} do not fit `x` of shape {x.shape}, "
                "read as (*batch, length, heads, features)."
            )
        angles = angles.reshape((1,) * (x.ndim - 2 - len(shape)) + shape + (1, half))
    cos, sin = amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)
    wide = jnp.asarray(x[..., : 2 * half], jnp.float32)
    if layout == "halves":
        partner = jnp.roll(wide, half, axis=-1)
    else:
        partner = join_pairs(wide[..., 1::2], wide[..., ::2], layout)
    rotated = wide * join_pairs(cos, cos, layout) + partner * join_pairs(-sin, sin, layout)
    if 2 * half == x.shape[-1]:
        return rotated.astype(x.dtype)
    return jnp.concatenate([rotated.astype(x.dtype), x[..., 2 * half :]], axis=-1)


def _rotary_frequencies(
    features: int, base: float, frequencies: AnyArray | None, rotary_features: int | None
) -> AnyArray:
    if frequencies is None:
        frequencies = pair_frequencies(
            features if rotary_features is None else rotary_features, base
        )
    elif base != BASE:
        raise InputError(f"`base={base}` has no effect beside `frequencies`. Give one of them.")
    rotated = 2 * len(frequencies)
    if rotary_features not in (None, rotated):
        raise InputError(
            f"`rotary_features={rotary_features}`, but `frequencies` rotate {rotated}."
        )
    if rotated > features:
        raise InputError(f"Cannot rotate {rotated} features: `x` has {features}.")
    return frequencies
