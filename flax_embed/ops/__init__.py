"""Small array functions that the layers share, each exact in low precision."""

from flax_embed.ops.functions import (
    check_ids,
    dropout,
    gelu,
    layer_norm,
    lookup,
    rms_norm,
    unit_length,
)
from flax_embed.ops.vocabulary_loss import cross_entropy

__all__ = [
    "check_ids",
    "cross_entropy",
    "dropout",
    "gelu",
    "layer_norm",
    "lookup",
    "rms_norm",
    "unit_length",
]
