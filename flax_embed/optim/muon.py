"""Muon, as an Optax transformation that is cheap enough for small models."""

import dataclasses
import math
from collections import defaultdict
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from flax_embed._base.compute import Compute
from flax_embed._base.errors import InputError
from flax_embed._base.sharding import map_over_matrices
from flax_embed.ops.matmul import matmul, transposed_dot

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan et al. 2024.
_STEPS = 5
_ADAM_RMS = 0.2  # The typical size of an Adam update (Liu et al. 2025).


def _orthogonalize(x: Float[Array, "stack a b"], compute: Compute) -> Float[Array, "stack a b"]:
    """Pushes each matrix's singular values towards `a ** -5`, by five Newton-Schulz steps."""
    tall = x.shape[1] > x.shape[2]
    if tall and not compute.narrow:
        return _orthogonalize(x.mT, compute).mT
    a, b, c = _QUINTIC

    # After i steps the iterate is kept divided by a ** i. Each line below is then a matrix plus a
    # multiple of a product, which is one call to cuBLAS.
    squares = a ** (2 * np.arange(_STEPS))
    factors = [np.asarray(factor * squares, x.dtype) for factor in (c / b, b / a)]

    def step(x: Array, factors: Any) -> tuple[Array, None]:
        if tall:
            gram = transposed_dot(x, x, compute, x.dtype)
        else:
            gram = matmul(x, x, compute, transpose_right=True)
        both = gram + factors[0] * matmul(gram, gram, compute)
        change = matmul(x, both, compute) if tall else matmul(both, x, compute)
        return x + factors[1] * change, None

    wide = x.astype(jnp.float32)
    start = (wide / (jnp.linalg.matrix_norm(wide, keepdims=True) + 1e-8)).astype(x.dtype)
    return jax.lax.scan(step, start, factors, unroll=not compute.on_cpu)[0]


def scale_by_muon(
    momentum: float = 0.95, *, dtype: DTypeLike | Compute = jnp.float32
) -> optax.GradientTransformation:
    """Orthogonalises each matrix's Nesterov momentum, and scales it to the size of Adam's update.

    Unlike `optax.contrib.scale_by_muon`, it multiplies in `dtype` and stacks matrices of equal
    shape, so neither the number of kernels nor the compile time grows with depth.

    Args:
      momentum: The decay of the gradients' running sum.
      dtype: The precision of the matrix multiplications, or a whole `Compute`.

    Returns:
      An Optax transformation. Its `update` raises `InputError` if a parameter is not a matrix.

    Example::

      Group("layers", r"layers/.*/kernel$", rule=scale_by_muon(), rate=2.0)
    """

    def orthogonalize(updates: PyTree, params: PyTree) -> PyTree:
        del params
        compute = Compute.of(dtype)
        if compute.dtype == jnp.float16:  # Its range is too small for gradients and the iterate.
            compute = dataclasses.replace(compute, dtype=jnp.bfloat16)
        leaves, tree = jax.tree.flatten(updates)
        alike = defaultdict(list)
        for index, leaf in enumerate(leaves):
            if leaf.ndim != 2:
                raise InputError(f"Muon takes matrices, got a parameter of shape {leaf.shape}.")
            alike[leaf.shape].append(index)
        for shape, members in alike.items():
            matrices = [leaves[i].astype(compute.activation_dtype) for i in members]
            if compute.narrow:  # Has the kernel that updates a momentum round it too.
                matrices = list(map(jax.lax.optimization_barrier, matrices))
            stack = map_over_matrices(partial(_orthogonalize, compute=compute), jnp.stack(matrices))
            size = _QUINTIC[0] ** _STEPS * _ADAM_RMS * math.sqrt(max(shape))
            for i, matrix in zip(members, stack, strict=True):
                leaves[i] = matrix.astype(leaves[i].dtype) * size
        return jax.tree.unflatten(tree, leaves)

    return optax.chain(optax.trace(momentum, nesterov=True), optax.stateless(orthogonalize))
