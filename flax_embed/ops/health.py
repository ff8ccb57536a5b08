"""Measures of a token table. Rows are judged against their own table: no fixed norm is healthy."""

import dataclasses

import numpy as np
from jax.typing import ArrayLike

from flax_embed._base.errors import InputError

_OUTLIER_FACTOR = 10
_COLLAPSED_SHARE = 0.9


@dataclasses.dataclass(frozen=True)
class TableHealth:
    """The ids of a table's faulty rows, and how far its rows have fallen into one direction."""

    non_finite: np.ndarray
    zero: np.ndarray
    duplicate: np.ndarray
    """Rows that equal an earlier one."""
    outlying: np.ndarray
    """Rows more than ten times as long as the median row."""
    top_direction_share: float
    """The share of the unit rows' squared length that lies along their main direction."""

    @property
    def collapsed(self) -> bool:
        """Whether nearly all of the table is one direction."""
        return self.top_direction_share > _COLLAPSED_SHARE


def table_health(table: ArrayLike) -> TableHealth:
    """Examines every row.

    >>> health = table_health([[1, 0], [0, 0], [1, 0], [0, 50], [0, 1]])
    >>> health.zero.tolist(), health.duplicate.tolist(), health.outlying.tolist()
    ([1], [2], [3])
    """
    rows = np.asarray(table, np.float32)
    if rows.ndim != 2 or not rows.size:
        raise InputError(f"`table` must be a matrix with some rows, got shape {rows.shape}.")
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    finite = np.isfinite(norms)
    live = np.flatnonzero(finite & (norms > 0))
    # Equal rows have equal norms, so only rows whose norm recurs need comparing.
    _, kinds, counts = np.unique(norms[live], return_inverse=True, return_counts=True)
    firsts: dict[bytes, int] = {}
    repeated = [i for i in live[counts[kinds] > 1] if firsts.setdefault(rows[i].tobytes(), i) != i]
    share = 0.0
    if len(live):
        sample = live[:: -(-len(live) // 20_000)]
        units = rows[sample] / norms[sample, None].astype(np.float32)
        share = float(np.linalg.eigvalsh(units.T @ units)[-1] / len(units))
    return TableHealth(
        non_finite=np.flatnonzero(~finite),
        zero=np.flatnonzero(norms == 0),
        duplicate=np.array(repeated, int),
        outlying=live[norms[live] > _OUTLIER_FACTOR * np.median(norms[live] if len(live) else 0)],
        top_direction_share=share,
    )
