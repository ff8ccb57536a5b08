"""Starts a token table from which tokens stand next to which, so that no step has to learn it.

The rows are the leading singular vectors of positive pointwise mutual information (Levy and
Goldberg 2014), with left and right neighbours kept apart.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray
from scipy import sparse

from flax_embed import ops
from flax_embed.init import Initializer

_CONTEXTS = 2048  # Only the commonest tokens count as neighbours.
_POWER_ITERATIONS = 2


def from_contexts(ids: np.ndarray, stddev: float = 0.05) -> Initializer:
    """An initialiser that puts tokens with like neighbours in `ids`, a stretch of text, together.

    Every row has spread `stddev`. The rarer a token, the more of its row is noise.
    """

    def init(key: PRNGKeyArray, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
        rows, features = shape
        ops.check_ids(np.array([ids.min(initial=0), ids.max(initial=0)]), rows)
        counts = np.bincount(ids, minlength=rows)
        profiles = _profiles(ids, counts, max(_CONTEXTS, features))
        known = ops.unit_length(jnp.asarray(_leading_directions(profiles, features)))
        doubt = ((counts + 1) ** -0.5).astype(np.float32)[:, None]
        noise = ops.unit_length(jax.random.normal(key, shape, jnp.float32)) * doubt
        return (ops.unit_length(known + noise) * (stddev * features**0.5)).astype(dtype)

    return init


def _profiles(ids: np.ndarray, counts: np.ndarray, contexts: int) -> sparse.csr_array:
    """Returns a row of unit length for each token: its affinity to each neighbour, by side."""
    size = len(counts)
    codes = ids[:-1].astype(np.min_scalar_type(size * size)) * size
    codes += ids[1:].astype(codes.dtype)
    codes, times = np.unique(codes, return_counts=True)
    first, second = np.divmod(codes.astype(np.int64), size)
    # Flattening the neighbours' frequencies keeps rare ones from dominating.
    chance = counts**0.75 / max(np.sum(counts**0.75), 1)
    rank = np.argsort(np.argsort(-counts, kind="stable"))
    sides = []
    for token, neighbour in ((first, second), (second, first)):
        affinity = np.log(times / counts[token] / chance[neighbour], dtype=np.float32)
        keep = (affinity > 0) & (rank[neighbour] < contexts)
        places = token[keep], rank[neighbour[keep]]
        sides.append(sparse.csr_array((affinity[keep], places), (size, contexts)))
    both = sparse.hstack(sides, "csr")
    return sparse.diags_array(both.power(2).sum(1).clip(1e-9) ** -0.5) @ both


def _leading_directions(matrix: sparse.csr_array, count: int) -> np.ndarray:
    """Returns `U √S` of a randomised SVD, less its first column, which all rows share."""
    rng = np.random.default_rng(0)
    basis = rng.standard_normal((matrix.shape[1], count + 16), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    projected = matrix @ basis
    energies, axes = np.linalg.eigh(projected.T @ projected)
    kept = slice(-count - 1, -1)
    # A random rotation gives every feature the same spread.
    rotation = np.linalg.qr(rng.standard_normal((count, count), np.float32))[0]
    vectors = projected @ (axes[:, kept] * energies[kept].clip(1e-3) ** -0.25 @ rotation)
    return vectors - vectors.mean(0) * vectors.any(1, keepdims=True)
