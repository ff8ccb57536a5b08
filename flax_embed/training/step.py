"""The training step, as a pure function."""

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
    """Scalars that stay on the device until someone reads them."""

    loss_sum: Array
    targets: Array
    gradient_norm: Array
    monitors: monitors.Monitors
    """All zero unless the step was asked for them."""


def initial_state(
    params: nnx.State, frozen: nnx.State, *, optimizer: optax.GradientTransformation
) -> TrainState:
    """Returns the state at step 0."""
    return TrainState(params, frozen, optimizer.init(params), jnp.zeros((), jnp.int32))


def train_step(
    state: TrainState,
    micro_batches: PyTree,
    key: PRNGKeyArray,
    rate: Array,
    *,
    graphdef: nnx.GraphDef,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    platform: str,
) -> tuple[TrainState, StepMetrics]:
    """Makes one update, scaled by `rate`. A step that is not finite changes nothing.

    Of the monitors it takes only the gradients', which share the clipping norm's pass.
    """

    def loss_fn(params: nnx.State, inputs: tuple[PyTree, PRNGKeyArray]) -> tuple[Array, Array]:
        batch, key = inputs
        # Fresh variables belong to the trace that asks for them, as NNX's transforms require.
        model = nnx.merge(graphdef, params, state.frozen, copy=True)
        return objective(model, batch, nnx.Rngs(dropout=key))

    count = len(jax.tree.leaves(micro_batches)[0])
    keys = jax.random.split(jax.random.fold_in(key, state.step), count)
    sums, gradient = mean_gradient(loss_fn, state.params, (micro_batches, keys))
    # Waiting for the loss also spares a copy: nothing reads the old weights once it is known.
    norm = jnp.where(jnp.isfinite(sums[0]), jnp.sqrt(squared_norm(gradient)), jnp.nan)

    def update() -> tuple[nnx.State, optax.OptState]:
        updates, moments = optimizer.update(gradient, state.optimizer, state.params)
        return optax.apply_updates(state.params, optax.tree.scale(rate, updates)), moments

    unchanged = state.params, state.optimizer
    if platform == "cpu":  # There, a choice between arrays would copy the optimiser's state.
        params, moments = jax.lax.cond(jnp.isfinite(norm), update, lambda: unchanged)
    else:  # On a GPU, the host would have to wait for a condition.
        params, moments = optax.tree.where(jnp.isfinite(norm), update(), unchanged)
    metrics = StepMetrics(*sums, norm, monitors.table_gradients(gradient))
    return TrainState(params, state.frozen, moments, state.step + 1), metrics


def observe(
    state: TrainState,
    micro_batches: PyTree,
    before: dict[str, Array],
    *,
    graphdef: nnx.GraphDef,
    probe: Probe | None,
) -> monitors.Monitors:
    """Returns the monitors that can wait until after a step. `before` is its `sample_rows`."""
    seen = monitors.table_weights(before, state.params)
    if probe is None:
        return seen
    first = jax.tree.map(lambda x: x[0], micro_batches)
    return seen | probe(nnx.merge(graphdef, state.params, state.frozen), first)
