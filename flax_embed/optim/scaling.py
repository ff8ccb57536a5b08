"""Wrappers that slow or stop part of another optimiser: chosen rows, or the lower layers.

They scale the finished update, weight decay included. Scaling the gradient would not do: Adam
undoes it, and weight decay does not pass through it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from flax_embed._base.errors import InputError
from flax_embed._base.trees import map_named, named_leaves
from flax_embed.optim.matching import LAYER_NUMBER, TOKEN_TABLE, Match, select
from flax_embed.tables import row_mask


def _rescale(
    inner: optax.GradientTransformation, factors: Callable[[PyTree], dict[str, np.ndarray]]
) -> optax.GradientTransformationExtraArgs:
    """Multiplies `inner`'s updates by `factors`, and hides gradients from it where they are 0."""
    inner = optax.with_extra_args_support(inner)

    def multiply(tree: PyTree, by: dict[str, np.ndarray]) -> PyTree:
        def one(path: str, x: Array) -> Array:
            if path not in by:
                return x
            return jnp.where(by[path] == 0, 0, x * jnp.asarray(by[path], x.dtype))

        return map_named(one, tree)

    def init(params: PyTree) -> optax.OptState:
        factors(params)  # Reports a bad pattern now, not at the first step.
        return inner.init(params)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        scales = factors(updates)
        live = multiply(updates, {path: np.asarray(x != 0) for path, x in scales.items()})
        updates, state = inner.update(live, state, params, **extra_args)
        return multiply(updates, scales), state

    return optax.GradientTransformationExtraArgs(init, update)


def scale_rows(
    inner: optax.GradientTransformation,
    rows: ArrayLike | Sequence[int],
    factor: float,
    *,
    match: Match = TOKEN_TABLE,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies the update of some rows of a table by `factor`.

    `rows` holds row numbers, or a boolean for each row. `match` may pick several arrays with the
    same rows, such as a table and its head's bias.
    """

    def factors(params: PyTree) -> dict[str, np.ndarray]:
        shapes = {path: named_leaves(params)[path].shape for path in sorted(select(match, params))}
        if len({shape[0] for shape in shapes.values()}) > 1:
            raise InputError(f"`match` picks tables of different lengths, {shapes}. Narrow it.")
        return {
            path: np.where(row_mask(rows, size), factor, 1.0).reshape(size, *[1] * len(rest))
            for path, (size, *rest) in shapes.items()
        }

    return _rescale(inner, factors)


def freeze_rows(
    inner: optax.GradientTransformation,
    rows: ArrayLike | Sequence[int],
    *,
    match: Match = TOKEN_TABLE,
) -> optax.GradientTransformationExtraArgs:
    """Keeps some rows of a table as they are, bit for bit, and out of `inner`'s clipping norm."""
    return scale_rows(inner, rows, 0.0, match=match)


def layerwise_decay(
    inner: optax.GradientTransformation,
    decay: float,
    *,
    layers: str = LAYER_NUMBER,
    embeddings: Match = r"(?i)embed",
) -> optax.GradientTransformationExtraArgs:
    """Multiplies the rate by `decay` once more for each layer below the head.

    Of `n` layers, the top gets `decay`, the first `decay ** n`, and `embeddings` (if there are
    any) `decay ** (n + 1)`. The first group of the pattern `layers` captures a layer's number.
    """
    if not 0 < decay <= 1:
        raise InputError(f"`decay={decay}` must be above 0 and at most 1.")

    def factors(params: PyTree) -> dict[str, np.ndarray]:
        numbers = {path: int(re.findall(layers, path)[0]) for path in select(layers, params)}
        levels = dict.fromkeys(
            select(embeddings, params, required=False), min(numbers.values()) - 1
        )
        top = max(numbers.values()) + 1
        return {path: np.asarray(decay ** (top - n)) for path, n in (levels | numbers).items()}

    return _rescale(inner, factors)


def new_rows_first(
    inner: optax.GradientTransformation,
    first_new: Mapping[str, int],
    steps: int,
    *,
    rates: Mapping[str, optax.ScalarOrSchedule] | None = None,
) -> optax.GradientTransformation:
    """For `steps` steps lets only the new rows of some tables move, and then everything.

    `first_new` maps a table's path to its first new row. `rates` multiply the update of a table's
    new rows throughout.
    """

    def init(params: PyTree) -> optax.OptState:
        for path in first_new:
            select(f"^{re.escape(path)}$", params)
        return jnp.zeros((), jnp.int32), inner.init(params)

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, optax.OptState]:
        count, inner_state = state
        updates, inner_state = inner.update(updates, inner_state, params)

        def staged(path: str, x: Array) -> Array:
            old = jnp.where(count >= steps, x, 0)
            if path not in first_new:
                return old
            rate = (rates or {}).get(path, 1.0)
            is_new = jax.lax.broadcasted_iota(jnp.int32, x.shape, 0) >= first_new[path]
            return jnp.where(
                is_new, x * jnp.asarray(rate(count) if callable(rate) else rate, x.dtype), old
            )

        return map_named(staged, updates), (count + 1, inner_state)

    return optax.GradientTransformation(init, update)
