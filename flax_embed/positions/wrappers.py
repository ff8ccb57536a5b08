"""RoPE and ALiBi for the attention functions of Flax and JAX."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from flax_embed._base.errors import InputError
from flax_embed.positions.alibi import alibi_bias
from flax_embed.positions.sinusoids import rope

AttentionFn = Callable[..., Array]


def _self_attention_positions(query: Array, key: Array, positions: Array | None) -> Array:
    if query.shape[-3] != key.shape[-3]:
        raise InputError(
            f"Got {query.shape[-3]} queries and {key.shape[-3]} keys. For cross-attention or "
            "decoding, use `fe.Attention`, or give `rope` or `alibi_bias` each side's positions."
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
