"""Multi-head attention for encoders and decoders, with its position scheme and its cache."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx
from flax.core import FrozenDict
from flax.typing import Dtype, Initializer
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from flax_embed import init
from flax_embed._base.arrays import AnyArray
from flax_embed._base.compute import Compute
from flax_embed._base.errors import InputError, check_choice, check_positive, check_rate
from flax_embed._base.options import Kernel, Layout
from flax_embed._base.partitioning import with_auto_axes
from flax_embed.attention import placing
from flax_embed.attention.dispatch import attend
from flax_embed.attention.kernels import with_best_kernel
from flax_embed.attention.kv_cache import KVCache
from flax_embed.attention.softmax import AttentionSpec, Coordinates
from flax_embed.ops.layers import Dropout, Linear
from flax_embed.positions import RelativeBias, rope, rope_frequencies

Scheme = Literal["none", "rope", "alibi"]
Documents = Shaped[ArrayLike, "*#batch length"] | None
Positions = Int[ArrayLike, "*#batch length"] | None


class Attention(nnx.Module):
    """Multi-head attention with RoPE, ALiBi or a relative bias, grouped queries and a KV cache.

    Its projections `query`, `key`, `value` and `out` are `nnx.Linear`s with their heads side by
    side, as in transformers. Scores and the softmax are float32. Memory is linear in the length.

    Args:
      num_heads: The number of query heads.
      in_features: Width of the input and the output.
      num_kv_heads: The number of key and value heads, each shared by neighbouring query heads.
      head_features: Width of a head; by default `in_features // num_heads`.
      context_features: Width of the context in cross-attention; by default `in_features`.
      positions: "none", "rope", "alibi", or a `RelativeBias`, which layers may share.
      rope_parameters: As for `rope_frequencies`, with the base, scaling and rotated share.
      rope_layout: As for `rope`.
      max_length: As for `rope_frequencies`. It limits nothing.
      causal: Whether a token sees only itself and earlier ones.
      window: How many tokens it sees to each side. transformers' `sliding_window` for a causal
        model counts the token itself, and is one more.
      scale: Multiplies the scores; by default `1 / sqrt(head_features)`. T5's is 1.
      use_bias: Whether the projections have biases.
      use_out_bias: The same for `out` alone; by default `use_bias`.
      dropout_rate: The fraction of the attention weights to drop in training.
      attention: Names a kernel. By default it is cuDNN's or Splash, in 16 bits, wherever that
        applies and passes a trial.
      dtype: Of the matrix multiplications, the cache and the output; by default `param_dtype`.
        A whole `Compute` also names the kernel.
      param_dtype: Of the parameters.
      kernel_init: Initialiser of the `query`, `key` and `value` matrices.
      out_kernel_init: Initialiser of the `out` matrix; by default `kernel_init`.
      keep_rngs: Keeps a dropout stream in the layer. If false, calls must bring their `rngs`.
      rngs: The source of randomness.

    Raises:
      InputError: If the heads do not fit the width, or an option is not valid or has no effect.

    Example:
      With no queries to tell them apart, each token takes the mean of those so far:

      >>> ones = nnx.initializers.ones
      >>> attention = Attention(1, 1, causal=True, kernel_init=ones, rngs=nnx.Rngs(0))
      >>> attention.query.kernel[...] *= 0
      >>> attention(jnp.array([[2.0], [4.0], [9.0]])).round().tolist()
      [[2.0], [3.0], [5.0]]
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *,
        num_kv_heads: int | None = None,
        head_features: int | None = None,
        context_features: int | None = None,
        positions: Scheme | RelativeBias = "none",
        rope_parameters: Mapping[str, Any] | None = None,
        rope_layout: Layout = "halves",
        max_length: int | None = None,
        causal: bool = False,
        window: int | None = None,
        scale: float | None = None,
        use_bias: bool = True,
        use_out_bias: bool | None = None,
        dropout_rate: float = 0.0,
        attention: Kernel = "auto",
        dtype: Dtype | Compute | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = init.PROJECTION,
        out_kernel_init: Initializer | None = None,
        keep_rngs: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_heads = num_heads
        self.in_features = in_features
        self.context_features = context_features or in_features
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        self.head_features = _head_features(
            num_heads, self.num_kv_heads, in_features, head_features
        )
        self.positions = positions
        self.rope_parameters: Mapping[str, Any] = nnx.static(
            FrozenDict(dict(rope_parameters or {}))
        )
        self.rope_layout = rope_layout
        self.max_length = max_length
        self.causal = causal
        self.window = window
        self.scale = scale
        self._check_options()
        check_rate(dropout_rate=dropout_rate)

        self.compute = Compute.of(param_dtype if dtype is None else dtype)
        if not isinstance(dtype, Compute):
            grouped = self.num_kv_heads < num_heads
            spec = self._spec(packed=False, dropout=0.0)
            self.compute = with_best_kernel(spec, self.head_features, attention, grouped=grouped)

        linear = partial(Linear, compute=self.compute, param_dtype=param_dtype, rngs=rngs)
        inward = partial(linear, use_bias=use_bias, kernel_init=kernel_init)
        key_sizes = self.context_features, self.num_kv_heads * self.head_features
        self.query = inward(in_features, num_heads * self.head_features)
        self.key = inward(*key_sizes)
        self.value = inward(*key_sizes)
        self.out = linear(
            num_heads * self.head_features,
            in_features,
            use_bias=use_bias if use_out_bias is None else use_out_bias,
            kernel_init=out_kernel_init or kernel_init,
            wide=True,
        )
        self.dropout = Dropout(dropout_rate, rngs=rngs if keep_rngs and dropout_rate else None)

    def _check_options(self) -> None:
        if not isinstance(self.positions, RelativeBias):
            check_choice("positions", self.positions, Scheme)
        elif (heads := self.positions.num_heads) != self.num_heads:
            raise InputError(f"`num_heads={self.num_heads}`, but the relative bias has {heads}.")
        check_choice("rope_layout", self.rope_layout, Layout)
        if self.positions == "rope":
            rope_frequencies(self.head_features, self.rope_parameters, max_length=self.max_length)
        elif self.rope_parameters or self.rope_layout != "halves":
            raise InputError("`rope_parameters` and `rope_layout` need `positions='rope'`.")
        if self.window is not None and self.window < 0:
            raise InputError(f"`window={self.window}` cannot be negative.")

    def __call__(
        self,
        x: Float[AnyArray, "*batch length features"],
        context: Float[AnyArray, "*batch keys context_features"] | KVCache | None = None,
        *,
        documents: Documents = None,
        positions: Positions = None,
        context_documents: Shaped[ArrayLike, "*#batch keys"] | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Float[Array, "*batch length features"]:
        """Attends from each token of `x` to the others, or to those of `context`.

        Args:
          x: Hidden states.
          context: For cross-attention: other hidden states, or their `cache_context`.
          documents: Numbers the documents packed into each sequence from 1, with 0 for padding,
            so a tokenizer's `attention_mask` will do. Attention stays within a document.
          positions: By default they count the tokens that are not padding. Every scheme depends
            only on differences, so that serves packed documents too.
          context_documents: The same numbers for `context`. A query whose document has no token
            there takes nothing from it. By default every query sees all of it.
          deterministic: Turns dropout off. By default the layer follows `train()` and `eval()`.
          rngs: Holds a "dropout" stream to use in place of the layer's own.

        Returns:
          A vector in `dtype` for each token of `x`.

        Raises:
          InputError: If the shapes disagree, or a causal or windowed layer is given a context.

        Example::

          x += attention(norm(x), documents=attention_mask)
          x += cross_attention(norm(x), encoded, context_documents=source_mask)
        """
        dropout_key = self.dropout.next_key(deterministic, rngs)
        if context_documents is not None and (context is None or isinstance(context, KVCache)):
            raise InputError("`context_documents` needs hidden states as the `context`.")
        if context is not None and not isinstance(context, KVCache):
            context = self.cache_context(context, documents=context_documents)
            if context_documents is None and documents is not None:
                documents = jnp.minimum(documents, 1)
        return with_auto_axes(
            Attention._forward, self, x, context, documents, positions, dropout_key
        )

    def _forward(
        self, x: Array, context: KVCache | None, documents: Any, positions: Any, dropout_key: Any
    ) -> Array:
        flat, own = placing.flattened(x, documents, positions, features=self.in_features)
        query = self._heads(self.query(flat), own.positions)
        if context is None:
            key, value = self._heads(self.key(flat), own.positions), self._heads(self.value(flat))
            y = self._mix(query, key, value, own, None, dropout_key, packed=documents is not None)
        else:
            if self.causal or self.window is not None:
                raise InputError("`causal` and `window` are for self-attention. See also `decode`.")
            context.check_room((len(flat), 0, self.num_kv_heads, self.head_features))
            queries, has_keys = placing.in_context(own, context.documents)
            y = self._mix_cached(query, context, queries, dropout_key, has_keys)
        return y.reshape(x.shape).astype(self.compute.dtype)

    def init_cache(self, batch_size: int, max_length: int) -> KVCache:
        """Makes room for the keys and values of tokens that `decode` will see.

        Args:
          batch_size: The number of sequences.
          max_length: The most tokens in each, with its prompt and padding.

        Returns:
          An empty cache.

        Example:
          >>> Attention(4, 32, num_kv_heads=2, rngs=nnx.Rngs(0)).init_cache(1, 100).keys.shape
          (1, 2, 100, 8)
        """
        check_positive(batch_size=batch_size, max_length=max_length)
        shape = batch_size, self.num_kv_heads, max_length, self.head_features
        return KVCache.empty(shape, self.compute.dtype)

    def decode(
        self,
        x: Float[AnyArray, "batch length features"],
        cache: KVCache,
        *,
        documents: Documents = None,
        positions: Positions = None,
    ) -> tuple[Float[Array, "batch length features"], KVCache]:
        """Continues a causal layer's sequences by a prompt or a token, without dropout.

        Args:
          x: The hidden states of the new tokens only.
          cache: Holds the earlier ones. Donate it, or carry it in a loop, and it is not copied.
          documents: As in `__call__`; a prompt's padding may be on either side. By default the
            new tokens continue the last document.
          positions: By default they go on from `cache.next_position`.

        Returns:
          What a call on the whole sequences gives for these tokens, and the new cache. Under `jit`,
          tokens past the end of the cache give NaN.

        Raises:
          InputError: If the layer is not causal, or the tokens are known not to fit the cache.

        Example:
          >>> attention = Attention(2, 8, positions="rope", causal=True, rngs=nnx.Rngs(0))
          >>> x = jnp.arange(24.0).reshape(1, 3, 8) / 24
          >>> _, cache = attention.decode(x[:, :2], attention.init_cache(1, 3))
          >>> last, cache = attention.decode(x[:, 2:], cache)
          >>> bool(jnp.allclose(last, attention(x)[:, 2:], atol=1e-6))
          True
        """
        if not self.causal:
            raise InputError("`decode` needs `causal=True`: earlier tokens cannot see later ones.")
        if x.ndim != 3:
            raise InputError(f"`x` has shape {x.shape}, not (batch, length, features).")
        cache.check_room((*x.shape[:2], self.num_kv_heads, self.head_features))
        return with_auto_axes(Attention._decode, self, x, cache, documents, positions)

    def _decode(
        self, x: Array, cache: KVCache, documents: Any, positions: Any
    ) -> tuple[Array, KVCache]:
        if documents is None:
            documents = jnp.maximum(cache.documents.max(1, keepdims=True), 1)
        x, own = placing.flattened(
            x, documents, positions, features=self.in_features, start=cache.next_position
        )
        queries = own._replace(indices=own.indices + cache.length[:, None])
        cache = self._appended(cache, x, own)
        y = self._mix_cached(self._heads(self.query(x), own.positions), cache, queries)
        fits = cache.length <= cache.documents.shape[1]
        return jnp.where(fits[:, None, None], y, jnp.nan).astype(self.compute.dtype), cache

    def cache_context(
        self,
        context: Float[AnyArray, "*batch length features"],
        *,
        documents: Documents = None,
        positions: Positions = None,
    ) -> KVCache:
        """Projects a context once, for all the steps of a decoder's cross-attention.

        Args:
          context: Hidden states, such as an encoder's.
          documents: As in `__call__`.
          positions: As in `__call__`.

        Returns:
          What to pass as `context`.

        Example::

          cached = cross_attention.cache_context(encoded, documents=source_mask)
          x += cross_attention(norm(x), cached)
        """

        def cached(layer: Attention, context: Array, documents: Any, positions: Any) -> KVCache:
            flat, own = placing.flattened(
                context, documents, positions, features=layer.context_features
            )
            return layer._appended(layer.init_cache(*flat.shape[:2]), flat, own)

        return with_auto_axes(cached, self, context, documents, positions)

    def _appended(self, cache: KVCache, x: Array, own: Coordinates) -> KVCache:
        key, value = self._heads(self.key(x), own.positions), self._heads(self.value(x))
        return cache.appended(key, value, own.documents, own.positions)

    def _heads(self, projected: Array, positions: Array | None = None) -> Array:
        """Splits the heads, and under RoPE rotates them if given `positions`."""
        x = projected.reshape(*projected.shape[:2], -1, self.head_features)
        if positions is None or self.positions != "rope":
            return x
        frequencies, amplitude = rope_frequencies(
            self.head_features,
            self.rope_parameters,
            max_length=self.max_length,
            length=jnp.max(positions) + 1,
        )
        layout = self.rope_layout
        return rope(x, positions, frequencies=frequencies, amplitude=amplitude, layout=layout)

    def _spec(self, *, packed: bool, dropout: float) -> AttentionSpec:
        return AttentionSpec(
            self.compute,
            window=self.window,
            alibi=self.positions == "alibi",
            dropout=dropout,
            causal=self.causal,
            scale=self.scale,
            packed=packed,
            learned_bias=self.positions if isinstance(self.positions, RelativeBias) else None,
        )

    def _mix_cached(
        self,
        query: Array,
        cache: KVCache,
        queries: Coordinates,
        dropout_key: PRNGKeyArray | None = None,
        has_keys: Array | None = None,
    ) -> Array:
        key, value = cache.keys.swapaxes(1, 2), cache.values.swapaxes(1, 2)
        keys = cache.coordinates()
        return self._mix(query, key, value, keys, queries, dropout_key, packed=True, kept=has_keys)

    def _mix(
        self,
        query: Array,
        key: Array,
        value: Array,
        keys: Coordinates,
        queries: Coordinates | None,
        dropout_key: PRNGKeyArray | None,
        *,
        packed: bool,
        kept: Array | None = None,
    ) -> Array:
        """Attends and projects, to float32. Queries that are not `kept` take no values."""
        spec = self._spec(packed=packed, dropout=self.dropout.rate)
        mixed = attend(query, key, value, keys, queries, spec=spec, dropout_key=dropout_key)
        mixed = mixed.reshape(*mixed.shape[:2], -1).astype(self.compute.activation_dtype)
        return self.out(mixed if kept is None else jnp.where(kept[..., None], mixed, 0))


def _head_features(heads: int, kv_heads: int, in_features: int, given: int | None) -> int:
    check_positive(num_heads=heads, num_kv_heads=kv_heads, in_features=in_features)
    if heads % kv_heads:
        raise InputError(f"`num_heads={heads}` must be a multiple of `num_kv_heads={kv_heads}`.")
    if given is not None:
        check_positive(head_features=given)
        return given
    if in_features % heads:
        raise InputError(
            f"`in_features={in_features}` does not split into {heads} heads. Give `head_features`."
        )
    return in_features // heads
