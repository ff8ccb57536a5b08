"""A run that is ready to train: its plan, its task and the model to start from."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Generic, TypeVar

import optax
from jax.sharding import Mesh

from flax_embed._base.compute import Compute
from flax_embed._base.hardware import Hardware
from flax_embed.data.batch import Batch
from flax_embed.encoder import surgery
from flax_embed.encoder.encoder import Encoder, abstract_encoder
from flax_embed.encoder.probe import probe
from flax_embed.inference.model import Model
from flax_embed.runner.optimizer import make_optimizer, new_tokens_first
from flax_embed.runner.plan import Plan
from flax_embed.runner.tasks.protocol import Task
from flax_embed.training import hosts
from flax_embed.training.mesh import make_mesh
from flax_embed.training.trainer import Trainer

SomeTask = TypeVar("SomeTask", bound=Task)


@dataclasses.dataclass(frozen=True)
class Setup(Generic[SomeTask]):
    """The parts of a run, for the commands' loop or for one of your own. `prepare` returns it.

    Attributes:
      plan: Every setting, in `model`, `optimization`, `batching`, `budget`, `schedule` and
        `placement`.
      task: Its `loss` is the objective, and `evaluate(encoder)` scores held-out data.
      hardware: The devices that the plan is for.
      build: From a mesh to the model at step 0.
    """

    plan: Plan
    task: SomeTask
    hardware: Hardware
    build: Callable[[Mesh], Model]

    @cached_property
    def mesh(self) -> Mesh:
        """The mesh of the plan's placement."""
        return make_mesh(self.plan.placement.mesh, devices=self.hardware.devices)

    def model(self) -> Model:
        """Returns the model at step 0. A pretrained one is loaded once, so ask for it once."""
        return self.build(self.mesh)

    def batch(self, step: int) -> Batch:
        """Returns this process's share of the batch for a step."""
        batch_size = self.plan.batching.batch_size
        return self.task.batch(step, batch_size, hosts.share(batch_size))

    def trainer(self, encoder: Encoder | None = None) -> Trainer:
        """Returns a trainer at the peak learning rate, which takes over the encoder's arrays.

        Without an encoder it holds only shapes, and can be traced or asked for its `memory`.
        """
        plan, placement = self.plan, self.plan.placement
        encoder = abstract_encoder(plan.model) if encoder is None else encoder
        platform = self.hardware.platform
        compute = Compute(placement.precision, platform, placement.attention, placement.remat)  # type: ignore[arg-type]
        return Trainer(
            encoder.with_compute(compute),
            self._optimizer(encoder, compute),
            self.task.loss,
            micro_batches=placement.micro_batches,
            seed=plan.seed,
            mesh=self.mesh,
            probe=probe,
            platform=platform,
            donate=True,
        )

    def _optimizer(self, encoder: Encoder, compute: Compute) -> optax.GradientTransformation:
        plan = self.plan
        if not plan.first_new_token:
            return make_optimizer(plan.optimization, compute)
        first_new = dict.fromkeys(surgery.vocabulary_weights(encoder), plan.first_new_token)
        return new_tokens_first(plan.optimization, compute, first_new, plan.schedule.new_rows_steps)
