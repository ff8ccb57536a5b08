"""Muon, as an Optax transformation that is cheap enough for small models."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator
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
from flax_embed._base.trees import named_leaves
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


def _matrix_shapes(params: PyTree) -> Iterator[tuple[int, int]]:
    """Yields the shape of the linear maps in each parameter, whose other axes stack them.

    Flax's attention keeps its heads on an axis of their own. It is known by its `query` kernel
    ending in the two axes, `(heads, features)`, that lead up to the last of its `out` kernel.
    """
    shapes = {path: leaf.shape for path, leaf in named_leaves(params).items()}
    for path, shape in shapes.items():
        if len(shape) < 2:
            raise InputError(f"Muon takes matrices, but {path} has shape {shape}.")
        role = re.fullmatch(r"(.*/|)(query|key|value|out)/kernel", path)
        query, out = (shapes.get(f"{role and role[1]}{x}/kernel", ()) for x in ("query", "out"))
        if role is None or len(out) < 3 or query[-2:] != out[-3:-1]:
            yield shape[-2:]
        elif role[2] == "out":
            yield shape[-3] * shape[-2], shape[-1]
        else:
            yield shape[-3], shape[-2] * shape[-1]


def scale_by_muon(
    momentum: float = 0.95, *, dtype: DTypeLike | Compute = jnp.float32
) -> optax.GradientTransformation:
    """Orthogonalises each matrix's Nesterov momentum, and scales it to the size of Adam's update.

    Unlike `optax.contrib.scale_by_muon`, it multiplies in `dtype` and stacks matrices of equal
    shape, so neither the number of kernels nor the compile time grows with depth.

    A kernel of Flax's multi-head attention counts as one matrix over all heads. In any other
    parameter the last two axes are the matrix, and the others stack scanned layers or experts.

    Args:
      momentum: The decay of the gradients' running sum.
      dtype: The precision of the matrix multiplications, or a whole `Compute`.

    Returns:
      An Optax transformation. Its `update` raises `InputError` for a vector or a scalar.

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
        for index, shape in enumerate(_matrix_shapes(updates)):
            alike[shape].append(index)
        for shape, members in alike.items():
            matrices = [leaves[i].astype(compute.activation_dtype) for i in members]
            if compute.narrow:  # Has the kernel that updates a momentum round it too.
                matrices = list(map(jax.lax.optimization_barrier, matrices))
            stacks = [x.reshape(-1, *shape) for x in matrices]
            stack = map_over_matrices(partial(_orthogonalize, compute=compute), jnp.vstack(stacks))
            size = _QUINTIC[0] ** _STEPS * _ADAM_RMS * math.sqrt(max(shape))
            ends = np.cumsum([len(x) for x in stacks])
            for i, matrix in zip(members, jnp.split(stack, ends[:-1]), strict=True):
                leaves[i] = matrix.reshape(leaves[i].shape).astype(leaves[i].dtype) * size
        return jax.tree.unflatten(tree, leaves)

    return optax.chain(optax.trace(momentum, nesterov=True), optax.stateless(orthogonalize))
