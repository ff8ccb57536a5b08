"""The training step, as a pure function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree

from flax_embed import monitors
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
    monitor: Array,
    before: dict[str, Array],
    *,
    graphdef: nnx.GraphDef,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    probe: Probe | None,
) -> tuple[TrainState, StepMetrics]:
    """Makes one update, scaled by `rate`. A step that is not finite changes nothing.

    If `monitor` is true, `before` must be `monitors.sample_rows` of the state's parameters. Read
    in here, they would cost every step a copy of each table.
    """

    def model(params: nnx.State) -> Any:
        # Fresh variables belong to the trace that asks for them, as NNX's transforms require.
        return nnx.merge(graphdef, params, state.frozen, copy=True)

    def loss_fn(params: nnx.State, inputs: tuple[PyTree, PRNGKeyArray]) -> tuple[Array, Array]:
        batch, key = inputs
        return objective(model(params), batch, nnx.Rngs(dropout=key))

    count = len(jax.tree.leaves(micro_batches)[0])
    keys = jax.random.split(jax.random.fold_in(key, state.step), count)
    sums, gradient = mean_gradient(loss_fn, state.params, (micro_batches, keys))
    # Waiting for the loss also spares a copy: nothing reads the old weights once it is known.
    norm = jnp.where(jnp.isfinite(sums[0]), optax.tree.norm(gradient), jnp.nan)

    def update() -> tuple[nnx.State, optax.OptState]:
        updates, moments = optimizer.update(gradient, state.optimizer, state.params)
        return optax.apply_updates(state.params, optax.tree.scale(rate, updates)), moments

    def observe() -> monitors.Monitors:
        seen = monitors.tables(before, gradient, params)
        if probe is None:
            return seen
        first = jax.tree.map(lambda x: x[0], micro_batches)
        return seen | probe(model(params), first)

    params, moments = jax.lax.cond(
        jnp.isfinite(norm), update, lambda: (state.params, state.optimizer)
    )
    metrics = StepMetrics(*sums, norm, _only_if(monitor, observe))
    return TrainState(params, state.frozen, moments, state.step + 1), metrics


def _only_if(wanted: Array, compute: Callable[[], PyTree]) -> PyTree:
    """Returns `compute()`, or else zeros at no cost."""
    once = jax.jit(compute)  # Traced once for both uses.
    return jax.lax.cond(wanted, once, lambda: optax.tree.zeros_like(once.eval_shape()))
