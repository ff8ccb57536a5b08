"""The input layer of a Transformer: token + segment + position, LayerNorm, dropout."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Real

from flax_embed import init, ops
from flax_embed._base.errors import InputError, check_choice, check_positive
from flax_embed._base.options import (
    Combine,
    DropoutOrder,
    Extension,
    Layout,
    Norm,
    Positions,
    Segments,
)
from flax_embed.ops.layers import Dropout, LayerNorm
from flax_embed.positions import extend, frequencies, sinusoidal


class Frozen(nnx.Variable):
    """A weight that is not an `nnx.Param`, so that no gradient or weight decay reaches it."""


class TransformerEmbedding(nnx.Module):
    """Turns token ids into the vectors that a Transformer's first layer reads.

    >>> layer = TransformerEmbedding(100, 8, positions="sinusoidal", rngs=nnx.Rngs(0))
    >>> layer(jnp.array([[5, 17, 2]])).shape
    (1, 3, 8)

    Args:
      num_embeddings: Rows of the token table.
      features: Width of the output.
      max_length: Rows of a learned position table. No other scheme has a limit.
      positions: "rope" and "alibi" act inside attention, so here they add nothing, like "none".
      position_offset: Reserved rows at the top of a learned table; RoBERTa has 2.
      position_layout: Where the sinusoids' sines and cosines sit.
      position_base: Base of the sinusoids' wavelengths.
      position_scale: What positions are divided by before the sinusoids are taken.
      combine: Under "concat", the position takes the last `position_features` columns (a quarter
        by default), and the token and segment tables are that much narrower.
      position_features: See `combine`.
      segments: Whether the segment table is trained, frozen, frozen at zero, or absent.
      num_segments: Rows of the segment table.
      scale_tokens: Multiplies token vectors by √width. The default does so beside sinusoids only,
        which would otherwise drown a table of spread 0.02.
      norm: LayerNorm with scale and shift, with scale alone, with neither ("plain"), or none.
      epsilon: Added to the variance, which is taken in float32.
      dropout_rate: Share of the outputs to drop in training.
      dropout_order: Whether dropout comes before or after the norm.
      padding_id: A row that starts at zero and gets no gradient, from `attend` either.
      dtype: Of the output; by default `param_dtype`. Sums and the norm are float32 regardless.
      param_dtype: Of the parameters.
      embedding_init: Initialiser of the token table.
      segment_init: Initialiser of the segment table.
      position_init: Initialiser of a learned position table.
      keep_rngs: Keeps a dropout stream in the layer. If false, calls must bring their `rngs`.
      rngs: The source of randomness.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        max_length: int = 512,
        *,
        positions: Positions = "learned",
        position_offset: int = 0,
        position_layout: Layout = "interleaved",
        position_base: float = 10_000.0,
        position_scale: float = 1.0,
        combine: Combine = "add",
        position_features: int | None = None,
        segments: Segments = "on",
        num_segments: int = 2,
        scale_tokens: bool | None = None,
        norm: Norm = "on",
        epsilon: float = 1e-12,
        dropout_rate: float = 0.0,
        dropout_order: DropoutOrder = "after",
        padding_id: int | None = None,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        embedding_init: init.Initializer = init.DEFAULT,
        segment_init: init.Initializer = init.DEFAULT,
        position_init: init.Initializer = init.DEFAULT,
        keep_rngs: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        check_choice("positions", positions, Positions)
        check_choice("position_layout", position_layout, Layout)
        check_choice("segments", segments, Segments)
        check_choice("norm", norm, Norm)
        check_choice("dropout_order", dropout_order, DropoutOrder)
        check_positive(
            num_embeddings=num_embeddings,
            features=features,
            max_length=max_length,
            num_segments=num_segments,
            epsilon=epsilon,
        )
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
            table = jnp.where(self._is_padding_row(num_embeddings), 0, table)
        self.embedding = nnx.Param(table)

        segment_table = position_table = layer_norm = None
        if segments != "off":
            start = nnx.initializers.zeros if segments == "zeroed" else segment_init
            kind = nnx.Param if segments == "on" else Frozen
            segment_table = kind(start(rngs.params(), (num_segments, width), param_dtype))
        if positions == "learned":
            shape = (position_offset + max_length, self.position_features)
            position_table = nnx.Param(position_init(rngs.params(), shape, param_dtype))
        if norm != "off":
            layer_norm = LayerNorm(
                features,
                epsilon=epsilon,
                use_scale=norm != "plain",
                use_bias=norm == "on",
                param_dtype=param_dtype,
                rngs=rngs,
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
        """Embeds `ids`. `segments` default to 0, and `positions` count from 0 along the last axis.

        An id, segment or position out of range is an error where values are known. Under `jit`
        it gives a vector of NaN, never another row. `token_vectors` stand in for the rows of `ids`,
        where the caller has looked those up itself.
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
        """Returns the token, segment and position vectors in float32; None for an absent part."""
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

        segment = for_each_token("segments", self._segment_vectors(segments))
        position = for_each_token("positions", self._position_vectors(positions, shape))
        return token, segment, position

    def _token_vectors(self, ids: ArrayLike) -> Array:
        token = _rows(self.embedding[...], ids, "ids")
        if self.padding_id is None:
            return token
        padding = jnp.asarray(ids)[..., None] == self.padding_id
        return jnp.where(padding, jax.lax.stop_gradient(token), token)

    def _segment_vectors(self, segments: ArrayLike | None) -> Array | None:
        if self.segment_table is None:
            return None
        return _rows(self.segment_table[...], 0 if segments is None else segments, "segments")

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
            return _rows(table, positions, "positions")
        if length > len(table):
            raise InputError(
                f"`ids` has length {length}, but `max_length={len(table)}`. "
                "Split the text, or call `extend_positions`."
            )
        # A gather for each token, because its gradient is cheaper than a sum over the batch.
        return _rows(table, jnp.broadcast_to(jnp.arange(length), shape), "positions")

    def _is_padding_row(self, rows: int) -> Array:
        return jnp.asarray(jnp.arange(rows)[:, None] == self.padding_id)

    def tied_table(self) -> Float[Array, "num_embeddings width"]:
        """Returns the token table for a tied head: no gradient reaches the padding row."""
        table = self.embedding[...]
        if self.padding_id is None:
            return table
        return jnp.where(self._is_padding_row(len(table)), jax.lax.stop_gradient(table), table)

    def attend(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch num_embeddings"]:
        """Returns float32 logits over the vocabulary: the product of `x` with each token's row.

        With concatenated positions, only the token's columns of `x` count.
        """
        table = self.tied_table().astype(self.dtype)
        if x.shape[-1] != self.features:
            raise InputError(f"`x` has {x.shape[-1]} features, the layer {self.features}.")
        x = x[..., : table.shape[1]].astype(self.dtype)
        return jnp.einsum("...f,vf->...v", x, table, preferred_element_type=jnp.float32)

    def extend_positions(self, length: int, method: Extension = "interpolate") -> None:
        """Lengthens the learned position table in place; see `flax_embed.positions.extend`."""
        if self.position_table is None:
            raise InputError(
                f"`positions={self.positions!r}` has no table and takes any length. "
                "To interpolate sinusoids, set `position_scale`."
            )
        table = extend(self.position_table[...], length, method, reserved=self.position_offset)
        self.position_table = nnx.Param(table)


def _rows(table: Array, ids: ArrayLike, name: str) -> Array:
    """Gathers in float32, because a row's gradient is summed in the type that it was read in."""
    return ops.lookup(table.astype(jnp.float32), ids, name=name)


def _widths(
    features: int, positions: Positions, combine: Combine, position_features: int | None
) -> tuple[int, int]:
    """Returns the widths of the token vector and of the position vector."""
    check_choice("combine", combine, Combine)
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
