"""Statistics of an input layer in training: pure functions, for use inside any jitted step.

Each returns float32 scalars by name, which stay on the device until someone reads them.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from flax_embed._base.arrays import AnyArray
from flax_embed._base.trees import named_leaves, squared_norm
from flax_embed.optim.matching import Match, select

Monitors = dict[str, Array]

TABLES = r"(^|/)(embedding|position_table|segment_table)$"
_SAMPLE_SIZE = 256


def gradient(values: Float[AnyArray, "entries features"]) -> Monitors:
    """Summarises an embedding table's gradient.

    Args:
      values: The gradient.

    Returns:
      `gradient_norm`, `gradient_mean` and `gradient_std`, its standard deviation.

    Example:
      >>> float(gradient(jnp.array([[3.0, -4.0]]))["gradient_norm"])
      5.0
    """
    values = values.astype(jnp.float32)
    square = squared_norm(values)  # A step's clipping has the same sum.
    mean = values.mean()
    stddev = jnp.sqrt(jnp.maximum(square / values.size - jnp.square(mean), 0))
    return {"gradient_norm": jnp.sqrt(square), "gradient_mean": mean, "gradient_std": stddev}


def row_norms(table: Float[AnyArray, "entries features"]) -> Monitors:
    """Summarises the embeddings' Euclidean norms.

    Args:
      table: An embedding table.

    Returns:
      `row_norm_mean`, `row_norm_std` and `row_norm_max`.

    Example:
      >>> float(row_norms(jnp.array([[3.0, 4.0], [0.0, 1.0]]))["row_norm_mean"])  # Of 5 and 1.
      3.0
    """
    norms = jnp.linalg.vector_norm(table.astype(jnp.float32), axis=-1)
    return {"row_norm_mean": norms.mean(), "row_norm_std": norms.std(), "row_norm_max": norms.max()}


def sample_rows(params: PyTree, match: Match = TABLES) -> dict[str, Array]:
    """Samples each embedding table before an update, for `tables`.

    Keeping a sample across the update, and not every embedding, lets the update happen in place.

    Args:
      params: Any parameter tree.
      match: Picks the embedding tables, by path.

    Returns:
      Up to 256 evenly spaced embeddings of each, by path.

    Example:
      >>> sample_rows({"embedding": jnp.ones((1000, 8))})["embedding"].shape
      (250, 8)
    """
    leaves = named_leaves(params)
    chosen = sorted(select(match, params, required=False))
    return {path: leaves[path][:: len(leaves[path]) // _SAMPLE_SIZE + 1] for path in chosen}


def update_ratio(before: Float[AnyArray, "*shape"], after: Float[AnyArray, "*shape"]) -> Array:
    """Measures an update against the weights that it changed.

    Args:
      before: The weights before the update.
      after: The weights after it.

    Returns:
      `‖after - before‖ / ‖before‖`, or 0 for weights that were zero.

    Example:
      >>> float(update_ratio(jnp.array([4.0, 0.0]), jnp.array([4.0, 1.0])))
      0.25
    """
    before, after = before.astype(jnp.float32), after.astype(jnp.float32)
    change, size = map(jnp.linalg.vector_norm, (after - before, before))
    return jnp.where(size > 0, change / jnp.where(size > 0, size, 1), 0)


def tables(
    before: dict[str, Array], gradients: PyTree, params: PyTree, match: Match = TABLES
) -> Monitors:
    """Takes `gradient`, `row_norms` and `update_ratio` of each embedding table.

    Args:
      before: `sample_rows` of the parameters before the update.
      gradients: Of the parameters.
      params: The parameters after the update.
      match: Picks the embedding tables, by path.

    Returns:
      Each statistic as `path/name`, such as `embed/embedding/gradient_norm`.

    Example::

      before = sample_rows(params)
      params = optax.apply_updates(params, updates)
      statistics = tables(before, gradients, params)
    """
    return table_gradients(gradients, match) | table_weights(before, params, match)


def table_gradients(gradients: PyTree, match: Match = TABLES) -> Monitors:
    """Takes the part of `tables` that needs the gradients.

    Args:
      gradients: Of the parameters.
      match: Picks the embedding tables, by path.

    Returns:
      Each embedding table's `gradient`, as `path/name`.

    Example:
      >>> sorted(table_gradients({"embedding": jnp.array([[3.0, -4.0]])}))
      ['embedding/gradient_mean', 'embedding/gradient_norm', 'embedding/gradient_std']
    """
    leaves = named_leaves(gradients)
    chosen = sorted(select(match, gradients, required=False))
    return _flattened({path: gradient(leaves[path]) for path in chosen})


def table_weights(before: dict[str, Array], params: PyTree, match: Match = TABLES) -> Monitors:
    """Takes the part of `tables` that needs only the parameters.

    Args:
      before: `sample_rows` of the parameters before the update.
      params: The parameters after the update.
      match: Picks the embedding tables, by path.

    Returns:
      Each embedding table's `row_norms` and `update_ratio`, as `path/name`.

    Example::

      table_weights(before, params)["embed/embedding/update_ratio"]
    """
    leaves = named_leaves(params)
    by_path = {
        path: row_norms(leaves[path]) | {"update_ratio": update_ratio(before[path], after)}
        for path, after in sample_rows(params, match).items()
    }
    return _flattened(by_path)


def _flattened(by_path: dict[str, Monitors]) -> Monitors:
    return {f"{path}/{name}": x for path, own in by_path.items() for name, x in own.items()}


def output(
    x: Float[AnyArray, "*batch features"], real: Bool[AnyArray, "*batch"] | None = None
) -> Monitors:
    """Summarises a layer's output.

    Args:
      x: The output.
      real: False at padding, which is left out. By default every token counts.

    Returns:
      `output_mean` and `output_std` over all features, and `output_norm`, the vectors' mean norm.

    Example:
      >>> float(output(jnp.array([[3.0, 4.0], [0.0, 1.0]]))["output_norm"])  # Of 5 and 1.
      3.0
    """
    x = jnp.asarray(x, jnp.float32)
    entries = None if real is None else real[..., None]
    return {
        "output_mean": x.mean(where=entries),
        "output_std": x.std(where=entries),
        "output_norm": jnp.linalg.vector_norm(x, axis=-1).mean(where=real),
    }


def cls(
    vectors: Float[AnyArray, "texts features"], real: Bool[AnyArray, " texts"] | None = None
) -> Monitors:
    """Measures how much some texts' [CLS] vectors differ.

    Args:
      vectors: One for each text.
      real: False for vectors to leave out. By default all count.

    Returns:
      `cls_mean_norm`, the norm of their mean, and `cls_spread_norm`, the norm of their standard
      deviation. If that is near 0, all texts look alike to the model.

    Example:
      >>> float(cls(jnp.array([[3.0, 4.0], [3.0, 4.0]]))["cls_spread_norm"])
      0.0
    """
    vectors = jnp.asarray(vectors, jnp.float32)
    texts = None if real is None else real[:, None]
    return {
        "cls_mean_norm": jnp.linalg.vector_norm(vectors.mean(0, where=texts)),
        "cls_spread_norm": jnp.linalg.vector_norm(vectors.std(0, where=texts)),
    }


def position_effect(
    x: Float[AnyArray, "*batch features"],
    unplaced: Float[AnyArray, "*batch features"],
    real: Bool[AnyArray, "*batch"] | None = None,
) -> Array:
    """Measures how much a model's outputs depend on position.

    Args:
      x: The outputs.
      unplaced: The outputs for the same tokens, with every position set to 0.
      real: False at padding, which is left out. By default every token counts.

    Returns:
      `‖unplaced - x‖ / ‖x‖`, which is 0 for a model that ignores positions.

    Example:
      >>> float(position_effect(jnp.array([4.0, 0.0]), jnp.array([4.0, 1.0])))
      0.25
    """
    keep = True if real is None else real[..., None]
    return update_ratio(jnp.where(keep, x, 0), jnp.where(keep, unplaced, 0))


def padding_share(real: Bool[AnyArray, "*batch"]) -> Array:
    """Measures how much of a batch is padding.

    Args:
      real: False at padding.

    Returns:
      The fraction of all positions that hold no token.

    Example:
      >>> float(padding_share(jnp.array([True, True, True, False])))
      0.25
    """
    return jnp.mean(~real, dtype=jnp.float32)
