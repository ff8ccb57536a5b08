"""The input layer for Linen models."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from flax import linen
from flax.typing import Dtype
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Real

from flax_embed import init as initializers
from flax_embed import ops
from flax_embed._base import options
from flax_embed._base.arrays import AnyArray
from flax_embed._base.errors import InputError, check_choice, check_positive, check_rate
from flax_embed.init import Initializer
from flax_embed.ops.embedding_spec import EmbeddingSpec, Parts, Tables
from flax_embed.ops.layer_weights import Table, checked, options_for_tables, planned_tables
from flax_embed.ops.layers import NEEDS_RNGS

_FROZEN = "Frozen"


class _Weights(linen.Module):
    """Holds a norm's or a projection's parameters under the names that Flax gives them."""

    planned: tuple[tuple[str, Initializer, tuple[int, ...]], ...]
    param_dtype: Dtype

    @linen.compact
    def __call__(self) -> list[Array]:
        return [
            self.param(name, init, shape, self.param_dtype) for name, init, shape in self.planned
        ]


class TransformerEmbedding(linen.Module):
    """`flax_embed.TransformerEmbedding` as a Linen module, with the same options and methods.

    The weights have the same paths too, in the "params" collection. Frozen segment embeddings and
    a kept `padding_embedding` are in "Frozen". Dropout draws from the "dropout" stream, unless a
    call passes `deterministic=True`.

    Example:
      >>> import jax
      >>> layer, ids = TransformerEmbedding(100, 8), jnp.array([[5, 17]])
      >>> variables = layer.init(jax.random.key(0), ids)
      >>> sorted(variables["params"]), layer.apply(variables, ids).shape
      (['embedding', 'norm', 'position_table', 'segment_table'], (1, 2, 8))
    """

    num_embeddings: int
    features: int
    max_length: int = 512
    _: dataclasses.KW_ONLY
    embedding_features: int | None = None
    positions: options.Positions = "learned"
    position_offset: int = 0
    position_layout: options.Layout = "interleaved"
    position_base: float = 10_000.0
    position_scale: float = 1.0
    combine: options.Combine = "add"
    position_features: int | None = None
    segments: options.Segments = "on"
    num_segments: int = 2
    scale_tokens: bool | None = None
    norm: options.Norm = "on"
    epsilon: float = 1e-12
    dropout_rate: float = 0.0
    dropout_order: options.DropoutOrder = "after"
    padding_id: int | None = None
    zero_padding: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    embedding_init: Initializer = initializers.DEFAULT
    segment_init: Initializer = initializers.DEFAULT
    position_init: Initializer = initializers.DEFAULT
    norm_scale_init: Initializer = linen.initializers.ones
    norm_bias_init: Initializer = linen.initializers.zeros
    projection_init: Initializer = initializers.PROJECTION
    projection_bias_init: Initializer = linen.initializers.zeros

    @classmethod
    def from_tables(
        cls, tokens: Any, positions: Any = None, segments: Any = None, **layer_options: Any
    ) -> Self:
        """Returns a module whose `init` gives these weights; see the NNX layer's `from_tables`."""
        names = "norm_scale", "norm_bias", "projection", "projection_bias"
        weights = {name: layer_options.pop(name, None) for name in names}
        return cls(**options_for_tables(tokens, positions, segments, weights, layer_options))

    def setup(self) -> None:
        """Declares the weights."""
        self.spec = spec = EmbeddingSpec.of(self)
        check_choice("norm", self.norm, options.Norm)
        check_positive(epsilon=self.epsilon)
        check_rate(dropout_rate=self.dropout_rate)
        planned = planned_tables(
            spec,
            num_embeddings=self.num_embeddings,
            max_length=self.max_length,
            segments=self.segments,
            num_segments=self.num_segments,
            zero_padding=self.zero_padding,
            embedding_init=self.embedding_init,
            segment_init=self.segment_init,
            position_init=self.position_init,
        )
        tables = {name: self._table(name, table) for name, table in planned.items()}
        tokens, padding = tables["embedding"], None
        if self.padding_id is not None and not self.zero_padding:
            padding = self.variable(
                _FROZEN, "padding_embedding", ops.lookup, tokens, self.padding_id
            ).value
        self.tables = Tables(
            tokens, tables.get("segment_table"), tables.get("position_table"), padding
        )

        width = spec.embedding_features
        affine = (
            ("scale", checked("norm_scale", self.norm_scale_init), (width,)),
            ("bias", checked("norm_bias", self.norm_bias_init), (width,)),
        )
        count = {"on": 2, "scale": 1, "rms": 1}.get(self.norm, 0)
        self.affine = _Weights(affine[:count], self.param_dtype, name="norm")
        dense = (
            ("kernel", checked("projection", self.projection_init), (width, self.features)),
            ("bias", checked("projection_bias", self.projection_bias_init), (self.features,)),
        )
        factorised = width != self.features
        self.dense = _Weights(dense if factorised else (), self.param_dtype, name="projection")

    @linen.nowrap
    def _table(self, name: str, table: Table) -> Array:
        if table.trained:
            return self.param(name, table.init, table.shape, self.param_dtype)

        def initial() -> Array:
            return table.init(self.make_rng("params"), table.shape, self.param_dtype)

        values = self.variable(_FROZEN, name, initial).value
        if values.shape != table.shape:
            raise InputError(f"`{_FROZEN}/{name}` has shape {values.shape}, not {table.shape}.")
        return values

    def __call__(
        self,
        ids: Int[ArrayLike, "*batch length"],
        *,
        segments: Int[ArrayLike, "*#batch length"] | None = None,
        positions: Real[ArrayLike, "*#batch length"] | None = None,
        token_vectors: Float[Array, "*batch length width"] | None = None,
        deterministic: bool | None = None,
    ) -> Float[Array, "*batch length features"]:
        """Embeds `ids`."""

        def norm(x: Array) -> Array:
            normalize: Any = ops.rms_norm if self.norm == "rms" else ops.layer_norm
            return normalize(x, *self.affine(), epsilon=self.epsilon)

        def dropout(x: Array) -> Array:
            if deterministic or not self.dropout_rate:
                return x
            if not (self.has_rng("dropout") or self.has_rng("params")):
                raise InputError(NEEDS_RNGS)
            return ops.dropout(x, self.dropout_rate, self.make_rng("dropout"))

        def projection(x: Array) -> Array:
            x, kernel, bias = (y.astype(self.spec.dtype) for y in (x, *self.dense()))
            return x @ kernel + jnp.expand_dims(bias, range(x.ndim - 1))

        return self.spec.combined(
            self.parts(ids, segments=segments, positions=positions, token_vectors=token_vectors),
            norm=None if self.norm == "off" else norm,
            dropout=dropout,
            projection=projection if self.dense.planned else None,
        )

    def parts(
        self,
        ids: Int[ArrayLike, "*batch length"],
        *,
        segments: Int[ArrayLike, "*#batch length"] | None = None,
        positions: Real[ArrayLike, "*#batch length"] | None = None,
        token_vectors: Float[Array, "*batch length width"] | None = None,
    ) -> Parts:
        """Returns each id's token, segment and position embedding."""
        return self.spec.parts(self.tables, ids, segments, positions, token_vectors)

    def tied_table(self) -> Float[Array, "num_embeddings width"]:
        """Returns the token embeddings, for an output head that is tied to them."""
        return self.spec.tied_table(self.tables)

    def attend(
        self, x: Float[AnyArray, "*batch features"]
    ) -> Float[Array, "*batch num_embeddings"]:
        """Scores `x` against every token's embedding."""
        return self.spec.attend(self.tables, self.dense()[0] if self.dense.planned else None, x)
