"""Chooses a model's `Compute`, and trusts a fused attention kernel only once it has been tried."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh
from jax.typing import DTypeLike
from jaxtyping import Array

from flax_embed._base.compute import Attention, Compute
from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.options import Kernel
from flax_embed.data.batch import Rows
from flax_embed.encoder.attention.self_attention import attend
from flax_embed.encoder.attention.softmax import AttentionSpec
from flax_embed.encoder.config import EncoderConfig

logger = logging.getLogger(__name__)

_FUSED: dict[str, Attention] = {"gpu": "cudnn", "tpu": "splash"}
_TOLERANCE = 0.03  # Of an array's norm. Rounding to bfloat16 accounts for about 0.005.


def choose_compute(
    config: EncoderConfig,
    dtype: DTypeLike,
    attention: Kernel = "auto",
    *,
    remat: bool = False,
    dropout: bool = False,
    platform: str | None = None,
    on_every_host: Callable[[bool], bool] = bool,
) -> Compute:
    """Returns the fastest way to run a model, or raises if it rules out the kernel asked for.

    Args:
      config: The model.
      dtype: Of its matrix multiplications.
      attention: "auto" is the platform's fused kernel, if that suits the model.
      remat: See `Compute`.
      dropout: Whether every call will drop attention weights, which no fused kernel does.
      platform: By default this machine's. Another's kernel cannot be tried, and is taken on trust.
      on_every_host: Tells whether what holds here holds on all hosts of a run.
    """
    check_choice("attention", attention, Kernel)
    plain = Compute(dtype, platform or jax.default_backend(), "plain", remat)
    kernel = attention
    if kernel == "auto":
        kernel = _FUSED.get(plain.platform, "plain") if plain.narrow else "plain"
    if kernel == "plain":
        return plain
    fused = dataclasses.replace(plain, attention=kernel)
    if unmet := _unmet_needs(fused, config, dropout):
        if attention == "auto":
            return plain
        raise InputError(f"`attention={kernel!r}` needs {'; and '.join(unmet)}.")
    if fused.platform != jax.default_backend():
        return fused
    window = config.local_window if config.local_layers else None
    spec = AttentionSpec(
        dataclasses.replace(fused, remat=False), window, config.positions == "alibi"
    )
    fault = kernel_fault(spec, config.head_features)
    if on_every_host(fault is None):
        return fused
    _say_once(f"Using plain attention: {kernel} {fault or 'failed its trial on another host'}")
    return plain


def _unmet_needs(compute: Compute, config: EncoderConfig, dropout: bool) -> list[str]:
    width = config.head_features
    if compute.attention == "cudnn":
        needs = {
            "an NVIDIA GPU": compute.platform == "gpu",
            "`precision='bfloat16'`": compute.dtype != jnp.float32,
            f"heads whose width is a multiple of 8, up to 128, not {width}": (
                width % 8 == 0 and width <= 128
            ),
        }
    else:
        needs = {
            "a TPU": compute.platform == "tpu",
            "positions other than ALiBi": config.positions != "alibi",
        }
    needs["`dropout=0`"] = not dropout
    return [need for need, met in needs.items() if not met]


@functools.cache
def _say_once(message: str) -> None:
    logger.warning("%s", message)


@functools.cache
def kernel_fault(spec: AttentionSpec, head_features: int) -> str | None:
    """Returns why a fused kernel's outputs or gradients are not plain attention's, if they are not.

    It runs on this process's first device, on packed and padded sequences.
    """
    plain = dataclasses.replace(spec, compute=dataclasses.replace(spec.compute, attention="plain"))
    indices = np.arange(256, dtype=np.int32)
    documents = np.stack([(1 + indices // 90) * (indices < 250), 1 + 0 * indices])
    positions = np.stack([indices % 90, indices])
    rows = Rows(0 * documents, positions, 0 * documents, documents)
    targets: Any = np.stack([indices[::7], indices[::-7]])
    arrays = np.random.default_rng(0).standard_normal((4, 2, 256, 2, head_features), np.float32)

    @functools.partial(jax.jit, static_argnums=0)
    def results(spec: AttentionSpec, arrays: Array) -> list[Array]:
        def both_layers(query: Array, key: Array, value: Array) -> Array:
            inner = attend(query, key, value, rows, None, spec=spec)
            last = attend(query[:, ::7], key, value, rows, targets, spec=spec)
            return jnp.concatenate([inner, last], axis=1).astype(jnp.float32)

        output, pull = jax.vjp(both_layers, *arrays[:3])
        return [output, *pull(jnp.concatenate([arrays[3], arrays[3, :, ::7]], axis=1))]

    one_device = Mesh(jax.local_devices()[:1], ("trial",), (AxisType.Auto,))
    # A model may be built inside `jit` or on a mesh, and the trial is part of neither.
    with jax.core.eval_context(), jax.set_mesh(one_device):
        try:
            got = jax.device_get(results(spec, arrays))
        except Exception as error:  # JAX, XLA, cuDNN and Mosaic each raise their own kinds.
            return f"cannot run here ({str(error).strip()[:200]})"
        expected = jax.device_get(results(plain, arrays))
    norm = np.linalg.vector_norm
    worst = np.max([norm(a - b) / norm(b) for a, b in zip(got, expected, strict=True)])
    return None if worst < _TOLERANCE else f"differs from it by {worst:.0%} here"
