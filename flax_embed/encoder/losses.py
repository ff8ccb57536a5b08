"""Objectives: functions from a model and a batch to a loss sum and the count it is summed over."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from flax_embed._base.arrays import AnyArray, pad_to_multiple, with_gradient
from flax_embed._base.compute import Compute
from flax_embed._base.sharding import constrain, split_mesh, with_own_copy
from flax_embed.data.batch import Batch
from flax_embed.encoder.attention.softmax import LOWEST
from flax_embed.encoder.encoder import Encoder
from flax_embed.encoder.heads import Readout
from flax_embed.ops.matmul import dot, transposed_dot
from flax_embed.ops.sharded_lookup import sharded_lookup

# A GPU sums the exponentials as it writes them only if each sum is short.
_SUM_LENGTH = 192


def _sums_in_blocks(classes: int, compute: Compute) -> bool:
    mesh = split_mesh()
    whole = mesh is None or mesh.shape["vocab"] == 1
    return compute.platform == "gpu" and classes > _SUM_LENGTH and whole


def _log_partition_forward(
    x: Array, table: Array, bias: Array, compute: Compute
) -> tuple[Array, tuple[Array, ...]]:
    """`logsumexp(x @ table.T + bias)`, with no pass over the logits in its gradient."""
    table = constrain(table.astype(compute.dtype), "vocabulary")
    products = dot(x.astype(compute.dtype), table, compute, transpose_right=True)
    products = constrain(products, None, "vocabulary")
    logits = products + bias[None]
    # A CPU would write the logits out to take their maximum, so there a bound stands in.
    shift = products.max(1) + bias.max() if compute.on_cpu else logits.max(1)
    if _sums_in_blocks(len(table), compute):
        blocks = logits.reshape(len(x), -1, _SUM_LENGTH)
        exps = jnp.exp(blocks - shift[:, None, None]).astype(compute.dtype)
        exps, totals = jax.lax.optimization_barrier((exps, exps.sum(2, dtype=jnp.float32)))
        exps = exps.reshape(logits.shape)
        total = totals.sum(1)
    else:
        exps = jnp.exp(logits - shift[:, None]).astype(compute.dtype)
        total = exps.sum(1, dtype=jnp.float32)
    return jnp.log(total) + shift, (x, table, exps, total)


def _log_partition_backward(
    compute: Compute, saved: tuple[Array, ...], gradient: Array
) -> tuple[Array, Array, Array]:
    x, table, exps, total = saved
    # The softmax's division moves onto the small operands; a column of ones stands for the bias.
    scale = (gradient / total)[:, None]
    outputs = transposed_dot(exps, jnp.hstack([x * scale, scale]).astype(compute.dtype), compute)
    outputs = constrain(outputs, "vocabulary")
    return constrain(dot(exps, table, compute)) * scale, outputs[:, :-1], outputs[:, -1]


_log_partition = with_gradient(_log_partition_forward, _log_partition_backward, static=(3,))


def cross_entropy(
    x: Float[Array, "*batch width"],
    table: Float[Array, "classes width"],
    bias: Float[Array, " classes"],
    labels: Int[AnyArray, "*batch"],
    *,
    dtype: DTypeLike | Compute = jnp.float32,
) -> Float[Array, "*batch"]:
    """Returns each label's negative log-probability under the logits `x @ table.T + bias`.

    Multiplications are in `dtype`, and sums in float32. A negative label gives 0 and no gradient.
    """
    compute = Compute.of(dtype)
    x = x.reshape(-1, x.shape[-1])
    flat = labels.ravel().clip(0)
    # The label's logit is rounded as the others are. A GPU's compiler would drop a pair of casts.
    bits = jnp.finfo(compute.dtype)
    factors = x, sharded_lookup(table, flat)
    rounded = [jax.lax.reduce_precision(y, bits.nexp, bits.nmant) for y in factors]
    logit = jnp.multiply(*rounded).sum(1) + sharded_lookup(bias, flat)
    if _sums_in_blocks(len(table), compute):
        table = pad_to_multiple(table, _SUM_LENGTH)
        bias = pad_to_multiple(bias, _SUM_LENGTH, constant_values=LOWEST)
    losses = _log_partition(x, table, bias, compute) - logit
    return jnp.where(labels >= 0, losses.reshape(labels.shape), 0)


def sample_classes(
    readout: Readout, labels: Int[AnyArray, "*batch"], negatives: int, key: PRNGKeyArray
) -> tuple[Readout, Int[AnyArray, "*batch"]]:
    """Narrows a softmax to the labels' classes and at least `negatives` draws from the others.

    Each draw's bias is corrected by its probability, so the softmax's denominator stays unbiased.
    Draws follow the square root of `exp(bias)`, which in a masked LM tracks a token's frequency.
    """
    x, tables, biases = readout
    bias = jax.lax.stop_gradient(biases[0])
    slots = jnp.arange(labels.size + negatives)
    if len(slots) >= len(bias):
        return readout, labels
    present = jnp.zeros(len(bias), bool).at[labels].set(True)
    proposal = jnp.exp(0.5 * (bias - bias.max())) + 1e-6
    edges = jnp.cumsum(jnp.where(present, 0, proposal))
    kept = present.sum()
    # Evenly spaced draws from one random offset vary far less than independent ones.
    spacing = edges[-1] / (len(slots) - kept).astype(jnp.float32)
    points = ((slots - kept).astype(jnp.float32) + jax.random.uniform(key, maxval=0.999)) * spacing
    drawn = jnp.searchsorted(edges, points, side="right").clip(max=len(bias) - 1)
    classes = jnp.where(slots < kept, jnp.flatnonzero(present, size=len(slots)), drawn)
    correction = jnp.where(slots < kept, 0, jnp.log(spacing / proposal[classes]))
    narrow = Readout(x, tables[:, classes], biases[:, classes] + correction[None])
    return narrow, jnp.cumsum(present)[labels] - 1


def task_loss(
    model: Encoder, batch: Batch, rngs: nnx.Rngs | None = None, *, negatives: int = 0
) -> tuple[Array, Array]:
    """Computes the loss of the model's own head: squared error for regression, else cross-entropy.

    Args:
      model: An encoder with a head.
      batch: Packed sequences, with the positions to predict, their labels and their weights.
      rngs: Turns dropout on, and with `negatives` the sampled softmax.
      negatives: If not 0, the cross-entropy is estimated over the batch's labels and at least so
        many other classes.

    Returns:
      The weighted sum of the losses, and the sum of the weights.

    Raises:
      ValueError: If the encoder has no head.

    Example::

      total, count = task_loss(encoder, training_batch(packed, step=0))
      loss = total / count
    """

    def token_losses(weights: tuple[Array, Array], x: Array, labels: Array) -> Array:
        return cross_entropy(x, *weights, labels, dtype=model.compute)

    if model.config.outputs is not None and model.config.outputs.continuous:
        outputs = model.logits(batch.rows, batch.targets, rngs=rngs)
        losses = jnp.square(outputs[..., 0] - batch.labels)
    else:
        readout = model.readout(batch.rows, batch.targets, rngs=rngs)
        labels = batch.labels
        if negatives and rngs is not None:
            readout, labels = sample_classes(readout, labels, negatives, rngs.dropout())
        losses = with_own_copy(token_losses, (readout.table, readout.bias), readout.x, labels)
    return (losses * batch.weights).sum(), batch.weights.sum()
