"""Position schemes as pure functions: sinusoids, RoPE, ALiBi, and longer position embeddings."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Real

from flax_embed._base.arrays import AnyArray
from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.options import Extension, Layout
from flax_embed.ops import lookup

AttentionFn = Callable[..., Array]


def frequencies(features: int, base: float = 10_000.0) -> np.ndarray:
    """Returns each pair's angle per position, `base ** (-2i / features)`, fastest first.

    >>> frequencies(4).tolist()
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


def _angles(positions: ArrayLike, features: int, base: float, scale: float) -> Array:
    """Angles stay float32: bfloat16 cannot tell position 256 from 257."""
    if scale <= 0:
        raise InputError(f"`scale={scale}` must be positive.")
    steps = jnp.asarray(frequencies(features, base) / scale, jnp.float32)
    return jnp.tensordot(jnp.asarray(positions, jnp.float32), steps, axes=0, precision="highest")


def sinusoidal(
    positions: Real[ArrayLike, "*batch"],
    features: int,
    *,
    base: float = 10_000.0,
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
    angles = _angles(positions, features, base, scale)
    return join_pairs(jnp.sin(angles), jnp.cos(angles), layout).astype(dtype)


def rope(
    x: Float[AnyArray, "*tokens features"],
    positions: Real[ArrayLike, "..."],
    *,
    base: float = 10_000.0,
    layout: Layout = "halves",
    scale: float = 1.0,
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

    Returns:
      `x`, with each pair of features rotated by an angle proportional to its position.

    Raises:
      InputError: If `positions` do not fit `x`, its width is odd, or an option is out of range.

    Example:
      >>> rope(jnp.array([1.0, 0, 0, 0]), jnp.pi / 2).round().tolist()
      [-0.0, 0.0, 1.0, 0.0]
    """
    shape = np.shape(positions)
    half = x.shape[-1] // 2
    angles = _angles(positions, x.shape[-1], base, scale)
    if shape != x.shape[:-1]:
        if not 0 < len(shape) <= x.ndim - 2 or shape[-1] != x.shape[-3]:
            raise InputError(
                f"`positions` of shape {shape} do not fit `x` of shape {x.shape}, "
                "read as (*batch, length, heads, features)."
            )
        angles = angles.reshape((1,) * (x.ndim - 2 - len(shape)) + shape + (1, half))
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    wide = jnp.asarray(x, jnp.float32)
    if layout == "halves":
        partner = jnp.roll(wide, half, axis=-1)
    else:
        partner = join_pairs(wide[..., 1::2], wide[..., ::2], layout)
    rotated = wide * join_pairs(cos, cos, layout) + partner * join_pairs(-sin, sin, layout)
    return rotated.astype(x.dtype)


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


def _self_attention_positions(query: Array, key: Array, positions: Array | None) -> Array:
    if query.shape[-3] != key.shape[-3]:
        raise InputError(
            f"Got {query.shape[-3]} queries and {key.shape[-3]} keys. For cross-attention or "
            "decoding, call `rope` or `alibi_bias` with each side's own positions."
        )
    return jnp.arange(query.shape[-3]) if positions is None else positions


def with_rope(attention_fn: AttentionFn, **options: Any) -> AttentionFn:
    """Wraps an attention function so that it applies `rope` to its queries and keys.

    Args:
      attention_fn: Such as `nnx.dot_product_attention` or `jax.nn.dot_product_attention`.
      **options: Passed to `rope`.

    Returns:
      A self-attention function, which also takes `positions=`. It raises `InputError` if queries
      and keys differ in number.

    Example::

      attention_fn = with_rope(nnx.dot_product_attention, base=160_000)
      nnx.MultiHeadAttention(4, 64, attention_fn=attention_fn, decode=False, rngs=nnx.Rngs(0))
    """

    def attend(
        query: Array, key: Array, *args: Any, positions: Array | None = None, **kwargs: Any
    ) -> Array:
        positions = _self_attention_positions(query, key, positions)
        query, key = (rope(x, positions, **options) for x in (query, key))
        return attention_fn(query, key, *args, **kwargs)

    return attend


def with_alibi(attention_fn: AttentionFn) -> AttentionFn:
    """Wraps an attention function so that it adds `alibi_bias` to its scores.

    Args:
      attention_fn: Such as `nnx.dot_product_attention` or `jax.nn.dot_product_attention`.

    Returns:
      A self-attention function, which also takes `positions=`. It raises `InputError` if queries
      and keys differ in number.

    Example::

      y = with_alibi(jax.nn.dot_product_attention)(query, key, value)
    """

    def attend(
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None = None,
        *args: Any,
        positions: Array | None = None,
        **kwargs: Any,
    ) -> Array:
        total = alibi_bias(query.shape[-2], _self_attention_positions(query, key, positions))
        total = total.reshape((1,) * (query.ndim - total.ndim) + total.shape)
        if bias is not None:
            total = jnp.add(*jnp.broadcast_arrays(total, bias.astype(jnp.float32)))
        return attention_fn(query, key, value, total, *args, **kwargs)

    return attend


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
