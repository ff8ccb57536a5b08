"""Turns a caller's optional documents and positions into coordinates."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from flax_embed._base.errors import InputError
from flax_embed.attention.softmax import Coordinates


def flattened(
    x: Array,
    documents: ArrayLike | None,
    positions: ArrayLike | None,
    *,
    features: int,
    start: ArrayLike = 0,
) -> tuple[Array, Coordinates]:
    """Returns `x` with exactly one batch axis, and where its tokens stand.

    >>> _, own = flattened(jnp.ones((4, 8)), jnp.array([0, 0, 1, 1]), None, features=8)
    >>> own.positions.tolist()
    [[0, 0, 0, 1]]
    """
    if x.ndim < 2 or x.shape[-1] != features or not jnp.issubdtype(x.dtype, jnp.floating):
        raise InputError(
            f"Attention takes hidden states of shape (*batch, length, {features}), and got "
            f"{x.dtype} of shape {x.shape}. A mask goes in as `documents=`."
        )
    if positions is not None and not jnp.issubdtype(jnp.asarray(positions).dtype, jnp.integer):
        raise InputError("`positions` must be integers. To scale RoPE's, use `rope_parameters`.")
    tokens = x.shape[:-1]

    def for_each_token(name: str, values: ArrayLike) -> Array:
        try:
            spread = jnp.broadcast_to(jnp.asarray(values), tokens)
        except ValueError:
            message = f"`{name}` of shape {np.shape(values)} do not fit {tokens} tokens."
            raise InputError(message) from None
        return spread.astype(jnp.int32).reshape(-1, tokens[-1])

    known = documents is not None and not isinstance(documents, jax.core.Tracer)
    if known and (least := np.asarray(documents).min()) < 0:
        raise InputError(f"`documents` holds {least}. They count from 1, and padding is 0.")
    indices = for_each_token("indices", jnp.arange(tokens[-1]))
    numbers = for_each_token("documents", 1 if documents is None else documents)
    if positions is not None:
        counted = for_each_token("positions", positions)
    elif documents is None:
        counted = indices + start
    else:
        counted = jnp.maximum(jnp.cumsum(numbers > 0, axis=1, dtype=jnp.int32) - 1 + start, 0)
    return jnp.asarray(x).reshape(-1, *x.shape[-2:]), Coordinates(indices, numbers, counted)


def in_context(
    queries: Coordinates, documents: Int[Array, "batch keys"]
) -> tuple[Coordinates, Bool[Array, "batch queries"]]:
    """Says which queries have keys in a context. The kernels need some, so the rest borrow."""
    has_keys = (queries.documents[:, :, None] == documents[:, None]).any(-1)
    has_keys &= queries.documents > 0
    borrowed = jnp.where(has_keys, queries.documents, documents[:, :1])
    return queries._replace(documents=borrowed), has_keys
