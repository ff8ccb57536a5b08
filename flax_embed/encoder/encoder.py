"""The encoder: input layer, Transformer layers and a head."""

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from jaxtyping import Array, Float

from flax_embed import init
from flax_embed._base.compute import Compute
from flax_embed._base.options import Kernel
from flax_embed._base.partitioning import with_auto_axes
from flax_embed._base.sharding import constrain, copies, with_own_copy
from flax_embed._base.trees import map_named
from flax_embed.attention.dispatch import Targets, take_targets
from flax_embed.data.batch import Rows
from flax_embed.embedding import TransformerEmbedding
from flax_embed.encoder.arguments import checked_targets
from flax_embed.encoder.block import EncoderLayer, make_norm
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.heads import Head, Readout
from flax_embed.encoder.self_attention import Hidden, SelfAttention, choose_compute
from flax_embed.ops.embedding_spec import scheme_options
from flax_embed.ops.layers import Linear
from flax_embed.ops.matmul import matmul
from flax_embed.ops.sharded_lookup import sharded_lookup


class Encoder(nnx.Module):
    """A Transformer encoder over packed sequences, with the head that `config.task` names.

    It holds no random state: dropout is on in exactly those calls that pass `rngs`.

    Args:
      config: The architecture.
      dtype: Of the matrix multiplications, which use this machine's fastest kernels; or a whole
        `Compute`. Parameters, norms, softmax and the residual stream are float32.
      embedding_init: Initialiser of the token embeddings.
      rngs: The source of the initial weights.

    Raises:
      InputError: If the input layer's fields contradict each other.

    Example::

      encoder = Encoder(EncoderConfig.preset(vocab_size=8000), dtype="bfloat16", rngs=nnx.Rngs(0))
      logits = encoder.logits(batch.rows, batch.targets)
    """

    def __init__(
        self,
        config: EncoderConfig,
        *,
        dtype: Dtype | Compute = jnp.float32,
        embedding_init: init.Initializer = init.DEFAULT,
        rngs: nnx.Rngs,
    ) -> None:
        compute = dtype if isinstance(dtype, Compute) else choose_compute(config, dtype)
        self.config = config
        self.compute = compute
        self.embed = TransformerEmbedding(
            config.vocab_size,
            config.features,
            config.max_length,
            positions=config.positions,
            **scheme_options(config),
            combine=config.combine,
            segments=config.segments,
            num_segments=config.num_segments,
            scale_tokens=config.scale_tokens,
            norm=config.embedding_norm,
            epsilon=config.epsilon,
            dropout_rate=config.embedding_dropout,
            dropout_order=config.dropout_order,
            padding_id=config.padding_id,
            embedding_init=embedding_init,
            keep_rngs=False,
            rngs=rngs,
        )
        self.layers = nnx.List(
            EncoderLayer(config, index, compute=compute, rngs=rngs)
            for index in range(config.num_layers)
        )
        self.final_norm = nnx.data(make_norm(config, rngs) if config.pre_norm else None)
        head = None
        if config.outputs is not None:
            head = Head(config, self.embed.embedding.shape[1], compute=compute, rngs=rngs)
        self.head = nnx.data(head)

    @property
    def dtype(self) -> Dtype:
        """What the operands of matrix multiplications are rounded to."""
        return self.compute.dtype

    def __call__(
        self, rows: Rows, targets: Targets = None, *, rngs: nnx.Rngs | None = None
    ) -> Hidden:
        """Encodes a batch.

        Args:
          rows: A batch of packed sequences.
          targets: For each sequence, the indices at which outputs are wanted, such as its masked
            positions; by default all. The last layer skips most of its work on the others.
          rngs: Turns dropout on, with its "dropout" stream.

        Returns:
          The last hidden states at `targets`, in float32.

        Raises:
          InputError: If `rows` is a bare array, or `targets` is an attention mask. Under `jit`,
            where an integer mask cannot be told by its values, it gives NaN.

        Example::

          hidden = encoder(batch.rows)  # (batch, length, features)
        """
        sound = checked_targets(rows, targets)
        return sound(with_auto_axes(Encoder._states, self, rows, targets, rngs)[-1])

    def hidden_states(
        self, rows: Rows, *, rngs: nnx.Rngs | None = None
    ) -> list[Float[Array, "batch length features"]]:
        """Encodes a batch, and keeps what passes between the layers.

        Args:
          rows: A batch of packed sequences.
          rngs: Turns dropout on, with its "dropout" stream.

        Returns:
          The input layer's output and then each layer's, in float32, as transformers has them.
          The last is what a call returns, and so has been through any final norm.

        Example:
          >>> encoder = Encoder(EncoderConfig.preset(vocab_size=9), rngs=nnx.Rngs(0))  # Two layers.
          >>> [x.shape for x in encoder.hidden_states(Rows.from_padded([[2, 7, 3]]))]
          [(1, 3, 128), (1, 3, 128), (1, 3, 128)]
        """
        checked_targets(rows, None)
        return with_auto_axes(Encoder._states, self, rows, None, rngs)

    def _states(
        self, rows: Rows, targets: Targets, rngs: nnx.Rngs | None, tables: Array | None = None
    ) -> list[Array]:
        """Returns `hidden_states`, the last of them at `targets`. A head may share the `tables`."""
        if tables is None:
            tables = copies(self.embed.tied_table())
        tokens = with_own_copy(sharded_lookup, tables, constrain(rows.ids, "head_batch"))
        x = self.embed(
            rows.ids,
            token_vectors=constrain(tokens, "batch"),
            segments=rows.segments,
            positions=rows.positions,
            deterministic=rngs is None,
            rngs=rngs,
        )
        apply = nnx.remat(EncoderLayer.__call__) if self.compute.remat else EncoderLayer.__call__
        states = []
        for index, layer in enumerate(self.layers, 1):
            states.append(x)
            wanted = targets if index == len(self.layers) else None
            x = constrain(apply(layer, constrain(x, "batch"), rows, wanted, rngs), "batch")
        return [*states, x if self.final_norm is None else self.final_norm(x)]

    def readout(
        self, rows: Rows, targets: Targets = None, *, rngs: nnx.Rngs | None = None
    ) -> Readout:
        """Runs the encoder and all of the head but its last matrix multiplication."""
        if self.head is None:
            raise ValueError("This encoder has no head.")
        pooled = self.config.has_pooled_head and self.config.pooling == "mean"
        tables = copies(self.embed.tied_table())
        x = self._states(rows, None if pooled else targets, rngs, tables)[-1]
        return self.head(mean_pool(x, rows, targets) if pooled else x, tables, rngs)

    def logits(
        self, rows: Rows, targets: Targets = None, *, rngs: nnx.Rngs | None = None
    ) -> Float[Array, "batch targets outputs"]:
        """Encodes a batch and applies the head.

        Args:
          rows: A batch of packed sequences.
          targets: For each sequence, the indices at which outputs are wanted, such as its masked
            positions; by default all. The last layer skips most of its work on the others.
          rngs: Turns dropout on, with its "dropout" stream.

        Returns:
          At each target, in float32: a score for each token or label, or a regressor's values.

        Raises:
          ValueError: If the encoder has no head, or as a call does.

        Example::

          guesses = encoder.logits(batch.rows, batch.targets).argmax(-1)
        """
        sound = checked_targets(rows, targets)
        return sound(with_auto_axes(Encoder._logits, self, rows, targets, rngs))

    def _logits(self, rows: Rows, targets: Targets, rngs: nnx.Rngs | None) -> Array:
        def score(weights: tuple[Array, Array], x: Array) -> Array:
            table, bias = weights
            products = matmul(x, table, self.compute, transpose_right=True, wide=True)
            return products + bias[None, None]

        x, table, bias = self.readout(rows, targets, rngs=rngs)
        return with_own_copy(score, (table, bias), x)

    def in_precision(
        self, dtype: Dtype, *, attention: Kernel = "auto", remat: bool = False
    ) -> "Encoder":
        """Changes the precision, and chooses this machine's fastest kernels for it.

        Args:
          dtype: Of the matrix multiplications.
          attention: Names a kernel; by default it is a fused one wherever that applies.
          remat: Whether the backward pass computes each layer again, in place of keeping its
            activations.

        Returns:
          An encoder that shares these weights.

        Raises:
          InputError: If `attention` does not suit this machine, precision or model.

        Example::

          fast = encoder.in_precision("bfloat16", remat=True)
        """
        return self.with_compute(choose_compute(self.config, dtype, attention, remat=remat))

    def with_compute(self, compute: Compute) -> "Encoder":
        """Changes the kernels, without checking that this machine has them.

        Args:
          compute: The precision and kernels to use.

        Returns:
          An encoder that shares these weights.

        Example::

          for_tpu = encoder.with_compute(Compute("bfloat16", "tpu", "splash"))
        """
        twin = nnx.merge(*nnx.split(self))
        twin.set_attributes(Encoder, EncoderLayer, SelfAttention, Linear, compute=compute)
        return twin


