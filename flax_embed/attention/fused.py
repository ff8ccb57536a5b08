"""The accelerators' own attention kernels, which never hold the scores in memory."""

import jax
import jax.numpy as jnp

from flax_embed.attention.softmax import (
    AttentionSpec,
    CoordinatePair,
    Keys,
    Queries,
    padded,
)

LENGTH_UNIT = 128
_CUDNN_LENGTH_UNIT = 16


def needs_no_mask(spec: AttentionSpec, length: int) -> bool:
    """Whether cuDNN can do without a mask, when the queries are the keys."""
    unpadded = spec.causal or length % _CUDNN_LENGTH_UNIT == 0  # No earlier query sees padding.
    return not spec.packed and spec.window is None and unpadded


def cudnn_attention(
    query: Queries,
    key: Keys,
    value: Keys,
    coordinates: CoordinatePair,
    *,
    spec: AttentionSpec,
    masked: bool,
) -> Queries:
    """cuDNN takes neither segment ids nor a symmetric window, so both go in as a mask."""
    _, length, heads, features = query.shape
    dtype = spec.compute.dtype
    query, key, value, coordinates = padded(query, key, value, coordinates, _CUDNN_LENGTH_UNIT)
    bias = spec.bias(heads, *coordinates)
    return jax.nn.dot_product_attention(
        query.astype(dtype),
        key.astype(dtype),
        value.astype(dtype),
        bias=None if bias is None else bias.astype(dtype),
        mask=spec.allowed(*coordinates) if masked else None,
        is_causal=spec.causal and not masked,
        scale=features**-0.5 if spec.scale is None else spec.scale,
        implementation="cudnn",
    )[:, :length]


def splash_attention(
    query: Queries, key: Keys, value: Keys, coordinates: CoordinatePair, *, spec: AttentionSpec
) -> Queries:
    """Documents are Splash's segments. On a CPU the kernel is interpreted, slowly, for tests."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = query.shape
    query, key, value, (_, keys) = padded(query, key, value, coordinates, LENGTH_UNIT)
    shape = (key.shape[1], key.shape[1])
    mask: splash.Mask = splash.CausalMask(shape) if spec.causal else splash.FullMask(shape)
    if spec.window is not None:
        mask = splash.LocalMask(shape, (spec.window, 0 if spec.causal else spec.window), 0)
    size = next(size for size in (512, 256, LENGTH_UNIT) if shape[0] % size == 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            size, size, block_q_dkv=size, block_kv_dkv=size, use_fused_bwd_kernel=True
        ),
        interpret=spec.compute.on_cpu,
    )
    inputs = (spec.scaled(query), key, value)
    by_head = [jnp.swapaxes(x, 1, 2).astype(spec.compute.dtype) for x in inputs]
    mixed = jax.vmap(kernel)(*by_head, splash.SegmentIds(keys.documents, keys.documents))
    return jnp.swapaxes(mixed, 1, 2)[:, :length]
