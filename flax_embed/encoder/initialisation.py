"""Initialisations that take a fresh encoder off the unigram plateau at once."""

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
from flax_embed.positions.sinusoids import pair_frequencies

_AMPLITUDE_FACTOR = 5  # The sinusoids' amplitude over the token embeddings' standard deviation.
_GAIN = 2.2
_CONTENT_FACTOR = 0.3  # On the random query and key matrices, whose noise would hide the neighbour.


def start_at_unigram(encoder: Encoder, counts: np.ndarray) -> None:
    """Sets the head's bias to the tokens' log frequencies, so that no weight has to learn them.

    Args:
      encoder: A new masked LM, which is changed in place.
      counts: How often each token occurs. Tokens past its end count as unseen.

    Raises:
      InputError: If the encoder has no masked-LM head.

    Example::

      start_at_unigram(encoder, tokenize(corpus, tokenizer).counts)
    """
    if encoder.head is None or not encoder.config.has_masked_lm_head:
        raise InputError("The encoder has no masked-LM head.")
    counts = np.pad(counts, (0, encoder.config.vocab_size - len(counts)))
    encoder.head.bias[...] = jnp.asarray(unigram_log_probabilities(counts), jnp.float32)


def start_at_neighbours(encoder: Encoder) -> None:
    """Points each attention head at one nearby token; see `flax_embed.init.neighbour`.

    RoPE needs only biases. With learned position embeddings, a few of their features are set to
    sinusoids, which the query and key matrices rotate as RoPE would have rotated those biases.
    Other position schemes are left alone.

    Args:
      encoder: A new encoder, which is changed in place.

    Example::

      encoder = Encoder(config, rngs=nnx.Rngs(0))
      start_at_neighbours(encoder)
    """
    config = encoder.config
    rotary = config.positions == "rope"
    if not rotary and (config.positions, config.combine) != ("learned", "add"):
        return
    strength = 1.0 if rotary else _write_sinusoids(encoder)
    for index, layer in enumerate(encoder.layers):
        for role in ("query", "key"):
            projection = getattr(layer.attention, role)
            bias = init.neighbour(
                role,
                config.num_heads,
                layer=index,
                gain=_GAIN,
                base=config.rope_parameters(local=index in config.local_layers)["rope_theta"],
                layout=config.position_layout if rotary else "halves",
                scale=config.position_scale if rotary else 1,
            )(jax.random.key(0), (config.features,))
            projection.kernel[...] *= _CONTENT_FACTOR
            if rotary:
                projection.bias[...] = bias
            else:
                kernel = _rotation_kernel(bias, config.num_heads) / strength
                projection.kernel[...] = projection.kernel[...].at[: len(kernel)].set(kernel)


def _fast_pairs(head_features: int) -> int:
    return math.ceil(init.NEIGHBOUR_SHARE * head_features / 2)


def _write_sinusoids(encoder: Encoder) -> Array | float:
    """Sets the first features to cosines, then sines. Returns their amplitude after the norm."""
    config = encoder.config
    table: Any = encoder.embed.position_table
    pairs = _fast_pairs(config.head_features)
    steps = pair_frequencies(config.head_features, config.position_base)[:pairs]
    angles = np.outer(np.arange(len(table[...])), steps)
    ids = np.arange(config.max_length) % config.vocab_size
    amplitude = _AMPLITUDE_FACTOR * jnp.std(encoder.embed.parts(ids)[0])
    sinusoids = amplitude * np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32)
    table[...] = table[...].at[:, : sinusoids.shape[1]].set(sinusoids)
    if encoder.embed.norm is None:
        return 1.0
    return amplitude / jnp.std(sum(part for part in encoder.embed.parts(ids) if part is not None))


def _rotation_kernel(bias: Array, num_heads: int) -> Array:
    """Returns the kernel that maps `(cos pθ, sin pθ)` to `bias` rotated by `pθ`, pair by pair."""
    first, second = bias.reshape(num_heads, 2, -1).swapaxes(0, 1)
    own_pair = np.eye(_fast_pairs(2 * first.shape[1]), first.shape[1], dtype=np.float32)
    rotated = jnp.array([[first, second], [-second, first]])
    return jnp.einsum("pq,wmhq->wphmq", own_pair, rotated).reshape(-1, len(bias))
