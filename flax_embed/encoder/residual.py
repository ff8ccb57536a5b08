"""The float32 residual stream and its norms, beside activations that may be 16 bits wide.

There the norms' gradients are written out, with barriers round the arrays to keep in memory.
Without them XLA splits a gradient into several kernels, or recomputes it from wider arrays.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from flax_embed._base.arrays import with_gradient
from flax_embed._base.compute import Compute
from flax_embed.ops.functions import layer_norm, scale_and_shift
from flax_embed.ops.layers import LayerNorm
from flax_embed.ops.matmul import as_matrix

Activations = Float[Array, "*batch features"]


class Normed(NamedTuple):
    """The input `x * scale + shift` of some projections. None stands for 1 or 0."""

    x: Activations
    scale: Float[Array, " features"] | None = None
    shift: Float[Array, " features"] | None = None

    def applied(self) -> Activations:
        """Returns the input itself."""
        return scale_and_shift(*self)


def branch(
    stream: Activations, norm: LayerNorm | None, compute: Compute
) -> tuple[Activations, Normed]:
    """Returns the residual stream to go on with, and `norm(stream)` for `project`."""
    if norm is None:
        return stream, Normed(stream)
    if not compute.narrow:
        return stream, Normed(norm(stream))
    stream, x = (y.reshape(stream.shape) for y in _branch(norm.epsilon, compute, as_matrix(stream)))
    return stream, Normed(x, *norm.weights())


def _branch_forward(epsilon: float, compute: Compute, stream: Array) -> tuple[Any, Array]:
    x = layer_norm(stream, epsilon=epsilon).astype(compute.dtype)
    return (stream, x), stream


def _branch_backward(
    epsilon: float, compute: Compute, stream: Array, gradients: tuple[Array, Array]
) -> tuple[Array]:
    """Takes the norm's statistics again, so that the whole gradient is one kernel."""
    stream, (passing, branching) = optimization_barrier((stream, gradients))
    _, pull = jax.vjp(partial(layer_norm, epsilon=epsilon), stream)
    return (optimization_barrier(passing + pull(branching.astype(jnp.float32))[0]),)


_branch = with_gradient(_branch_forward, _branch_backward, static=(0, 1))


def normalize(stream: Activations, norm: LayerNorm, compute: Compute) -> Activations:
    """Returns `norm(stream)`, as the residual stream of a post-norm layer."""
    if not compute.narrow:
        return norm(stream)
    normalized = _normalize(norm.epsilon, compute, as_matrix(stream), *norm.weights())
    return normalized.reshape(stream.shape)


def _normalize_forward(
    epsilon: float, compute: Compute, stream: Array, scale: Array, shift: Array | None
) -> tuple[Array, Any]:
    return layer_norm(stream, scale, shift, epsilon=epsilon), (stream, scale, shift)


def _normalize_backward(
    epsilon: float, compute: Compute, saved: Any, gradient: Array
) -> tuple[Array, Array, Array | None]:
    (stream, scale, shift), gradient = optimization_barrier((saved, gradient))
    _, pull = jax.vjp(partial(layer_norm, scale=scale, epsilon=epsilon), stream)
    rounded = layer_norm(optimization_barrier(stream), epsilon=epsilon).astype(compute.dtype)
    of_scale = (gradient * optimization_barrier(rounded).astype(jnp.float32)).sum(0)
    of_shift = None if shift is None else gradient.sum(0)
    return optimization_barrier(pull(gradient)[0]), of_scale, of_shift


_normalize = with_gradient(_normalize_forward, _normalize_backward, static=(0, 1))
