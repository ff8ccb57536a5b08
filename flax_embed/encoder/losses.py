"""Objectives: functions from a model and a batch to a loss sum and the count it is summed over."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from flax_embed._base.arrays import AnyArray
from flax_embed._base.partitioning import with_auto_axes
from flax_embed._base.sharding import with_own_copy
from flax_embed.data.batch import Batch
from flax_embed.encoder.encoder import Encoder
from flax_embed.encoder.heads import Readout
from flax_embed.ops.vocabulary_loss import token_losses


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
    model: Encoder,
    batch: Batch,
    rngs: nnx.Rngs | None = None,
    *,
    negatives: int = 0,
    label_smoothing: float = 0.0,
) -> tuple[Array, Array]:
    """Computes the loss of the model's own head: squared error for regression, else cross-entropy.

    A multi-label head's is the binary cross-entropy, summed over its labels.

    Args:
      model: An encoder with a head.
      batch: Packed sequences, with the positions to predict, their labels and their weights.
      rngs: Turns dropout on, and with `negatives` the sampled softmax.
      negatives: If not 0, the cross-entropy is estimated over the batch's labels and at least so
        many other classes.
      label_smoothing: The share of a class's probability that is spread over all of the classes.
        It takes the whole softmax, whatever `negatives` is.

    Returns:
      The weighted sum of the losses, and the sum of the weights.

    Raises:
      ValueError: If the encoder has no head.

    Example::

      total, count = task_loss(encoder, training_batch(packed, step=0))
      loss = total / count
    """
    each = partial(_losses, negatives=negatives, smoothing=label_smoothing)
    losses = with_auto_axes(each, model, batch, rngs)
    return (losses * batch.weights).sum(), batch.weights.sum()


def _losses(
    model: Encoder, batch: Batch, rngs: nnx.Rngs | None, *, negatives: int, smoothing: float
) -> Array:
    def own_losses(weights: tuple[Array, Array], x: Array, labels: Array) -> Array:
        return token_losses(x, *weights, labels, model.compute)

    outputs = model.config.outputs
    if outputs is not None and outputs.continuous:
        values = model.logits(batch.rows, batch.targets, rngs=rngs)
        return jnp.square(values[..., 0] - batch.labels)
    if outputs is not None and outputs.independent:
        logits = model.logits(batch.rows, batch.targets, rngs=rngs)
        return optax.sigmoid_binary_cross_entropy(logits, batch.labels).sum(-1)
    if smoothing:
        logits = model.logits(batch.rows, batch.targets, rngs=rngs)
        wanted = optax.smooth_labels(jax.nn.one_hot(batch.labels, logits.shape[-1]), smoothing)
        return optax.softmax_cross_entropy(logits, wanted)
    readout = model.readout(batch.rows, batch.targets, rngs=rngs)
    labels = batch.labels
    if negatives and rngs is not None:
        readout, labels = sample_classes(readout, labels, negatives, rngs.dropout())
    return with_own_copy(own_losses, (readout.table, readout.bias), readout.x, labels)
