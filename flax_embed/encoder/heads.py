"""The output head, whose form the configuration gives."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from flax_embed import init
from flax_embed._base.compute import Compute
from flax_embed._base.sharding import copies
from flax_embed.encoder.block import ACTIVATIONS, make_norm
from flax_embed.encoder.config import Activation, EncoderConfig
from flax_embed.encoder.projections import output_projection
from flax_embed.encoder.self_attention import Hidden
from flax_embed.ops.layers import Dropout


class Readout(NamedTuple):
    """The factors of the logits `x @ table.T + bias`, which a loss may use more cheaply apart.

    The table and the bias come as `sharding.copies`.
    """

    x: Float[Array, "batch targets width"]
    table: Float[Array, "copies outputs width"]
    bias: Float[Array, "copies outputs"]


def head_activation(config: EncoderConfig) -> Activation | None:
    """Returns the activation of the head's dense layer, or None if it has no such layer."""
    if config.head_norm or config.has_masked_lm_head:
        return config.activation if config.head_activation == "mlp" else config.head_activation
    return config.pooler_activation if config.has_pooled_head else None


class Head(nnx.Module):
    """An optional dense layer, activation and norm; then a score for each token or label."""

    def __init__(
        self, config: EncoderConfig, table_features: int, *, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        masked_lm = config.has_masked_lm_head
        width = config.features
        self.activation = head_activation(config)
        dense = None
        if self.activation is not None:
            dense = output_projection(
                width, width, use_bias=config.head_bias, compute=compute, rngs=rngs
            )
        self.dense = nnx.data(dense)
        self.norm = nnx.data(make_norm(config, rngs) if masked_lm or config.head_norm else None)
        self.dropout = Dropout(0.0 if masked_lm else config.head_dropout)

        shape = (config.vocab_size, table_features) if masked_lm else (len(config.labels), width)
        tied = masked_lm and config.tied_head
        self.table = nnx.data(None if tied else nnx.Param(init.DEFAULT(rngs.params(), shape)))
        self.bias = nnx.Param(jnp.zeros(shape[0], jnp.float32))

    def __call__(self, x: Hidden, embeddings: Array, rngs: nnx.Rngs | None) -> Readout:
        """`embeddings` are the `sharding.copies` of the token embeddings, for a tied head."""
        if self.dense is not None and self.activation is not None:
            x = ACTIVATIONS[self.activation](self.dense(x))
        if self.norm is not None:
            x = self.norm(x)
        x = self.dropout(x, deterministic=rngs is None, rngs=rngs)
        table = embeddings if self.table is None else copies(self.table[...])
        return Readout(x[..., : table.shape[-1]], table, copies(self.bias[...]))
