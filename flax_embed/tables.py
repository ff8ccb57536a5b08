"""Operations on a token table, as pure functions."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from flax_embed import init
from flax_embed._base.errors import InputError
from flax_embed.ops import check_ids, lookup


def row_mask(rows: ArrayLike | Sequence[int], size: int) -> np.ndarray:
    """Turns row numbers, or a mask of `size` booleans, into that mask."""
    chosen = np.asarray(rows)
    if chosen.dtype == bool:
        if chosen.shape != (size,):
            raise InputError(f"`rows` is a mask of shape {chosen.shape}, for {size} rows.")
        return chosen
    if chosen.size:
        check_ids(chosen, size, name="rows")
    return np.isin(np.arange(size), chosen)


def push_from_centre(
    table: Float[Array, "rows features"],
    strength: float = 0.3,
    *,
    rows: ArrayLike | Sequence[int] | None = None,
) -> Float[Array, "rows features"]:
    """Applies `v += strength * (v - mean of all rows)` to the chosen `rows`, by default to all.

    >>> push_from_centre(jnp.array([[0.0], [2.0]]), 0.5, rows=[1]).tolist()
    [[0.0], [2.5]]
    """
    wide = table.astype(jnp.float32)
    pushed = (wide + strength * (wide - wide.mean(0, keepdims=True))).astype(table.dtype)
    return pushed if rows is None else jnp.where(row_mask(rows, len(table))[:, None], pushed, table)


def mean_of_rows(
    table: Float[Array, "rows features"], groups: Sequence[Sequence[int]]
) -> Float[Array, "groups features"]:
    """Returns the mean row of each group of ids, in float32."""
    sizes = [len(group) for group in groups]
    if not sizes or not all(sizes):
        raise InputError("Each new row needs at least one id to take the mean of.")
    ids = np.zeros((len(groups), max(sizes)), np.int64)
    used = np.arange(max(sizes)) < np.array(sizes)[:, None]
    ids[used] = np.concatenate(groups)
    rows = lookup(table, ids).astype(jnp.float32)
    return rows.mean(1, where=used[..., None])


def whole_word_shift(
    table: Float[Array, "rows features"], splits: Mapping[int, Sequence[int]]
) -> Float[Array, " features"]:
    """Returns how a whole word's row differs, on average, from the mean of its pieces' rows.

    `splits` maps known words' ids to the ids that they get when forced to split. Give the result
    to `resize` as `shift`, so that new rows look like words and not like fragments.
    """
    pieces = mean_of_rows(table, list(splits.values()))
    return (lookup(table, np.array(list(splits))).astype(jnp.float32) - pieces).mean(0)


def resize(
    table: Float[Array, "rows features"],
    rows: int,
    *,
    sources: Mapping[int, Sequence[int]] | None = None,
    shift: Float[Array, " features"] | None = None,
    key: PRNGKeyArray | None = None,
    row_init: init.Initializer = init.DEFAULT,
) -> Float[Array, "new_rows features"]:
    """Grows `table` to `rows` rows and starts some of them from others.

    `sources` maps a new id to the old ids, its pieces or its neighbours, whose mean it takes, plus
    `shift`. A new id may be a spare row inside the table. Other added rows come from `row_init`
    if there is a `key`, and are otherwise the mean of the table.

    >>> resize(jnp.array([[1.0], [3.0], [8.0]]), 5, sources={3: [0, 1]}).ravel().tolist()
    [1.0, 3.0, 8.0, 2.0, 4.0]
    """
    if rows < len(table):
        raise InputError(f"`rows={rows}` would drop some of the table's {len(table)} rows.")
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
