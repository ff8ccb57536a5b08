"""The step compiled for a mesh, and a thin object that holds its state."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PyTree

from flax_embed import monitors
from flax_embed._base.hardware import compiler_options
from flax_embed._base.sharding import spec, state_layout
from flax_embed.training import hosts
from flax_embed.training.mesh import make_mesh, place_batch, place_weights, with_all_axes
from flax_embed.training.step import (
    Objective,
    Probe,
    StepMetrics,
    TrainState,
    initial_state,
    observe,
    train_step,
)


class Trainer:
    """Trains an NNX model on an objective, over every device of a mesh.

    The trainer works on a copy of the weights; read the trained model back from `model`. A model
    that holds only shapes allocates nothing, and can be asked for its `memory`.

    Args:
      model: Any NNX module that keeps no random state.
      optimizer: Any Optax transformation.
      objective: See `Objective`; for an `Encoder`, `task_loss`.
      micro_batches: Splits each batch into this many passes, to save memory.
      seed: Of dropout.
      mesh: From `make_mesh`. By default every device holds all of the state.
      probe: See `Probe`. Its results join the monitors.
      platform: Whose form of the step to take, as in `Compute`; by default the mesh's.
      donate: Takes over the model's arrays, which spares the copy and leaves the model unusable.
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
        platform: str | None = None,
        donate: bool = False,
    ) -> None:
        self.mesh = make_mesh() if mesh is None else with_all_axes(mesh)
        self.micro_batches = micro_batches
        device = self.mesh.devices.flat[0]
        self._graphdef = nnx.graphdef(model)
        weights = nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param))
        start = jax.jit(partial(initial_state, optimizer=optimizer))
        shapes = start.eval_shape(*weights)
        layout, everywhere = state_layout(self.mesh, shapes), NamedSharding(self.mesh, spec())
        self._start = jax.jit(start, donate_argnums=(0, 1), out_shardings=layout)
        self._key = np.asarray(jax.random.key_data(jax.random.key(seed)))  # The same on every host.

        def step(state: TrainState, batch: PyTree, key: jax.Array, rate: jax.Array) -> Any:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                return train_step(
                    state,
                    batch,
                    jax.random.wrap_key_data(key),
                    rate,
                    graphdef=self._graphdef,
                    objective=objective,
                    optimizer=optimizer,
                    platform=platform or device.platform,
                )

        self._step = jax.jit(
            step,
            donate_argnums=0,
            out_shardings=(layout, everywhere),
            compiler_options=compiler_options(device),
        )
        self._sample = jax.jit(monitors.sample_rows, out_shardings=everywhere)
        self._observe = jax.jit(
            partial(observe, graphdef=self._graphdef, probe=probe), out_shardings=everywhere
        )
        self._unobserved: monitors.Monitors | None = None
        self._shapes: TrainState = jax.tree.map(lambda x, to: x.update(sharding=to), shapes, layout)
        self.state = self._shapes
        if not any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(weights)):
            begin = self._start if donate else jax.jit(start, out_shardings=layout)
            self.state = begin(*place_weights(weights, self.mesh))

    @property
    def model(self) -> Any:
        """The model as it is now. The next step reuses its arrays, so ask again after that."""
        return nnx.merge(self._graphdef, self.state.params, self.state.frozen)

    def whole_model(self) -> Any:
        """A copy on one device of this process, to score, save or keep. All processes must ask."""
        copy = partial(jax.device_put, may_alias=False) if self.mesh.size == 1 else hosts.gathered
        return nnx.merge(self._graphdef, *copy(self.state[:2]))

    def restart(self) -> None:
        """Keeps the weights, and goes back to step 0 with a fresh optimiser."""
        self.state = self._start(self.state.params, self.state.frozen)

    def release(self) -> TrainState:
        """Frees the state, and returns its shapes and shardings, to restore a checkpoint into."""
        for array in jax.tree.leaves(self.state):
            if isinstance(array, jax.Array):
                array.delete()
        self.state = self._shapes
        return self._shapes

    def step(self, batch: PyTree, rate: float = 1.0, *, monitor: bool = False) -> StepMetrics:
        """Starts one update on a batch of arrays whose first axis is rows.

        With several processes, each passes its own share of the rows.

        `rate` multiplies the update. A schedule applied this way is not compiled in, so runs of
        any length share one program. `monitor` asks for the statistics of `fe.monitors`.
        """
        placed = place_batch(batch, self.mesh, self.micro_batches)
        # Read inside the step, these rows would cost every step a copy of each table.
        before = self._sample(self.state.params) if monitor else None
        self.state, metrics = self._step(self.state, placed, self._key, np.float32(rate))
        if monitor:
            seen = self._observe(self.state, placed, before)
            return metrics._replace(monitors=metrics.monitors | seen)
        if self._unobserved is None:
            before = self._sample.eval_shape(self.state.params)
            names = metrics.monitors | self._observe.eval_shape(self.state, placed, before)
            self._unobserved = dict.fromkeys(names, jnp.zeros((), jnp.float32))
        return metrics._replace(monitors=dict(self._unobserved))

    def trace(self, batch: PyTree) -> jax.stages.Traced:
        """Returns the step for batches like this one, to lower, compile or read."""
        layout = NamedSharding(self.mesh, spec(None, "rows"))

        def placed(x: Any) -> jax.ShapeDtypeStruct:
            rows = len(x) * jax.process_count() // self.micro_batches
            shape = (self.micro_batches, rows, *x.shape[1:])
            return jax.ShapeDtypeStruct(shape, jnp.result_type(x), sharding=layout)

        return self._step.trace(self.state, jax.tree.map(placed, batch), self._key, np.float32(1))

    def memory(self, batch: PyTree) -> dict[str, int]:
        """Returns the bytes that a step needs on each device, by compiling it."""

        def size(tree: PyTree) -> int:
            shards = [(x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree)]
            return sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype in shards)

        analysis: Any = self.trace(batch).lower().compile().memory_analysis()
        return {
            "weights": size(self.state[:2]),
            "optimizer": size(self.state.optimizer),
            "gradients_and_activations": analysis.temp_size_in_bytes,
        }
