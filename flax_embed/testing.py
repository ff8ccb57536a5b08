"""Assertions in the manner of chex, for the tests of your own model.

Each raises `AssertionError` with the cause. They read values, so call them outside `jit`.
"""

import inspect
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
from flax_embed.ops.order import only_positions_tell_order
from flax_embed.optim.matching import Match, select


def assert_ids_in_range(ids: ArrayLike, num_embeddings: int) -> None:
    """Checks that `ids` are integers from 0 to `num_embeddings - 1`.

    Args:
      ids: Token ids, of any shape.
      num_embeddings: The size of the vocabulary.

    Raises:
      AssertionError: If they are not.

    Example:
      >>> assert_ids_in_range([0, 4], 4)
      Traceback (most recent call last):
      AssertionError: `ids` holds 4, but its table covers only 0 to 3.
    """
    try:
        ops.check_ids(np.asarray(ids), num_embeddings)
    except (InputError, TypeError) as error:
        raise AssertionError(str(error)) from None


def assert_positions_have_effect(
    model: Callable[..., Array], ids: ArrayLike, *, rtol: float = 1e-3
) -> None:
    """Checks that a model can tell where a token stands.

    Without positions, rolling the ids merely rolls the outputs. That holds through attention, so
    this also tests RoPE and ALiBi. It does not hold under a causal mask or a window, or after
    pooling. Such a model must take `positions=`, and is compared with itself at all positions 0.

    Args:
      model: A function from ids to a vector for each, with dropout off.
      ids: An input for it.
      rtol: The least change that counts, relative to the outputs' standard deviation.

    Raises:
      AssertionError: If positions have no effect, or the outputs are random or not finite.
      InputError: If all `ids` are the same token, or the model needs `positions=` and lacks it.

    Example::

      layer.eval()
      assert_positions_have_effect(layer, [[5, 17, 2]])
    """
    ids = jnp.asarray(ids)
    rolled = jnp.roll(ids, 1, axis=-1)
    if jnp.array_equal(ids, rolled):
        raise InputError("`ids` must hold at least two different tokens.")

    def outputs(ids: ArrayLike, **keywords: Array) -> np.ndarray:
        return np.asarray(model(jnp.asarray(ids), **keywords), np.float32)

    first = outputs(ids)
    chex.assert_tree_all_finite(first)
    if not np.array_equal(first, outputs(ids)):
        raise AssertionError("Two calls on the same ids differ. Turn dropout off with `eval()`.")
    if only_positions_tell_order(outputs, np.asarray(ids)):
        moved = np.roll(outputs(rolled), -1, axis=ids.ndim - 1)
    elif "positions" in inspect.signature(model).parameters:
        moved = outputs(ids, positions=jnp.zeros_like(ids))
    else:
        raise InputError(
            "The model is causal, masked or pooled, so the order of tokens matters to it even "
            "without positions. Pass a function that also takes `positions=`, or its input layer."
        )
    chex.assert_tree_all_finite(moved)
    if (change := np.abs(first - moved).max()) <= rtol * first.std():
        raise AssertionError(
            f"Positions have no effect: moving tokens changed their vectors by {change:.2g}."
        )


def assert_padding_row_untouched(
    table: ArrayLike, padding_id: int, *, before: ArrayLike | None = None
) -> None:
    """Checks that training has left the padding token's embedding alone.

    Args:
      table: An embedding table.
      padding_id: The padding token.
      before: The embedding table before training. By default the embedding must be zero.

    Raises:
      AssertionError: If the embedding has moved at all.
      InputError: If `padding_id` is out of range.

    Example:
      >>> assert_padding_row_untouched([[0.0, 0.5], [1.0, 2.0]], padding_id=0)
      Traceback (most recent call last):
      AssertionError: Padding embedding 0 has moved by up to 0.5.
    """
    embeddings = np.asarray(table, np.float64)
    ops.check_ids(padding_id, len(embeddings), name="padding_id")
    wanted = 0 if before is None else np.asarray(before, np.float64)[padding_id]
    if not np.all(embeddings[padding_id] == wanted):
        drift = np.abs(embeddings[padding_id] - wanted).max()
        raise AssertionError(f"Padding embedding {padding_id} has moved by up to {drift:.2g}.")


def snapshot(tree: PyTree) -> dict[str, np.ndarray]:
    """Copies weights to the host, since NNX updates a module in place.

    Args:
      tree: An NNX module, or any parameter tree.

    Returns:
      Each weight, by path.

    Example:
      >>> snapshot({"layers": [{"bias": np.zeros(2)}]})
      {'layers/0/bias': array([0., 0.])}
    """
    state = nnx.state(tree, nnx.Not(nnx.RngState)) if isinstance(tree, nnx.Module) else tree
    return {path: np.array(leaf) for path, leaf in named_leaves(state).items()}


def assert_frozen_unchanged(
    before: PyTree, after: PyTree, match: Match = "", *, rows: ArrayLike | None = None
) -> None:
    """Checks that some weights kept every bit.

    Args:
      before: A `snapshot` from before training.
      after: The module or parameter tree now.
      match: Picks the weights, by path; by default all.
      rows: Limits the check to these ids' embeddings.

    Raises:
      AssertionError: If one changed.
      InputError: If `before` is `after` itself, or `match` picks nothing.

    Example:
      >>> assert_frozen_unchanged({"kernel": 1.0, "bias": 0.0}, {"kernel": 1.0, "bias": 0.1})
      Traceback (most recent call last):
      AssertionError: Frozen weights changed: bias.
    """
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
    """Checks an embedding table for the usual signs of broken training.

    Args:
      table: An embedding table.
      padding_id: A token whose embedding may be zero.

    Raises:
      AssertionError: If an embedding is not finite, is zero, repeats another or is ten times the
        median length, or if over 90% of the table lies along one direction.

    Example:
      >>> assert_table_healthy([[1, 0], [0, 1], [0, 0]])
      Traceback (most recent call last):
      AssertionError: 1 embeddings are zero: [2].
    """
    health = table_health(table)
    faults = {
        "are not finite": health.non_finite,
        "are zero": health.zero[health.zero != padding_id],
        "repeat earlier ones": health.duplicate,
        "are over ten times the median length": health.outlying,
    }
    found = [
        f"{len(ids)} embeddings {fault}: {ids[:5].tolist()}"
        for fault, ids in faults.items()
        if len(ids)
    ]
    if health.collapsed:
        share = health.top_direction_share
        found.append(f"the embeddings have collapsed: {share:.0%} lies in one direction")
    if found:
        raise AssertionError("; ".join(found) + ".")
