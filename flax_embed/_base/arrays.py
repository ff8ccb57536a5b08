"""What functions on arrays share: a type for their inputs, and small builders."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

AnyArray = Array | np.ndarray


def pad_to_multiple(x: Array, multiple: int, axis: int = 0, **options: Any) -> Array:
    """Pads the end of one axis to a multiple of `multiple`. `options` go to `jnp.pad`.

    >>> pad_to_multiple(jnp.array([1, 2, 3]), 2).tolist()
    [1, 2, 3, 0]
    """
    widths = [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, **options)


def map_data(function: Callable[..., Array], tree: Any, *rest: Any) -> Any:
    """`jax.tree.map`, with a random key taken as its integers, which any transfer can move."""

    def apply(x: Any, *others: Any) -> Array:
        if not jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key):
            return function(x, *others)
        moved = function(jax.random.key_data(x), *others)
        return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(x))

    return jax.tree.map(apply, tree, *rest)


def with_gradient(forward: Callable, backward: Callable, *, static: tuple[int, ...]) -> Callable:
    """Returns the `jax.custom_vjp` with these two rules, whose value is that of `forward`.

    Under `shard_map`, arguments that all devices share are first cast to vary as the others do.
    The gradient of that cast sums over the devices, so `backward` need not.
    """
    function = jax.custom_vjp(lambda *args: forward(*args)[0], nondiff_argnums=static)
    function.defvjp(forward, backward)

    def call(*args: Any) -> Any:
        traced = vary_alike({i: x for i, x in enumerate(args) if i not in static})
        return function(*(traced.get(i, x) for i, x in enumerate(args)))

    return call


def vary_alike(tree: Any) -> Any:
    """Under `shard_map`, casts each floating-point array to vary over every axis that any does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree

    def varying(x: Any) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))

    def cast(x: Any) -> Any:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return jax.lax.pcast(x, tuple(sorted(axes - varying(x))), to="varying")

    return jax.tree.map(cast, tree)
