"""Gradient accumulation that weights each micro-batch by the count that its loss is summed over."""

from collections.abc import Callable
from functools import partial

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

    def reciprocal(count: Array) -> Array:
        return 1 / jnp.where(count > 0, count, 1).astype(jnp.float32)

    first = jax.tree.map(lambda x: x[0], micro_batches)
    if len(jax.tree.leaves(micro_batches)[0]) == 1:  # The division then costs no pass of its own.
        loss, backward, count = jax.vjp(lambda p: loss_fn(p, first), params, has_aux=True)
        return (loss, count), backward(reciprocal(count).astype(loss.dtype))[0]

    sums = partial(jax.value_and_grad(loss_fn, has_aux=True), params)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(sums, first))
    ((loss, count), gradient), _ = jax.lax.scan(
        lambda total, batch: (optax.tree.add(total, sums(batch)), None), zeros, micro_batches
    )
    return (loss, count), jax.tree.map(lambda g: g * reciprocal(count).astype(g.dtype), gradient)
