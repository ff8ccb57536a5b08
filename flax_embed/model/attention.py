"""Self-attention within the documents of packed rows."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from jaxtyping import Array, Bool, Float, Int

from flax_embed import init
from flax_embed.data.batch import Rows
from flax_embed.layers import Dropout, Linear
from flax_embed.matmul import matmul
from flax_embed.model.config import EncoderConfig
from flax_embed.positions import alibi_bias, rope

Targets = Int[Array, "rows targets"] | None


def take_targets(x: Array, targets: Targets) -> Array:
    """Keeps the columns `targets` of each row, or all of them."""
    if targets is None:
        return x
    return jax.vmap(lambda row, columns: row.at[columns].get(mode="promise_in_bounds"))(x, targets)


def input_projection(*sizes: int, **options: Any) -> Linear:
    """A projection out of the residual stream, which starts by keeping the spread of its input."""
    return Linear(*sizes, kernel_init=init.normal(sizes[0] ** -0.5), **options)


def attend(
    query: Float[Array, "rows queries heads features"],
    key: Float[Array, "rows keys heads features"],
    value: Float[Array, "rows keys heads features"],
    *,
    mask: Bool[Array, "rows queries keys"],
    bias: Float[Array, "rows heads queries keys"] | None,
    dropout: Dropout,
    dtype: Dtype,
    rngs: nnx.Rngs | None,
) -> Float[Array, "rows queries heads features"]:
    """Scaled dot-product attention, with the softmax in float32."""
    query, key, value = (x.swapaxes(1, 2) for x in (query / math.sqrt(query.shape[-1]), key, value))
    scores = matmul(query, key, dtype=dtype, transpose_right=True).astype(jnp.float32)
    if bias is not None:
        scores += bias
    scores = jnp.where(mask[:, None], scores, jnp.finfo(jnp.float32).min)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = matmul(dropout(weights, deterministic=rngs is None, rngs=rngs), value, dtype=dtype)
    # Dividing the result, not the weights, spares passes over the largest array in both directions.
    return (mixed.astype(jnp.float32) / weights.sum(-1, keepdims=True)).swapaxes(1, 2)


class Attention(nnx.Module):
    """Multi-head self-attention, with the position scheme and window of layer number `index`."""

    def __init__(self, config: EncoderConfig, index: int, *, dtype: Dtype, rngs: nnx.Rngs) -> None:
        local = index in config.local_layers
        self.config, self.dtype = config, dtype
        self.window = config.local_window if local else None
        self.position_base = config.local_position_base if local else config.position_base
        sizes = (config.features, config.features)
        options: dict[str, Any] = {"use_bias": config.attention_bias, "dtype": dtype, "rngs": rngs}
        self.query = input_projection(*sizes, **options)
        self.key = input_projection(*sizes, **options)
        self.value = input_projection(*sizes, **options)
        self.out = Linear(*sizes, kernel_init=init.DEFAULT, **options)
        self.dropout = Dropout(config.attention_dropout)

    def __call__(
        self,
        x: Float[Array, "rows length features"],
        rows: Rows,
        targets: Targets,
        rngs: nnx.Rngs | None,
    ) -> Float[Array, "rows targets features"]:
        config = self.config
        query, key, value = (
            y.reshape(*y.shape[:2], config.num_heads, -1)
            for y in (self.query(take_targets(x, targets)), self.key(x), self.value(x))
        )
        positions, bias = take_targets(rows.positions, targets), None
        if config.positions == "rope":
            query, key = self._rotate(query, positions), self._rotate(key, rows.positions)
        elif config.positions == "alibi":
            bias = alibi_bias(config.num_heads, positions, rows.positions)
        # Padding attends to padding, so no query is left without a key.
        mask = take_targets(rows.documents, targets)[:, :, None] == rows.documents[:, None, :]
        if self.window is not None:
            mask &= abs(positions[:, :, None] - rows.positions[:, None, :]) <= self.window
        mixed = attend(
            query,
            key,
            value,
            mask=mask,
            bias=bias,
            dropout=self.dropout,
            dtype=self.dtype,
            rngs=rngs,
        )
        return self.out(mixed.reshape(*mixed.shape[:2], -1))

    def _rotate(self, x: Array, positions: Array) -> Array:
        layout, scale = self.config.position_layout, self.config.position_scale
        return rope(x, positions, base=self.position_base, layout=layout, scale=scale)
