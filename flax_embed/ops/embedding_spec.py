"""What the input layer computes, as pure functions that its NNX and Linen modules share."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax.typing import Dtype
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from flax_embed._base import options
from flax_embed._base.arrays import AnyArray
from flax_embed._base.errors import InputError, check_choice, check_positive
from flax_embed._base.partitioning import with_auto_axes
from flax_embed.ops.functions import lookup
from flax_embed.positions.sinusoids import BASE, pair_frequencies, sinusoidal

Parts = tuple[Array, Array | None, Array | None]
Layer = Callable[[Array], Array]

# Options that only one position scheme reads, with their defaults.
_SCHEME_OPTIONS = {
    "position_offset": ("learned", 0),
    "position_layout": ("sinusoidal", "interleaved"),
    "position_base": ("sinusoidal", BASE),
    "position_scale": ("sinusoidal", 1.0),
}


class Tables(NamedTuple):
    """The layer's embedding tables, each None if it has no such thing."""

    tokens: Array
    segments: Array | None
    positions: Array | None
    padding: Array | None
    """The padding token's embedding, if it is kept apart from `tokens`."""


def scheme_options(source: Any) -> dict[str, Any]:
    """Returns those position options of `source` that the layer reads under its `positions`."""
    names = (name for name, (scheme, _) in _SCHEME_OPTIONS.items() if scheme == source.positions)
    return {name: getattr(source, name) for name in names}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbeddingSpec:
    """The options of `TransformerEmbedding` that decide a call, checked and filled in."""

    features: int
    embedding_features: int
    positions: options.Positions
    position_offset: int
    position_layout: options.Layout
    position_base: float
    position_scale: float
    combine: options.Combine
    position_features: int
    scale_tokens: bool
    dropout_order: options.DropoutOrder
    padding_id: int | None
    dtype: Dtype

    @classmethod
    def of(cls, layer: Any) -> Self:
        """Reads a module's attributes."""
        given = {field.name: getattr(layer, field.name) for field in dataclasses.fields(cls)}
        defaults = {
            "embedding_features": layer.features,
            "scale_tokens": layer.positions == "sinusoidal",
            "dtype": layer.param_dtype,
        }
        given |= {name: value for name, value in defaults.items() if given[name] is None}
        if given["position_features"] is None:
            width = given["embedding_features"]
            given["position_features"] = width // 8 * 2 if layer.combine == "concat" else width
        return cls(**given)

    def __post_init__(self) -> None:
        check_choice("positions", self.positions, options.Positions)
        check_choice("position_layout", self.position_layout, options.Layout)
        check_choice("combine", self.combine, options.Combine)
        check_choice("dropout_order", self.dropout_order, options.DropoutOrder)
        check_positive(features=self.features, embedding_features=self.embedding_features)
        taken, width = self.position_features, self.embedding_features
        if self.combine == "add" and taken != width:
            raise InputError(f"`position_features={taken}` needs `combine='concat'`.")
        if self.combine == "concat" and self.positions not in ("learned", "sinusoidal"):
            raise InputError(f"`positions={self.positions!r}` has no vector to concatenate.")
        if self.combine == "concat" and not 0 < taken < width:
            raise InputError(f"`position_features={taken}` must lie between 0 and {width}.")
        if self.positions == "sinusoidal":
            pair_frequencies(taken, self.position_base)  # Refuses an odd width now.

    def refuse_unread_options(self) -> None:
        """Raises if an option is set that the position scheme would ignore."""
        for name, (scheme, default) in _SCHEME_OPTIONS.items():
            if self.positions != scheme and (value := getattr(self, name)) != default:
                rotary = " RoPE acts in attention: give its options to `fe.Attention` or `rope`."
                raise InputError(
                    f"`{name}={value!r}` has no effect here without `positions={scheme!r}`."
                    + (rotary if self.positions == "rope" else "")
                )

    @property
    def token_features(self) -> int:
        """The width of the token and segment embeddings."""
        return self.embedding_features - (self.position_features if self.combine == "concat" else 0)

    def parts(
        self,
        tables: Tables,
        ids: ArrayLike,
        segments: ArrayLike | None,
        positions: ArrayLike | None,
        token_vectors: Array | None,
    ) -> Parts:
        """Returns each id's token, segment and position embedding, in float32."""
        shape = jnp.shape(ids)
        if not shape:
            raise InputError(f"`ids={ids}` needs a length axis.")
        token = _lookup(tables.tokens, ids, "ids") if token_vectors is None else token_vectors
        token = self._with_fixed_padding(token.astype(jnp.float32), ids, tables)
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
        if tables.segments is not None:
            segment = _lookup(tables.segments, 0 if segments is None else segments, "segments")
        position = self._position_vectors(tables.positions, positions, shape)
        return token, for_each_token("segments", segment), for_each_token("positions", position)

    def _with_fixed_padding(self, vectors: Array, ids: ArrayLike, tables: Tables) -> Array:
        if self.padding_id is None:
            return vectors
        fixed = vectors
        if tables.padding is not None:
            fixed = jnp.broadcast_to(tables.padding.astype(vectors.dtype), vectors.shape)
        is_padding = jnp.asarray(ids)[..., None] == self.padding_id
        return jnp.where(is_padding, jax.lax.stop_gradient(fixed), vectors)

    def _position_vectors(
        self, table: Array | None, positions: ArrayLike | None, shape: tuple[int, ...]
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
        if table is None:
            return None
        if self.position_offset:
            table = _lookup(table, jnp.arange(self.position_offset, len(table)), "positions")
        if positions is not None:
            return _lookup(table, positions, "positions")
        if length > len(table):
            raise InputError(
                f"`ids` has length {length}, but `max_length={len(table)}`. "
                "Split the text, or lengthen the position embeddings."
            )
        # A gather for each token, because its gradient is cheaper than a sum over the batch.
        return _lookup(table, jnp.broadcast_to(jnp.arange(length), shape), "positions")

    def combined(
        self, parts: Parts, *, norm: Layer | None, dropout: Layer, projection: Layer | None
    ) -> Array:
        """Returns the layer's output."""
        x, segment, position = parts
        if segment is not None:
            x += segment
        if position is not None:
            x = x + position if self.combine == "add" else jnp.concatenate([x, position], axis=-1)
        layers = (dropout, norm) if self.dropout_order == "before" else (norm, dropout)
        for layer in (*layers, projection):
            if layer is not None:
                x = layer(x)
        return x.astype(self.dtype)

    def tied_table(self, tables: Tables) -> Float[Array, "num_embeddings width"]:
        """Returns the token embeddings, with no gradient for the padding token's."""
        table = jnp.asarray(tables.tokens)
        return self._with_fixed_padding(table, jnp.arange(len(table)), tables)

    def attend(self, tables: Tables, projection: Array | None, x: AnyArray) -> Array:
        """Returns float32 logits. `projection` is a factorised layer's matrix."""
        if x.shape[-1] not in (self.features, self.embedding_features):
            raise InputError(f"`x` has {x.shape[-1]} features, the layer {self.features}.")
        x = jnp.asarray(x, self.dtype)
        if projection is not None and x.shape[-1] == self.features:
            x = jnp.einsum("...f,ef->...e", x, projection.astype(self.dtype))
        table = self.tied_table(tables).astype(self.dtype)
        x = x[..., : self.token_features]
        return (
            with_auto_axes(_logits, x, table) if _is_split_by_feature(table) else _logits(x, table)
        )


def _logits(x: Array, table: Array) -> Array:
    return jnp.einsum("...f,vf->...v", x, table, preferred_element_type=jnp.float32)


def _is_split_by_feature(table: Array) -> bool:
    """On explicit axes, a sum over such features does not say how its result is to be split."""
    return any(tuple(jax.typeof(table).sharding.spec)[1:])


def _lookup(table: Array, ids: ArrayLike, name: str) -> Array:
    return lookup(table, ids, name=name).astype(jnp.float32)
