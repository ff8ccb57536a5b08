"""The step compiled for a mesh, and a thin object that holds its state."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import PyTree

from flax_embed import monitors
from flax_embed._base.errors import InputError
from flax_embed._base.hardware import compiler_options
from flax_embed.training import hosts
from flax_embed.training.placement import MeshLayout
from flax_embed.training.step import Objective, Probe, StepFunctions, StepMetrics, TrainState


class Trainer:
    """Trains an NNX model on an objective, over every device of a mesh.

    The trainer works on a copy of the weights; read the trained model back from `model`. A model
    that holds only shapes allocates nothing, and can be asked for its `memory`.

    Args:
      model: Any NNX module. Its random streams and batch statistics go on from step to step.
      optimizer: Any Optax transformation.
      objective: Maps the model, a batch and dropout's `nnx.Rngs` to a loss sum and the count that
        it is summed over. Their ratio is minimised. For an `Encoder`, `fe.task_loss`.
      wrt: An NNX filter for the variables to train, such as `nnx.LoRAParam`.
      has_aux: The objective returns a third value: a dictionary of means over its count, such as
        an accuracy. Those of micro-batches are weighted by their counts.
      micro_batches: Splits each batch into this many parts and accumulates their gradients, to
        save memory. The update is that of the whole batch.
      seed: The seed of the objective's `rngs`.
      mesh: From `make_mesh`. By default every device holds all of the state. A model that is
        partitioned, as by `nnx.with_partitioning`, stays so on its own mesh. The batch is then
        split over the axes that no weight names, and any called "data", "batch" or "fsdp".
      probe: Maps the model and a micro-batch to a dictionary of scalars, which join the monitors.
      platform: Whose form of the step to take, as in `Compute`; by default the mesh's.
      donate: Takes over the model's arrays, which spares the copy and leaves the model unusable.

    Attributes:
      state: The `params`, the other variables (`frozen`), the `optimizer`'s state and the `step`.
      shapes: The state's shapes and shardings.
      mesh: The mesh, with automatic axes.

    Example:
      >>> class Mean(nnx.Module):
      ...     def __init__(self):
      ...         self.guess = nnx.Param(jnp.zeros(()))
      >>> def squared_error(model, batch, rngs):
      ...     return jnp.sum((model.guess[...] - batch) ** 2), jnp.float32(len(batch))
      >>> mesh = Mesh(jax.devices()[:1], ("data",))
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
        wrt: nnx.filterlib.Filter = nnx.Param,
        has_aux: bool = False,
        micro_batches: int = 1,
        seed: int = 0,
        mesh: Mesh | None = None,
        probe: Probe | None = None,
        platform: str | None = None,
        donate: bool = False,
    ) -> None:
        trained = nnx.All(wrt, nnx.Not((nnx.RngState, nnx.BatchStat)))
        self._graphdef, *weights = nnx.split(model, trained, ...)
        if not weights[0]:
            raise InputError(f"`wrt={wrt!r}` picks none of the model's variables.")
        self._layout = MeshLayout.of(nnx.merge_state(*weights), mesh)
        self.mesh = self._layout.mesh
        self.micro_batches = micro_batches
        device = self.mesh.devices.flat[0]
        functions = StepFunctions(
            self._graphdef,
            objective,
            optimizer,
            probe,
            platform or device.platform,
            has_aux,
            self._layout,
        )
        abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(weights))
        init = jax.jit(functions.init)  # So that it is traced only once.
        with self._on_mesh():
            weights = weights if abstract else self._layout.place_weights(weights)
            shapes = init.eval_shape(*weights)
        layout, replicated = self._layout.shardings(shapes), self._layout.replicated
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
        self.shapes: TrainState = jax.tree.map(lambda x, to: x.update(sharding=to), shapes, layout)
        self.state = self.shapes
        if not abstract:
            begin = self._init if donate else jax.jit(init, out_shardings=layout)
            with self._on_mesh():
                self.state = begin(*weights)

    def _on_mesh(self) -> AbstractContextManager[Any]:
        """Takes the place of a mesh that the caller has set, whose axes may be of another type."""
        return nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(self.mesh)

    @property
    def model(self) -> Any:
        """The model as it is now, sharded over the mesh.

        The next step reuses its arrays, so ask again after that, or keep a `whole_model()`.

        Example::

            logits = trainer.model.logits(batch.rows)
        """
        return nnx.merge(self._graphdef, *self._layout.on_callers_mesh(self.state[:2]))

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
        with self._on_mesh():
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
        self.state = self.shapes
        return self.shapes

    def step(self, batch: PyTree, rate: float = 1.0, *, monitor: bool = False) -> StepMetrics:
        """Starts one update, without waiting for it. One that is not finite is skipped.

        Args:
          batch: A tree of arrays whose first axis is the batch's. With several processes, each
            passes its own share.
          rate: A factor on the update, and so on the learning rate. A schedule applied this way
            is not compiled in, so runs of any length share one program.
          monitor: Whether to compute the statistics of `fe.monitors` and of `probe`.

        Returns:
          The `loss_sum`, the count that it is summed over (`targets`), the `gradient_norm`, any
          `aux`, and the `monitors`, which are zero unless asked for.
          Reading one waits for the device.

        Raises:
          InputError: If the batch does not split evenly over the devices and micro-batches.

        Example::

            schedule = fe.optim.warmup_stable_decay(1.0, steps=1000)
            for step in range(1000):
                metrics = trainer.step(next(batches), schedule(step))
            print(metrics.loss_sum / metrics.targets)
        """
        with self._on_mesh():
            return self._update(self._layout.place_batch(batch, self.micro_batches), rate, monitor)

    def _update(self, placed: PyTree, rate: float, monitor: bool) -> StepMetrics:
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
        layout = self._layout.micro_batches

        def placed(x: Any) -> jax.ShapeDtypeStruct:
            size = len(x) * jax.process_count() // self.micro_batches
            shape = (self.micro_batches, size, *x.shape[1:])
            return jax.ShapeDtypeStruct(shape, jnp.result_type(x), sharding=layout)

        with self._on_mesh():
            return self._step.trace(
                self.state, jax.tree.map(placed, batch), self._key, np.float32(1)
            )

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
