"""Position schemes as pure functions: sinusoids, RoPE, ALiBi, and ways to lengthen a table."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Real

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
        raise InputError(f"`features={features}` must be even: columns turn in pairs.")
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
) -> Float[Array, "*batch features"]:
    """Returns the sine and cosine of `position / scale * base ** (-2i / features)`.

    From Vaswani et al. 2017. Positions may be fractional, and `scale=2` fits twice as many of
    them into the same range.

    >>> sinusoidal(jnp.arange(1), 4).tolist()
    [[0.0, 1.0, 0.0, 1.0]]
    """
    angles = _angles(positions, features, base, scale)
    return join_pairs(jnp.sin(angles), jnp.cos(angles), layout).astype(dtype)


def rope(
    x: Float[Array, "*batch length heads features"],
    positions: Real[ArrayLike, "*#batch length"],
    *,
    base: float = 10_000.0,
    layout: Layout = "halves",
    scale: float = 1.0,
) -> Float[Array, "*batch length heads features"]:
    """Turns each pair of features by an angle proportional to its position (Su et al. 2021).

    `x` has Flax's attention layout. It may lack the heads axis if `positions` has the shape
    `x.shape[:-1]`. Positions are divided by `scale`. Only one `layout` fits a given checkpoint:
    transformers uses "halves", the paper "interleaved".

    >>> rope(jnp.array([1.0, 0, 0, 0]), jnp.pi / 2).round().tolist()
    [-0.0, 0.0, 1.0, 0.0]
    """
    shape, half = np.shape(positions), x.shape[-1] // 2
    angles = _angles(positions, x.shape[-1], base, scale)
    if shape != x.shape[:-1]:
        if not 0 < len(shape) <= x.ndim - 2 or shape[-1] != x.shape[-3]:
            raise InputError(
                f"`positions` of shape {shape} do not fit `x` of shape {x.shape}, "
                "read as (*batch, length, heads, features)."
            )
        angles = angles.reshape((1,) * (x.ndim - 2 - len(shape)) + shape + (1, half))
    cos, sin, wide = jnp.cos(angles), jnp.sin(angles), x.astype(jnp.float32)
    if layout == "halves":
        partner = jnp.roll(wide, half, axis=-1)
    else:
        partner = join_pairs(wide[..., 1::2], wide[..., ::2], layout)
    turned = wide * join_pairs(cos, cos, layout) + partner * join_pairs(-sin, sin, layout)
    return turned.astype(x.dtype)


def alibi_slopes(heads: int) -> Float[Array, " heads"]:
    """Returns ALiBi's slope for each head (Press et al. 2022).

    Heads beyond the largest power of two take every other slope of the next power.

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
    positions: Real[ArrayLike, "*batch queries"],
    key_positions: Real[ArrayLike, "*batch keys"] | None = None,
) -> Float[Array, "*batch heads queries keys"]:
    """Returns `-slope * |query position - key position|`, to add to attention scores.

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
    """Wraps `nnx.dot_product_attention` or `jax.nn.dot_product_attention` to apply `rope` first.

    The result fits `nnx.MultiHeadAttention(attention_fn=...)`, and takes an optional `positions`.
    """

    def attend(
        query: Array, key: Array, *args: Any, positions: Array | None = None, **kwargs: Any
    ) -> Array:
        positions = _self_attention_positions(query, key, positions)
        query, key = rope(query, positions, **options), rope(key, positions, **options)
        return attention_fn(query, key, *args, **kwargs)

    return attend


def with_alibi(attention_fn: AttentionFn) -> AttentionFn:
    """Like `with_rope`, but adds `alibi_bias` to the scores."""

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


def _trained_length(table: Array, length: int, reserved: int) -> int:
    if table.ndim != 2 or not 0 <= reserved < len(table):
        raise InputError(
            f"`table` of shape {table.shape} must be a matrix with more than "
            f"`reserved={reserved}` rows."
        )
    if length < 1:
        raise InputError(f"`length={length}` must be at least 1.")
    return len(table) - reserved


def _mix_rows(
    table: Array, reserved: int, first: np.ndarray, second: np.ndarray, weight: np.ndarray
) -> Array:
    """Returns the reserved rows, then `first + weight * (second - first)` for the others."""
    kept = np.arange(reserved)
    start, end = (lookup(table, np.r_[kept, rows + reserved]) for rows in (first, second))
    start, end = start.astype(jnp.float32), end.astype(jnp.float32)
    share = np.r_[np.zeros(reserved), weight].astype(np.float32)[:, None]
    return (start + share * (end - start)).astype(table.dtype)


def interpolate(
    table: Float[Array, "rows features"], length: int, *, reserved: int = 0
) -> Float[Array, "reserved+length features"]:
    """Stretches a position table linearly to `length` positions, with both ends aligned.

    The first `reserved` rows (two in RoBERTa) are not positions and stay as they are.

    >>> interpolate(jnp.array([[0.0], [1.0], [2.0]]), 5).ravel().tolist()
    [0.0, 0.5, 1.0, 1.5, 2.0]
    """
    last = _trained_length(table, length, reserved) - 1
    points = np.linspace(0, last, length)
    below = points.astype(int)
    return _mix_rows(table, reserved, below, np.minimum(below + 1, last), points - below)


def tile(
    table: Float[Array, "rows features"], length: int, *, reserved: int = 0
) -> Float[Array, "reserved+length features"]:
    """Repeats a position table up to `length` positions.

    >>> tile(jnp.array([[9.0], [1.0], [2.0]]), 4, reserved=1).ravel().tolist()
    [9.0, 1.0, 2.0, 1.0, 2.0]
    """
    rows = np.arange(length) % _trained_length(table, length, reserved)
    return _mix_rows(table, reserved, rows, rows, np.zeros(length))


def hierarchical(
    table: Float[Array, "rows features"], length: int, *, reserved: int = 0, alpha: float = 0.4
) -> Float[Array, "reserved+length features"]:
    """Spells position `i * n + j` as `p[j] + alpha / (1 - alpha) * (p[i] - p[0])`.

    This hierarchical decomposition keeps the `n` trained rows, and reaches `n ** 2` positions.
    """
    trained = _trained_length(table, length, reserved)
    if length > trained**2:
        raise InputError(f"`length={length}` is past the {trained**2} that {trained} rows reach.")
    if not 0 < alpha < 1 or alpha == 0.5:
        raise InputError(f"`alpha={alpha}` must lie between 0 and 1; 0.5 makes positions collide.")
    coarse = np.r_[np.zeros(reserved, int), np.arange(length) // trained] + reserved
    wide = table.astype(jnp.float32)
    shift = lookup(wide, coarse) - lookup(wide, np.array([reserved]))
    tiled = tile(wide, length, reserved=reserved)
    return (tiled + alpha / (1 - alpha) * shift).astype(table.dtype)


def extend(
    table: Float[Array, "rows features"], length: int, method: Extension, *, reserved: int = 0
) -> Float[Array, "reserved+length features"]:
    """Calls `interpolate`, `tile` or `hierarchical` by name."""
    check_choice("method", method, Extension)
    methods: dict[str, Callable[..., Array]] = {
        "interpolate": interpolate,
        "tile": tile,
        "hierarchical": hierarchical,
    }
    return methods[method](table, length, reserved=reserved)
