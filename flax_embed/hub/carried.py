"""What a folder holds that we do not compute with, carried from loading to saving."""

import dataclasses
from typing import Self

from flax_embed._base.outputs import HeadName
from flax_embed.encoder.config import EncoderConfig, Family
from flax_embed.hub.weights import Tensors
from flax_embed.text.folder_settings import Settings


@dataclasses.dataclass(frozen=True)
class Carried:
    """The rest of a loaded model's config.json and weights.

    Attributes:
      family: That of the model that they came with.
      settings: Keys that no layer reads, such as `initializer_range` or a team's own.
      head: The task and labels of the head that `uses` and `tensors` came with.
      uses: Keys that tell other libraries what the weights are for, such as `problem_type`.
      tensors: Heads that we do not run, such as one for question answering.
    """

    family: Family | None = None
    settings: Settings = dataclasses.field(default_factory=dict)
    head: tuple[HeadName, tuple[str, ...]] | None = None
    uses: Settings = dataclasses.field(default_factory=dict)
    tensors: Tensors = dataclasses.field(default_factory=dict)

    def without_uses(self) -> Self:
        """Returns what still holds once the weights have been trained further."""
        return type(self)(self.family, self.settings)

    def fitting(self, config: EncoderConfig) -> Self:
        """Returns what holds for an encoder, which may not be the one that was loaded."""
        if config.family != self.family:
            return type(self)()
        return self if (config.task, config.labels) == self.head else self.without_uses()
