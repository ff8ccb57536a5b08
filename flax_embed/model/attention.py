"""Self-attention within the documents of packed rows."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from jaxtyping import Array, Float, Int, PRNGKeyArray

from flax_embed import init
from flax_embed.data.batch import Rows
from flax_embed.layers import Linear
from flax_embed.model import fused
from flax_embed.model.config import EncoderConfig
from flax_embed.model.scores import Places, Rule
from flax_embed.model.tiled import tiled_attention
from flax_embed.options import Kernel
from flax_embed.positions import rope
from flax_embed.sharding import by_rows

Targets = Int[Array, "rows targets"] | None


def take_targets(x: Array, targets: Targets) -> Array:
    """Keeps the columns `targets` of each row, or all of them."""
    if targets is None:
        return x
    return jax.vmap(lambda row, columns: row.at[columns].get(mode="promise_in_bounds"))(x, targets)


def input_projection(*sizes: int, **options: Any) -> Linear:
    """A projection out of the residual stream, which starts by keeping the spread of its input."""
    return Linear(*sizes, kernel_init=init.normal(sizes[0] ** -0.5), **options)


def _tile(length: int, window: int | None) -> int | None:
    """Returns the tile for rows too long to score at once. An accelerator wants large ones."""
    if jax.default_backend() != "cpu":
        return 1024 if length > 2048 else None
    return None if length <= 256 else 128 if window else 256


def attend(
    query: Float[Array, "rows queries heads features"],
    key: Float[Array, "rows keys heads features"],
    value: Float[Array, "rows keys heads features"],
    rows: Rows,
    targets: Targets,
    *,
    rule: Rule,
    dropout_key: PRNGKeyArray | None = None,
    kernel: Kernel = "auto",
) -> Float[Array, "rows queries heads features"]:
    """Scaled dot-product attention from the columns `targets`, or from all, within documents."""
    length, query = key.shape[1], query / math.sqrt(query.shape[-1])
    columns = jnp.broadcast_to(jnp.arange(length), rows.documents.shape)
    keys = Places(columns, rows.documents, rows.positions)
    queries = Places(*(take_targets(x, targets) for x in keys))
    if kernel != "auto" and targets is None and length % fused.LENGTH_UNIT == 0:
        run = fused.cudnn_attention if kernel == "cudnn" else fused.splash_attention
        return by_rows(partial(run, rule=rule))(query, key, value, keys)
    if (tile := _tile(length, rule.window)) is None:
        query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
        mixed, total, _ = rule.partial(query, key, value, (queries, keys), dropout_key)
        return (mixed / total).swapaxes(1, 2)
    order = None if targets is None else jnp.argsort(targets)
    query, queries = jax.tree.map(partial(take_targets, targets=order), (query, queries))
    row_keys = None if dropout_key is None else jax.random.split(dropout_key, len(key))
    run = by_rows(partial(tiled_attention, rule=rule, tile=tile))
    mixed = run(query, key, value, (queries, keys), row_keys)
    return take_targets(mixed, None if order is None else jnp.argsort(order))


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
        self.kernel: Kernel = "auto"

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
        if config.positions == "rope":
            query = self._rotate(query, take_targets(rows.positions, targets))
            key = self._rotate(key, rows.positions)
        rule = Rule(self.dtype, self.window, config.positions == "alibi", config.attention_dropout)
        mixed = attend(
            query,
            key,
            value,
            rows,
            targets,
            rule=rule,
            dropout_key=rngs.dropout() if rngs is not None and rule.dropout else None,
            kernel=self.kernel,
        )
        return self.out(mixed.reshape(*mixed.shape[:2], -1))

    def _rotate(self, x: Array, positions: Array) -> Array:
        layout, scale = self.config.position_layout, self.config.position_scale
        return rope(x, positions, base=self.position_base, layout=layout, scale=scale)
