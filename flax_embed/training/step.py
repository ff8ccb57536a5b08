"""The training step, as pure functions."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree

from flax_embed import monitors
from flax_embed._base.errors import InputError
from flax_embed._base.trees import map_named, named_leaves, squared_norm
from flax_embed.embedding import Frozen
from flax_embed.optim.accumulation import accumulate
from flax_embed.training.placement import MeshLayout

Objective = Callable[[Any, Any, nnx.Rngs], tuple[Any, ...]]
"""From a model, a batch and dropout's `rngs` to a loss sum, its count and any auxiliary figures."""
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
      aux: With `has_aux`, the objective's third value.
    """

    loss_sum: Array
    targets: Array
    gradient_norm: Array
    monitors: monitors.Monitors
    aux: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class StepFunctions:
    """The pure functions that `Trainer` compiles, with all that they take as static."""

    graphdef: nnx.GraphDef
    objective: Objective
    optimizer: optax.GradientTransformation
    probe: Probe | None
    platform: str
    has_aux: bool
    layout: MeshLayout

    def init(self, params: nnx.State, frozen: nnx.State) -> TrainState:
        """Returns the state at step 0."""
        return TrainState(params, frozen, self.optimizer.init(params), jnp.zeros((), jnp.int32))

    def step(
        self, state: TrainState, micro_batches: PyTree, key: PRNGKeyArray, rate: Array
    ) -> tuple[TrainState, StepMetrics]:
        """Makes one update, scaled by `rate`. A step that is not finite changes only `step`.

        Of the monitors it takes only the gradients', which share the clipping norm's pass.
        """
        # Only these can change in a forward pass: random streams, batch statistics and the like.
        fixed, moving = nnx.split_state(state.frozen, (nnx.Param, Frozen), ...)

        def loss_fn(params: nnx.State, inputs: tuple[PyTree, Array], moving: nnx.State) -> Any:
            return self.layout.run(self._loss, (params, fixed, moving), *inputs)

        keys = jax.random.split(
            jax.random.fold_in(key, state.step), len(jax.tree.leaves(micro_batches)[0])
        )
        loss, count, aux, moved, gradient = accumulate(
            loss_fn, state.params, (micro_batches, keys), moving
        )
        # Waiting for the loss also spares a copy: nothing reads the old weights once it is known.
        norm = jnp.where(jnp.isfinite(loss), jnp.sqrt(squared_norm(gradient)), jnp.nan)

        def update() -> tuple[nnx.State, optax.OptState]:
            updates, opt_state = self.optimizer.update(gradient, state.optimizer, state.params)
            return optax.apply_updates(state.params, optax.tree.scale(rate, updates)), opt_state

        unchanged = state.params, state.optimizer
        if self.platform == "cpu":  # There, a choice between arrays would copy the whole state.
            params, opt_state = jax.lax.cond(jnp.isfinite(norm), update, lambda: unchanged)
        else:  # On a GPU, the host would have to wait for a condition.
            params, opt_state = optax.tree.where(jnp.isfinite(norm), update(), unchanged)
        moved = jax.tree.map(partial(jax.lax.select, jnp.isfinite(norm)), moved, moving)
        frozen = nnx.merge_state(fixed, moved)
        metrics = StepMetrics(loss, count, norm, monitors.table_gradients(gradient), aux)
        return TrainState(params, frozen, opt_state, state.step + 1), metrics

    def _loss(self, weights: tuple[nnx.State, ...], batch: PyTree, key: PRNGKeyArray) -> Any:
        """Returns the loss, and its count, the figures, and what became of the last `weights`."""
        # Fresh variables belong to the trace that asks for them, as NNX's transforms require.
        model = nnx.merge(self.graphdef, *weights, copy=True)
        results = self.objective(model, batch, nnx.Rngs(dropout=key))
        if not isinstance(results, tuple | list) or len(results) != 2 + self.has_aux:
            wanted = "a loss sum, a count and figures" if self.has_aux else "a loss sum and a count"
            raise InputError(f"With `has_aux={self.has_aux}`, the objective must return {wanted}.")
        moved = weights[-1]
        if moved:  # Less anything that the call has sown.
            now = named_leaves(nnx.state(model))
            moved = map_named(lambda path, old: jnp.asarray(now[path], old.dtype), moved)
        return results[0], (results[1], results[2] if self.has_aux else None, moved)

    def observe(self, state: TrainState, batches: PyTree, before: PyTree) -> monitors.Monitors:
        """Returns the monitors that can wait until after a step. `before` is its `sample_rows`."""
        seen = monitors.table_weights(before, state.params)
        if self.probe is None:
            return seen
        first = jax.tree.map(lambda x: x[0], batches)
        return seen | self.probe(nnx.merge(self.graphdef, state.params, state.frozen), first)
