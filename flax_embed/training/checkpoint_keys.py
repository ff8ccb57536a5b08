"""The key of each array in a checkpoint, which does not depend on how the optimiser is composed.

| Key | Holds |
|---|---|
| `step` | the number of steps taken |
| `count` | the number of updates, for all of Optax's counters; a skipped step is not an update |
| `params/<path>`, `frozen/<path>` | the model's parameters, and its other variables |
| `adam/mu/<path>`, `adam/nu/<path>` | Adam's moments |
| `momentum/<path>` | Muon's momentum, or SGD's |
| `<kind>/<field>/<path>` | any other state: `ScaleByLionState.mu` is `lion/mu` |

Where two arrays would share a key, the later one's ends in `#2`, and so on. Where the counters
differ, as under `optax.MultiSteps`, each has a key of the last form and there is no `count`. Where
the optimiser has no counter, `count` is `step`.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from flax_embed._base.trees import named_leaves
from flax_embed.training.step import TrainState

COUNT = "count"


def flatten(state: TrainState, *, one_count: bool | None = None) -> dict[str, Any]:
    """Returns each leaf under its key. By default, counters share one key if they are equal."""
    if one_count is None:
        one_count = len({int(leaf) for key, leaf in _keyed(state, True) if key == COUNT}) <= 1
    return ({COUNT: state.step} if one_count else {}) | dict(_keyed(state, one_count))


def unflatten(arrays: Mapping[str, Array], like: TrainState) -> TrainState:
    """Fills the structure of `like`. Each counter is a copy, since a buffer is donated once."""
    keys = [key for key, _ in _keyed(like, COUNT in arrays)]
    leaves = [arrays[key].copy() if key == COUNT else arrays[key] for key in keys]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _keyed(state: TrainState, one_count: bool) -> Iterator[tuple[str, Any]]:
    """Yields each leaf after its key, in JAX's order."""
    seen: Counter[str] = Counter()
    for field, tree in state._asdict().items():
        for name, leaf in _named(tree, field):
            seen[name] += 1
            # A scalar that lies deeper than `<kind>/<field>` is a hyperparameter or a statistic.
            is_counter = leaf.ndim == 0 and leaf.dtype == jnp.int32 and name.count("/") <= 1
            if one_count and field == "optimizer" and is_counter:
                yield COUNT, leaf
            else:
                yield name if seen[name] == 1 else f"{name}#{seen[name]}", leaf


def _named(tree: PyTree, prefix: str) -> Iterator[tuple[str, Any]]:
    """Names each leaf from the innermost Optax state on, so that chains and groups drop out."""
    for path, node in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, tuple | nnx.State)):
        if hasattr(node, "_fields"):  # Optax's states are named tuples.
            kind = re.sub("^ScaleBy|State$", "", type(node).__name__).lower()
            for field, value in node._asdict().items():
                yield from _named(value, "momentum" if kind == "trace" else f"{kind}/{field}")
        elif isinstance(node, tuple):
            for link in node:
                yield from _named(link, prefix)
        else:
            start = jax.tree_util.keystr(path, simple=True, separator="/")
            for end, leaf in named_leaves(node).items():
                yield "/".join(filter(None, (prefix, start, end))), leaf
