"""Assertions in the manner of chex, for the tests of your own model.

Each raises `AssertionError` with the cause. They read values, so call them outside `jit`.
"""

from collections.abc import Callable

import chex
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from flax_embed import ops
from flax_embed._base.errors import InputError
from flax_embed._base.trees import named_leaves
from flax_embed.ops.health import table_health
from flax_embed.optim.matching import Match, select


def assert_ids_in_range(ids: ArrayLike, num_embeddings: int) -> None:
    """Checks that `ids` are integers from 0 to `num_embeddings - 1`."""
    try:
        ops.check_ids(np.asarray(ids), num_embeddings)
    except (InputError, TypeError) as error:
        raise AssertionError(str(error)) from None


def assert_positions_have_effect(
    model: Callable[[Array], Array], ids: ArrayLike, *, rtol: float = 1e-3
) -> None:
    """Checks that `model`, from ids to a vector for each, can tell where a token stands.

    Without positions, rolling the ids merely rolls the outputs. That holds through attention, so
    this also tests RoPE and ALiBi. Turn dropout off first.
    """
    ids = jnp.asarray(ids)
    rolled = jnp.roll(ids, 1, axis=-1)
    if jnp.array_equal(ids, rolled):
        raise InputError("`ids` must hold at least two different tokens.")
    first, again, moved = (np.asarray(model(x), np.float32) for x in (ids, ids, rolled))
    chex.assert_tree_all_finite([first, moved])
    if not np.array_equal(first, again):
        raise AssertionError(
            "Two calls on the same ids differ. Turn dropout off, as with `eval()`."
        )
    change = np.abs(np.roll(first, 1, axis=ids.ndim - 1) - moved).max()
    if change <= rtol * first.std():
        raise AssertionError(
            f"Positions have no effect: moving tokens changed their vectors by {change:.2g}."
        )


def assert_padding_row_untouched(
    table: ArrayLike, padding_id: int, *, before: ArrayLike | None = None
) -> None:
    """Checks that the padding row is zero, or is exactly what it was in the table `before`."""
    rows = np.asarray(table, np.float64)
    ops.check_ids(padding_id, len(rows), name="padding_id")
    wanted = 0 if before is None else np.asarray(before, np.float64)[padding_id]
    if not np.all(rows[padding_id] == wanted):
        drift = np.abs(rows[padding_id] - wanted).max()
        raise AssertionError(f"The padding row, {padding_id}, has moved by up to {drift:.2g}.")


def snapshot(tree: PyTree) -> dict[str, np.ndarray]:
    """Copies the weights of a module or a tree, which NNX would otherwise update in place."""
    state = nnx.state(tree, nnx.Not(nnx.RngState)) if isinstance(tree, nnx.Module) else tree
    return {path: np.array(leaf) for path, leaf in named_leaves(state).items()}


def assert_frozen_unchanged(
    before: PyTree, after: PyTree, match: Match = "", *, rows: ArrayLike | None = None
) -> None:
    """Checks that the weights whose paths `match`, or just some `rows` of them, kept every bit."""
    if before is after:
        raise InputError("`before` is `after`. Take a `snapshot` before training.")
    old, new = snapshot(before), snapshot(after)
    part = ... if rows is None else np.asarray(rows)
    changed = [
        path
        for path in sorted(select(match, old))
        if path not in new or old[path][part].tobytes() != new[path][part].tobytes()
    ]
    if changed:
        raise AssertionError(f"Frozen weights changed: {', '.join(changed)}.")


def assert_table_healthy(table: ArrayLike, *, padding_id: int | None = None) -> None:
    """Checks for non-finite, zero, duplicate and outlying rows, and for collapse."""
    health = table_health(table)
    faults = {
        "are not finite": health.non_finite,
        "are zero": health.zero[health.zero != padding_id],
        "repeat earlier rows": health.duplicate,
        "are over ten times the median length": health.outlying,
    }
    found = [
        f"{len(ids)} rows {fault}: {ids[:5].tolist()}" for fault, ids in faults.items() if len(ids)
    ]
    if health.collapsed:
        found.append(
            f"the table has collapsed: {health.top_direction_share:.0%} lies in one direction"
        )
    if found:
        raise AssertionError("; ".join(found) + ".")
