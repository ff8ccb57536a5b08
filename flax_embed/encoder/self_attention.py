"""The encoder's attention layers, which can leave out the queries that nobody reads."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from flax_embed import init
from flax_embed._base.compute import Compute
from flax_embed._base.options import Kernel
from flax_embed.attention.dispatch import Targets, take_targets
from flax_embed.attention.kernels import with_best_kernel
from flax_embed.attention.multi_head import Attention
from flax_embed.attention.softmax import AttentionSpec, Coordinates
from flax_embed.data.batch import Rows
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.projections import keep_variance, project
from flax_embed.encoder.residual import Normed

Hidden = Float[Array, "batch targets features"]  # The hidden states at the targets.


class SelfAttention(Attention):
    """Attention with the position scheme and window of the encoder's layer number `index`."""

    def __init__(
        self, config: EncoderConfig, index: int, *, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        local = index in config.local_layers
        scheme: dict[str, Any] = {"positions": "alibi"} if config.positions == "alibi" else {}
        if config.positions == "rope":
            scheme = {
                "positions": "rope",
                "rope_parameters": config.rope_parameters(local=local),
                "rope_layout": config.position_layout,
            }
        super().__init__(
            config.num_heads,
            config.features,
            **scheme,
            window=config.local_window if local else None,
            use_bias=config.attention_bias,
            dropout_rate=config.attention_dropout,
            dtype=compute,
            kernel_init=keep_variance,
            out_kernel_init=init.DEFAULT,
            keep_rngs=False,
            rngs=rngs,
        )

    def at_targets(
        self, inputs: Normed, rows: Rows, targets: Targets, rngs: nnx.Rngs | None
    ) -> Hidden:
        """Returns the float32 output at `targets`, with a norm folded into the projections."""
        indices = jnp.broadcast_to(jnp.arange(rows.ids.shape[1]), rows.ids.shape)
        keys = Coordinates(indices, rows.documents, rows.positions)
        queries = None
        if targets is None:
            query, key, value = project(inputs, (self.query, self.key, self.value), self.compute)
        else:
            queries = Coordinates(*(take_targets(x, targets) for x in keys))
            at_targets = inputs._replace(x=take_targets(inputs.x, targets))
            (query,) = project(at_targets, (self.query,), self.compute)
            key, value = project(inputs, (self.key, self.value), self.compute)
        query = self._heads(query, (queries or keys).positions)
        key, value = self._heads(key, keys.positions), self._heads(value)
        dropout_key = self.dropout.next_key(rngs is None, rngs)
        return self._mix(query, key, value, keys, queries, dropout_key, packed=True)


def choose_compute(
    config: EncoderConfig,
    dtype: DTypeLike,
    attention: Kernel = "auto",
    *,
    remat: bool = False,
    dropout: bool = False,
    platform: str | None = None,
    on_every_host: Callable[[bool], bool] = bool,
) -> Compute:
    """Returns the fastest way to run an encoder; see `with_best_kernel`.

    `dropout` says that every call will drop attention weights. `platform` is by default this
    machine's.
    """
    spec = AttentionSpec(
        Compute(dtype, platform or jax.default_backend()),
        window=config.local_window if config.local_layers else None,
        alibi=config.positions == "alibi",
        dropout=float(dropout),
    )
    compute = with_best_kernel(spec, config.head_features, attention, on_every_host=on_every_host)
    return dataclasses.replace(compute, remat=remat)
