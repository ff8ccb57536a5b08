"""`fe.Attention`, causal with RoPE and grouped queries, against Flax's and transformers' layers."""

import argparse
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flax_embed as fe
from bench import library
from bench.harness import OURS, Work, compare

HEAD_FEATURES, GROUP, GENERATED = 64, 4, 64


class Job(NamedTuple):
    batch_size: int
    length: int
    features: int
    calls: int
    dtype: str = "float32"

    @property
    def heads(self) -> int:
        return self.features // HEAD_FEATURES

    def inputs(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal(self[:3], np.float32)


def _ours(job: Job) -> fe.Attention:
    fe.tune_process()
    options: Any = {"num_kv_heads": job.heads // GROUP, "use_bias": False, "dtype": job.dtype}
    return fe.Attention(
        job.heads, job.features, positions="rope", causal=True, **options, rngs=nnx.Rngs(0)
    )


def _flax(job: Job, **options: Any) -> nnx.MultiHeadAttention:
    fe.tune_process()
    options |= {"num_kv_heads": job.heads // GROUP, "use_bias": False, "dtype": job.dtype}
    return nnx.MultiHeadAttention(job.heads, job.features, **options, rngs=nnx.Rngs(0))


def _jax_training(job: Job, *, ours: bool) -> Work:
    def causal(query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
        fused: Any = "cudnn" if jax.default_backend() == "gpu" else None
        return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation=fused)

    def loss(layer: Any, x: jax.Array) -> jax.Array:
        return jnp.square(layer(x).astype(jnp.float32)).sum()

    layer = (
        _ours(job)
        if ours
        else _flax(job, attention_fn=fe.positions.with_rope(causal), decode=False)
    )
    return library.repeated(jax.grad(loss, (0, 1)), job.calls, layer, job.inputs())


def _our_decoding(job: Job) -> Work:
    layer, x = _ours(job), job.inputs()
    empty = layer.init_cache(job.batch_size, job.length + GENERATED)
    cache = jax.jit(fe.Attention.decode)(layer, x, empty)[1]

    def generate(layer: fe.Attention, x: jax.Array, cache: fe.KVCache) -> Any:
        return jax.lax.fori_loop(0, GENERATED, lambda _, carry: layer.decode(*carry), (x, cache))[0]

    return library.repeated(generate, job.calls, layer, jnp.asarray(x[:, :1], job.dtype), cache)


def _flax_decoding(job: Job) -> Work:
    """Flax's cache has no place for RoPE, so this side is spared it."""
    layer, x = _flax(job, decode=True), job.inputs()
    layer.init_cache((job.batch_size, job.length + GENERATED, job.features), job.dtype)

    def step(_: jax.Array, carry: Any) -> Any:
        x, layer = carry
        return layer(x), layer

    def generate(layer: Any, x: jax.Array) -> Any:
        return jax.lax.fori_loop(0, GENERATED, step, (x, layer))[0]

    return library.repeated(generate, job.calls, layer, jnp.asarray(x[:, :1], job.dtype))


def _transformers(job: Job, *, decoding: bool) -> Work:
    import torch
    import transformers
    from transformers.models.llama import modeling_llama

    from bench.torch_training import DEVICE, compiled, repeated

    config = transformers.LlamaConfig(
        hidden_size=job.features,
        num_attention_heads=job.heads,
        num_key_value_heads=job.heads // GROUP,
        num_hidden_layers=1,
        attn_implementation="sdpa",
    )
    layer = modeling_llama.LlamaAttention(config, 0).to(DEVICE)
    x = torch.tensor(job.inputs(), device=DEVICE, requires_grad=not decoding)
    steps = torch.arange(job.length + GENERATED, device=DEVICE)[None]
    # A model computes these once for all its layers, so they are not timed.
    cos, sin = modeling_llama.LlamaRotaryEmbedding(config).to(DEVICE)(x, steps)
    rotation = cos[:, : job.length], sin[:, : job.length]
    if not decoding:
        loss = compiled(lambda: layer(x, rotation, None)[0].float().square().sum())
        return repeated(
            lambda: torch.autograd.grad(loss(), [x, *layer.parameters()]), job.calls, job.dtype
        )

    layer, x, cos, sin = (y.to(getattr(torch, job.dtype)) for y in (layer, x, cos, sin))
    cache = transformers.DynamicCache(config=config)
    with torch.inference_mode():
        layer(x, (cos[:, : job.length], sin[:, : job.length]), None, cache)

    @torch.inference_mode()
    def generate() -> None:
        y = x[:, :1]
        for index in range(job.length, job.length + GENERATED):
            y = layer(y, (cos[:, index, None], sin[:, index, None]), None, cache)[0]
        cache.crop(-GENERATED)

    return repeated(generate, job.calls, "float32")


def main(args: argparse.Namespace) -> None:
    dtype = args.precision or fe.fastest_precision()
    more = 1 if jax.default_backend() == "cpu" else 20
    for job in (Job(16, 128, 256, 10 * more, dtype), Job(1, 4096, 768, more, dtype)):
        sides = {
            OURS: partial(_jax_training, job, ours=True),
            "nnx.MultiHeadAttention": partial(_jax_training, job, ours=False),
            "transformers' LlamaAttention": partial(_transformers, job, decoding=False),
        }
        title = f"Attention, both passes: {job.batch_size} × {job.length} × {job.features}, {dtype}"
        tokens = job.batch_size * job.length * job.calls
        compare(title, sides, args.rounds, tokens=tokens, prepare_together=True)
    for job in (Job(1, 128, 256, 10, dtype), Job(8, 2048, 768, 1, dtype)):
        sides = {
            OURS: partial(_our_decoding, job),
            "nnx.MultiHeadAttention, without RoPE": partial(_flax_decoding, job),
            "transformers' LlamaAttention": partial(_transformers, job, decoding=True),
        }
        title = (
            f"Attention, decoding after {job.batch_size} × {job.length} × {job.features}, {dtype}"
        )
        tokens = job.batch_size * GENERATED * job.calls
        compare(title, sides, args.rounds, tokens=tokens, prepare_together=True)
