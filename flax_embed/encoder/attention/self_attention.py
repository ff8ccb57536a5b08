"""Self-attention within the documents of packed rows."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from flax_embed import init
from flax_embed._base.compute import Compute
from flax_embed._base.sharding import by_rows, stays_on_one_device
from flax_embed.data.batch import Rows
from flax_embed.encoder.attention import bands, fused
from flax_embed.encoder.attention.softmax import Places, Rule
from flax_embed.encoder.attention.tiled import tiled_attention
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.projections import Linear, input_projection, project
from flax_embed.encoder.residual import Normed
from flax_embed.positions import rope

# Past this many entries a query, cuDNN's dense mask takes more memory than tiles of scores do.
_LONGEST_MASK = 16_384
_LONGEST_SCORED_AT_ONCE = 2048  # On an accelerator.

Targets = Int[Array, "rows targets"] | None


def take_targets(x: Array, targets: Targets) -> Array:
    """Keeps the columns `targets` of each row, or all of them."""
    if targets is None:
        return x
    return jax.vmap(lambda row, columns: row.at[columns].get(mode="promise_in_bounds"))(x, targets)


def attend(
    query: Float[Array, "rows queries heads features"],
    key: Float[Array, "rows keys heads features"],
    value: Float[Array, "rows keys heads features"],
    rows: Rows,
    targets: Targets,
    *,
    rule: Rule,
    dropout_key: PRNGKeyArray | None = None,
) -> Float[Array, "rows queries heads features"]:
    """Scaled dot-product attention from the columns `targets`, or from all, within documents.

    It takes the fused kernel of `rule.compute` for all that the kernel can do; none has dropout.
    """
    _, length, heads, _ = key.shape
    columns = jnp.broadcast_to(jnp.arange(length), rows.documents.shape)
    keys = Places(columns, rows.documents, rows.positions)
    queries = Places(*(take_targets(x, targets) for x in keys))
    kernel = rule.compute.attention if dropout_key is None else "plain"
    # XLA can split cuDNN's kernel among devices, but not Splash.
    if kernel == "splash" and targets is None and stays_on_one_device(len(key)):
        splash = by_rows(partial(fused.splash_attention, rule=rule))
        return splash(query, key, value, (queries, keys))
    if rule.compute.platform == "gpu":
        run = _on_gpu(rule, length, heads, cudnn=kernel == "cudnn", whole=targets is None)
        return run(query, key, value, (queries, keys), dropout_key)
    if length <= (256 if rule.compute.on_cpu else _LONGEST_SCORED_AT_ONCE):
        return _at_once(query, key, value, (queries, keys), dropout_key, rule=rule)
    tile = (128 if rule.window else 256) if rule.compute.on_cpu else 1024
    order = None if targets is None else jnp.argsort(targets)
    query, queries = jax.tree.map(partial(take_targets, targets=order), (query, queries))
    row_keys = None if dropout_key is None else jax.random.split(dropout_key, len(key))
    mixed = by_rows(partial(tiled_attention, rule=rule, tile=tile))(
        query / math.sqrt(query.shape[-1]), key, value, (queries, keys), row_keys
    )
    return take_targets(mixed, None if order is None else jnp.argsort(order))


def _on_gpu(rule: Rule, length: int, heads: int, *, cudnn: bool, whole: bool) -> bands.Attend:
    """Returns the cheapest attention whose loops all have a fixed length."""
    # Bands copy each key twice, which pays once they leave out three quarters of the scores.
    if whole and rule.window is not None and length >= 4 * (keys := bands.band_keys(rule.window)):
        return bands.in_bands(_on_gpu(rule, keys, heads, cudnn=cudnn, whole=False), rule.window)
    if cudnn and length * (heads if rule.alibi else 1) <= _LONGEST_MASK:
        run = by_rows(partial(fused.cudnn_attention, rule=rule))
        return lambda query, key, value, places, _: run(query, key, value, places)
    if length <= _LONGEST_SCORED_AT_ONCE:
        return partial(_at_once, rule=rule)
    return bands.in_query_tiles(partial(_at_once, rule=rule), 256)


def _at_once(
    query: Array,
    key: Array,
    value: Array,
    places: tuple[Places, Places],
    dropout_key: PRNGKeyArray | None,
    *,
    rule: Rule,
) -> Array:
    query = query / math.sqrt(query.shape[-1])
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    mixed, total, _ = rule.partial(query, key, value, places, dropout_key)
    return (mixed / total).swapaxes(1, 2)


class Attention(nnx.Module):
    """Multi-head self-attention, with the position scheme and window of layer number `index`."""

    def __init__(
        self, config: EncoderConfig, index: int, *, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        local = index in config.local_layers
        self.config, self.compute = config, compute
        self.window = config.local_window if local else None
        self.position_base = config.local_position_base if local else config.position_base
        sizes = (config.features, config.features)
        options: dict[str, Any] = {
            "use_bias": config.attention_bias,
            "compute": compute,
            "rngs": rngs,
        }
        self.query = input_projection(*sizes, **options)
        self.key = input_projection(*sizes, **options)
        self.value = input_projection(*sizes, **options)
        self.out = Linear(*sizes, kernel_init=init.DEFAULT, wide=True, **options)

    def __call__(
        self,
        inputs: Normed,
        rows: Rows,
        targets: Targets,
        rngs: nnx.Rngs | None,
    ) -> Float[Array, "rows targets features"]:
        config = self.config
        if targets is None:
            projected = project(inputs, (self.query, self.key, self.value), self.compute)
        else:
            at_targets = inputs._replace(x=take_targets(inputs.x, targets))
            projected = [
                *project(at_targets, (self.query,), self.compute),
                *project(inputs, (self.key, self.value), self.compute),
            ]
        query, key, value = (y.reshape(*y.shape[:2], config.num_heads, -1) for y in projected)
        if config.positions == "rope":
            query = self._rotate(query, take_targets(rows.positions, targets))
            key = self._rotate(key, rows.positions)
        alibi = config.positions == "alibi"
        rule = Rule(self.compute, self.window, alibi, config.attention_dropout)
        mixed = attend(
            query,
            key,
            value,
            rows,
            targets,
            rule=rule,
            dropout_key=rngs.dropout() if rngs is not None and rule.dropout else None,
        )
        return self.out(mixed.reshape(*mixed.shape[:2], -1).astype(self.compute.activation_dtype))

    def _rotate(self, x: Array, positions: Array) -> Array:
        layout, scale = self.config.position_layout, self.config.position_scale
        return rope(x, positions, base=self.position_base, layout=layout, scale=scale)
