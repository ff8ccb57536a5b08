"""A mixed-precision matrix product that stays on the CPU's fast kernels in both passes.

XLA's CPU backend multiplies bfloat16 natively only into a float32 result, and only with the left
operand untransposed. Autodiff breaks both conditions, so the backward pass is written out here.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from flax_embed.sharding import split_mesh


def matmul(
    left: Float[Array, "*batch rows inner"],
    right: Float[Array, "..."],
    *,
    dtype: DTypeLike,
    transpose_right: bool = False,
) -> Float[Array, "*batch rows columns"]:
    """Returns `left @ right` (or `left @ right.mT`), with the operands rounded to `dtype`.

    `right` is one matrix, or has the batch axes of `left`. The result is float32 on a CPU, which
    has no narrower arithmetic for what follows, and `dtype` elsewhere.

    >>> matmul(jnp.ones((1, 3)), jnp.ones((2, 3)), dtype="bfloat16", transpose_right=True).tolist()
    [[3.0, 3.0]]
    """
    if jax.default_backend() != "cpu":
        return left.astype(dtype) @ (right.mT if transpose_right else right).astype(dtype)
    flat = left.reshape(-1, left.shape[-1]) if right.ndim == 2 else left
    product = _product(flat.astype(jnp.float32), right.astype(jnp.float32), dtype, transpose_right)
    return product.reshape(*left.shape[:-1], -1)


def _row_major(x: Array) -> Array:
    """Lays `x` out afresh. XLA gives a transposed view only to its float32 kernels."""
    if jax.default_backend() != "cpu" or split_mesh():  # The constraint would gather shards.
        return x
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def dot(left: Array, right: Array, transpose_right: bool = False) -> Array:
    """Returns `left @ right` (or `left @ right.mT`) in float32, for hand-written gradients."""
    batch = tuple(range(left.ndim - 2))
    inner = (left.ndim - 1,), (right.ndim - (1 if transpose_right else 2),)
    # The barriers keep XLA from folding a neighbouring transpose into the product, which jax 0.10
    # would then have no bfloat16 kernel for.
    left, right = lax.optimization_barrier((left, right))
    product = lax.dot_general(
        left, right, (inner, (batch, batch)), preferred_element_type=jnp.float32
    )
    return lax.optimization_barrier(product)


def transposed_dot(left: Array, right: Array) -> Array:
    """Returns `left.mT @ right`, by whichever route transposes fewer numbers."""
    (inner, rows), columns = left.shape[-2:], right.shape[-1]
    if inner * rows <= (inner + rows) * columns:
        return dot(_row_major(left.mT), right)
    return _row_major(dot(_row_major(right.mT), left).mT)


def _forward(
    left: Array, right: Array, dtype: DTypeLike, transpose_right: bool
) -> tuple[Array, tuple[Array, Array]]:
    left, right = _row_major(left.astype(dtype)), _row_major(right.astype(dtype))
    return dot(left, right, transpose_right), (left, right)


def _backward(
    dtype: DTypeLike, transpose_right: bool, operands: tuple[Array, Array], gradient: Array
) -> tuple[Array, Array]:
    left, right = operands
    gradient = _row_major(gradient.astype(dtype))
    pair = (gradient, left) if transpose_right else (left, gradient)
    return dot(gradient, right, not transpose_right), transposed_dot(*pair)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _product(left: Array, right: Array, dtype: DTypeLike, transpose_right: bool) -> Array:
    return _forward(left, right, dtype, transpose_right)[0]


_product.defvjp(_forward, _backward)
