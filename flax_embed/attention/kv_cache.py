"""The keys and values that an attention layer has already computed."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from flax_embed._base.errors import InputError
from flax_embed.attention.softmax import NO_DOCUMENT, Coordinates


class KVCache(NamedTuple):
    """One attention layer's keys and values, from `Attention.init_cache` or `cache_context`.

    Every field starts with the batch axis, so a cache is sharded, or reordered for a beam search,
    like the batch.

    Attributes:
      keys: Already rotated, under RoPE.
      values: In the same order.
      documents: Each token's document: 0 for padding, and -1 for an empty slot.
      positions: Each token's position.
      length: How many slots are filled.

    Example:
      >>> cache = KVCache.empty((1, 2, 3, 8), jnp.float32)
      >>> cache.documents.tolist(), cache.length.tolist()
      ([[-1, -1, -1]], [0])
    """

    keys: Float[Array, "batch key_heads max_length features"]
    values: Float[Array, "batch key_heads max_length features"]
    documents: Int[Array, "batch max_length"]
    positions: Int[Array, "batch max_length"]
    length: Int[Array, " batch"]

    @classmethod
    def empty(cls, shape: tuple[int, int, int, int], dtype: DTypeLike) -> Self:
        """Returns a cache whose keys have this shape, and which holds nothing."""
        slots = shape[0], shape[2]
        return cls(
            keys=jnp.zeros(shape, dtype),
            values=jnp.zeros(shape, dtype),
            documents=jnp.full(slots, NO_DOCUMENT, jnp.int32),
            positions=jnp.zeros(slots, jnp.int32),
            length=jnp.zeros(shape[0], jnp.int32),
        )

    @property
    def next_position(self) -> Int[Array, "batch 1"]:
        """The position that follows each sequence's last token that is not padding."""
        slots = self.coordinates().indices
        last = slots == slots.max(1, where=self.documents > 0, initial=-1, keepdims=True)
        return jnp.sum(self.positions + 1, axis=1, where=last, keepdims=True)

    def coordinates(self) -> Coordinates:
        """Returns where each slot stands."""
        slots = jnp.arange(self.documents.shape[1], dtype=jnp.int32)
        return Coordinates(jnp.zeros_like(self.documents) + slots[None], *self[2:4])

    def check_room(self, shape: tuple[int, ...]) -> None:
        """Raises if more keys, `(batch, tokens, heads, features)`, are known not to fit."""
        batch_size, tokens, heads, features = shape
        slots = self.documents.shape[1]
        if self.keys.shape != (wanted := (batch_size, heads, slots, features)):
            raise InputError(
                f"The cache is for another batch or layer: {self.keys.shape}, not {wanted}."
            )
        filled = 0 if isinstance(self.length, jax.core.Tracer) else int(np.max(self.length))
        if filled + tokens > slots:
            raise InputError(
                f"The cache has {slots} slots, too few for {filled + tokens} tokens. "
                "Give `init_cache` a larger `max_length`."
            )

    def appended(self, keys: Array, values: Array, documents: Array, positions: Array) -> Self:
        """Returns the cache with more tokens, whose keys are `(batch, tokens, heads, features)`."""

        def write(old: Array, new: Array, axis: int) -> Array:
            def one(old: Array, new: Array, start: Array) -> Array:
                return jax.lax.dynamic_update_slice_in_dim(old, new, start, axis)

            return jax.vmap(one)(old, new.astype(old.dtype), self.length)

        return type(self)(
            write(self.keys, keys.swapaxes(1, 2), 1),
            write(self.values, values.swapaxes(1, 2), 1),
            write(self.documents, documents, 0),
            write(self.positions, positions, 0),
            self.length + keys.shape[1],
        )
