"""The machine's best rate of matrix multiplication, and how much of it a step needs."""

import functools
import os
import platform
import re
import timeit
from pathlib import Path

import jax
import jax.numpy as jnp

import flax_embed as fe


@functools.cache
def flops_per_second(precision: str) -> float:
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (size, size), precision)
    multiply = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=jnp.float32))
    return (
        2
        * size**3
        / min(timeit.repeat(lambda: multiply(x).block_until_ready(), number=1, repeat=20))
    )


def describe_machine() -> str:
    cpu = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpu.read_text()) if cpu.exists() else None
    rates = ", ".join(f"{flops_per_second(p) / 1e9:,.0f} in {p}" for p in ("bfloat16", "float32"))
    return (
        f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}; "
        f"{jax.devices()[0].device_kind} multiplies at GFLOP/s: {rates}"
    )


def training_seconds(config: fe.EncoderConfig, tokens: int, mask_rate: float) -> float:
    """The time of the products that masked-LM training cannot avoid, forward and backward."""
    width = config.features
    keys_and_values = 2 * width * width
    mlp = (3 if config.gated_mlp else 2) * width * config.mlp_features
    rest = 2 * width * width + 2 * width * config.max_length + mlp
    head = width * (width + config.vocab_size)
    layers = config.num_layers * keys_and_values + (config.num_layers - 1 + mask_rate) * rest
    return 6 * tokens * (layers + mask_rate * head) / flops_per_second(fe.fastest_precision())
