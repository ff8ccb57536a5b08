"""Mixed-precision matrix multiplication that stays on each platform's fast kernels in both passes.

Autodiff would multiply a float32 gradient by a bfloat16 operand, which no platform does quickly.
XLA's CPU backend also wants a float32 result and an untransposed left operand. So the backward
pass is written out here.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from flax_embed._base.arrays import with_gradient
from flax_embed._base.compute import Compute
from flax_embed._base.sharding import on_one_device


def matmul(
    left: Float[Array, "*rows inner"],
    right: Float[Array, "..."],
    compute: Compute,
    *,
    transpose_right: bool = False,
    wide: bool = False,
) -> Float[Array, "*rows columns"]:
    """Returns `left @ right` (or `left @ right.mT`), with the operands rounded to `compute.dtype`.

    `right` is one matrix, or has the batch axes of `left`. Sums are float32. The result is too if
    `wide`, and is otherwise rounded to `compute.activation_dtype`.

    >>> matmul(jnp.ones((1, 257)), jnp.ones((257, 1)), Compute("bfloat16", "gpu"), wide=True).item()
    257.0
    """
    flat = left.reshape(-1, left.shape[-1]) if right.ndim == 2 else left
    if not compute.narrow:
        flat, right = (x.astype(jnp.float32) for x in (flat, right))
    if compute.narrow or compute.on_cpu:
        result = jnp.dtype(jnp.float32) if wide else compute.activation_dtype
        product = _matmul(flat, right, compute, transpose_right, (flat.dtype, right.dtype, result))
    else:
        product = dot(flat, right, compute, transpose_right)
    return product.reshape(*left.shape[:-1], -1)


def as_matrix(x: Float[Array, "*batch features"]) -> Float[Array, "tokens features"]:
    """Returns `x` as a matrix. Only sums of that shape are fused into a multiplication."""
    return x.reshape(-1, x.shape[-1])


def add(product: Float[Array, "*shape"], term: Float[Array, "*shape"], compute: Compute) -> Array:
    """Returns `product + term`, which on a GPU the multiplication's own kernel computes."""
    if compute.on_cpu:  # There the reshaping would only slow the sum.
        return product + term
    return (as_matrix(product) + as_matrix(term)).reshape(product.shape)


def add_bias(y: Array, bias: Array | None, compute: Compute) -> Array:
    """Returns `y + bias`. Rounding after the broadcast sums the bias's gradient in float32."""
    return y if bias is None else add(y, jnp.broadcast_to(bias, y.shape).astype(y.dtype), compute)


def _row_major(x: Array, compute: Compute) -> Array:
    """Lays `x` out afresh. XLA gives a transposed view only to a CPU's float32 kernels."""
    if not compute.on_cpu or not on_one_device():  # The constraint would gather shards.
        return x
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def dot(
    left: Array,
    right: Array,
    compute: Compute,
    transpose_right: bool = False,
    result: DTypeLike = jnp.float32,
) -> Array:
    """Returns `left @ right` (or `left @ right.mT`) as they are, for hand-written gradients."""
    inner = left.ndim - 1, right.ndim - (1 if transpose_right else 2)
    return _contract(left, right, inner, compute, result)


def transposed_dot(
    left: Array, right: Array, compute: Compute, result: DTypeLike = jnp.float32
) -> Array:
    """Returns `left.mT @ right`; on a CPU, by whichever route transposes fewer numbers."""
    if not compute.on_cpu:
        return _contract(left, right, (left.ndim - 2, right.ndim - 2), compute, result)
    inner, rows = left.shape[-2:]
    columns = right.shape[-1]
    if inner * rows <= (inner + rows) * columns:
        return dot(_row_major(left.mT, compute), right, compute, result=result)
    flipped = dot(_row_major(right.mT, compute), left, compute, result=result)
    return _row_major(flipped.mT, compute)


def _contract(
    left: Array, right: Array, inner: tuple[int, int], compute: Compute, result: DTypeLike
) -> Array:
    batch = tuple(range(left.ndim - 2))
    axes = (inner[:1], inner[1:]), (batch, batch)
    product = partial(lax.dot_general, dimension_numbers=axes, preferred_element_type=result)
    if compute.on_cpu:
        # The barriers keep XLA from folding a neighbouring transpose into the product, which
        # jax 0.10 would then have no bfloat16 kernel for.
        return lax.optimization_barrier(product(*lax.optimization_barrier((left, right))))
    # An accelerator's default rounds float32 operands to 10 bits or fewer.
    return product(left, right, precision=None if compute.narrow else lax.Precision.HIGHEST)


_Dtypes = tuple[jnp.dtype, jnp.dtype, jnp.dtype]  # Of the operands, and of the result.


def _forward(
    left: Array, right: Array, compute: Compute, transpose_right: bool, dtypes: _Dtypes
) -> tuple[Array, tuple[Array, Array]]:
    left, right = (_row_major(x.astype(compute.dtype), compute) for x in (left, right))
    return dot(left, right, compute, transpose_right, dtypes[2]), (left, right)


def _backward(
    compute: Compute, transpose_right: bool, dtypes: _Dtypes, operands: Any, gradient: Array
) -> tuple[Array, Array]:
    left, right = operands
    gradient = _row_major(gradient.astype(compute.dtype), compute)
    first, second = (gradient, left) if transpose_right else (left, gradient)
    return (
        dot(gradient, right, compute, not transpose_right, dtypes[0]),
        transposed_dot(first, second, compute, dtypes[1]),
    )


_matmul = with_gradient(_forward, _backward, static=(2, 3, 4))
