"""Starting values that take a fresh encoder off the unigram plateau at once."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from flax_embed import init
from flax_embed._base.errors import InputError
from flax_embed.data.masking import unigram_log_probabilities
from flax_embed.encoder.encoder import Encoder
from flax_embed.positions import frequencies

_WAVE_FACTOR = 5  # The waves' amplitude over the token table's spread.
_GAIN = 2.2
_CONTENT_FACTOR = 0.3  # On the random query and key matrices, whose noise would hide the neighbour.


def start_at_unigram(encoder: Encoder, counts: np.ndarray) -> None:
    """Sets the head's bias to the tokens' log frequencies, so that no weight has to learn them."""
    if encoder.head is None or encoder.config.task != "masked_lm":
        raise InputError("The encoder has no masked-LM head.")
    counts = np.pad(counts, (0, encoder.config.vocab_size - len(counts)))
    encoder.head.bias[...] = jnp.asarray(unigram_log_probabilities(counts), jnp.float32)


def start_at_neighbours(encoder: Encoder) -> None:
    """Points each attention head at one nearby token; see `flax_embed.init.neighbour`.

    RoPE needs only biases. With a learned table, a few of its columns start as waves, and the query
    and key matrices turn them as RoPE would have turned those biases. Other schemes are left alone.
    """
    config = encoder.config
    rotary = config.positions == "rope"
    if not rotary and (config.positions, config.combine) != ("learned", "add"):
        return
    strength = 1.0 if rotary else _write_waves(encoder)
    for index, layer in enumerate(encoder.layers):
        for role in ("query", "key"):
            projection = getattr(layer.attention, role)
            bias = init.neighbour(
                role,
                config.num_heads,
                layer=index,
                gain=_GAIN,
                base=layer.attention.position_base,
                layout=config.position_layout if rotary else "halves",
                scale=config.position_scale if rotary else 1,
            )(jax.random.key(0), (config.features,))
            projection.kernel[...] *= _CONTENT_FACTOR
            if rotary:
                projection.bias[...] = bias
            else:
                rows = _turning_rows(bias, config.num_heads) / strength
                projection.kernel[...] = projection.kernel[...].at[: len(rows)].set(rows)


def _fast_pairs(head_features: int) -> int:
    return math.ceil(init.NEIGHBOUR_SHARE * head_features / 2)


def _write_waves(encoder: Encoder) -> Array | float:
    """Starts the first columns as cosines, then sines. Returns their amplitude after the norm."""
    config, layer = encoder.config, encoder.embed
    table: Any = layer.position_table
    head_features = config.features // config.num_heads
    steps = frequencies(head_features, config.position_base)[: _fast_pairs(head_features)]
    angles = np.outer(np.arange(len(table[...])), steps)
    ids = np.arange(config.max_length) % config.vocab_size
    amplitude = _WAVE_FACTOR * jnp.std(layer.parts(ids)[0])
    waves = amplitude * np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32)
    table[...] = table[...].at[:, : waves.shape[1]].set(waves)
    if layer.norm is None:
        return 1.0
    parts = layer.parts(ids)
    return amplitude / jnp.std(sum(part for part in parts if part is not None))


def _turning_rows(bias: Array, num_heads: int) -> Array:
    """Returns the rows that map `(cos pθ, sin pθ)` to `bias` turned by `pθ`, pair by pair."""
    first, second = bias.reshape(num_heads, 2, -1).swapaxes(0, 1)
    own_pair = np.eye(_fast_pairs(2 * first.shape[1]), first.shape[1], dtype=np.float32)
    turned = jnp.array([[first, second], [-second, first]])
    return jnp.einsum("pq,wmhq->wphmq", own_pair, turned).reshape(-1, len(bias))
