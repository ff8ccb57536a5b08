"""Starts a new head where fine-tuning has least to undo."""

import jax.numpy as jnp
import numpy as np

from flax_embed.encoder import surgery
from flax_embed.encoder.encoder import Encoder

_DENSE_RMS = 0.5  # Of the dense layer's outputs, at which tanh is still nearly linear.


def with_mean_pooling(encoder: Encoder) -> Encoder:
    """Returns an encoder whose head reads the mean over a text's tokens.

    ModernBERT's head can do just that. The others read `[CLS]`, so its attention in the last layer
    starts out even over the tokens, from a query of zero. Training goes on from there.
    """
    if encoder.config.head_norm:
        return surgery.rebuilt(encoder, pooling="mean")
    query = f"layers/{encoder.config.num_layers - 1}/attention/query/"
    weights = surgery.weights(encoder)
    zeros = {path: jnp.zeros_like(x) for path, x in weights.items() if path.startswith(query)}
    return surgery.rebuilt(encoder, zeros)


def with_identity_dense(encoder: Encoder) -> Encoder:
    """Returns an encoder whose head's dense layer passes the features on.

    BERT's pretrained one keeps what tells the next sentence from another, and saturates its tanh.
    """
    weights = {path: np.asarray(x) for path, x in surgery.weights(encoder).items() if x.ndim == 1}
    config = encoder.config
    norm = "final_norm" if config.pre_norm else f"layers/{config.num_layers - 1}/mlp_norm"
    mean_square = np.mean(weights[f"{norm}/scale"] ** 2 + weights.get(f"{norm}/bias", 0) ** 2)
    kernel = np.eye(config.features) * _DENSE_RMS / np.sqrt(mean_square)
    replaced = {"head/dense/kernel": jnp.asarray(kernel, jnp.float32)}
    if config.head_bias:
        replaced["head/dense/bias"] = jnp.zeros(config.features)
    return surgery.rebuilt(encoder, replaced)


def with_bias(encoder: Encoder, bias: np.ndarray) -> Encoder:
    """Returns an encoder whose head has this output bias."""
    return surgery.rebuilt(encoder, {"head/bias": jnp.asarray(bias, jnp.float32)})