def mean_pool(x: Array, rows: Rows, targets: Targets) -> Hidden:
    """Returns the mean of `x` over the document in which each target lies."""
    members = take_targets(rows.documents, targets)[:, :, None] == rows.documents[:, None, :]
    shares = members.astype(jnp.float32) / members.sum(-1, jnp.float32, keepdims=True)
    return jnp.matmul(shares, x, precision=jax.lax.Precision.HIGHEST)


def abstract_encoder(config: EncoderConfig, dtype: Dtype | Compute = jnp.float32) -> Encoder:
    """Returns an encoder whose weights are only shapes."""
    compute = dtype if isinstance(dtype, Compute) else choose_compute(config, dtype)
    return nnx.clone(_traced_encoder(config, compute))


@functools.lru_cache(maxsize=16)  # Loading, planning and evaluating each ask for the same few.
def _traced_encoder(config: EncoderConfig, compute: Compute) -> Encoder:
    def build() -> Encoder:
        # Shapes need no fresh keys, and tracing a stream of them would slow every load.
        key = jax.random.key(0)
        one_key: Any = SimpleNamespace(params=lambda: key)
        return Encoder(config, dtype=compute, rngs=one_key)

    return nnx.eval_shape(build)


def encoder_from_weights(like: Encoder, weights: Mapping[str, Array]) -> Encoder:
    """Returns an encoder built as `like` is, with `weights` (by path) in place of its own."""
    graphdef, state = nnx.split(like)
    return nnx.merge(graphdef, map_named(weights.get, state))
