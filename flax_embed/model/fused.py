"""The accelerators' own attention kernels. Each takes whole rows and a scaled query."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flax_embed.errors import InputError
from flax_embed.model.config import EncoderConfig
from flax_embed.model.scores import Places, Rule
from flax_embed.options import Kernel, Precision

LENGTH_UNIT = 128
Heads = Float[Array, "rows length heads features"]


def check_kernel(kernel: Kernel, config: EncoderConfig, precision: Precision, length: int) -> None:
    """Raises if a fused kernel cannot train this model on rows of `length`."""
    needs = {
        "`--dropout 0`": config.attention_dropout > 0,
        f"rows whose length is a multiple of {LENGTH_UNIT}, not {length}": length % LENGTH_UNIT,
        "`--precision bfloat16`": kernel == "cudnn" and precision != "bfloat16",
        "an NVIDIA GPU": kernel == "cudnn" and jax.default_backend() != "gpu",
        "positions other than ALiBi": kernel == "splash" and config.positions == "alibi",
        "a TPU": kernel == "splash" and jax.default_backend() != "tpu",
    }
    if kernel != "auto" and (unmet := [need for need in needs if needs[need]]):
        raise InputError(f"`attention={kernel!r}` needs {'; and '.join(unmet)}.")


def cudnn_attention(query: Heads, key: Heads, value: Heads, places: Places, *, rule: Rule) -> Heads:
    """cuDNN takes neither segment ids nor a symmetric window, so both go in as a mask."""
    bias = rule.bias(query.shape[2], places, places)
    return jax.nn.dot_product_attention(
        query.astype(rule.dtype),
        key.astype(rule.dtype),
        value.astype(rule.dtype),
        bias=None if bias is None else bias.astype(rule.dtype),
        mask=rule.allowed(places, places),
        scale=1.0,
        implementation="cudnn",
    )


def splash_attention(
    query: Heads, key: Heads, value: Heads, places: Places, *, rule: Rule
) -> Heads:
    """Documents are Splash's segments. On a CPU the kernel is interpreted, slowly, for tests."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = query.shape
    mask: splash.Mask = splash.FullMask((length, length))
    if rule.window is not None:
        mask = splash.LocalMask((length, length), (rule.window, rule.window), 0)
    size = next(size for size in (512, 256, LENGTH_UNIT) if length % size == 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            size, size, block_q_dkv=size, block_kv_dkv=size, use_fused_bwd_kernel=True
        ),
        interpret=jax.default_backend() == "cpu",
    )
    inputs = (jnp.swapaxes(x, 1, 2).astype(rule.dtype) for x in (query, key, value))
    segments = splash.SegmentIds(places.documents, places.documents)
    return jnp.swapaxes(jax.vmap(kernel)(*inputs, segments), 1, 2)
