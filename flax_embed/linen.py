"""The layers for Linen models, through `nnx.bridge`."""

from typing import Any

from flax import linen, nnx

from flax_embed import embedding


class _Bridged(embedding.TransformerEmbedding):
    def __init__(self, *args: Any, rngs: nnx.Rngs, **kwargs: Any) -> None:
        # The bridge builds the layer anew in each call. Without a key of Linen's it offers a
        # constant one, which would drop the same features at every step.
        source = next((name for name in ("dropout", "params") if name in rngs), None)
        streams = nnx.Rngs(params=rngs.params(), dropout=rngs[source or "params"]())
        super().__init__(*args, keep_rngs=source is not None, rngs=streams, **kwargs)


def TransformerEmbedding(*args: Any, name: str | None = None, **kwargs: Any) -> linen.Module:
    """Builds `flax_embed.TransformerEmbedding` as a Linen module.

    Args:
      *args: The layer's sizes.
      name: The Linen module's name.
      **kwargs: The layer's options, except `rngs`.

    Returns:
      A module whose weights are plain arrays in the "params" collection, and whose frozen segment
      embeddings are in "Frozen". Dropout draws from the "dropout" stream unless a call passes
      `deterministic=True`.

    Example:
      >>> import jax
      >>> layer, ids = TransformerEmbedding(100, 8), jax.numpy.array([[5, 17]])
      >>> layer.apply(layer.init(jax.random.key(0), ids), ids).shape
      (1, 2, 8)
    """
    return nnx.bridge.to_linen(_Bridged, *args, name=name, metadata_fn=None, **kwargs)
