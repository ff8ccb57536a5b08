"""The input layer of a Transformer: token + segment + position, LayerNorm, dropout."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Real

from flax_embed import init, ops
from flax_embed._base import options
from flax_embed._base.arrays import AnyArray
from flax_embed._base.errors import InputError, check_choice, check_positive
from flax_embed.ops.layers import Dropout, LayerNorm
from flax_embed.positions import extend, frequencies, sinusoidal


class Frozen(nnx.Variable):
    """A weight that is not an `nnx.Param`, so that no gradient or weight decay reaches it."""


class TransformerEmbedding(nnx.Module):
    """Turns token ids into the vectors that a Transformer's first layer reads.

    It sums token, segment and position embeddings, then applies LayerNorm and dropout, as in BERT.

    Args:
      num_embeddings: The size of the vocabulary.
      features: Width of the output.
      max_length: The number of learned position embeddings. No other scheme has a limit.
      positions: "learned" or "sinusoidal". "rope" and "alibi" act inside attention, so here they
        add nothing, like "none".
      position_offset: Reserved embeddings before the first learned position; RoBERTa has 2.
      position_layout: Where the sinusoids' sines and cosines sit.
      position_base: Base of the sinusoids' wavelengths.
      position_scale: What positions are divided by before the sinusoids are taken.
      combine: Under "concat", the position takes the last `position_features` features (a quarter
        by default), and the token and segment embeddings are that much narrower.
      position_features: See `combine`.
      segments: Whether the segment embeddings are trained, frozen, frozen at zero, or absent.
      num_segments: The number of segment (token type) embeddings.
      scale_tokens: Multiplies token embeddings by √width. The default does so beside sinusoids
        only, which would otherwise drown embeddings of standard deviation 0.02.
      norm: LayerNorm with scale and bias, with scale alone, with neither ("plain"), or none.
      epsilon: Added to the variance, which is taken in float32.
      dropout_rate: The fraction of the outputs to drop in training.
      dropout_order: Whether dropout comes before or after the norm.
      padding_id: A token whose embedding starts at zero and gets no gradient, from `attend` either.
      dtype: Of the output; by default `param_dtype`. Sums and the norm are float32 regardless.
      param_dtype: Of the parameters.
      embedding_init: Initialiser of the token embeddings.
      segment_init: Initialiser of the segment embeddings.
      position_init: Initialiser of learned position embeddings.
      keep_rngs: Keeps a dropout stream in the layer. If false, calls must bring their `rngs`.
      rngs: The source of randomness.

    Raises:
      InputError: If an option is not one of its choices, is out of range, or contradicts another.

    Example:
      >>> layer = TransformerEmbedding(100, 8, positions="sinusoidal", rngs=nnx.Rngs(0))
      >>> layer(jnp.array([[5, 17, 2]])).shape
      (1, 3, 8)
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        max_length: int = 512,
        *,
        positions: options.Positions = "learned",
        position_offset: int = 0,
        position_layout: options.Layout = "interleaved",
        position_base: float = 10_000.0,
        position_scale: float = 1.0,
        combine: options.Combine = "add",
        position_features: int | None = None,
        segments: options.Segments = "on",
        num_segments: int = 2,
        scale_tokens: bool | None = None,
        norm: options.Norm = "on",
        epsilon: float = 1e-12,
        dropout_rate: float = 0.0,
        dropout_order: options.DropoutOrder = "after",
        padding_id: int | None = None,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        embedding_init: init.Initializer = init.DEFAULT,
        segment_init: init.Initializer = init.DEFAULT,
        position_init: init.Initializer = init.DEFAULT,
        keep_rngs: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        check_choice("positions", positions, options.Positions)
        check_choice("position_layout", position_layout, options.Layout)
        check_choice("segments", segments, options.Segments)
        check_choice("norm", norm, options.Norm)
        check_choice("dropout_order", dropout_order, options.DropoutOrder)
        check_positive(num_embeddings=num_embeddings, features=features, max_length=max_length)
        check_positive(num_segments=num_segments, epsilon=epsilon)
        if not 0 <= dropout_rate < 1:
            raise InputError(f"`dropout_rate={dropout_rate}` must be at least 0 and below 1.")
        width, self.position_features = _widths(features, positions, combine, position_features)
        if positions == "sinusoidal":
            frequencies(self.position_features, position_base)  # Refuses an odd width now.

        self.features = features
        self.positions = positions
        self.position_offset = position_offset
        self.position_layout = position_layout
        self.position_base = position_base
        self.position_scale = position_scale
        self.combine = combine
        self.scale_tokens = positions == "sinusoidal" if scale_tokens is None else scale_tokens
        self.dropout_order = dropout_order
        self.padding_id = padding_id
        self.dtype = param_dtype if dtype is None else dtype

        table = embedding_init(rngs.params(), (num_embeddings, width), param_dtype)
        if padding_id is not None:
            ops.check_ids(padding_id, num_embeddings, name="padding_id")
            table = jnp.where(self._is_padding(num_embeddings), 0, table)
        self.embedding = nnx.Param(table)

        segment_table = position_table = layer_norm = None
        if segments != "off":
            initializer = nnx.initializers.zeros if segments == "zeroed" else segment_init
            kind = nnx.Param if segments == "on" else Frozen
            segment_table = kind(initializer(rngs.params(), (num_segments, width), param_dtype))
        if positions == "learned":
            shape = (position_offset + max_length, self.position_features)
            position_table = nnx.Param(position_init(rngs.params(), shape, param_dtype))
        if norm != "off":
            affine: Any = {"use_scale": norm != "plain", "use_bias": norm == "on"}
            layer_norm = LayerNorm(
                features, epsilon=epsilon, param_dtype=param_dtype, rngs=rngs, **affine
            )
        self.segment_table = nnx.data(segment_table)
        self.position_table = nnx.data(position_table)
        self.norm = nnx.data(layer_norm)
        self.dropout = Dropout(dropout_rate, rngs=rngs if keep_rngs and dropout_rate else None)

    @property
    def max_length(self) -> int | None:
        """The most positions that the layer has, or None if there is no limit."""
        table = self.position_table
        return None if table is None else table.shape[0] - self.position_offset

    def __call__(
        self,
        ids: Int[ArrayLike, "*batch length"],
        *,
        segments: Int[ArrayLike, "*#batch length"] | None = None,
        positions: Real[ArrayLike, "*#batch length"] | None = None,
        token_vectors: Float[Array, "*batch length width"] | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Float[Array, "*batch length features"]:
        """Embeds `ids`.

        Args:
          ids: Token ids.
          segments: Segment (token type) ids; by default all 0.
          positions: By default they count from 0 along the last axis.
          token_vectors: The embeddings of `ids`, if the caller has looked them up itself.
          deterministic: Turns dropout off. By default the layer follows `train()` and `eval()`.
          rngs: Holds a "dropout" stream to use in place of the layer's own.

        Returns:
          A vector in `dtype` for each id. Under `jit`, an id, segment or position that is out of
          range gives a vector of NaN, never another token's embedding.

        Raises:
          InputError: If one is out of range and its value is known, if the shapes disagree, or if
            dropout has no `rngs`.
          TypeError: If `ids` are not integers.

        Example::

          x = layer(ids, segments=token_type_ids, deterministic=True)
        """
        x, segment, position = self.parts(
            ids, segments=segments, positions=positions, token_vectors=token_vectors
        )
        if segment is not None:
            x += segment
        if position is not None:
            x = x + position if self.combine == "add" else jnp.concatenate([x, position], axis=-1)
        if self.dropout_order == "before":
            x = self.dropout(x, deterministic=deterministic, rngs=rngs)
        if self.norm is not None:
            x = self.norm(x)
        if self.dropout_order == "after":
            x = self.dropout(x, deterministic=deterministic, rngs=rngs)
        return x.astype(self.dtype)

    def parts(
        self,
        ids: Int[ArrayLike, "*batch length"],
        *,
        segments: Int[ArrayLike, "*#batch length"] | None = None,
        positions: Real[ArrayLike, "*#batch length"] | None = None,
        token_vectors: Float[Array, "*batch length width"] | None = None,
    ) -> tuple[Array, Array | None, Array | None]:
        """Looks up the embeddings that a call combines.

        Args:
          ids: Token ids.
          segments: As in `__call__`.
          positions: As in `__call__`.
          token_vectors: As in `__call__`.

        Returns:
          Each id's token, segment and position embedding, in float32; None for an absent part.

        Raises:
          InputError: If an input is out of range, or the shapes disagree.

        Example:
          >>> layer = TransformerEmbedding(100, 8, positions="sinusoidal", rngs=nnx.Rngs(0))
          >>> token, segment, position = layer.parts(jnp.array([[5, 17, 2]]))
          >>> position[0, 0].tolist()
          [0.0, 1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 1.0]
        """
        shape = jnp.shape(ids)
        if not shape:
            raise InputError(f"`ids={ids}` needs a length axis.")
        token = self._token_vectors(ids) if token_vectors is None else token_vectors
        if self.scale_tokens:
            token *= math.sqrt(token.shape[-1])

        def for_each_token(name: str, vectors: Array | None) -> Array | None:
            if vectors is None:
                return None
            try:
                return jnp.broadcast_to(vectors.astype(jnp.float32), (*shape, vectors.shape[-1]))
            except ValueError:
                message = f"`{name}` of shape {vectors.shape[:-1]} do not fit `ids` of {shape}."
                raise InputError(message) from None

        segment = None
        if self.segment_table is not None:
            segment_ids = 0 if segments is None else segments
            segment = _lookup(self.segment_table[...], segment_ids, "segments")
        position = self._position_vectors(positions, shape)
        return token, for_each_token("segments", segment), for_each_token("positions", position)

    def _token_vectors(self, ids: ArrayLike) -> Array:
        token = _lookup(self.embedding[...], ids, "ids")
        if self.padding_id is None:
            return token
        padding = jnp.asarray(ids)[..., None] == self.padding_id
        return jnp.where(padding, jax.lax.stop_gradient(token), token)

    def _position_vectors(
        self, positions: ArrayLike | None, shape: tuple[int, ...]
    ) -> Array | None:
        length = shape[-1]
        if self.positions == "sinusoidal":
            return sinusoidal(
                jnp.arange(length) if positions is None else positions,
                self.position_features,
                base=self.position_base,
                layout=self.position_layout,
                scale=self.position_scale,
            )
        if self.position_table is None:
            return None
        table = self.position_table[...][self.position_offset :]
        if positions is not None:
            return _lookup(table, positions, "positions")
        if length > len(table):
            raise InputError(
                f"`ids` has length {length}, but `max_length={len(table)}`. "
                "Split the text, or call `extend_positions`."
            )
        # A gather for each token, because its gradient is cheaper than a sum over the batch.
        return _lookup(table, jnp.broadcast_to(jnp.arange(length), shape), "positions")

    def _is_padding(self, num_embeddings: int) -> Array:
        return jnp.asarray(jnp.arange(num_embeddings)[:, None] == self.padding_id)

    def tied_table(self) -> Float[Array, "num_embeddings width"]:
        """Gives the token embeddings to an output head that is tied to them.

        Returns:
          The embedding table, through which no gradient reaches the padding token's embedding.

        Example::

          logits = hidden @ layer.tied_table().T + bias
        """
        table = jnp.asarray(self.embedding[...])
        if self.padding_id is None:
            return table
        return jnp.where(self._is_padding(len(table)), jax.lax.stop_gradient(table), table)

    def attend(
        self, x: Float[AnyArray, "*batch features"]
    ) -> Float[Array, "*batch num_embeddings"]:
        """Scores `x` against every token's embedding, as `nnx.Embed.attend` does.

        Args:
          x: Hidden states. With concatenated positions, only the token's features count.

        Returns:
          Logits over the vocabulary, in float32.

        Raises:
          InputError: If `x` is not `features` wide.

        Example:
          >>> TransformerEmbedding(100, 8, rngs=nnx.Rngs(0)).attend(jnp.ones((3, 8))).shape
          (3, 100)
        """
        table = self.tied_table().astype(self.dtype)
        if x.shape[-1] != self.features:
            raise InputError(f"`x` has {x.shape[-1]} features, the layer {self.features}.")
        x = x[..., : table.shape[1]].astype(self.dtype)
        return jnp.einsum("...f,vf->...v", x, table, preferred_element_type=jnp.float32)

    def extend_positions(self, length: int, method: options.Extension = "interpolate") -> None:
        """Lengthens the learned position embeddings in place.

        Args:
          length: The new `max_length`.
          method: See `flax_embed.positions.extend`.

        Raises:
          InputError: If the positions are not learned, or `method` cannot reach `length`.

        Example::

          layer.extend_positions(1024, "tile")
        """
        if self.position_table is None:
            raise InputError(
                f"`positions={self.positions!r}` has no table and takes any length. "
                "To interpolate sinusoids, set `position_scale`."
            )
        table = extend(self.position_table[...], length, method, reserved=self.position_offset)
        self.position_table = nnx.Param(table)


def _lookup(table: Array, ids: ArrayLike, name: str) -> Array:
    """Gathers in float32, as an embedding's gradient is summed in the dtype it was read in."""
    return ops.lookup(table.astype(jnp.float32), ids, name=name)


def _widths(
    features: int,
    positions: options.Positions,
    combine: options.Combine,
    position_features: int | None,
) -> tuple[int, int]:
    """Returns the widths of the token vector and of the position vector."""
    check_choice("combine", combine, options.Combine)
    if combine == "add":
        if position_features not in (None, features):
            raise InputError(f"`position_features={position_features}` needs `combine='concat'`.")
        return features, features
    if positions not in ("learned", "sinusoidal"):
        raise InputError(f"`positions={positions!r}` has no vector to concatenate.")
    taken = features // 8 * 2 if position_features is None else position_features
    if not 0 < taken < features:
        raise InputError(f"`position_features={taken}` must lie between 0 and {features}.")
    return features - taken, taken
