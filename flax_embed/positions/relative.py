"""T5's relative positions: a learned bias for each head and each range of distances."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype, Initializer
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from flax_embed._base.errors import InputError, check_positive
from flax_embed.ops import lookup


def relative_buckets(
    query_positions: Int[ArrayLike, "*#batch queries"],
    key_positions: Int[ArrayLike, "*#batch keys"],
    num_buckets: int = 32,
    max_distance: int = 128,
    bidirectional: bool = True,
) -> Int[Array, "*#batch queries keys"]:
    """Sorts the distances from queries to keys into T5's buckets (Raffel et al. 2020).

    Half of a direction's buckets hold one distance each. The others widen logarithmically, and the
    last one holds everything from `max_distance` on.

    Args:
      query_positions: Whole numbers.
      key_positions: Likewise.
      num_buckets: For both directions together.
      max_distance: See above.
      bidirectional: Gives the upper half of the buckets to keys after the query. Otherwise, as in
        a decoder, those keys all fall into bucket 0.

    Returns:
      The bucket of each query and key.

    Raises:
      InputError: If there are too few buckets, or `max_distance` lies among the exact ones.

    Example:
      >>> relative_buckets(jnp.array([2]), jnp.arange(5)).tolist()
      [[2, 1, 0, 17, 18]]
    """
    firsts = _first_distances(num_buckets, max_distance, bidirectional)
    queries = jnp.asarray(query_positions, jnp.int32)[..., :, None]
    keys = jnp.asarray(key_positions, jnp.int32)[..., None, :]
    ahead = jnp.subtract(*jnp.broadcast_arrays(keys, queries))
    distance = abs(ahead) if bidirectional else -ahead
    # Comparing whole numbers, unlike a logarithm, gives the same buckets on every platform.
    buckets = jnp.where(ahead > 0, num_buckets // 2 if bidirectional else 0, 0)
    return sum(((distance >= first).astype(jnp.int32) for first in firsts), buckets)


def _first_distances(num_buckets: int, max_distance: int, bidirectional: bool) -> list[int]:
    """Returns the least distance in each of a direction's buckets but the first."""
    buckets = num_buckets // 2 if bidirectional else num_buckets
    exact = buckets // 2
    if not 0 < exact < max_distance:
        raise InputError(
            f"`num_buckets={num_buckets}` leaves {exact} buckets for exact distances. That must be "
            f"at least 1, and below `max_distance={max_distance}`."
        )
    # Checkpoints were trained with this in float32, whose rounding decides at a bucket's edge.
    ratios = np.arange(exact, max_distance + 1, dtype=np.float32) / exact
    logs = np.log(ratios, dtype=np.float64).astype(np.float32)
    reached = logs / np.float32(np.log(max_distance / exact)) * (buckets - exact)
    wide = exact + np.searchsorted(reached, np.arange(buckets - exact))
    return [*range(1, exact), *wide.tolist()]


class RelativeBias(nnx.Module):
    """T5's learned bias on attention scores. Give one to all `fe.Attention` layers of a stack.

    Args:
      num_heads: The number of attention heads.
      num_buckets: See `relative_buckets`.
      max_distance: Likewise.
      bidirectional: Likewise; false for a decoder.
      param_dtype: Of the table.
      table_init: Initialiser of the `table`, whose shape is `(num_buckets, num_heads)`.
      rngs: The source of the initial weights.

    Raises:
      InputError: If `relative_buckets` refuses the sizes.

    Example:
      >>> bias = RelativeBias(1, bidirectional=False, rngs=nnx.Rngs(0))
      >>> bias.table[...] = 10 * jnp.arange(32.0)[:, None]
      >>> bias(jnp.arange(3))[0].tolist()
      [[0.0, 0.0, 0.0], [10.0, 0.0, 0.0], [20.0, 10.0, 0.0]]
    """

    def __init__(
        self,
        num_heads: int,
        *,
        num_buckets: int = 32,
        max_distance: int = 128,
        bidirectional: bool = True,
        param_dtype: Dtype = jnp.float32,
        table_init: Initializer = nnx.initializers.normal(0.02),  # noqa: B008
        rngs: nnx.Rngs,
    ) -> None:
        check_positive(num_heads=num_heads)
        _first_distances(num_buckets, max_distance, bidirectional)
        self.num_heads = num_heads
        self.num_buckets = num_buckets
        self.max_distance = max_distance
        self.bidirectional = bidirectional
        self.table = nnx.Param(table_init(rngs.params(), (num_buckets, num_heads), param_dtype))

    def __call__(
        self,
        query_positions: Int[ArrayLike, "*#batch queries"],
        key_positions: Int[ArrayLike, "*#batch keys"] | None = None,
    ) -> Float[Array, "*#batch heads queries keys"]:
        """Returns what to add to the scores, in float32. By default the keys are the queries."""
        keys = query_positions if key_positions is None else key_positions
        sizes = self.num_buckets, self.max_distance, self.bidirectional
        buckets = relative_buckets(query_positions, keys, *sizes)
        return jnp.moveaxis(lookup(self.table[...].astype(jnp.float32), buckets), -1, -3)
