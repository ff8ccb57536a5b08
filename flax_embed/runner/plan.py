"""The plan: everything about a run that is decided before its first step."""

import dataclasses
from collections.abc import Iterable
from typing import Self

from flax_embed._base.hardware import Hardware
from flax_embed.encoder import surgery
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.encoder import abstract_encoder
from flax_embed.runner import recipe
from flax_embed.runner.settings import Overrides, Spec, Value
from flax_embed.training.loop import LoopConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What a run will do. `--dry-run` prints it, and a run executes it.

    Attributes:
      asked: The overrides that it was resolved from.
      model: The configuration of the encoder in training.
      parameters: How many that encoder has.
      preparation: The specs that shaped the model and the data.
      first_new_token: Where the tokens that `adapt` added begin; 0 in other commands.
    """

    asked: Overrides
    model: EncoderConfig
    parameters: int
    preparation: tuple[Spec, ...]
    first_new_token: int
    seed: int
    optimization: recipe.Optimization
    batching: recipe.Batching
    budget: recipe.Budget
    schedule: recipe.Schedule
    placement: recipe.Placement

    def lasting(self, steps: int) -> Self:
        """Returns the plan for so many steps, once timing has shown how many fill its minutes."""
        epochs = self.budget.epochs * steps / self.budget.steps
        has_new_tokens = 0 < self.first_new_token < self.model.vocab_size
        return dataclasses.replace(
            self,
            budget=recipe.Budget(steps=steps, minutes=0.0, epochs=epochs),
            schedule=recipe.schedule(self.asked, steps, has_new_tokens=has_new_tokens),
        )

    def loop(self, metric: str | None = None) -> LoopConfig:
        """Returns what the training loop needs. `metric` picks the step to keep."""
        return LoopConfig(
            steps=self.budget.steps,
            learning_rate=self.optimization.learning_rate,
            warmup_steps=self.schedule.warmup_steps,
            decay_steps=self.schedule.decay_steps,
            log_every=self.schedule.log_every,
            eval_every=self.schedule.eval_every,
            save_every=self.schedule.save_every,
            best=metric,
        )

    def settings(self) -> dict[str, Value]:
        """Returns the settings by name. Those that wait for a step to be timed are left out."""
        specs = (*self.preparation, self.optimization, self.batching, self.placement)
        if self.budget.minutes:
            return setting_values(self.asked, specs)
        return setting_values(self.asked, (*specs, self.schedule)) | {"steps": self.budget.steps}


def setting_values(asked: Overrides, specs: Iterable[Spec]) -> dict[str, Value]:
    """Returns the settings that have a value: in one of `specs`, as asked, or as a constant."""
    values = dict(asked.values)
    for spec in specs:
        values |= spec.values()
    found = {
        name: values.get(name, None if declaration.scratch else declaration.default)
        for name, declaration in recipe.declared(asked.command).items()
    }
    return {name: value for name, value in found.items() if value is not None and value != ""}


def resolve(
    asked: Overrides,
    hardware: Hardware,
    model: EncoderConfig,
    data: recipe.DataSize,
    preparation: tuple[Spec, ...] = (),
    first_new_token: int = 0,
) -> Plan:
    """Returns the plan for these overrides, hardware, model and data. It is a pure function."""
    encoder = abstract_encoder(model)
    parameters = sum(weight.size for weight in surgery.weights(encoder).values())
    by_token = sum(weight.size for weight in surgery.vocabulary_weights(encoder).values())
    sequence = recipe.sequence_length(asked, hardware, model)
    length = sequence.max_length
    batching = recipe.batching(asked, hardware, data, length)
    budget = recipe.budget(asked, hardware, data, model, length, batching.batch_size)
    has_new_tokens = 0 < first_new_token < model.vocab_size
    return Plan(
        asked=asked,
        model=model,
        parameters=parameters,
        preparation=(sequence, *preparation),
        first_new_token=first_new_token,
        seed=asked.apply(recipe.Inputs()).seed,
        optimization=recipe.optimization(asked, hardware, model, data),
        batching=batching,
        budget=budget,
        schedule=recipe.schedule(asked, budget.steps, has_new_tokens=has_new_tokens),
        placement=recipe.placement(asked, hardware, parameters, by_token),
    )
