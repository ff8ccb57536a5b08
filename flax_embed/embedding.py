"""The input layer of a Transformer: token + segment + position, LayerNorm, dropout."""

import dataclasses
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Real

from flax_embed import init
from flax_embed._base import options
from flax_embed._base.arrays import AnyArray
from flax_embed._base.errors import InputError, check_choice, check_positive, check_rate
from flax_embed.ops.embedding_spec import EmbeddingSpec, Tables
from flax_embed.ops.functions import lookup
from flax_embed.ops.layer_weights import checked, options_for_tables, planned_tables
from flax_embed.ops.layers import Dropout, LayerNorm, RMSNorm
from flax_embed.positions import extend


class Frozen(nnx.Variable):
    """A weight that is not an `nnx.Param`, so that no gradient or weight decay reaches it."""


class TransformerEmbedding(nnx.Module):
    """Turns token ids into the vectors that a Transformer's first layer reads.

    It sums token, segment and position embeddings, then applies LayerNorm and dropout, as in BERT.

    Args:
      num_embeddings: The size of the vocabulary.
      features: Width of the output.
      max_length: The number of learned position embeddings. No other scheme has a limit.
      embedding_features: Factorises the layer, as in ALBERT and ELECTRA: the embeddings and the
        norm have this width, and a dense `projection` then maps them to `features`.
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
      norm: LayerNorm with scale and bias, with scale alone, or with neither ("plain"); RMSNorm
        with a scale ("rms"); or none.
      epsilon: Added to the variance, which is taken in float32.
      dropout_rate: The fraction of the outputs to drop in training.
      dropout_order: Whether dropout comes before or after the norm.
      padding_id: A token whose embedding gets no gradient, from `attend` either.
      zero_padding: Starts that embedding at zero. If false it keeps its initial value, in a frozen
        `padding_embedding` that stands in for its row of the table, beyond weight decay's reach.
      dtype: Of the output; by default `param_dtype`. Sums and the norm are float32 regardless.
      param_dtype: Of the parameters.
      embedding_init: Initialiser of the token embeddings.
      segment_init: Initialiser of the segment embeddings.
      position_init: Initialiser of learned position embeddings.
      norm_scale_init: Initialiser of the norm's scale.
      norm_bias_init: Initialiser of its bias.
      projection_init: Initialiser of a factorised layer's matrix.
      projection_bias_init: Initialiser of its bias.
      keep_rngs: Keeps a dropout stream in the layer. If false, calls must bring their `rngs`.
      rngs: The source of randomness.

    Raises:
      InputError: If an option is not one of its choices, is out of range, or has no effect or
        contradicts another; or if an initialiser returns another shape.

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
        embedding_features: int | None = None,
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
        zero_padding: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        embedding_init: init.Initializer = init.DEFAULT,
        segment_init: init.Initializer = init.DEFAULT,
        position_init: init.Initializer = init.DEFAULT,
        norm_scale_init: init.Initializer = nnx.initializers.ones,
        norm_bias_init: init.Initializer = nnx.initializers.zeros,
        projection_init: init.Initializer = init.PROJECTION,
        projection_bias_init: init.Initializer = nnx.initializers.zeros,
        keep_rngs: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.features = features
        self.embedding_features = embedding_features
        self.positions = positions
        self.position_offset = position_offset
        self.position_layout = position_layout
        self.position_base = position_base
        self.position_scale = position_scale
        self.combine = combine
        self.position_features = position_features
        self.scale_tokens = scale_tokens
        self.dropout_order = dropout_order
        self.padding_id = padding_id
        self.dtype = dtype
        self.param_dtype = param_dtype
        spec = EmbeddingSpec.of(self)
        for field in dataclasses.fields(spec):  # Fills in the defaults.
            setattr(self, field.name, getattr(spec, field.name))
        check_choice("norm", norm, options.Norm)
        check_positive(epsilon=epsilon)
        check_rate(dropout_rate=dropout_rate)

        planned = planned_tables(
            spec,
            num_embeddings=num_embeddings,
            max_length=max_length,
            segments=segments,
            num_segments=num_segments,
            zero_padding=zero_padding,
            embedding_init=embedding_init,
            segment_init=segment_init,
            position_init=position_init,
        )
        tables = {}
        for name, table in planned.items():
            kind = nnx.Param if table.trained else Frozen
            tables[name] = kind(table.init(rngs.params(), table.shape, param_dtype))
        self.embedding = tables["embedding"]
        self.segment_table = nnx.data(tables.get("segment_table"))
        self.position_table = nnx.data(tables.get("position_table"))
        padding = None
        if padding_id is not None and not zero_padding:
            padding = Frozen(lookup(self.embedding[...], padding_id))
        self.padding_embedding = nnx.data(padding)

        width = spec.embedding_features
        common: dict[str, Any] = {"param_dtype": param_dtype, "rngs": rngs}
        normal: Any = dict(
            common, epsilon=epsilon, scale_init=checked("norm_scale", norm_scale_init)
        )
        normalizer: Any = None
        if norm == "rms":
            normalizer = RMSNorm(width, **normal)
        elif norm != "off":
            normal |= {"use_scale": norm != "plain", "use_bias": norm == "on"}
            normalizer = LayerNorm(width, bias_init=checked("norm_bias", norm_bias_init), **normal)
        self.norm = nnx.data(normalizer)
        projection = None
        if width != features:
            common["kernel_init"] = checked("projection", projection_init)
            common["bias_init"] = checked("projection_bias", projection_bias_init)
            projection = nnx.Linear(width, features, dtype=self.dtype, **common)
        self.projection = nnx.data(projection)
        self.dropout = Dropout(dropout_rate, rngs=rngs if keep_rngs and dropout_rate else None)

    @classmethod
    def from_tables(
        cls,
        tokens: Any,
        positions: Any = None,
        segments: Any = None,
        *,
        norm_scale: Any = None,
        norm_bias: Any = None,
        projection: Any = None,
        projection_bias: Any = None,
        rngs: nnx.Rngs | None = None,
        **layer_options: Any,
    ) -> Self:
        """Builds a layer from pretrained weights, with no part that is not given or asked for.

        Each weight is copied. One that is in a box of Flax's keeps its partitioning.

        Args:
          tokens: The token embeddings. That of a `padding_id` is kept as it is, and frozen.
          positions: Learned position embeddings, or the name of a scheme that has none.
          segments: Segment embeddings.
          norm_scale: A LayerNorm's scale; with `norm="rms"`, an RMSNorm's.
          norm_bias: A LayerNorm's bias.
          projection: A factorised layer's matrix, `(embedding_features, features)`.
          projection_bias: Its bias.
          rngs: The layer's dropout stream. Without it, calls with dropout must bring their own.
          **layer_options: Any others of the constructor's, such as `epsilon` or `padding_id`.

        Returns:
          The layer, whose `param_dtype` is by default that of `tokens`.

        Raises:
          InputError: If the weights do not fit each other or the options.

        Example:
          >>> tokens, positions = jnp.array([[10.0], [20.0]]), jnp.array([[1.0], [2.0], [3.0]])
          >>> TransformerEmbedding.from_tables(tokens, positions)(jnp.array([1, 1, 0])).tolist()
          [[21.0], [22.0], [13.0]]
        """
        weights = {"norm_scale": norm_scale, "norm_bias": norm_bias}
        weights |= {"projection": projection, "projection_bias": projection_bias}
        chosen = options_for_tables(tokens, positions, segments, weights, layer_options)
        streams = nnx.Rngs(params=0, dropout=0 if rngs is None else rngs.dropout())
        chosen.setdefault("keep_rngs", rngs is not None)
        return cls(**chosen, rngs=streams)

    def _tables(self) -> Tables:
        tables = self.embedding, self.segment_table, self.position_table, self.padding_embedding
        values: Any = (None if table is None else table[...] for table in tables)
        return Tables(*values)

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
        parts = self.parts(ids, segments=segments, positions=positions, token_vectors=token_vectors)
        dropout = partial(self.dropout, deterministic=deterministic, rngs=rngs)
        return EmbeddingSpec.of(self).combined(
            parts, norm=self.norm, dropout=dropout, projection=self.projection
        )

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
        spec = EmbeddingSpec.of(self)
        return spec.parts(self._tables(), ids, segments, positions, token_vectors)

    def tied_table(self) -> Float[Array, "num_embeddings width"]:
        """Gives the token embeddings to an output head that is tied to them.

        Returns:
          The embedding table, through which no gradient reaches the padding token's embedding.

        Example::

          logits = hidden @ layer.tied_table().T + bias
        """
        return EmbeddingSpec.of(self).tied_table(self._tables())

    def attend(
        self, x: Float[AnyArray, "*batch features"]
    ) -> Float[Array, "*batch num_embeddings"]:
        """Scores `x` against every token's embedding, as `nnx.Embed.attend` does.

        Args:
          x: Hidden states. With concatenated positions, only the token's features count.
            A factorised layer takes them `embedding_features` wide, as ALBERT's head gives them,
            or else maps them back through its projection's transpose.

        Returns:
          Logits over the vocabulary, in float32.

        Raises:
          InputError: If `x` is not `features` wide.

        Example:
          >>> TransformerEmbedding(100, 8, rngs=nnx.Rngs(0)).attend(jnp.ones((3, 8))).shape
          (3, 100)
        """
        matrix = None if self.projection is None else self.projection.kernel[...]
        return EmbeddingSpec.of(self).attend(self._tables(), matrix, x)

    def extend_positions(self, length: int, method: options.Extension = "interpolate") -> None:
        """Lengthens the learned position embeddings in place, and keeps their partitioning.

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
        self.position_table = extend(
            self.position_table, length, method, reserved=self.position_offset
        )
