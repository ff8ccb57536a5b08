"""All that the runner knows of a task."""

from typing import Protocol

import numpy as np
from flax import nnx
from jaxtyping import Array

from flax_embed.data.batch import Batch
from flax_embed.encoder.encoder import Encoder
from flax_embed.runner.recipe import DataSize
from flax_embed.training.metrics import Record


class Task(Protocol):
    """Training data, and what an encoder is to learn from it.

    Attributes:
      size: Of the training data, which the default batch size and budget follow.
      metric: The key of `evaluate` that picks the step to keep, or None to keep the last.
      token_counts: How often each token occurs in the training data, for the report.
    """

    size: DataSize
    metric: str | None
    token_counts: np.ndarray | None

    def batch(self, step: int, batch_size: int, share: slice) -> Batch:
        """Returns a `share` of the sequences of a step's batch. It is a pure function."""

    def loss(self, encoder: Encoder, batch: Batch, rngs: nnx.Rngs) -> tuple[Array, Array]:
        """Returns the sum of the losses, and their number."""

    def evaluate(self, encoder: Encoder) -> Record:
        """Returns the held-out figures of the encoder in training."""

    def export(self, encoder: Encoder) -> Encoder:
        """Returns the encoder to publish, given the one in training."""
