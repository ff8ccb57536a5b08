"""Gradient accumulation that weights each micro-batch by the count that its loss is summed over."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree


def mean_gradient(
    loss_fn: Callable[[PyTree, PyTree], tuple[Array, Array]], params: PyTree, micro_batches: PyTree
) -> tuple[tuple[Array, Array], PyTree]:
    """Accumulates gradients over micro-batches, exactly as for one large batch.

    `optax.MultiSteps` would take a mean of means, which is wrong when the counts differ, as the
    numbers of masked positions do.

    Args:
      loss_fn: From the parameters and one micro-batch to a loss sum and a count.
      params: What to differentiate with respect to.
      micro_batches: Batches, stacked along the first axis of every leaf.

    Returns:
      `(loss sum, count)` over all micro-batches, and the gradient of their ratio.

    Example:
      >>> loss_fn = lambda w, batch: (w * batch[0], batch[1])
      >>> float(mean_gradient(loss_fn, 0.0, jnp.array([[4.0, 1.0], [0.0, 3.0]]))[1])  # 4 / (1 + 3)
      1.0
    """

    def stateless(params: PyTree, batch: PyTree, _: None) -> tuple[Array, tuple[Array, None, None]]:
        loss, count = loss_fn(params, batch)
        return loss, (count, None, None)

    loss, count, _, _, gradient = accumulate(stateless, params, micro_batches, None)
    return (loss, count), gradient


def accumulate(
    loss_fn: Callable[[PyTree, PyTree, PyTree], tuple[Array, tuple[Array, PyTree, PyTree]]],
    params: PyTree,
    micro_batches: PyTree,
    state: PyTree,
) -> tuple[Array, Array, PyTree, PyTree, PyTree]:
    """`mean_gradient`, for a `loss_fn` that also takes a state and returns `(count, means, state)`.

    Returns the loss sum, the count, the whole batch's means, the last state and the gradient.
    """

    def reciprocal(count: Array) -> Array:
        return 1 / jnp.where(count > 0, count, 1).astype(jnp.float32)

    if len(jax.tree.leaves(micro_batches)[0]) == 1:  # The division then costs no pass of its own.
        first = jax.tree.map(lambda x: x[0], micro_batches)
        loss, backward, rest = jax.vjp(lambda p: loss_fn(p, first, state), params, has_aux=True)
        return loss, *rest, backward(reciprocal(rest[0]).astype(loss.dtype))[0]

    def add(carried: PyTree, batch: PyTree) -> tuple[PyTree, PyTree]:
        total, state = carried
        value_and_grad = jax.value_and_grad(loss_fn, has_aux=True)
        (loss, (count, means, state)), gradient = value_and_grad(params, batch, state)
        return (optax.tree.add(total, _widened(gradient)), state), _widened((loss, count, means))

    zeros = _widened(optax.tree.zeros_like(params))
    (total, state), (losses, counts, means) = jax.lax.scan(add, (zeros, state), micro_batches)
    share = reciprocal(counts.sum())

    def weighted(values: Array) -> Array:
        weights = jnp.expand_dims(counts.astype(jnp.float32), range(1, values.ndim))
        return share * jnp.sum(weights * values.astype(jnp.float32), axis=0, where=weights > 0)

    gradient = jax.tree.map(lambda g, p: (g * share).astype(jnp.result_type(p)), total, params)
    return losses.sum(), counts.sum(), jax.tree.map(weighted, means), state, gradient


def _widened(tree: PyTree) -> PyTree:
    """Long sums are float32: in bfloat16, 256 + 1 is 256."""

    def widen(x: Array) -> Array:
        x = jnp.asarray(x)
        return x.astype(jnp.float32) if x.itemsize < 4 else x

    return jax.tree.map(widen, tree)
