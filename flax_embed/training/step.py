"""The training step, as pure functions."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree

from flax_embed import monitors
from flax_embed._base.trees import squared_norm
from flax_embed.optim import mean_gradient

Objective = Callable[[Any, Any, nnx.Rngs], tuple[Array, Array]]
"""From a model, a batch and dropout's `rngs` to a loss sum and the count it is summed over."""
Probe = Callable[[Any, Any], monitors.Monitors]
"""From a model and a batch to statistics that only a forward pass gives."""


class TrainState(NamedTuple):
    """All that a run needs to go on."""

    params: nnx.State
    frozen: nnx.State
    optimizer: optax.OptState
    step: Array


class StepMetrics(NamedTuple):
    """Scalars that stay on the device until someone reads them.

    Attributes:
      loss_sum: The objective's loss, summed over the batch.
      targets: The count that it is summed over, such as the number of masked positions.
      gradient_norm: The norm before clipping. If it is not finite, the step was skipped.
      monitors: The statistics of `fe.monitors`; all zero unless the step was asked for them.
    """

    loss_sum: Array
    targets: Array
    gradient_norm: Array
    monitors: monitors.Monitors


@dataclasses.dataclass(frozen=True, eq=False)
class StepFunctions:
    """The pure functions that `Trainer` compiles, with all that they take as static."""

    graphdef: nnx.GraphDef
    objective: Objective
    optimizer: optax.GradientTransformation
    probe: Probe | None
    platform: str

    def init(self, params: nnx.State, frozen: nnx.State) -> TrainState:
        """Returns the state at step 0."""
        return TrainState(params, frozen, self.optimizer.init(params), jnp.zeros((), jnp.int32))

    def step(
        self, state: TrainState, micro_batches: PyTree, key: PRNGKeyArray, rate: Array
    ) -> tuple[TrainState, StepMetrics]:
        """Makes one update, scaled by `rate`. A step that is not finite changes only `step`.

        Of the monitors it takes only the gradients', which share the clipping norm's pass.
        """

        def loss_fn(params: nnx.State, inputs: tuple[PyTree, PRNGKeyArray]) -> tuple[Array, Array]:
            batch, key = inputs
            # Fresh variables belong to the trace that asks for them, as NNX's transforms require.
            model = nnx.merge(self.graphdef, params, state.frozen, copy=True)
            return self.objective(model, batch, nnx.Rngs(dropout=key))

        count = len(jax.tree.leaves(micro_batches)[0])
        keys = jax.random.split(jax.random.fold_in(key, state.step), count)
        sums, gradient = mean_gradient(loss_fn, state.params, (micro_batches, keys))
        # Waiting for the loss also spares a copy: nothing reads the old weights once it is known.
        norm = jnp.where(jnp.isfinite(sums[0]), jnp.sqrt(squared_norm(gradient)), jnp.nan)

        def update() -> tuple[nnx.State, optax.OptState]:
            updates, opt_state = self.optimizer.update(gradient, state.optimizer, state.params)
            return optax.apply_updates(state.params, optax.tree.scale(rate, updates)), opt_state

        unchanged = state.params, state.optimizer
        if self.platform == "cpu":  # There, a choice between arrays would copy the whole state.
            params, opt_state = jax.lax.cond(jnp.isfinite(norm), update, lambda: unchanged)
        else:  # On a GPU, the host would have to wait for a condition.
            params, opt_state = optax.tree.where(jnp.isfinite(norm), update(), unchanged)
        metrics = StepMetrics(*sums, norm, monitors.table_gradients(gradient))
        return TrainState(params, state.frozen, opt_state, state.step + 1), metrics

    def observe(self, state: TrainState, batches: PyTree, before: PyTree) -> monitors.Monitors:
        """Returns the monitors that can wait until after a step. `before` is its `sample_rows`."""
        seen = monitors.table_weights(before, state.params)
        if self.probe is None:
            return seen
        first = jax.tree.map(lambda x: x[0], batches)
        return seen | self.probe(nnx.merge(self.graphdef, state.params, state.frozen), first)
