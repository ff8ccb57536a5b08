"""The output head, in the form that each family has for each task."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from flax_embed import init
from flax_embed._base.compute import Compute
from flax_embed._base.sharding import copies
from flax_embed.encoder.block import ACTIVATIONS, make_norm
from flax_embed.encoder.config import Activation, EncoderConfig
from flax_embed.encoder.projections import Linear
from flax_embed.ops.layers import Dropout


class Readout(NamedTuple):
    """The factors of the logits `x @ table.T + bias`, which a loss may use more cheaply apart.

    The table and the bias come as `sharding.copies`.
    """

    x: Float[Array, "rows targets width"]
    table: Float[Array, "copies outputs width"]
    bias: Float[Array, "copies outputs"]


class Head(nnx.Module):
    """An optional dense layer, activation and norm; then a score for each token or label."""

    def __init__(
        self, config: EncoderConfig, table_features: int, *, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        masked_lm = config.task == "masked_lm"
        normed = masked_lm or config.modern
        pooler: Activation = "relu" if config.family == "distilbert" else "tanh"
        own: Activation = "gelu" if config.family.endswith("roberta") else config.activation
        self.activation = own if normed else pooler
        dense = None
        if normed or config.task != "tagging":
            dense = Linear(
                config.features,
                config.features,
                use_bias=config.head_bias,
                kernel_init=init.DEFAULT,
                compute=compute,
                wide=True,
                rngs=rngs,
            )
        self.dense = nnx.data(dense)
        self.norm = nnx.data(make_norm(config, rngs) if normed else None)
        self.dropout = Dropout(0.0 if masked_lm else config.head_dropout)

        shape = (
            (config.vocab_size, table_features)
            if masked_lm
            else (len(config.labels), config.features)
        )
        tied = masked_lm and config.tied_head
        self.table = nnx.data(None if tied else nnx.Param(init.DEFAULT(rngs.params(), shape)))
        self.bias = nnx.Param(jnp.zeros(shape[0], jnp.float32))

    def __call__(
        self,
        x: Float[Array, "rows targets features"],
        token_table: Float[Array, "copies vocabulary width"],
        rngs: nnx.Rngs | None,
    ) -> Readout:
        if self.dense is not None:
            x = ACTIVATIONS[self.activation](self.dense(x))
        if self.norm is not None:
            x = self.norm(x)
        x = self.dropout(x, deterministic=rngs is None, rngs=rngs)
        table = token_table if self.table is None else copies(self.table[...])
        return Readout(x[..., : table.shape[-1]], table, copies(self.bias[...]))
