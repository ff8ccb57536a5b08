"""Self-attention within the documents of packed sequences."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from flax_embed._base.arrays import AnyArray
from flax_embed._base.compute import Compute
from flax_embed._base.sharding import map_over_batch, stays_on_one_device
from flax_embed.data.batch import Rows
from flax_embed.encoder.attention import bands, fused
from flax_embed.encoder.attention.softmax import AttentionSpec, Coordinates, Keys, Queries
from flax_embed.encoder.attention.tiled import tiled_attention
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.projections import input_projection, output_projection, project
from flax_embed.encoder.residual import Normed
from flax_embed.positions import rope

# Past this many entries a query, cuDNN's dense mask takes more memory than tiles of scores do.
_LONGEST_MASK = 16_384
_LONGEST_SCORED_AT_ONCE = 2048  # On an accelerator.

Targets = Int[AnyArray, "batch targets"] | None
Hidden = Float[Array, "batch targets features"]  # The hidden states at the targets.


def take_targets(x: Array, targets: Targets) -> Array:
    """Keeps the tokens at `targets` in each sequence, or all of them."""
    if targets is None:
        return x
    return jax.vmap(lambda tokens, at: tokens.at[at].get(mode="promise_in_bounds"))(x, targets)


def attend(
    query: Queries,
    key: Keys,
    value: Keys,
    rows: Rows,
    targets: Targets,
    *,
    spec: AttentionSpec,
    dropout_key: PRNGKeyArray | None = None,
) -> Queries:
    """Scaled dot-product attention from `targets`, or from every token, within documents.

    It takes the fused kernel of `spec.compute` for all that the kernel can do; none has dropout.
    """
    _, length, heads, _ = key.shape
    indices = jnp.broadcast_to(jnp.arange(length), rows.documents.shape)
    keys = Coordinates(indices, rows.documents, rows.positions)
    queries = Coordinates(*(take_targets(x, targets) for x in keys))
    kernel = spec.compute.attention if dropout_key is None else "plain"
    # XLA can split cuDNN's kernel among devices, but not Splash.
    if kernel == "splash" and targets is None and stays_on_one_device(len(key)):
        splash = map_over_batch(partial(fused.splash_attention, spec=spec))
        return splash(query, key, value, (queries, keys))
    if spec.compute.platform == "gpu":
        run = _on_gpu(spec, length, heads, cudnn=kernel == "cudnn", whole=targets is None)
        return run(query, key, value, (queries, keys), dropout_key)
    if length <= (256 if spec.compute.on_cpu else _LONGEST_SCORED_AT_ONCE):
        return _at_once(query, key, value, (queries, keys), dropout_key, spec=spec)
    tile = (128 if spec.window else 256) if spec.compute.on_cpu else 1024
    order = None if targets is None else jnp.argsort(targets)
    query, queries = jax.tree.map(partial(take_targets, targets=order), (query, queries))
    dropout_keys = None if dropout_key is None else jax.random.split(dropout_key, len(key))
    mixed = map_over_batch(partial(tiled_attention, spec=spec, tile=tile))(
        query / math.sqrt(query.shape[-1]), key, value, (queries, keys), dropout_keys
    )
    return take_targets(mixed, None if order is None else jnp.argsort(order))


def _on_gpu(
    spec: AttentionSpec, length: int, heads: int, *, cudnn: bool, whole: bool
) -> bands.Attend:
    """Returns the cheapest attention whose loops all have a fixed length."""
    # Bands copy each key twice, which pays once they leave out three quarters of the scores.
    if whole and spec.window is not None and length >= 4 * (keys := bands.band_keys(spec.window)):
        return bands.in_bands(_on_gpu(spec, keys, heads, cudnn=cudnn, whole=False), spec.window)
    if cudnn and length * (heads if spec.alibi else 1) <= _LONGEST_MASK:
        run = map_over_batch(partial(fused.cudnn_attention, spec=spec))
        return lambda query, key, value, coordinates, _: run(query, key, value, coordinates)
    if length <= _LONGEST_SCORED_AT_ONCE:
        return partial(_at_once, spec=spec)
    return bands.in_query_tiles(partial(_at_once, spec=spec), 256)


def _at_once(
    query: Array, key: Array, value: Array, pair: Any, dropout_key: Any, *, spec: AttentionSpec
) -> Array:
    query = query / math.sqrt(query.shape[-1])
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    mixed, total, _ = spec.attend(query, key, value, pair, dropout_key)
    return (mixed / total).swapaxes(1, 2)


class Attention(nnx.Module):
    """Multi-head self-attention, with the position scheme and window of layer number `index`."""

    def __init__(
        self, config: EncoderConfig, index: int, *, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        local = index in config.local_layers
        self.config = config
        self.compute = compute
        self.window = config.local_window if local else None
        self.position_base = config.local_position_base if local else config.position_base
        sizes = (config.features, config.features)
        bias = config.attention_bias
        options: dict[str, Any] = {"use_bias": bias, "compute": compute, "rngs": rngs}
        self.query = input_projection(*sizes, **options)
        self.key = input_projection(*sizes, **options)
        self.value = input_projection(*sizes, **options)
        self.out = output_projection(*sizes, **options)

    def __call__(
        self, inputs: Normed, rows: Rows, targets: Targets, rngs: nnx.Rngs | None
    ) -> Hidden:
        config = self.config
        if targets is None:
            projected = project(inputs, (self.query, self.key, self.value), self.compute)
        else:
            at_targets = inputs._replace(x=take_targets(inputs.x, targets))
            queries = project(at_targets, (self.query,), self.compute)
            projected = [*queries, *project(inputs, (self.key, self.value), self.compute)]
        query, key, value = (y.reshape(*y.shape[:2], config.num_heads, -1) for y in projected)
        if config.positions == "rope":
            query = self._rotate(query, take_targets(rows.positions, targets))
            key = self._rotate(key, rows.positions)
        alibi = config.positions == "alibi"
        spec = AttentionSpec(self.compute, self.window, alibi, config.attention_dropout)
        dropout_key = rngs.dropout() if rngs is not None and spec.dropout else None
        mixed = attend(query, key, value, rows, targets, spec=spec, dropout_key=dropout_key)
        return self.out(mixed.reshape(*mixed.shape[:2], -1).astype(self.compute.activation_dtype))

    def _rotate(self, x: Array, positions: Array) -> Array:
        layout = self.config.position_layout
        scale = self.config.position_scale
        return rope(x, positions, base=self.position_base, layout=layout, scale=scale)
