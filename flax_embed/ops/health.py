"""Finds faulty embeddings. Each is judged against the others, since no fixed norm is healthy."""

import dataclasses

import numpy as np
from jax.typing import ArrayLike

from flax_embed._base.errors import InputError
from flax_embed.ops.functions import unit_length_numpy

_OUTLIER_FACTOR = 10
_COLLAPSED_SHARE = 0.9


@dataclasses.dataclass(frozen=True)
class TableHealth:
    """The ids of the faulty embeddings, and how far all have collapsed into one direction."""

    non_finite: np.ndarray
    zero: np.ndarray
    duplicate: np.ndarray
    """Embeddings that equal an earlier one."""
    outlying: np.ndarray
    """Embeddings more than ten times as long as the median."""
    top_direction_share: float
    """The fraction of the unit embeddings' squared length that lies along their main direction."""

    @property
    def collapsed(self) -> bool:
        """Whether nearly all of the table is one direction."""
        return self.top_direction_share > _COLLAPSED_SHARE


def table_health(table: ArrayLike) -> TableHealth:
    """Examines every embedding.

    >>> health = table_health([[1, 0], [0, 0], [1, 0], [0, 50], [0, 1]])
    >>> health.zero.tolist(), health.duplicate.tolist(), health.outlying.tolist()
    ([1], [2], [3])
    """
    matrix = np.asarray(table, np.float32)
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"`table` must be a non-empty matrix, got shape {matrix.shape}.")
    norms = np.sqrt(np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64))
    finite = np.isfinite(norms)
    live = np.flatnonzero(finite & (norms > 0))
    # Equal embeddings have equal norms, so only those whose norm recurs need comparing.
    _, kinds, counts = np.unique(norms[live], return_inverse=True, return_counts=True)
    firsts: dict[bytes, int] = {}
    repeats = [i for i in live[counts[kinds] > 1] if firsts.setdefault(matrix[i].tobytes(), i) != i]
    share = 0.0
    if len(live):
        units = unit_length_numpy(matrix[live[:: -(-len(live) // 20_000)]])
        share = float(np.linalg.eigvalsh(units.T @ units)[-1] / len(units))
    return TableHealth(
        non_finite=np.flatnonzero(~finite),
        zero=np.flatnonzero(norms == 0),
        duplicate=np.array(repeats, int),
        outlying=live[norms[live] > _OUTLIER_FACTOR * np.median(norms[live] if len(live) else 0)],
        top_direction_share=share,
    )
