"""Adam for large embedding tables, at the cost of the rows that a step touches."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int, PyTree

from flax_embed._base.errors import InputError
from flax_embed._base.partitioning import is_box, unboxed
from flax_embed.ops.functions import check_ids, lookup


class LazyAdamState(NamedTuple):
    """The number of steps so far, and each table's float32 moments."""

    count: Int[Array, ""]  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree


class SparseOptimizer(NamedTuple):
    """What `lazy_adam` returns.

    Attributes:
      init: From the tables to the state.
      update: From `(ids, gradients, state, tables)` to the new tables and state.
    """

    init: Callable[[PyTree], LazyAdamState]
    update: Callable[[PyTree, PyTree, LazyAdamState, PyTree], tuple[PyTree, LazyAdamState]]


def lookup_rows(tables: PyTree, ids: PyTree) -> PyTree:
    """Looks up the embeddings to differentiate a loss by, so that no gradient is a table's size.

    Args:
      tables: An embedding table, or any tree of them.
      ids: The same tree, with ids of any shape for each table. A negative id is padding.

    Returns:
      Each id's embedding in float32, and zeros for padding. Under `jit`, an id past its table
      gives NaN.

    Raises:
      InputError: If an id is known to be past its table.

    Example:
      >>> lookup_rows(jnp.array([[1.0], [2.0]]), jnp.array([1, -1, 1])).tolist()
      [[2.0], [0.0], [2.0]]
    """

    def rows(table: Any, ids: Any) -> Array:
        xp = jnp if isinstance(ids, jax.Array) else np
        found = lookup(unboxed(table), xp.maximum(ids, 0)).astype(jnp.float32)
        return jnp.where(xp.expand_dims(ids, tuple(range(xp.ndim(ids), found.ndim))) >= 0, found, 0)

    return jax.tree.map(rows, tables, ids, is_leaf=is_box)


def lazy_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 0.0,
    axis_name: str | tuple[str, ...] | None = None,
) -> SparseOptimizer:
    """Builds Adam that reads and writes only a step's own rows, as `torch.optim.SparseAdam` does.

    The gradients of a repeated id are summed. Other rows, and their moments, keep every bit. The
    bias correction counts all steps.

    Args:
      learning_rate: A number or a schedule.
      b1: The decay of the gradients' mean.
      b2: The decay of their mean square.
      eps: Added to the root of that mean square, before its bias is corrected.
      weight_decay: Decoupled, as in AdamW, and only for a step's own rows.
      axis_name: Under `pmap` or `shard_map`, the axis whose devices each hold the tables and a
        share of the batch. They exchange their rows' gradients, and all apply the sum.

    Returns:
      `init(tables)`, and `update(ids, gradients, state, tables)`, whose `gradients` are those of
      `lookup_rows(tables, ids)`. It returns the new tables and state, and uses up the old ones.
      Have your own `jit` donate both too, or it will copy them.

    Example:
      >>> optimizer, table = lazy_adam(0.5), jnp.zeros((3, 1))
      >>> ids, gradients = jnp.array([2, 0]), jnp.array([[7.0], [-0.1]])
      >>> table, state = optimizer.update(ids, gradients, optimizer.init(table), table)
      >>> table.round(3).tolist()  # Adam's first step is the learning rate, against the gradient.
      [[0.5], [0.0], [-0.5]]
    """

    def init(tables: PyTree) -> LazyAdamState:
        zeros = partial(optax.tree.zeros_like, tables, dtype=jnp.float32)
        return LazyAdamState(jnp.zeros((), jnp.int32), zeros(), zeros())

    @partial(jax.jit, donate_argnums=(2, 3))
    def apply(ids: list[Array], gradients: list[Array], state: Any, tables: PyTree) -> Any:
        rate: Any = learning_rate(state.count) if callable(learning_rate) else learning_rate
        count = optax.safe_increment(state.count)
        first, second = (_correction(decay, count) for decay in (b1, b2))

        def step(ids: Array, gradient: Array, table: Array, mu: Array, nu: Array) -> Any:
            if axis_name is not None:
                ids, gradient = (_from_all(x, axis_name) for x in (ids, gradient))
            ids, gradient = _summed_by_id(ids, gradient, table)
            old, mean, square = (_rows(x, ids) for x in (table, mu, nu))
            mean += (1 - b1) * (gradient - mean)
            square += (1 - b2) * (jnp.square(gradient) - square)
            direction = jnp.sqrt(second) / first * mean / (jnp.sqrt(square) + eps)
            new = old - rate * (direction + weight_decay * old)
            # Past the barrier nothing reads the old arrays, so XLA can write into them.
            new, mean, square = jax.lax.optimization_barrier((new, mean, square))
            return (
                _with_rows(table, ids, new),
                _with_rows(mu, ids, mean),
                _with_rows(nu, ids, square),
            )

        leaves, tree = jax.tree.flatten(tables)
        stepped = map(step, ids, gradients, leaves, *map(jax.tree.leaves, state[1:]))
        tables, mu, nu = map(partial(jax.tree.unflatten, tree), zip(*stepped, strict=True))
        return tables, LazyAdamState(count, mu, nu)

    def update(
        ids: PyTree, gradients: PyTree, state: LazyAdamState, tables: PyTree
    ) -> tuple[PyTree, LazyAdamState]:
        ids = jax.tree.map(_checked_ids, tables, ids, gradients, is_leaf=is_box)
        return apply(jax.tree.leaves(ids), jax.tree.leaves(gradients), state, tables)

    return SparseOptimizer(init, update)


