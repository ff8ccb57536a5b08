"""Scaled dot-product attention, by the cheapest route for the platform and the lengths."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from flax_embed._base.arrays import AnyArray
from flax_embed._base.sharding import map_over_batch, stays_on_one_device
from flax_embed.attention import bands, fused
from flax_embed.attention.softmax import AttentionSpec, CoordinatePair, Coordinates, Keys, Queries
from flax_embed.attention.tiled import tiled_attention

# Past this many entries a query, cuDNN's dense mask takes more memory than tiles of scores do.
_LONGEST_MASK = 16_384
_LONGEST_SCORED_AT_ONCE = 2048  # On an accelerator.
_FEW_QUERIES = 4  # As in decoding. Their scores are smaller than the keys.

Targets = Int[AnyArray, "batch targets"] | None


def take_targets(x: Array, targets: Targets) -> Array:
    """Keeps the tokens at `targets` in each sequence, or all of them."""
    if targets is None:
        return x
    return jax.vmap(lambda tokens, at: tokens.at[at].get(mode="promise_in_bounds"))(x, targets)


def attend(
    query: Queries,
    key: Keys,
    value: Keys,
    keys: Coordinates,
    queries: Coordinates | None = None,
    *,
    spec: AttentionSpec,
    dropout_key: PRNGKeyArray | None = None,
) -> Queries:
    """Attends from `queries`, which by default stand where the keys do.

    It takes the fused kernel of `spec.compute` for all that the kernel can do; none has dropout.
    """
    compute, length = spec.compute, key.shape[1]
    whole = queries is None
    pair = keys if queries is None else queries, keys
    kernel = compute.attention if dropout_key is None else "plain"
    # XLA can split cuDNN's kernel among devices, but neither Splash nor a loop over tiles.
    unsplit = stays_on_one_device(len(key))
    if kernel == "splash" and whole and unsplit:
        return map_over_batch(partial(fused.splash_attention, spec=spec))(query, key, value, pair)
    short = length <= (256 if compute.on_cpu else _LONGEST_SCORED_AT_ONCE)
    if query.shape[1] <= _FEW_QUERIES or (short and compute.platform != "gpu"):
        return _at_once(query, key, value, pair, dropout_key, spec=spec)
    if compute.platform == "gpu" or not unsplit or spec.learned_bias is not None:
        run = _in_fixed_loops(spec, length, query.shape[2], cudnn=kernel == "cudnn", whole=whole)
        return run(query, key, value, pair, dropout_key)
    return _in_tiles(query, key, value, pair, dropout_key, spec=spec, in_order=whole)


def _in_tiles(
    query: Array,
    key: Array,
    value: Array,
    pair: CoordinatePair,
    dropout_key: Any,
    *,
    spec: AttentionSpec,
    in_order: bool,
) -> Array:
    tile = (128 if spec.window else 256) if spec.compute.on_cpu else 1024
    order = None if in_order else jnp.argsort(pair[0].indices)
    query, queries = jax.tree.map(partial(take_targets, targets=order), (query, pair[0]))
    dropout_keys = None if dropout_key is None else jax.random.split(dropout_key, len(key))
    mixed = map_over_batch(partial(tiled_attention, spec=spec, tile=tile))(
        spec.scaled(query), key, value, (queries, pair[1]), dropout_keys
    )
    return take_targets(mixed, None if order is None else jnp.argsort(order))


def _in_fixed_loops(
    spec: AttentionSpec, length: int, heads: int, *, cudnn: bool, whole: bool
) -> bands.Attend:
    """Returns the cheapest attention whose loops all have a fixed length."""
    # Bands copy each key twice, which pays once they leave out three quarters of the scores.
    if whole and spec.window is not None and length >= 4 * (keys := bands.band_keys(spec.window)):
        return bands.in_bands(
            _in_fixed_loops(spec, keys, heads, cudnn=cudnn, whole=False), spec.window
        )
    masked = not (whole and fused.needs_no_mask(spec, length))
    entries = length * (heads if spec.alibi else masked)
    if cudnn and entries <= _LONGEST_MASK:
        run = map_over_batch(partial(fused.cudnn_attention, spec=spec, masked=masked))
        return lambda query, key, value, coordinates, _: run(query, key, value, coordinates)
    if length <= _LONGEST_SCORED_AT_ONCE:
        return partial(_at_once, spec=spec)
    return bands.in_query_tiles(partial(_at_once, spec=spec), 256)


def _at_once(
    query: Array, key: Array, value: Array, pair: Any, dropout_key: Any, *, spec: AttentionSpec
) -> Array:
    query = spec.scaled(query)
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    mixed, total, _ = spec.attend(query, key, value, pair, dropout_key)
    return (mixed / total).swapaxes(1, 2)
