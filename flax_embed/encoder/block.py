"""One Transformer layer, post-norm as in BERT or pre-norm as in ModernBERT."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from flax_embed import ops
from flax_embed._base.compute import Compute
from flax_embed.attention.dispatch import Targets, take_targets
from flax_embed.data.batch import Rows
from flax_embed.encoder.config import Activation, EncoderConfig
from flax_embed.encoder.projections import input_projection, output_projection, project
from flax_embed.encoder.residual import Normed, branch, normalize
from flax_embed.encoder.self_attention import Hidden, SelfAttention
from flax_embed.ops.layers import Dropout, LayerNorm
from flax_embed.ops.matmul import add

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "gelu": ops.gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jax.nn.tanh,
}


def make_norm(config: EncoderConfig, rngs: nnx.Rngs) -> LayerNorm:
    """Returns a LayerNorm as the configuration has them."""
    return LayerNorm(config.features, epsilon=config.epsilon, use_bias=config.norm_bias, rngs=rngs)


class EncoderLayer(nnx.Module):
    """Attention, then an MLP, each added to a float32 residual stream."""

    def __init__(
        self, config: EncoderConfig, index: int, *, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.compute = compute
        self.attention = SelfAttention(config, index, compute=compute, rngs=rngs)
        # The input layer's norm serves the first pre-norm layer.
        shares_norm = config.pre_norm and index == 0
        self.attention_norm: Any = nnx.data(None if shares_norm else make_norm(config, rngs))
        sizes = (config.features, config.mlp_features)
        options: dict[str, Any] = {"use_bias": config.mlp_bias, "compute": compute, "rngs": rngs}
        self.up = input_projection(*sizes, **options)
        self.gate = nnx.data(input_projection(*sizes, **options) if config.gated_mlp else None)
        self.down = output_projection(*sizes[::-1], **options)
        self.mlp_norm = make_norm(config, rngs)
        self.dropout = Dropout(config.dropout)

    def __call__(
        self,
        x: Float[Array, "batch length features"],
        rows: Rows,
        targets: Targets,
        rngs: nnx.Rngs | None,
    ) -> Hidden:
        """Returns the output at `targets` only; other tokens serve just as keys and values."""
        compute = self.compute
        drop = partial(self.dropout, deterministic=rngs is None, rngs=rngs)
        if self.config.pre_norm:
            x, inputs = branch(x, self.attention_norm, compute)
            attended = self.attention.at_targets(inputs, rows, targets, rngs)
            x = add(attended, take_targets(x, targets), compute)
            x, inputs = branch(x, self.mlp_norm, compute)
            hidden = drop(self._expand(inputs)).astype(compute.activation_dtype)
            return add(self.down(hidden), x, compute)
        attended = drop(self.attention.at_targets(Normed(x), rows, targets, rngs))
        x = add(attended, take_targets(x, targets), compute)
        x = normalize(x, self.attention_norm, compute)
        hidden = self._expand(Normed(x)).astype(compute.activation_dtype)
        return normalize(add(drop(self.down(hidden)), x, compute), self.mlp_norm, compute)

    def _expand(self, inputs: Normed) -> Array:
        """Returns the MLP's hidden activations, in float32."""
        activate = ACTIVATIONS[self.config.activation]
        if self.gate is None:
            return activate(self.up(inputs.applied()).astype(jnp.float32))
        up, gate = project(inputs, (self.up, self.gate), self.compute, apart=False)
        return activate(up.astype(jnp.float32)) * gate.astype(jnp.float32)
