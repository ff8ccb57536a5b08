"""Statistics of an input layer in training: pure functions, for use inside any jitted step.

Each returns float32 scalars by name, which stay on the device until someone reads them.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from flax_embed._base.trees import named_leaves, squared_norm
from flax_embed.optim.matching import Match, select

Monitors = dict[str, Array]

TABLES = r"(^|/)(embedding|position_table|segment_table)$"
_SAMPLE_ROWS = 256


def prefixed(prefix: str, monitors: Monitors) -> Monitors:
    """Puts `prefix/` before each name."""
    return {f"{prefix}/{name}": value for name, value in monitors.items()}


def gradient(values: Float[Array, "rows features"]) -> Monitors:
    """The norm, mean and spread of a table's gradient.

    >>> float(gradient(jnp.array([[3.0, -4.0]]))["gradient_norm"])
    5.0
    """
    values = values.astype(jnp.float32)
    square, mean = squared_norm(values), values.mean()  # A step's clipping has the same sums.
    spread = jnp.sqrt(jnp.maximum(square / values.size - jnp.square(mean), 0))
    return {"gradient_norm": jnp.sqrt(square), "gradient_mean": mean, "gradient_std": spread}


def row_norms(table: Float[Array, "rows features"]) -> Monitors:
    """The mean, spread and greatest of the rows' lengths."""
    norms = jnp.linalg.vector_norm(table.astype(jnp.float32), axis=-1)
    return {"row_norm_mean": norms.mean(), "row_norm_std": norms.std(), "row_norm_max": norms.max()}


def sample_rows(params: PyTree, match: Match = TABLES) -> dict[str, Array]:
    """Returns up to 256 evenly spaced rows of each table, by path.

    Keeping these across an update, and not whole tables, lets the update happen in place.
    """
    leaves = named_leaves(params)
    chosen = sorted(select(match, params, required=False))
    return {path: leaves[path][:: len(leaves[path]) // _SAMPLE_ROWS + 1] for path in chosen}


def update_ratio(before: Float[Array, "*shape"], after: Float[Array, "*shape"]) -> Array:
    """The size of an update over the size of the weights, or 0 for weights that are zero.

    >>> float(update_ratio(jnp.array([4.0, 0.0]), jnp.array([4.0, 1.0])))
    0.25
    """
    before, after = before.astype(jnp.float32), after.astype(jnp.float32)
    return _ratio(jnp.linalg.vector_norm(after - before), jnp.linalg.vector_norm(before))


def tables(
    before: dict[str, Array], gradients: PyTree, params: PyTree, match: Match = TABLES
) -> Monitors:
    """`gradient`, `row_norms` and `update_ratio` of each table, as `path/name`.

    Args:
      before: `sample_rows` of the parameters before the update.
      gradients: Of the parameters.
      params: The parameters after the update.
      match: Picks the tables.
    """
    return table_gradients(gradients, match) | table_weights(before, params, match)


def table_gradients(gradients: PyTree, match: Match = TABLES) -> Monitors:
    """The part of `tables` that needs the gradients."""
    leaves = named_leaves(gradients)
    found: Monitors = {}
    for path in sorted(select(match, gradients, required=False)):
        found |= prefixed(path, gradient(leaves[path]))
    return found


def table_weights(before: dict[str, Array], params: PyTree, match: Match = TABLES) -> Monitors:
    """The part of `tables` that needs only the parameters."""
    whole = named_leaves(params)
    found: Monitors = {}
    for path, after in sample_rows(params, match).items():
        ratio = {"update_ratio": update_ratio(before[path], after)}
        found |= prefixed(path, row_norms(whole[path]) | ratio)
    return found


def output(
    x: Float[Array, "*batch features"], real: Bool[Array, "*batch"] | None = None
) -> Monitors:
    """The mean and spread of a layer's output and its vectors' mean length, over `real` tokens."""
    x, entries = x.astype(jnp.float32), None if real is None else real[..., None]
    return {
        "output_mean": x.mean(where=entries),
        "output_std": x.std(where=entries),
        "output_norm": jnp.linalg.vector_norm(x, axis=-1).mean(where=real),
    }


def cls(
    vectors: Float[Array, "texts features"], real: Bool[Array, " texts"] | None = None
) -> Monitors:
    """The norms of the mean and of the spread of some texts' [CLS] vectors.

    A spread near 0 says that all texts look alike to the model.
    """
    vectors, rows = vectors.astype(jnp.float32), None if real is None else real[:, None]
    return {
        "cls_mean_norm": jnp.linalg.vector_norm(vectors.mean(0, where=rows)),
        "cls_spread_norm": jnp.linalg.vector_norm(vectors.std(0, where=rows)),
    }


def position_effect(
    x: Float[Array, "*batch features"],
    unplaced: Float[Array, "*batch features"],
    real: Bool[Array, "*batch"] | None = None,
) -> Array:
    """How far outputs `x` lie from those with every position set to 0, relative to their size."""
    keep = True if real is None else real[..., None]
    return update_ratio(jnp.where(keep, x, 0), jnp.where(keep, unplaced, 0))


def padding_share(real: Bool[Array, "*batch"]) -> Array:
    """The share of all places that hold no token.

    >>> float(padding_share(jnp.array([True, True, True, False])))
    0.25
    """
    return jnp.mean(~real, dtype=jnp.float32)


def _ratio(part: Array, whole: Array) -> Array:
    return jnp.where(whole > 0, part / jnp.where(whole > 0, whole, 1), 0)
