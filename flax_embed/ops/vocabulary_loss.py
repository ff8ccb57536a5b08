"""Cross-entropy over a vocabulary, from hidden states and an embedding table."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from flax_embed._base.arrays import AnyArray, pad_to_multiple, vary_alike, with_gradient
from flax_embed._base.compute import Compute
from flax_embed._base.errors import InputError, check_choice, check_positive
from flax_embed._base.partitioning import with_auto_axes
from flax_embed._base.sharding import constrain, copies, split_mesh, with_own_copy
from flax_embed.ops.functions import check_ids
from flax_embed.ops.matmul import dot, transposed_dot
from flax_embed.ops.sharded_lookup import sharded_lookup

Reduction = Literal["none", "sum", "mean"]

# A GPU sums the exponentials as it writes them only if each sum is short.
_SUM_LENGTH = 192


def cross_entropy(
    x: Float[AnyArray, "*batch width"],
    table: Float[AnyArray, "classes width"],
    bias: Float[AnyArray, " classes"] | None,
    labels: Int[AnyArray, "*batch"],
    *,
    reduction: Reduction = "none",
    dtype: DTypeLike | Compute | None = None,
    block_size: int | None = None,
) -> Float[Array, "..."]:
    """Computes the cross-entropy of the logits `x @ table.T + bias`, a block of tokens at a time.

    Neither pass holds more than one block's logits. With a `reduction`, each block's gradient is
    taken while its logits are at hand. Without one they are computed again, which is a third more
    work. It supports `grad`, but not forward-mode differentiation.

    Args:
      x: Hidden states.
      table: The output embeddings, such as `TransformerEmbedding.tied_table()`.
      bias: Added to the logits, or None. A class whose bias is `-inf` is ruled out.
      labels: The right class for each of `x`; in a causal model, the next token. A negative one,
        such as transformers' -100, is ignored.
      reduction: "sum", "mean" over the labels that count, or "none".
      dtype: Of the matrix multiplications, or a whole `Compute`; by default that of `x`. Logits and
        sums are float32.
      block_size: The most tokens in a block. By default it follows the table and the platform.

    Returns:
      Each label's negative log-probability, which is 0 if it is ignored; or their sum or mean.
      Under `jit`, a label past the table gives NaN.

    Raises:
      InputError: If the shapes disagree, or a label is known to be past the table.

    Example:
      >>> x, table = jnp.ones((3, 8)), jnp.zeros((4, 8))  # Four classes, all as likely.
      >>> jnp.exp(cross_entropy(x, table, None, jnp.array([0, 3, -100]))).round().tolist()
      [4.0, 4.0, 1.0]
    """
    check_choice("reduction", reduction, Reduction)
    _check_inputs(x, table, bias, labels)
    compute = Compute.of(jnp.result_type(x) if dtype is None else dtype)
    if block_size is None:
        block_size = _block_size(len(table), table.shape[1], compute)
    check_positive(block_size=block_size)
    if bias is None:
        bias = np.zeros(len(table), np.float32)
    reduced = partial(_reduced, reduction=reduction, compute=compute, block_size=block_size)
    return with_auto_axes(reduced, x, table, bias, labels, batched=reduction == "none")


def _check_inputs(x: AnyArray, table: AnyArray, bias: AnyArray | None, labels: AnyArray) -> None:
    if table.ndim != 2 or x.shape != (*labels.shape, table.shape[1]):
        raise InputError(
            f"`x` of shape {x.shape} must have a vector for each of `labels` {labels.shape}, as "
            f"wide as the embeddings in `table` {table.shape}."
        )
    if bias is not None and bias.shape != table.shape[:1]:
        raise InputError(f"`bias` has shape {bias.shape}, for {len(table)} classes.")
    traced = isinstance(labels, jax.core.Tracer)
    check_ids(labels if traced else np.maximum(labels, 0), len(table), name="labels")


def _block_size(classes: int, width: int, compute: Compute) -> int:
    """Each block reads the table and adds to its gradient, so it should outweigh the table."""
    logits = 2**22 if compute.on_cpu else 2**27
    return max(logits // classes, width, 128)


def _reduced(
    x: Array, table: Array, bias: Array, labels: Array, *, reduction: Reduction, **options: Any
) -> Array:
    # The blocks' gradients add up in float32, on each device, and then cross the mesh once.
    labels = jnp.asarray(labels, jnp.int32)
    wide = (jnp.asarray(y, jnp.float32) for y in (x, table, bias))
    x, table, bias, _ = vary_alike((*wide, labels))
    weights = copies(table), copies(bias)
    tokens = _padded(x.reshape(-1, x.shape[-1]), labels.ravel(), len(weights[0]))
    losses = with_own_copy(
        partial(_in_blocks, summed=reduction != "none", **options), weights, *tokens
    )
    if reduction == "none":
        return losses[: labels.size].reshape(labels.shape)
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / jnp.maximum((labels >= 0).sum(dtype=jnp.float32), 1)


def _padded(x: Array, labels: Array, multiple: int) -> tuple[Array, Array]:
    return pad_to_multiple(x, multiple), pad_to_multiple(labels, multiple, constant_values=-1)


def _in_blocks(
    weights: tuple[Array, Array],
    x: Float[Array, "tokens width"],
    labels: Int[Array, " tokens"],
    *,
    summed: bool,
    compute: Compute,
    block_size: int,
) -> Array:
    """Returns each token's loss, or a vector that holds only their sum."""
    table, bias = weights
    count = 1 << (max(len(x) - 1, 0) // block_size).bit_length()
    # Tokens are dealt out in turn, so that every block is sharded as the batch is.
    blocks = tuple(
        y.reshape(-1, count, *y.shape[1:]).swapaxes(0, 1) for y in _padded(x, labels, count)
    )
    if summed:
        return _summed(table, bias, blocks, compute)[None]

    @partial(jax.checkpoint, prevent_cse=False)
    def one(block: Any) -> Array:
        return token_losses(block[0], table, bias, block[1], compute)

    return jax.lax.map(one, blocks).T.ravel()[: len(x)]


def _summed_forward(
    table: Array, bias: Array, blocks: tuple[Array, Array], compute: Compute
) -> tuple[Array, Any]:
    """Takes the gradient in the forward pass. Where nothing asks for it, the compiler drops it."""

    def add_block(sums: Any, block: tuple[Array, Array]) -> tuple[Any, Any]:
        def total(x: Array, table: Array, bias: Array) -> Array:
            return token_losses(x, table, bias, block[1], compute).sum()

        loss, (of_x, *of_weights) = jax.value_and_grad(total, (0, 1, 2))(block[0], table, bias)
        return jax.tree.map(jnp.add, sums, of_weights), (loss, of_x)

    zeros = [jnp.zeros_like(table), jnp.zeros_like(bias)]
    of_weights, (losses, of_x) = jax.lax.scan(add_block, zeros, blocks)
    return losses.sum(), (*of_weights, (of_x, None))


def _summed_backward(compute: Compute, gradients: Any, factor: Array) -> Any:
    return jax.tree.map(lambda gradient: factor * gradient, gradients)


_summed = with_gradient(_summed_forward, _summed_backward, static=(3,))


def token_losses(
    x: Float[Array, "*batch width"],
    table: Float[Array, "classes width"],
    bias: Float[Array, " classes"],
    labels: Int[AnyArray, "*batch"],
    compute: Compute,
) -> Float[Array, "*batch"]:
    """Returns the cross-entropies of one block, which is all of an encoder's masked positions."""
    x = x.reshape(-1, x.shape[-1])
    flat = labels.ravel().clip(0)
    # The label's logit is rounded as the others are. A GPU's compiler would drop a pair of casts.
    bits = jnp.finfo(compute.dtype)
    factors = x, sharded_lookup(table, flat)
    rounded = [jax.lax.reduce_precision(y, bits.nexp, bits.nmant) for y in factors]
    logit = jnp.multiply(*rounded).sum(1) + sharded_lookup(bias, flat)
    if _sums_in_blocks(len(table), compute):
        table = pad_to_multiple(table, _SUM_LENGTH)
        bias = pad_to_multiple(bias, _SUM_LENGTH, constant_values=-jnp.inf)
    losses = _log_partition(x, table, bias, compute) - logit
    return jnp.where(labels >= 0, losses.reshape(labels.shape), 0)


def _sums_in_blocks(classes: int, compute: Compute) -> bool:
    mesh = split_mesh()
    whole = mesh is None or mesh.shape["vocab"] == 1
    return compute.platform == "gpu" and classes > _SUM_LENGTH and whole


def _cheap_shift(products: Array, bias: Array, compute: Compute) -> Array:
    """A CPU writes the logits out to take their maximum, so a bound stands in where it is safe.

    The bound is too high by at most the biases' range, for which the exponentials must have room.
    """
    room = -float(jnp.finfo(compute.dtype).minexp) / 4  # 31 nats, or 3 in float16.
    return jax.lax.cond(
        jnp.ptp(bias) < room,
        lambda: products.max(1) + bias.max(),
        lambda: (products + bias[None]).max(1),
    )


def _log_partition_forward(
    x: Array, table: Array, bias: Array, compute: Compute
) -> tuple[Array, tuple[Array, ...]]:
    """`logsumexp(x @ table.T + bias)`, with no pass over the logits in its gradient."""
    table = constrain(table.astype(compute.dtype), "vocabulary")
    products = dot(x.astype(compute.dtype), table, compute, transpose_right=True)
    products = constrain(products, None, "vocabulary")
    logits = products + bias[None]
    shift = _cheap_shift(products, bias, compute) if compute.on_cpu else logits.max(1)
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
