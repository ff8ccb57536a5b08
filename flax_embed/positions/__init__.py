"""Position schemes: sinusoids, RoPE, ALiBi, T5's relative bias, and resized position embeddings."""

from flax_embed.positions.alibi import alibi_bias, alibi_slopes
from flax_embed.positions.grids import resize_grid, sinusoidal_2d
from flax_embed.positions.lengthening import extend, hierarchical, interpolate, tile
from flax_embed.positions.relative import RelativeBias, relative_buckets
from flax_embed.positions.rope_scaling import rope_frequencies
from flax_embed.positions.sinusoids import rope, sinusoidal
from flax_embed.positions.wrappers import with_alibi, with_rope

__all__ = [
    "RelativeBias",
    "alibi_bias",
    "alibi_slopes",
    "extend",
    "hierarchical",
    "interpolate",
    "relative_buckets",
    "resize_grid",
    "rope",
    "rope_frequencies",
    "sinusoidal",
    "sinusoidal_2d",
    "tile",
    "with_alibi",
    "with_rope",
]
