"""A layer's dense projections, in few passes over memory.

An accelerator multiplies far faster than it moves activations. So where those are 16 bits wide,
a norm's scale and shift are folded into the much smaller weights that follow it, and projections
of one input share their matrix multiplications.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax.typing import Dtype
from jax.lax import optimization_barrier
from jaxtyping import Array, PRNGKeyArray

from flax_embed import init
from flax_embed._base.arrays import with_gradient
from flax_embed._base.compute import Compute
from flax_embed._base.sharding import gathered, scattered
from flax_embed.encoder.residual import Normed
from flax_embed.ops.layers import Linear
from flax_embed.ops.matmul import add_bias, as_matrix, dot, transposed_dot


def keep_variance(key: PRNGKeyArray, shape: Sequence[int], dtype: Dtype = jnp.float32) -> Array:
    """Initialises a projection so that its output has its input's variance."""
    return init.normal(shape[0] ** -0.5)(key, shape, dtype)


def input_projection(*sizes: int, **options: Any) -> Linear:
    """A projection out of the residual stream."""
    return Linear(*sizes, kernel_init=keep_variance, **options)


def output_projection(*sizes: int, **options: Any) -> Linear:
    """A projection into the float32 residual stream, or into a head."""
    return Linear(*sizes, kernel_init=init.DEFAULT, wide=True, **options)


def project(
    inputs: Normed, linears: Sequence[Linear], compute: Compute, *, apart: bool = True
) -> Sequence[Array]:
    """Returns the output of each of `linears`, which are of one shape.

    Outputs that one elementwise kernel reads need not be `apart`, and come from one product.
    """
    if not compute.narrow or not all(isinstance(linear, Linear) for linear in linears):
        return [linear(inputs.applied()) for linear in linears]
    kernels, biases = map(list, zip(*(_folded(inputs, linear) for linear in linears), strict=True))
    if not apart:
        kernels = [jnp.hstack(kernels)]
        biases = [None if biases[0] is None else jnp.hstack(biases)]
    kernels = [gathered(kernel.astype(compute.dtype)) for kernel in kernels]
    outputs = _joint(compute, inputs.x.dtype, as_matrix(inputs.x), kernels, biases)
    if not apart:
        outputs = jnp.hsplit(outputs[0], len(linears))
    return [y.reshape(*inputs.x.shape[:-1], -1) for y in outputs]


def _folded(inputs: Normed, linear: Linear) -> tuple[Array, Any]:
    """Returns the kernel and bias that do to `inputs.x` what `linear` does to the whole input."""
    kernel = linear.kernel[...]
    bias = None if linear.bias is None else linear.bias[...]
    if inputs.shift is not None:
        shifted = (inputs.shift[:, None] * kernel).sum(0)
        bias = shifted if bias is None else bias + shifted
    return kernel if inputs.scale is None else kernel * inputs.scale[:, None], bias


def _joint_forward(
    compute: Compute, dtype: jnp.dtype, x: Array, kernels: list[Array], biases: list[Any]
) -> tuple[list[Array], Any]:
    """Takes a product for each output, since splitting a joint one would cost a pass."""
    x = x.astype(compute.dtype)
    products = [dot(x, kernel, compute, result=compute.dtype) for kernel in kernels]
    outputs = [add_bias(y, bias, compute) for y, bias in zip(products, biases, strict=True)]
    return outputs, (x, kernels, biases)


def _joint_backward(
    compute: Compute, dtype: jnp.dtype, saved: Any, gradients: list[Array]
) -> tuple[Array, list[Array], list[Any]]:
    """Joins the gradients, as the kernel that computes them can do in passing."""
    x, kernels, biases = saved
    joined = optimization_barrier(jnp.hstack(gradients))
    of_x = dot(joined, jnp.hstack(kernels), compute, transpose_right=True, result=dtype)
    of_kernels = scattered(transposed_dot(x, joined, compute, compute.dtype))
    of_biases = biases
    if biases[0] is not None:
        of_biases = jnp.split(joined.sum(0, jnp.float32), len(biases))
    return of_x, jnp.hsplit(of_kernels, len(kernels)), of_biases


_joint = with_gradient(_joint_forward, _joint_backward, static=(0, 1))
