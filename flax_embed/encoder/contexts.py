"""Initialises token embeddings from co-occurrence counts, so that no step has to learn those.

The embeddings are the leading singular vectors of positive pointwise mutual information, PPMI (Levy
and Goldberg 2014), with left and right neighbours kept apart.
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
    """Initialises embeddings so that tokens with like neighbours start close together.

    Args:
      ids: The token ids of a stretch of text.
      stddev: The standard deviation of every embedding. The rarer a token, the more of its
        embedding is noise.

    Returns:
      An initialiser. It raises `InputError` if an id is outside the embedding table.

    Example::

      encoder = Encoder(config, embedding_init=from_contexts(text.sample()), rngs=nnx.Rngs(0))
    """

    def init(key: PRNGKeyArray, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
        size, features = shape
        ops.check_ids(np.array([ids.min(initial=0), ids.max(initial=0)]), size)
        counts = np.bincount(ids, minlength=size)
        ppmi = _ppmi(ids, counts, max(_CONTEXTS, features))
        known = ops.unit_length(jnp.asarray(_leading_directions(ppmi, features)))
        noise_scale = ((counts + 1) ** -0.5).astype(np.float32)[:, None]
        noise = ops.unit_length(jax.random.normal(key, shape, jnp.float32)) * noise_scale
        return (ops.unit_length(known + noise) * (stddev * features**0.5)).astype(dtype)

    return init


def _ppmi(ids: np.ndarray, counts: np.ndarray, contexts: int) -> sparse.csr_array:
    """Returns a unit vector for each token: its PPMI with each neighbour, by side."""
    size = len(counts)
    codes = ids[:-1].astype(np.min_scalar_type(size * size)) * size
    codes += ids[1:].astype(codes.dtype)
    codes, times = np.unique(codes, return_counts=True)
    first, second = np.divmod(codes.astype(np.int64), size)
    # Flattening the neighbours' frequencies keeps rare ones from dominating.
    context_prior = counts**0.75 / max(np.sum(counts**0.75), 1)
    rank = np.argsort(np.argsort(-counts, kind="stable"))
    sides = []
    for token, neighbour in ((first, second), (second, first)):
        pmi = np.log(times / counts[token] / context_prior[neighbour], dtype=np.float32)
        keep = (pmi > 0) & (rank[neighbour] < contexts)
        indices = token[keep], rank[neighbour[keep]]
        sides.append(sparse.csr_array((pmi[keep], indices), (size, contexts)))
    both = sparse.hstack(sides, "csr")
    return sparse.diags_array(both.power(2).sum(1).clip(1e-9) ** -0.5) @ both


def _leading_directions(matrix: sparse.csr_array, count: int) -> np.ndarray:
    """Returns `U √S` of a randomised SVD, less its first column, which all tokens share."""
    rng = np.random.default_rng(0)
    basis = rng.standard_normal((matrix.shape[1], count + 16), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    projected = matrix @ basis
    energies, axes = np.linalg.eigh(projected.T @ projected)
    kept = slice(-count - 1, -1)
    # A random rotation gives every feature the same variance.
    rotation = np.linalg.qr(rng.standard_normal((count, count), np.float32))[0]
    vectors = projected @ (axes[:, kept] * energies[kept].clip(1e-3) ** -0.25 @ rotation)
    return vectors - vectors.mean(0) * vectors.any(1, keepdims=True)
