"""Small array functions that the layers share, each exact in low precision."""

from flax_embed.ops.functions import check_ids, dropout, gelu, layer_norm, lookup, unit_length

__all__ = ["check_ids", "dropout", "gelu", "layer_norm", "lookup", "unit_length"]
