"""Low-rank adaptation, LoRA (Hu et al. 2021), of the dense layers in any NNX model."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from flax_embed._base.compute import Compute
from flax_embed._base.errors import InputError, check_positive
from flax_embed.ops.matmul import matmul
from flax_embed.optim.matching import LAYER_MATRICES, Match, select

Module = TypeVar("Module", bound=nnx.Module)


class _Adapter(nnx.LoRA):
    """`nnx.LoRA` with a scale, which multiplies in the precision of the layer that it adapts."""

    def __init__(self, base: nnx.Linear, rank: int, scale: float, rngs: nnx.Rngs) -> None:
        inputs, outputs = base.kernel.shape
        start = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # As in PEFT.
        super().__init__(inputs, rank, outputs, base_module=base, a_initializer=start, rngs=rngs)
        self.scale = scale

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:  # type: ignore[override]
        base: Any = self.base_module
        y = base(x)
        compute = getattr(base, "compute", None) or Compute(y.dtype)
        narrow = matmul(x, self.lora_a[...], compute)
        return y + matmul(narrow, self.scale * self.lora_b[...], compute).astype(y.dtype)


def add(
    model: Module,
    rank: int,
    *,
    alpha: float | None = None,
    match: Match = LAYER_MATRICES,
    rngs: nnx.Rngs,
) -> Module:
    """Puts an adapter round some `nnx.Linear` layers. To train just those, use `wrt=nnx.LoRAParam`.

    Args:
      model: Any NNX module.
      rank: Of each adapter's product `A @ B`. `B` starts at zero, so the outputs do not change.
      alpha: The product is multiplied by `alpha / rank`; by default by 1.
      match: Picks the layers by their kernels' paths; by default all inside a numbered layer.
      rngs: The source of each `A`.

    Returns:
      A new model, which shares the arrays of `model`.

    Raises:
      InputError: If `match` picks no `nnx.Linear`, or the model has adapters already.

    Example:
      >>> model = add(nnx.Sequential(nnx.Linear(64, 32, rngs=nnx.Rngs(0))), 4, rngs=nnx.Rngs(1))
      >>> model.layers[0].lora_a.shape, model.layers[0].lora_b.shape
      ((64, 4), (4, 32))
    """
    check_positive(rank=rank)
    modules = dict(nnx.iter_modules(model))
    if any(isinstance(module, nnx.LoRA) for module in modules.values()):
        raise InputError("The model has adapters already. `fe.lora.merge` them first.")
    kernels = {
        _kernel_path(path): module.kernel[...]
        for path, module in modules.items()
        if isinstance(module, nnx.Linear)
    }
    chosen = select(match, kernels)
    if stacked := sorted(path for path in chosen if kernels[path].ndim != 2):
        raise InputError(
            f"{stacked[0]} is a stack of matrices. Add adapters before stacking layers."
        )
    adapter = partial(_Adapter, rank=rank, scale=1 if alpha is None else alpha / rank, rngs=rngs)
    return _replaced(model, lambda path, x: adapter(x) if _kernel_path(path) in chosen else x)


def merge(model: Module) -> Module:
    """Adds each adapter's product to its layer's kernel, and takes the adapter away.

    `Model.save` does this itself.

    Args:
      model: Any NNX module. An `nnx.LoRA` whose `base_module` is an `nnx.Linear` is merged too.

    Returns:
      A new model with the same outputs, and the structure that it had before `add`.

    Example:
      >>> linear = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
      >>> model = add(nnx.Sequential(linear), 1, rngs=nnx.Rngs(1))
      >>> model.layers[0].lora_a[...], model.layers[0].lora_b[...] = 2.0, 3.0
      >>> merge(model).layers[0].kernel[...].tolist()  # 1 + 2 · 3
      [[7.0]]
    """

    def merged(path: Any, node: Any) -> Any:
        if not (isinstance(node, nnx.LoRA) and isinstance(node.base_module, nnx.Linear)):
            return node
        base: Any = node.base_module
        product = jnp.matmul(node.lora_a[...], node.lora_b[...], precision="highest")
        kernel = base.kernel[...].astype(product.dtype) + getattr(node, "scale", 1) * product
        base.kernel = base.kernel.replace(kernel.astype(base.kernel.dtype))
        return base

    return _replaced(model, merged)


def _kernel_path(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, (*path, "kernel")))


def _replaced(model: Module, replace: Callable[[Any, Any], Any]) -> Module:
    """Returns a copy of `model`, in which each module is `replace(path, module)`."""

    def visit(path: Any, node: Any) -> Any:
        return replace(path, node) if isinstance(node, nnx.Module) else node

    return nnx.recursive_map(visit, nnx.clone(model))
