"""The encoder: input layer, Transformer layers and a head."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from jaxtyping import Array, Float

from flax_embed import init
from flax_embed.data.batch import Rows
from flax_embed.embedding import TransformerEmbedding
from flax_embed.layers import Linear
from flax_embed.matmul import matmul
from flax_embed.model.attention import Attention, Targets, take_targets
from flax_embed.model.config import EncoderConfig
from flax_embed.model.heads import Head, Readout
from flax_embed.model.layer import EncoderLayer, make_norm
from flax_embed.options import Kernel
from flax_embed.sharding import constrain
from flax_embed.trees import map_named


class Encoder(nnx.Module):
    """A Transformer encoder over packed rows.

    Matrix products are taken in `dtype`; parameters, norms, softmax and the residual stream are
    float32. It holds no random state: dropout is on in exactly those calls that pass `rngs`.
    """

    def __init__(
        self,
        config: EncoderConfig,
        *,
        dtype: Dtype = jnp.float32,
        embedding_init: init.Initializer = init.DEFAULT,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.dtype, self.remat = config, dtype, False
        self.embed = TransformerEmbedding(
            config.vocab_size,
            config.features,
            config.max_length,
            positions=config.positions,
            position_offset=config.position_offset,
            position_layout=config.position_layout,
            position_base=config.position_base,
            position_scale=config.position_scale,
            combine=config.combine,
            segments=config.segments,
            num_segments=config.num_segments,
            scale_tokens=config.scale_tokens,
            norm=config.embedding_norm,
            epsilon=config.epsilon,
            dropout_rate=config.embedding_dropout,
            dropout_order=config.dropout_order,
            padding_id=config.padding_id,
            embedding_init=embedding_init,
            keep_rngs=False,
            rngs=rngs,
        )
        self.layers = nnx.List(
            EncoderLayer(config, index, dtype=dtype, rngs=rngs)
            for index in range(config.num_layers)
        )
        self.final_norm = nnx.data(make_norm(config, rngs) if config.modern else None)
        head = None
        if config.task != "none":
            head = Head(config, self.embed.embedding.shape[1], dtype=dtype, rngs=rngs)
        self.head = nnx.data(head)

    def __call__(
        self, rows: Rows, targets: Targets = None, *, rngs: nnx.Rngs | None = None
    ) -> Float[Array, "rows targets features"]:
        """Returns the hidden states at `targets`, by default at every column.

        Naming targets spares most of the last layer's work on the other columns.
        """
        x = self.embed(
            constrain(rows.ids, "scored_rows"),  # Each device looks in its own part of the table.
            segments=rows.segments,
            positions=rows.positions,
            deterministic=rngs is None,
            rngs=rngs,
        )
        apply = nnx.remat(EncoderLayer.__call__) if self.remat else EncoderLayer.__call__
        for index, layer in enumerate(self.layers, 1):
            wanted = targets if index == len(self.layers) else None
            x = constrain(apply(layer, constrain(x, "rows"), rows, wanted, rngs), "rows")
        return x if self.final_norm is None else self.final_norm(x)

    def document_means(
        self, rows: Rows, targets: Targets, *, rngs: nnx.Rngs | None = None
    ) -> Float[Array, "rows targets features"]:
        """Returns the mean hidden state of the document in which each target lies."""
        members = take_targets(rows.documents, targets)[:, :, None] == rows.documents[:, None, :]
        shares = members.astype(jnp.float32) / members.sum(-1, jnp.float32, keepdims=True)
        return jnp.matmul(shares, self(rows, rngs=rngs), precision=jax.lax.Precision.HIGHEST)

    def readout(
        self, rows: Rows, targets: Targets = None, *, rngs: nnx.Rngs | None = None
    ) -> Readout:
        """Runs the encoder and all of the head but its last product."""
        if self.head is None:
            raise ValueError("This encoder has no head.")
        pooled = (
            self.config.task in ("classification", "regression") and self.config.pooling == "mean"
        )
        x = (self.document_means if pooled else self)(rows, targets, rngs=rngs)
        return self.head(x, self.embed.tied_table(), rngs)

    def logits(
        self, rows: Rows, targets: Targets = None, *, rngs: nnx.Rngs | None = None
    ) -> Float[Array, "rows targets outputs"]:
        """Returns the head's float32 outputs: a score for each token or label, or one number."""
        x, table, bias = self.readout(rows, targets, rngs=rngs)
        scores = matmul(x, table, dtype=self.dtype, transpose_right=True)
        return scores.astype(jnp.float32) + bias[None, None]

    def in_precision(
        self, dtype: Dtype, *, attention: Kernel = "auto", remat: bool = False
    ) -> "Encoder":
        """Returns an encoder that shares these weights and multiplies in `dtype`.

        `attention` names a fused kernel. With `remat`, the backward pass computes each layer again
        in place of keeping its activations.
        """
        twin = nnx.merge(*nnx.split(self))
        twin.set_attributes(Encoder, Attention, Linear, dtype=dtype)
        twin.remat = remat
        for layer in twin.layers:
            layer.attention.kernel = attention
        return twin


def abstract_encoder(config: EncoderConfig, dtype: Dtype = jnp.float32) -> Encoder:
    """Returns an encoder whose weights are only shapes."""

    def build() -> Encoder:
        # Shapes need no fresh keys, and tracing a stream of them would slow every load.
        key = jax.random.key(0)
        one_key: Any = SimpleNamespace(params=lambda: key)
        return Encoder(config, dtype=dtype, rngs=one_key)

    return nnx.eval_shape(build)


def encoder_from_weights(like: Encoder, weights: Mapping[str, Array]) -> Encoder:
    """Returns an encoder built as `like` is, with `weights` (by path) in place of its own."""
    graphdef, state = nnx.split(like)
    return nnx.merge(graphdef, map_named(weights.get, state))
