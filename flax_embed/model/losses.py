"""Objectives: functions from a model and a batch to a loss sum and the count it is summed over."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from flax_embed.data.batch import Batch
from flax_embed.matmul import dot, transposed_dot
from flax_embed.model.encoder import Encoder
from flax_embed.sharding import constrain


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _log_partition(x: Array, table: Array, bias: Array, dtype: DTypeLike) -> Array:
    """`logsumexp(x @ table.T + bias)`, with no pass over the logits in its gradient."""
    return _log_partition_forward(x, table, bias, dtype)[0]


def _log_partition_forward(
    x: Array, table: Array, bias: Array, dtype: DTypeLike
) -> tuple[Array, tuple[Array, ...]]:
    x, table = constrain(x, "scored_rows"), constrain(table.astype(dtype), "vocabulary")
    products = dot(x.astype(dtype), table, transpose_right=True)
    products = constrain(products, "scored_rows", "vocabulary")
    shift = products.max(1) + bias.max()  # Bounds the logits without forming them.
    odds = jnp.exp(products + bias[None] - shift[:, None]).astype(dtype)
    total = odds.sum(1, dtype=jnp.float32)
    return jnp.log(total) + shift, (x, table, odds, total)


def _log_partition_backward(
    dtype: DTypeLike, saved: tuple[Array, ...], gradient: Array
) -> tuple[Array, Array, Array]:
    x, table, odds, total = saved
    # The softmax's division moves onto the small operands; a column of ones stands for the bias.
    scale = (gradient / total)[:, None]
    outputs = transposed_dot(odds, jnp.hstack([x * scale, scale]).astype(dtype))
    outputs = constrain(outputs, "vocabulary")
    return constrain(dot(odds, table), "scored_rows") * scale, outputs[:, :-1], outputs[:, -1]


_log_partition.defvjp(_log_partition_forward, _log_partition_backward)


def cross_entropy(
    x: Float[Array, "*batch width"],
    table: Float[Array, "classes width"],
    bias: Float[Array, " classes"],
    labels: Int[Array, "*batch"],
    *,
    dtype: DTypeLike = jnp.float32,
) -> Float[Array, "*batch"]:
    """Returns each label's negative log-probability under the logits `x @ table.T + bias`.

    Products are taken in `dtype`, and sums in float32. A negative label gives 0 and no gradient.
    """
    x, flat = x.reshape(-1, x.shape[-1]), labels.ravel().clip(0)
    rounded = [y.astype(dtype).astype(jnp.float32) for y in (x, table[flat])]
    logit = jnp.multiply(*rounded).sum(1) + bias[flat]
    losses = _log_partition(x, table, bias, dtype) - logit
    return jnp.where(labels >= 0, losses.reshape(labels.shape), 0)


def task_loss(model: Encoder, batch: Batch, rngs: nnx.Rngs | None = None) -> tuple[Array, Array]:
    """The objective of the model's own head: squared error for regression, else cross-entropy."""
    if model.config.task == "regression":
        losses = jnp.square(
            model.logits(batch.rows, batch.targets, rngs=rngs)[..., 0] - batch.labels
        )
    else:
        readout = model.readout(batch.rows, batch.targets, rngs=rngs)
        losses = cross_entropy(*readout, batch.labels, dtype=model.dtype)
    return (losses * batch.weights).sum(), batch.weights.sum()
