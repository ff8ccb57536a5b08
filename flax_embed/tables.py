"""Operations on an embedding table, as pure functions."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from flax_embed import init
from flax_embed._base.arrays import AnyArray
from flax_embed._base.errors import InputError
from flax_embed._base.partitioning import keeps_partitioning
from flax_embed.ops import check_ids, lookup


def row_mask(rows: ArrayLike | Sequence[int], size: int) -> np.ndarray:
    """Turns token ids, or a mask of `size` booleans, into that mask."""
    chosen = np.asarray(rows)
    if chosen.dtype == bool:
        if chosen.shape != (size,):
            raise InputError(f"`rows` is a mask of shape {chosen.shape}, for {size} embeddings.")
        return chosen
    if chosen.size:
        check_ids(chosen, size, name="rows")
    return np.isin(np.arange(size), chosen)


@keeps_partitioning
def push_from_centre(
    table: Float[AnyArray, "entries features"],
    strength: float = 0.3,
    *,
    rows: ArrayLike | Sequence[int] | None = None,
) -> Float[Array, "entries features"]:
    """Moves embeddings away from the mean of all: `v += strength * (v - mean)`.

    Args:
      table: An embedding table.
      strength: How far to move them.
      rows: The ids to move, or a boolean for each id; by default all.

    Returns:
      The new embedding table.

    Raises:
      InputError: If `rows` does not fit `table`.

    Example:
      >>> push_from_centre(jnp.array([[0.0], [2.0]]), 0.5, rows=[1]).tolist()
      [[0.0], [2.5]]
    """
    wide = jnp.asarray(table, jnp.float32)
    pushed = (wide + strength * (wide - wide.mean(0, keepdims=True))).astype(table.dtype)
    return pushed if rows is None else jnp.where(row_mask(rows, len(table))[:, None], pushed, table)


def mean_of_rows(
    table: Float[AnyArray, "entries features"], groups: Sequence[Sequence[int]]
) -> Float[Array, "groups features"]:
    """Averages groups of embeddings.

    Args:
      table: An embedding table.
      groups: Lists of ids, of any lengths.

    Returns:
      Each group's mean embedding, in float32.

    Raises:
      InputError: If there is no group, one is empty, or an id is out of range.

    Example:
      >>> mean_of_rows(jnp.array([[1.0], [3.0], [8.0]]), [[0, 1], [2]]).tolist()
      [[2.0], [8.0]]
    """
    sizes = [len(group) for group in groups]
    if not sizes or not all(sizes):
        raise InputError("Each new embedding needs at least one id to take the mean of.")
    ids = np.zeros((len(groups), max(sizes)), np.int64)
    used = np.arange(max(sizes)) < np.array(sizes)[:, None]
    ids[used] = np.concatenate(groups)
    return lookup(table, ids).astype(jnp.float32).mean(1, where=used[..., None])


def whole_word_shift(
    table: Float[AnyArray, "entries features"], splits: Mapping[int, Sequence[int]]
) -> Float[Array, " features"]:
    """Measures how a whole word's embedding differs from the mean of its subwords' embeddings.

    Give the result to `resize` as `shift`, so that new tokens look like words, not like fragments.

    Args:
      table: An embedding table.
      splits: From known words' ids to the ids that they get when forced to split.

    Returns:
      The mean difference over those words, in float32.

    Raises:
      InputError: If `splits` is empty, or an id is out of range.

    Example:
      >>> whole_word_shift(jnp.array([[1.0], [3.0], [8.0]]), {2: [0, 1]}).tolist()  # 8 - 2
      [6.0]
    """
    subwords = mean_of_rows(table, list(splits.values()))
    return (lookup(table, np.array(list(splits))).astype(jnp.float32) - subwords).mean(0)


@keeps_partitioning
def resize(
    table: Float[AnyArray, "entries features"],
    rows: int,
    *,
    sources: Mapping[int, Sequence[int]] | None = None,
    shift: Float[AnyArray, " features"] | None = None,
    key: PRNGKeyArray | None = None,
    row_init: init.Initializer = init.DEFAULT,
) -> Float[Array, "{rows} features"]:
    """Grows an embedding table, and initialises new tokens' embeddings from old ones.

    Args:
      table: An embedding table.
      rows: The new number of embeddings.
      sources: From a new id to the old ids, its subwords or its neighbours, whose mean it takes.
        A new id may be an unused one inside `table`.
      shift: Added to each of those means; see `whole_word_shift`.
      key: If given, the other added embeddings come from `row_init`. Otherwise they are the mean
        of `table`.
      row_init: See `key`.

    Returns:
      The larger embedding table.

    Raises:
      InputError: If `rows` is fewer than there are, or an id is out of range.

    Example:
      >>> resize(jnp.array([[1.0], [3.0], [8.0]]), 5, sources={3: [0, 1]}).ravel().tolist()
      [1.0, 3.0, 8.0, 2.0, 4.0]
    """
    if rows < len(table):
        raise InputError(f"`rows={rows}` would drop some of the {len(table)} embeddings.")
    order = np.r_[np.arange(len(table)), np.zeros(rows - len(table), int)]
    shape = (rows, table.shape[1])
    if key is None:
        filler = jnp.broadcast_to(table.mean(0, dtype=jnp.float32), shape).astype(table.dtype)
    else:
        filler = row_init(key, shape, table.dtype)
    grown = jnp.where((np.arange(rows) < len(table))[:, None], lookup(table, order), filler)
    if not sources:
        return grown
    new_ids = np.array(list(sources))
    check_ids(new_ids, rows, name="sources")
    values = mean_of_rows(table, list(sources.values()))
    if shift is not None:
        values += shift.astype(jnp.float32)[None]
    return grown.at[new_ids].set(values.astype(table.dtype))
