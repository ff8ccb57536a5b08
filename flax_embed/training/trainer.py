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
from flax_embed.training.step import Objective, Probe, StepFunctions, StepMetrics, TrainState


class Trainer:
    """Trains an NNX model on an objective, over every device of a mesh.

    The trainer works on a copy of the weights; read the trained model back from `model`. A model
    that holds only shapes allocates nothing, and can be asked for its `memory`.

    Args:
      model: Any NNX module that keeps no random state. Its `nnx.Param`s are trained.
      optimizer: Any Optax transformation.
      objective: Maps the model, a batch and dropout's `nnx.Rngs` to a loss sum and the count that
        it is summed over. Their ratio is minimised. For an `Encoder`, `fe.task_loss`.
      micro_batches: Splits each batch into this many parts and accumulates their gradients, to
        save memory. The update is that of the whole batch.
      seed: The seed of dropout.
      mesh: From `make_mesh`. By default every device holds all of the state.
      probe: Maps the model and a micro-batch to a dictionary of scalars, which join the monitors.
      platform: Whose form of the step to take, as in `Compute`; by default the mesh's.
      donate: Takes over the model's arrays, which spares the copy and leaves the model unusable.

    Attributes:
      state: The `params`, the other variables (`frozen`), the `optimizer`'s state and the `step`.
      mesh: The mesh, with all three axes.

    Example:
      >>> class Mean(nnx.Module):
      ...     def __init__(self):
      ...         self.guess = nnx.Param(jnp.zeros(()))
      >>> def squared_error(model, batch, rngs):
      ...     return jnp.sum((model.guess[...] - batch) ** 2), jnp.float32(len(batch))
      >>> mesh = make_mesh(devices=jax.devices()[:1])
      >>> trainer = Trainer(Mean(), optax.sgd(0.5), squared_error, mesh=mesh)
      >>> float(trainer.step(np.float32([1, 3])).loss_sum)  # 1² + 3²
      10.0
      >>> float(trainer.model.guess[...])
      2.0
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
        platform = platform or device.platform
        functions = StepFunctions(self._graphdef, objective, optimizer, probe, platform)
        weights = nnx.state(model, nnx.Param, ...)
        init = jax.jit(functions.init)  # So that it is traced only once.
        shapes = init.eval_shape(*weights)
        layout = state_layout(self.mesh, shapes)
        replicated = NamedSharding(self.mesh, spec())
        self._init = jax.jit(init, donate_argnums=(0, 1), out_shardings=layout)
        self._key = np.asarray(jax.random.key_data(jax.random.key(seed)))  # The same on every host.

        def step(state: TrainState, batch: PyTree, key: jax.Array, rate: jax.Array) -> Any:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                return functions.step(state, batch, jax.random.wrap_key_data(key), rate)

        self._step = jax.jit(
            step,
            donate_argnums=0,
            out_shardings=(layout, replicated),
            compiler_options=compiler_options(device),
        )
        self._sample = jax.jit(monitors.sample_rows, out_shardings=replicated)
        self._observe = jax.jit(functions.observe, out_shardings=replicated)
        self._unobserved: monitors.Monitors | None = None
        self._shapes: TrainState = jax.tree.map(lambda x, to: x.update(sharding=to), shapes, layout)
        self.state = self._shapes
        if not any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(weights)):
            begin = self._init if donate else jax.jit(init, out_shardings=layout)
            self.state = begin(*place_weights(weights, self.mesh))

    @property
    def model(self) -> Any:
        """The model as it is now, sharded over the mesh.

        The next step reuses its arrays, so ask again after that, or keep a `whole_model()`.

        Example::

            logits = trainer.model.logits(batch.rows)
        """
        return nnx.merge(self._graphdef, self.state.params, self.state.frozen)

    def whole_model(self) -> Any:
        """Gathers the weights, to score, save or keep. All processes must call it together.

        Returns:
          A copy of the model on this process's first device, which later steps leave alone.

        Example::

            fe.Model(trainer.whole_model(), tokenizer).save("model")
        """
        copy = partial(jax.device_put, may_alias=False) if self.mesh.size == 1 else hosts.gathered
        return nnx.merge(self._graphdef, *copy(self.state[:2]))

    def restart(self) -> None:
        """Keeps the weights, and goes back to step 0 with a fresh optimiser state.

        Example::

            trainer.step(batch, rate=0)  # Compiles the step, and moves no weight.
            trainer.restart()
        """
        self.state = self._init(self.state.params, self.state.frozen)

    def release(self) -> TrainState:
        """Frees the state's memory. The trainer cannot step until `state` is set again.

        Returns:
          The state's shapes and shardings, to restore a checkpoint into.

        Example::

            model = trainer.whole_model()
            trainer.release()
        """
        for array in jax.tree.leaves(self.state):
            if isinstance(array, jax.Array):
                array.delete()
        self.state = self._shapes
        return self._shapes

    def step(self, batch: PyTree, rate: float = 1.0, *, monitor: bool = False) -> StepMetrics:
        """Starts one update, without waiting for it. One that is not finite is skipped.

        Args:
          batch: A tree of arrays whose first axis is the batch's. With several processes, each
            passes its own share.
          rate: A factor on the update, and so on the learning rate. A schedule applied this way
            is not compiled in, so runs of any length share one program.
          monitor: Whether to compute the statistics of `fe.monitors` and of `probe`.

        Returns:
          The `loss_sum`, the count that it is summed over (`targets`), the `gradient_norm` and the
          `monitors`, which are all zero unless asked for. Reading one waits for the device.

        Raises:
          InputError: If the batch does not split evenly over the devices and micro-batches.

        Example::

            schedule = fe.optim.warmup_stable_decay(1.0, steps=1000)
            for step in range(1000):
                metrics = trainer.step(next(batches), schedule(step))
            print(metrics.loss_sum / metrics.targets)
        """
        placed = place_batch(batch, self.mesh, self.micro_batches)
        # Read inside the step, this sample would cost every step a copy of each embedding table.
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
        """Traces the step without running it.

        Args:
          batch: As for `step`. Only its shapes and dtypes matter.

        Returns:
          The traced step, to lower, compile or read.

        Example::

            print(trainer.trace(batch).lower().compile().as_text())
        """
        layout = NamedSharding(self.mesh, spec(None, "batch"))

        def placed(x: Any) -> jax.ShapeDtypeStruct:
            size = len(x) * jax.process_count() // self.micro_batches
            shape = (self.micro_batches, size, *x.shape[1:])
            return jax.ShapeDtypeStruct(shape, jnp.result_type(x), sharding=layout)

        return self._step.trace(self.state, jax.tree.map(placed, batch), self._key, np.float32(1))

    def memory(self, batch: PyTree) -> dict[str, int]:
        """Measures the memory that a step needs, by compiling it.

        Args:
          batch: As for `step`. Only its shapes and dtypes matter.

        Returns:
          The bytes on each device of `weights`, `optimizer` and `gradients_and_activations`.

        Example::

            shapes = nnx.eval_shape(lambda: fe.Encoder(config, rngs=nnx.Rngs(0)))
            trainer = fe.Trainer(shapes, optax.adamw(1e-3), fe.task_loss)
            gigabytes = sum(trainer.memory(batch).values()) / 1e9
        """

        def size(tree: PyTree) -> int:
            shards = [(x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree)]
            return sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype in shards)

        analysis: Any = self.trace(batch).lower().compile().memory_analysis()
        return {
            "weights": size(self.state[:2]),
            "optimizer": size(self.state.optimizer),
            "gradients_and_activations": analysis.temp_size_in_bytes,
        }
