"""Learning-rate schedules."""

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array

from flax_embed._base.errors import InputError, check_positive


def warmup_stable_decay(
    peak: float, steps: int, *, warmup_steps: int | None = None, decay_steps: int | None = None
) -> optax.Schedule:
    """Rises linearly to `peak`, stays there, then falls linearly to reach 0 at `steps`.

    No step is wasted on a learning rate of 0, and where the two ramps overlap the lower one holds.

    Args:
      peak: The highest learning rate.
      steps: The length of the run.
      warmup_steps: The length of the rise; by default 5% of `steps`.
      decay_steps: The length of the fall; by default 40% of `steps`.

    Returns:
      An Optax schedule.

    Raises:
      InputError: If `steps` is not positive, or a ramp's length is negative.

    Example:
      >>> schedule = warmup_stable_decay(4.0, 8, warmup_steps=2, decay_steps=4)
      >>> [float(schedule(step)) for step in range(9)]
      [2.0, 4.0, 4.0, 4.0, 4.0, 3.0, 2.0, 1.0, 0.0]
    """
    check_positive(steps=steps)
    rise = round(0.05 * steps) if warmup_steps is None else warmup_steps
    fall = round(0.4 * steps) if decay_steps is None else decay_steps
    if rise < 0 or fall < 0:
        raise InputError(f"`warmup_steps={rise}` and `decay_steps={fall}` cannot be negative.")

    def schedule(count: ArrayLike) -> Array:
        step = jnp.asarray(count, jnp.float32)
        ramps = jnp.minimum((step + 1) / max(rise, 1), (steps - step) / max(fall, 1))
        return peak * ramps.clip(0, 1)

    return schedule


def embedding_warmup(steps: int = 100, factor: float = 0.1) -> optax.Schedule:
    """Lowers pretrained embeddings' learning rate at the start of a run.

    Args:
      steps: For how many steps.
      factor: What the learning rate is multiplied by until then.

    Returns:
      A schedule of factors, for a `Group`'s `rate`.

    Example:
      >>> [round(float(embedding_warmup()(step)), 3) for step in (0, 99, 100)]
      [0.1, 0.1, 1.0]
    """
    return lambda count: jnp.where(count < steps, factor, 1.0)
