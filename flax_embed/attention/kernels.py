"""Chooses an attention kernel, and trusts a fused one only once it has been tried."""

import dataclasses
import functools
import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh
from jaxtyping import Array

from flax_embed._base.compute import AttentionKernel, Compute
from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.options import Kernel
from flax_embed._base.sharding import outside_any_trace
from flax_embed.attention.dispatch import attend
from flax_embed.attention.softmax import AttentionSpec, Coordinates

logger = logging.getLogger(__name__)

_FUSED: dict[str, AttentionKernel] = {"gpu": "cudnn", "tpu": "splash"}
_TOLERANCE = 0.03  # Of an array's norm. Rounding to bfloat16 accounts for about 0.005.


def with_best_kernel(
    spec: AttentionSpec,
    head_features: int,
    kernel: Kernel = "auto",
    *,
    grouped: bool = False,
    on_every_host: Callable[[bool], bool] = bool,
) -> Compute:
    """Returns `spec.compute` with its fastest kernel, or raises if `spec` rules `kernel` out.

    Another platform's kernel cannot be tried, and is taken on trust.

    Args:
      spec: The attention, with a `dropout` only if every call will have it.
      head_features: The width of a head.
      kernel: "auto" is the platform's fused kernel, if that suits the attention.
      grouped: Whether several heads share their keys.
      on_every_host: Tells whether what holds here holds on all hosts of a run.
    """
    check_choice("attention", kernel, Kernel)
    plain, chosen = spec.compute, kernel
    if chosen == "auto":
        chosen = _FUSED.get(plain.platform, "plain") if plain.narrow else "plain"
    if chosen == "plain":
        return plain
    fused = dataclasses.replace(spec, compute=dataclasses.replace(plain, attention=chosen))
    if unmet := _unmet_needs(fused, head_features):
        if kernel == "auto":
            return plain
        raise InputError(f"`attention={kernel!r}` needs {'; and '.join(unmet)}.")
    if plain.platform != jax.default_backend():
        return fused.compute
    fault = kernel_fault(fused, head_features, grouped)
    if on_every_host(fault is None):
        return fused.compute
    _say_once(f"Using plain attention: {chosen} {fault or 'failed its trial on another host'}")
    return plain


def _unmet_needs(spec: AttentionSpec, width: int) -> list[str]:
    compute = spec.compute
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
            "positions other than ALiBi": not spec.alibi,
        }
    needs["`dropout=0`"] = not spec.dropout
    needs["no learned bias"] = spec.learned_bias is None  # Its gradient would be dropped.
    return [need for need, met in needs.items() if not met]


@functools.cache
def _say_once(message: str) -> None:
    logger.warning("%s", message)


@functools.cache
def kernel_fault(spec: AttentionSpec, head_features: int, grouped: bool = False) -> str | None:
    """Returns why a fused kernel's outputs or gradients are not plain attention's, if they are not.

    It runs on packed and padded sequences, and on whole ones too if `spec` is not `packed`.
    """
    plain = dataclasses.replace(spec, compute=dataclasses.replace(spec.compute, attention="plain"))
    indices = np.arange(256, dtype=np.int32)
    documents = np.stack([(1 + indices // 90) * (indices < 250), 1 + 0 * indices])
    positions = np.stack([indices % 90, indices])
    arrays = np.random.default_rng(0).standard_normal((4, 2, 256, 2, head_features), np.float32)
    arrays[0] /= 1 if spec.scale is None else spec.scale * head_features**0.5

    @functools.partial(jax.jit, static_argnums=0)
    def results(spec: AttentionSpec, arrays: Array) -> list[Array]:
        keys = Coordinates(*map(jnp.asarray, (np.stack([indices] * 2), documents, positions)))
        packed = dataclasses.replace(spec, packed=True)

        def all_routes(query: Array, key: Array, value: Array) -> Array:
            pair = (key[:, :, :1], value[:, :, :1]) if grouped else (key, value)
            some = Coordinates(*(x[:, ::7] for x in keys))
            outputs = [
                attend(query, *pair, keys, spec=packed),
                attend(query[:, ::7], *pair, keys, some, spec=packed),
            ]
            if not spec.packed:
                whole = keys._replace(documents=jnp.ones_like(keys.documents))
                outputs.append(attend(query, *pair, whole, spec=spec))
            return jnp.concatenate(outputs, axis=1, dtype=jnp.float32)

        output, pull = jax.vjp(all_routes, *arrays[:3])
        return [output, *pull(jnp.resize(arrays[3], output.shape))]

    def on_first_device(spec: AttentionSpec) -> list[np.ndarray]:
        with jax.set_mesh(Mesh(jax.local_devices()[:1], ("trial",), (AxisType.Auto,))):
            return jax.device_get(results(spec, arrays))

    try:
        got = outside_any_trace(lambda: on_first_device(spec))
    except Exception as error:  # JAX, XLA, cuDNN and Mosaic each raise their own kinds.
        return f"cannot run here ({str(error).strip()[:200]})"
    expected = outside_any_trace(lambda: on_first_device(plain))
    norm = np.linalg.vector_norm
    worst = np.max([norm(a - b) / norm(b) for a, b in zip(got, expected, strict=True)])
    return None if worst < _TOLERANCE else f"differs from it by {worst:.0%} here"
