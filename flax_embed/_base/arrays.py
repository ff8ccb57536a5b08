"""What functions on arrays share: a type for their inputs, and two small builders."""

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


def with_gradient(forward: Callable, backward: Callable, *, static: tuple[int, ...]) -> Callable:
    """Returns the `jax.custom_vjp` with these two rules, whose value is that of `forward`."""
    function = jax.custom_vjp(lambda *args: forward(*args)[0], nondiff_argnums=static)
    function.defvjp(forward, backward)
    return function
