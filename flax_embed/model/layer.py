"""One Transformer layer, post-norm as in BERT or pre-norm as in ModernBERT."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.typing import Dtype
from jaxtyping import Array, Float

from flax_embed import init, ops
from flax_embed.data.batch import Rows
from flax_embed.layers import Dropout, LayerNorm, Linear
from flax_embed.model.attention import Attention, Targets, input_projection, take_targets
from flax_embed.model.config import Activation, EncoderConfig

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

    def __init__(self, config: EncoderConfig, index: int, *, dtype: Dtype, rngs: nnx.Rngs) -> None:
        self.config = config
        self.attention = Attention(config, index, dtype=dtype, rngs=rngs)
        # The input layer's norm serves the first pre-norm layer.
        shares_norm = config.modern and index == 0
        self.attention_norm: Any = nnx.data(None if shares_norm else make_norm(config, rngs))
        sizes = (config.features, config.mlp_features)
        options: dict[str, Any] = {"use_bias": config.mlp_bias, "dtype": dtype, "rngs": rngs}
        self.up = input_projection(*sizes, **options)
        self.gate = nnx.data(input_projection(*sizes, **options) if config.modern else None)
        self.down = Linear(*sizes[::-1], kernel_init=init.DEFAULT, **options)
        self.mlp_norm = make_norm(config, rngs)
        self.dropout = Dropout(config.dropout)

    def __call__(
        self,
        x: Float[Array, "rows length features"],
        rows: Rows,
        targets: Targets,
        rngs: nnx.Rngs | None,
    ) -> Float[Array, "rows targets features"]:
        """Returns the output at `targets` only; other columns serve just as keys and values."""
        activate = ACTIVATIONS[self.config.activation]

        def drop(y: Array) -> Array:
            return self.dropout(y, deterministic=rngs is None, rngs=rngs)

        def add(stream: Array, change: Array) -> Array:
            return stream + change.astype(stream.dtype)

        residual = take_targets(x, targets)
        if self.gate is None:
            x = add(residual, drop(self.attention(x, rows, targets, rngs)))
            x = self.attention_norm(x)
            return self.mlp_norm(add(x, drop(self.down(activate(self.up(x))))))
        x = x if self.attention_norm is None else self.attention_norm(x)
        x = add(residual, self.attention(x, rows, targets, rngs))
        y = self.mlp_norm(x)
        return add(x, self.down(drop(activate(self.up(y)) * self.gate(y))))
