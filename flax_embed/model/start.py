"""Starting values that take a fresh encoder off the unigram plateau at once."""

import jax
import jax.numpy as jnp
import numpy as np

from flax_embed import init
from flax_embed.data.masking import unigram_log_probabilities
from flax_embed.model.encoder import Encoder


def start_at_unigram(encoder: Encoder, counts: np.ndarray) -> None:
    """Sets the head's bias to the tokens' log frequencies, so that no weight has to learn them."""
    encoder.head.bias[...] = jnp.asarray(unigram_log_probabilities(counts), jnp.float32)


def start_at_neighbours(encoder: Encoder) -> None:
    """Points each attention head at one nearby token; see `flax_embed.init.neighbour`."""
    config = encoder.config
    for index, layer in enumerate(encoder.layers):
        for role in ("query", "key"):
            bias = getattr(layer.attention, role).bias
            if config.positions == "rope":
                bias[...] = init.neighbour(
                    role,
                    config.num_heads,
                    layer=index,
                    base=layer.attention.position_base,
                    layout=config.position_layout,
                    scale=config.position_scale,
                )(jax.random.key(0), bias.shape)
