"""Positions on a grid of image patches, which are numbered row by row."""

import math

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from flax_embed._base.arrays import AnyArray
from flax_embed._base.errors import InputError
from flax_embed._base.options import Layout
from flax_embed._base.partitioning import keeps_partitioning
from flax_embed.ops import lookup
from flax_embed.positions.sinusoids import BASE, sinusoidal

Grid = tuple[int, int]

_CUBIC = -0.75  # PyTorch's slope for the cubic kernel. `jax.image.resize` has -0.5.


def _check_grid(name: str, grid: Grid) -> None:
    if np.shape(grid) != (2,) or min(grid) < 1:
        raise InputError(f"`{name}={grid}` must be a height and a width, such as (14, 14).")


def sinusoidal_2d(
    grid: Grid,
    features: int,
    *,
    base: float = BASE,
    layout: Layout = "halves",
    dtype: DTypeLike = jnp.float32,
) -> Float[Array, "patches {features}"]:
    """Computes sinusoidal position embeddings for a grid of patches.

    Args:
      grid: Its height and width, in patches.
      features: The width, which must be a multiple of 4.
      base: Of the wavelengths.
      layout: As in `sinusoidal`, within each half.
      dtype: Of the result.

    Returns:
      For each patch, the `sinusoidal` embedding of its row and then that of its column.

    Raises:
      InputError: If `grid` is not two positive sizes, or `features` is no multiple of 4.

    Example:
      >>> sinusoidal_2d((2, 2), 4).round().tolist()  # Sine and cosine of 0, and of 1.
      [[0.0, 1.0, 0.0, 1.0], [0.0, 1.0, 1.0, 1.0], [1.0, 1.0, 0.0, 1.0], [1.0, 1.0, 1.0, 1.0]]
    """
    _check_grid("grid", grid)
    if features % 4:
        raise InputError(f"`features={features}` must be a multiple of 4: each axis takes pairs.")
    coordinates = np.indices(grid).reshape(2, -1).T
    halves = sinusoidal(coordinates, features // 2, base=base, layout=layout, dtype=dtype)
    return halves.reshape(-1, features)


@keeps_partitioning
def resize_grid(
    table: Float[AnyArray, "*batch entries features"],
    grid: Grid,
    new_grid: Grid,
    *,
    reserved: int | None = None,
) -> Float[Array, "*batch new_entries features"]:
    """Resizes a vision model's position embeddings bicubically, as transformers' ViT does.

    Args:
      table: Learned position embeddings, with or without a leading axis of 1.
      grid: The height and width that they were trained for, in patches.
      new_grid: Those wanted.
      reserved: How many leading embeddings, such as [CLS]'s, are no patch's. They are kept. By
        default, those that `grid` leaves over, if they are too few to be a line of patches.

    Returns:
      The reserved embeddings, then those of `new_grid`.

    Raises:
      InputError: If `table` does not fit `grid` and `reserved`.

    Example:
      >>> resize_grid(jnp.array([[9.0], [0.0], [4.0]]), (1, 2), (1, 3)).ravel().round().tolist()
      [9.0, -0.0, 2.0, 4.0]
    """
    _check_grid("grid", grid)
    _check_grid("new_grid", new_grid)
    entries = table.shape[-2]
    extra = entries - math.prod(grid)
    if extra < 0 or (extra >= max(min(grid), 2) if reserved is None else extra != reserved):
        raise InputError(
            f"`table` has {entries} embeddings, and `grid={grid}` has {math.prod(grid)} patches. "
            "Correct the grid, or give the number of other embeddings as `reserved`."
        )
    by_entry = jnp.moveaxis(table, -2, 0)
    patches = lookup(by_entry, np.arange(extra, entries).reshape(grid)).astype(jnp.float32)
    heights, widths = map(_cubic_weights, grid, new_grid)
    resized = jnp.einsum("ih,jw,hw...->ij...", heights, widths, patches, precision="highest")
    resized = resized.reshape(-1, *by_entry.shape[1:]).astype(table.dtype)
    return jnp.moveaxis(jnp.concatenate([lookup(by_entry, np.arange(extra)), resized]), 0, -2)


def _cubic_weights(size: int, new_size: int) -> Float[np.ndarray, "new_size size"]:
    """Returns Keys' cubic convolution between cells' centres. Past an edge, the edge repeats."""
    step = float(np.float32(size / new_size))  # This and the points are rounded as in PyTorch.
    points = (step * (np.arange(new_size)[:, None] + 0.5) - 0.5).astype(np.float32)
    cells = np.floor(points).astype(int) + np.arange(-1, 3)
    distance = abs(points - cells)
    near = np.polyval([_CUBIC + 2, -_CUBIC - 3, 0, 1], distance)
    far = _CUBIC * (distance - 1) * (distance - 2) ** 2
    weights = np.where(distance <= 1, near, far)
    return np.einsum("nc,ncs->ns", weights, np.eye(size)[cells.clip(0, size - 1)]).astype("float32")
