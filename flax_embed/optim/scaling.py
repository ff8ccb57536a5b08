"""Wrappers that slow or stop part of another optimiser: some embeddings, or lower layers.

They scale the finished update, weight decay included. Scaling the gradient would not do: Adam
undoes it, and weight decay does not pass through it.
"""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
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

_EMBEDDINGS = r"(?i)embed|(^|[/_])(emb|wte|wpe|cls|cls_token)($|[/_])(?!predictions)"
_HEAD = r"(?i)unembed|(^|[/_])(head|logits)|embed\w*_out|out\w*_emb"
_TOP = r"(?i)norm|(^|/)ln|head|classifier|pooler"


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
    """Gives some tokens' embeddings a learning rate of their own.

    Args:
      inner: The optimiser to wrap.
      rows: The tokens' ids, or a boolean for each id.
      factor: Multiplies their update, weight decay included.
      match: Picks the embedding table, and perhaps other arrays over the same vocabulary, such as
        a head's bias. The default serves if just one parameter is named `embedding`.

    Returns:
      An Optax transformation.

    Raises:
      InputError: From `init`, if `match` is unclear or picks nothing, or `rows` does not fit.

    Example:
      >>> tx, gradients = scale_rows(optax.sgd(1.0), [0], 0.5), {"embedding": jnp.ones((2, 1))}
      >>> tx.update(gradients, tx.init(gradients))[0]["embedding"].tolist()
      [[-0.5], [-1.0]]
    """

    def factors(params: PyTree) -> dict[str, np.ndarray]:
        shapes = {path: named_leaves(params)[path].shape for path in sorted(select(match, params))}
        if match is TOKEN_TABLE and len(shapes) > 1:
            raise InputError(f"There are several embedding tables, {shapes}. Name one in `match`.")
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
    """Keeps some tokens' embeddings as they are, bit for bit, and out of `inner`'s clipping norm.

    Args:
      inner: The optimiser to wrap.
      rows: The tokens' ids, or a boolean for each id.
      match: Picks the embedding table, and perhaps other arrays over the same vocabulary, such as
        a head's bias. The default serves if just one parameter is named `embedding`.

    Returns:
      An Optax transformation.

    Raises:
      InputError: From `init`, if `match` is unclear or picks nothing, or `rows` does not fit.

    Example:
      >>> tx, gradients = freeze_rows(optax.sgd(1.0), [0]), {"embedding": jnp.ones((2, 1))}
      >>> tx.update(gradients, tx.init(gradients))[0]["embedding"].tolist()
      [[0.0], [-1.0]]
    """
    return scale_rows(inner, rows, 0.0, match=match)


def layerwise_decay(
    inner: optax.GradientTransformation,
    decay: float,
    *,
    layers: str = LAYER_NUMBER,
    embeddings: Match | None = _EMBEDDINGS,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies the learning rate by `decay` once more for each layer below the head.

    Of `n` layers, the top gets `decay`, the first `decay ** n`, and the embeddings
    `decay ** (n + 1)`.

    Args:
      inner: The optimiser to wrap.
      decay: Above 0, and at most 1.
      layers: A pattern for the layers' parameters, whose first group captures a layer's number.
      embeddings: Picks the parameters below the first layer, or None if there are none. By default
        those named like `embed`, `pos_emb`, `wte` or `cls_token`, but not like a head.

    Returns:
      An Optax transformation.

    Raises:
      InputError: If `decay` is out of range; and from `init`, if a pattern matches nothing, or
        the default `layers` finds scanned layers or several stacks.

    Example:
      >>> tx, gradients = layerwise_decay(optax.sgd(1.0), 0.5), {"layers": [jnp.ones(())] * 2}
      >>> [float(x) for x in tx.update(gradients, tx.init(gradients))[0]["layers"]]
      [-0.25, -0.5]
    """
    if not 0 < decay <= 1:
        raise InputError(f"`decay={decay}` must be above 0 and at most 1.")

    def factors(params: PyTree) -> dict[str, np.ndarray]:
        numbers = {path: int(re.findall(layers, path)[0]) for path in select(layers, params)}
        if layers is LAYER_NUMBER:
            _check_one_stack(numbers)
        bottom = min(numbers.values()) - 1
        levels = dict.fromkeys(_embeddings(embeddings, params, numbers), bottom)
        top = max(numbers.values()) + 1
        return {path: np.asarray(decay ** (top - n)) for path, n in (levels | numbers).items()}

    return _rescale(inner, factors)


def _check_one_stack(paths: Iterable[str]) -> None:
    """A layer's number is its depth only in a single stack, with a parameter for each layer."""
    stacks = {re.split(LAYER_NUMBER, path)[0] for path in paths}
    if any(re.search(r"(?i)scan\w*$", stack) for stack in stacks):
        raise InputError("Scanned layers share their parameters' paths, and so one learning rate.")
    if len(stacks) > 1:
        raise InputError(f"There are layers under each of {sorted(stacks)}. Give `layers` for one.")


def _embeddings(match: Match | None, params: PyTree, in_layers: Container[str]) -> set[str]:
    if match is not _EMBEDDINGS:
        return set() if match is None else select(match, params)
    others = [p for p in named_leaves(params) if p not in in_layers and not re.search(_HEAD, p)]
    found = {path for path in others if re.search(_EMBEDDINGS, path)}
    if unknown := [path for path in others if not found and not re.search(_TOP, path)]:
        raise InputError(
            f"Cannot tell whether {unknown[0]} is below the layers. Give `embeddings`, or None."
        )
    return found


def new_rows_first(
    inner: optax.GradientTransformation,
    first_new: Mapping[str, int],
    steps: int,
    *,
    rates: Mapping[str, optax.ScalarOrSchedule] | None = None,
) -> optax.GradientTransformation:
    """Trains only new tokens' embeddings at first, and then everything.

    Args:
      inner: The optimiser to wrap.
      first_new: From an embedding table's path to the id of its first new token.
      steps: For how many steps nothing else moves.
      rates: From such a path to a factor, or a schedule of factors, on the learning rate of its
        new embeddings. It applies throughout.

    Returns:
      An Optax transformation.

    Raises:
      InputError: From `init`, if a path names no parameter.

    Example::

      tx = new_rows_first(optax.adamw(1e-4), {"embed/embedding": 30_522}, steps=100)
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
            factor = jnp.asarray(rate(count) if callable(rate) else rate, x.dtype)
            return jnp.where(is_new, x * factor, old)

        return map_named(staged, updates), (count + 1, inner_state)

    return optax.GradientTransformation(init, update)
