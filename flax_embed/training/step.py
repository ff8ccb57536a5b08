"""The training step: a pure function, and a thin object that holds its state."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from flax_embed.optim import mean_gradient
from flax_embed.training.mesh import check_batch_size, make_mesh, sharding

Objective = Callable[[Any, Any, nnx.Rngs], tuple[Array, Array]]
"""From a model, a batch and dropout's `rngs` to a loss sum and the count it is summed over."""


class TrainState(NamedTuple):
    """All that a run needs to go on."""

    params: nnx.State
    frozen: nnx.State
    optimizer: optax.OptState
    step: Array


class StepMetrics(NamedTuple):
    """Scalars that stay on the device until someone reads them."""

    loss_sum: Array
    count: Array
    gradient_norm: Array


def train_step(
    state: TrainState,
    micro_batches: PyTree,
    key: PRNGKeyArray,
    rate: Array,
    *,
    graphdef: nnx.GraphDef,
    objective: Objective,
    optimizer: optax.GradientTransformation,
) -> tuple[TrainState, StepMetrics]:
    """Makes one update, scaled by `rate`. A gradient that is not finite moves no weight."""

    def loss_fn(params: nnx.State, inputs: tuple[PyTree, PRNGKeyArray]) -> tuple[Array, Array]:
        batch, key = inputs
        return objective(nnx.merge(graphdef, params, state.frozen), batch, nnx.Rngs(dropout=key))

    count = len(jax.tree.leaves(micro_batches)[0])
    keys = jax.random.split(jax.random.fold_in(key, state.step), count)
    sums, gradient = mean_gradient(loss_fn, state.params, (micro_batches, keys))
    norm = optax.tree.norm(gradient)

    def update() -> tuple[nnx.State, optax.OptState]:
        updates, moments = optimizer.update(gradient, state.optimizer, state.params)
        return optax.apply_updates(state.params, optax.tree.scale(rate, updates)), moments

    params, moments = jax.lax.cond(jnp.isfinite(norm), update, lambda: (state.params, state.optimizer))
    return TrainState(params, state.frozen, moments, state.step + 1), StepMetrics(*sums, norm)


class Trainer:
    """Trains an NNX model on an objective, data-parallel over every device.

    The trainer takes over the model's arrays; read the trained model back from `model`.

    Args:
      model: Any NNX module that keeps no random state.
      optimizer: Any Optax transformation.
      objective: See `Objective`; for an `Encoder`, `task_loss`.
      micro_batches: Splits each batch into this many passes, to save memory.
      seed: Of dropout.
      mesh: By default every device.
    """

    def __init__(
        self,
        model: nnx.Module,
        optimizer: optax.GradientTransformation,
        objective: Objective,
        *,
        micro_batches: int = 1,
        seed: int = 0,
        mesh: Mesh | None = None,
    ) -> None:
        self.mesh = make_mesh() if mesh is None else mesh
        self.micro_batches = micro_batches
        self._graphdef, params, frozen = nnx.split(model, nnx.Param, ...)
        everywhere = sharding(self.mesh)
        self._key, params, frozen, step = jax.device_put(
            (jax.random.key(seed), params, frozen, np.int32(0)), everywhere
        )
        moments = jax.jit(optimizer.init, out_shardings=everywhere)(params)
        self.state = TrainState(params, frozen, moments, step)
        self._step = jax.jit(
            partial(train_step, graphdef=self._graphdef, objective=objective, optimizer=optimizer),
            donate_argnums=0,
            out_shardings=everywhere,
        )

    @property
    def model(self) -> Any:
        """The model as it is now. The next step reuses its arrays, so ask again after that."""
        return nnx.merge(self._graphdef, self.state.params, self.state.frozen)

    def step(self, batch: PyTree, rate: float = 1.0) -> StepMetrics:
        """Starts one update on a batch of arrays whose first axis is rows, and returns at once.

        `rate` multiplies the update. A schedule applied this way is not compiled in, so runs of
        any length share one program.
        """
        check_batch_size(self.mesh, len(jax.tree.leaves(batch)[0]), self.micro_batches)
        split = jax.tree.map(lambda x: x.reshape(self.micro_batches, -1, *x.shape[1:]), batch)
        placed = jax.device_put(split, sharding(self.mesh, "micro_batches", "rows"))
        self.state, metrics = self._step(self.state, placed, self._key, np.float32(rate))
        return metrics