def _checked_ids(table: Any, ids: Any, gradient: Any) -> Array:
    rows, *width = unboxed(table).shape
    if (shape := np.shape(unboxed(gradient))) != (*np.shape(ids), *width):
        raise InputError(
            f"`gradients` has shape {shape}, not that of the rows of `ids`, "
            f"{(*np.shape(ids), *width)}. Differentiate by `lookup_rows`' result, not by the table."
        )
    check_ids(ids if isinstance(ids, jax.core.Tracer) else np.maximum(ids, 0), rows)
    return jnp.asarray(ids)


def _correction(decay: float, count: Array) -> Array:
    """Returns `1 - decay ** count`, without the cancellation of subtracting from 1 in float32."""
    return -jnp.expm1(count.astype(jnp.float32) * np.float32(np.log(max(decay, 1e-30))))


def _from_all(x: Array, axis_name: str | tuple[str, ...]) -> Array:
    """Stacks the devices' arrays. A sum, unlike a gather, is known to be the same on them all."""
    slots = jnp.zeros((jax.lax.axis_size(axis_name), *x.shape), x.dtype)
    return jax.lax.psum(slots.at[jax.lax.axis_index(axis_name)].set(x), axis_name)


def _summed_by_id(
    ids: Int[Array, "*batch"], gradient: Array, table: Array
) -> tuple[Int[Array, " slots"], Float[Array, "slots ..."]]:
    """Returns each id once with its gradients' sum. Spare slots get ids that no table has."""
    if (mesh := jax.typeof(gradient).sharding.mesh).explicit_axes:
        ids, gradient = jax.sharding.reshard((ids, gradient), NamedSharding(mesh, jax.P()))
    ids = ids.ravel().astype(jnp.int32)
    gradient = gradient.reshape(-1, *table.shape[1:]).astype(jnp.float32)
    # On a CPU, sorting the ids alone and then searching them is three times as fast as an argsort.
    ordered = jax.lax.sort(ids, is_stable=False)
    search = "scan" if jax.default_backend() == "cpu" else "scan_unrolled"
    sums = jax.ops.segment_sum(gradient, jnp.searchsorted(ordered, ids, method=search), len(ids))
    is_first = (jnp.arange(len(ids)) == 0) | (ordered != jnp.roll(ordered, 1))
    return jnp.where(is_first, ordered, -1), sums


def _rows(table: Array, ids: Array) -> Array:
    return lookup(table, jnp.maximum(ids, 0)).astype(jnp.float32)


def _with_rows(table: Array, ids: Array, rows: Array) -> Array:
    sharding = jax.typeof(table).sharding
    return table.at[ids].set(
        rows.astype(table.dtype),
        mode="drop",
        wrap_negative_indices=False,
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )
