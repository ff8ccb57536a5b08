"""Muon, as an Optax transformation that is cheap enough for small models."""

import math
from collections import defaultdict

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from flax_embed.errors import InputError
from flax_embed.matmul import matmul

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan et al. 2024.
_ADAM_RMS = 0.2  # The typical size of an Adam update (Liu et al. 2025).


def _orthogonalize(
    x: Float[Array, "stack short long"], dtype: DTypeLike
) -> Float[Array, "stack short long"]:
    """Pushes each matrix's singular values towards 1 with five Newton-Schulz steps."""
    a, b, c = _QUINTIC

    def step(_: int, x: Array) -> Array:
        gram = matmul(x, x, dtype=dtype, transpose_right=True)
        change = matmul(b * gram + c * matmul(gram, gram, dtype=dtype), x, dtype=dtype)
        return a * x + change.astype(x.dtype)

    return jax.lax.fori_loop(0, 5, step, x / (jnp.linalg.matrix_norm(x, keepdims=True) + 1e-8))


def scale_by_muon(
    momentum: float = 0.95, *, dtype: DTypeLike = jnp.float32
) -> optax.GradientTransformation:
    """Orthogonalises each matrix's Nesterov momentum, and scales it to the size of Adam's update.

    Unlike `optax.contrib.scale_by_muon`, it multiplies in `dtype` and stacks matrices of equal
    shape, so neither the number of kernels nor the compile time grows with depth.
    """

    def orthogonalize(updates: PyTree, params: PyTree) -> PyTree:
        del params
        leaves, tree = jax.tree.flatten(updates)
        alike = defaultdict(list)
        for index, leaf in enumerate(leaves):
            if leaf.ndim != 2:
                raise InputError(f"Muon takes matrices, got a parameter of shape {leaf.shape}.")
            alike[min(leaf.shape), max(leaf.shape)].append(index)
        for shape, members in alike.items():
            wide = [leaves[i] if leaves[i].shape == shape else leaves[i].T for i in members]
            stack = _orthogonalize(jnp.stack(wide, dtype=jnp.float32), dtype)
            for i, matrix in zip(members, stack * (_ADAM_RMS * math.sqrt(shape[1])), strict=True):
                leaves[i] = (matrix if leaves[i].shape == shape else matrix.T).astype(
                    leaves[i].dtype
                )
        return jax.tree.unflatten(tree, leaves)

    return optax.chain(optax.trace(momentum, nesterov=True), optax.stateless(orthogonalize))
