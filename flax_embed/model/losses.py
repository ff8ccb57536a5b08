"""Objectives: functions from a model and a batch to a loss sum and the count it is summed over."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from flax_embed.data.batch import Batch
from flax_embed.matmul import dot, transposed_dot
from flax_embed.model.encoder import Encoder
from flax_embed.model.heads import Readout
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


def sample_classes(
    readout: Readout, labels: Int[Array, "*batch"], negatives: int, key: PRNGKeyArray
) -> tuple[Readout, Int[Array, "*batch"]]:
    """Narrows a softmax to the labels' classes and at least `negatives` draws from the others.

    Each draw's bias is corrected by its chance, so the softmax's denominator stays unbiased.
    Draws follow the square root of `exp(bias)`, which in a masked LM tracks a token's frequency.
    """
    x, table, bias = readout
    slots = jnp.arange(labels.size + negatives)
    if len(slots) >= len(bias):
        return readout, labels
    present = jnp.zeros(len(bias), bool).at[labels].set(True)
    odds = jnp.exp(0.5 * jax.lax.stop_gradient(bias - bias.max())) + 1e-6
    edges, kept = jnp.cumsum(jnp.where(present, 0, odds)), present.sum()
    # Evenly spaced draws from one random offset vary far less than independent ones.
    spacing = edges[-1] / (len(slots) - kept).astype(jnp.float32)
    points = ((slots - kept).astype(jnp.float32) + jax.random.uniform(key, maxval=0.999)) * spacing
    drawn = jnp.searchsorted(edges, points, side="right").clip(max=len(bias) - 1)
    classes = jnp.where(slots < kept, jnp.flatnonzero(present, size=len(slots)), drawn)
    correction = jnp.where(slots < kept, 0, jnp.log(spacing / odds[classes]))
    return Readout(x, table[classes], bias[classes] + correction), jnp.cumsum(present)[labels] - 1


def task_loss(
    model: Encoder, batch: Batch, rngs: nnx.Rngs | None = None, *, negatives: int = 0
) -> tuple[Array, Array]:
    """The objective of the model's own head: squared error for regression, else cross-entropy.

    With `negatives` and `rngs`, the cross-entropy is an estimate; see `sample_classes`.
    """
    if model.config.task == "regression":
        outputs = model.logits(batch.rows, batch.targets, rngs=rngs)
        losses = jnp.square(outputs[..., 0] - batch.labels)
    else:
        readout, labels = model.readout(batch.rows, batch.targets, rngs=rngs), batch.labels
        if negatives and rngs is not None:
            readout, labels = sample_classes(readout, labels, negatives, rngs.dropout())
        losses = cross_entropy(*readout, labels, dtype=model.dtype)
    return (losses * batch.weights).sum(), batch.weights.sum()
