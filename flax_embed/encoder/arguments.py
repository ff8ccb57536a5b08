"""Catches a call written as for transformers: `encoder(ids, attention_mask)`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from flax_embed._base.errors import InputError
from flax_embed.data.batch import Rows
from flax_embed.ops import check_ids

_ADVICE = "Pass `fe.Rows.from_padded(input_ids, attention_mask)` as the one argument."


def checked_targets(rows: Rows, targets: Any) -> Callable[[Array], Array]:
    """Raises if `targets` is known to be a mask, and returns what to pass the outputs through.

    That makes them NaN if `targets` turns out to be one when a compiled function runs.
    """
    if not isinstance(rows, Rows):
        raise InputError(f"`rows` is {type(rows).__name__}, not `fe.Rows`. {_ADVICE}")
    if targets is None:
        return lambda outputs: outputs
    message = f"`targets` are the indices at which outputs are wanted, not a mask. {_ADVICE}"
    traced = isinstance(targets, jax.core.Tracer)
    targets = targets if traced else np.asarray(targets)
    if not jnp.issubdtype(targets.dtype, jnp.integer):
        raise InputError(message)
    check_ids(targets, rows.ids.shape[1], name="targets")
    if targets.shape != rows.ids.shape:
        return lambda outputs: outputs
    # Index 0 fills unused slots, but nobody asks for index 1 twice and for nothing past it.
    is_mask = (targets.max() == 1) & (targets.sum(1).max() > 1)
    if not traced and is_mask:
        raise InputError(message)
    return lambda outputs: jnp.where(is_mask, jnp.nan, outputs)
