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

from flax_embed import monitors
from flax_embed.optim import mean_gradient
from flax_embed.training.mesh import check_batch_size, make_mesh, sharding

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
    *,
    graphdef: nnx.GraphDef,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    probe: Probe | None,
) -> tuple[TrainState, StepMetrics]:
    """Makes one update, scaled by `rate`. A gradient that is not finite changes nothing."""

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

    def observe() -> monitors.Monitors:
        seen = monitors.tables(before, gradient, params)
        if probe is None:
            return seen
        first = jax.tree.map(lambda x: x[0], micro_batches)
        return seen | probe(nnx.merge(graphdef, params, state.frozen), first)

    before = monitors.sample_rows(state.params)
    params, moments = jax.lax.cond(
        jnp.isfinite(norm), update, lambda: (state.params, state.optimizer)
    )
    metrics = StepMetrics(*sums, norm, _only_if(monitor, observe))
    return TrainState(params, state.frozen, moments, state.step + 1), metrics


def _only_if(wanted: Array, compute: Callable[[], PyTree]) -> PyTree:
    """Returns `compute()`, or else zeros at no cost."""
    once = jax.jit(compute)  # Traced once for both uses.
    return jax.lax.cond(wanted, once, lambda: optax.tree.zeros_like(once.eval_shape()))


def _compiled_step(
    mesh: Mesh,
    graphdef: nnx.GraphDef,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    probe: Probe | None = None,
) -> Any:
    step = partial(
        train_step, graphdef=graphdef, objective=objective, optimizer=optimizer, probe=probe
    )
    return jax.jit(step, donate_argnums=0, out_shardings=sharding(mesh))


def _split(model: nnx.Module) -> tuple[nnx.GraphDef, nnx.State, nnx.State]:
    return nnx.graphdef(model), nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param))


def _place(batch: PyTree, mesh: Mesh, micro_batches: int) -> PyTree:
    check_batch_size(mesh, len(jax.tree.leaves(batch)[0]), micro_batches)
    split = jax.tree.map(lambda x: x.reshape(micro_batches, -1, *x.shape[1:]), batch)
    return jax.device_put(split, sharding(mesh, "micro_batches", "rows"))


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
      probe: See `Probe`. Its results join the monitors.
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
        probe: Probe | None = None,
    ) -> None:
        self.mesh = make_mesh() if mesh is None else mesh
        self.micro_batches = micro_batches
        graphdef, params, frozen = _split(model)
        self._graphdef = graphdef
        everywhere = sharding(self.mesh)
        self._key = jax.device_put(jax.random.key(seed), everywhere)
        self._start = jax.jit(
            partial(initial_state, optimizer=optimizer),
            donate_argnums=(0, 1),
            out_shardings=everywhere,
        )
        self.state: TrainState = self._start(*jax.device_put((params, frozen), everywhere))
        self._step = _compiled_step(self.mesh, self._graphdef, objective, optimizer, probe)

    @property
    def model(self) -> Any:
        """The model as it is now. The next step reuses its arrays, so ask again after that."""
        return nnx.merge(self._graphdef, self.state.params, self.state.frozen)

    def restart(self) -> None:
        """Keeps the weights, and goes back to step 0 with a fresh optimiser."""
        self.state = self._start(self.state.params, self.state.frozen)

    def step(self, batch: PyTree, rate: float = 1.0, *, monitor: bool = False) -> StepMetrics:
        """Starts one update on a batch of arrays whose first axis is rows, and returns at once.

        `rate` multiplies the update. A schedule applied this way is not compiled in, so runs of
        any length share one program. `monitor` asks for the statistics of `fe.monitors`.
        """
        placed = _place(batch, self.mesh, self.micro_batches)
        self.state, metrics = self._step(
            self.state, placed, self._key, np.float32(rate), np.bool_(monitor)
        )
        return metrics


def step_memory(
    model: nnx.Module,
    optimizer: optax.GradientTransformation,
    objective: Objective,
    batch: PyTree,
    *,
    micro_batches: int = 1,
) -> dict[str, int]:
    """Returns a step's bytes on each device, by compiling it. `model` may hold only shapes."""
    mesh = make_mesh()
    graphdef, params, frozen = _split(model)
    state = jax.eval_shape(partial(initial_state, optimizer=optimizer), params, frozen)
    step = _compiled_step(mesh, graphdef, objective, optimizer)
    program = step.lower(
        state, _place(batch, mesh, micro_batches), jax.random.key(0), np.float32(1), np.False_
    )

    def size(tree: PyTree) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    return {
        "weights": size((params, frozen)),
        "optimizer": size(state.optimizer),
        "gradients_and_activations": program.compile().memory_analysis().temp_size_in_bytes,
    }
