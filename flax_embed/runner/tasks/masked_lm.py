"""Masked language modelling on a corpus."""

import itertools
import math
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Array

from flax_embed._base.errors import InputError
from flax_embed._base.streams import chunked
from flax_embed.data.batch import Batch
from flax_embed.data.masking import evaluation_examples, training_batch
from flax_embed.data.packing import PackedText
from flax_embed.data.tokenized import TokenizedText
from flax_embed.encoder.encoder import Encoder
from flax_embed.encoder.losses import task_loss
from flax_embed.inference.scoring import score_tokens
from flax_embed.runner.recipe import DataSize, Masking
from flax_embed.training.metrics import Record

_SAMPLE_TOKENS = 32_768  # Of held-out text, scored while the run is under way.


class MaskedLM:
    """Predicts the masked tokens of packed sequences. It is a `Task`."""

    metric: str | None = None

    def __init__(
        self, packed: PackedText, held_out: TokenizedText, masking: Masking, seed: int
    ) -> None:
        self.packed = packed
        self.held_out = held_out
        self.masking = masking
        self.seed = seed
        self.size = DataSize(len(packed), tokens=packed.text.num_tokens)
        self.token_counts: np.ndarray | None = packed.text.counts

        examples = evaluation_examples(held_out, packed.tokenizer, packed.length)
        stride = math.ceil(held_out.num_tokens / _SAMPLE_TOKENS)
        spaced = itertools.islice(examples, 0, None, stride)
        self._sample = next(chunked(spaced, lambda example: len(example.ids), _SAMPLE_TOKENS), [])
        if not self._sample:
            raise InputError("The held-out text has no token that the tokenizer knows.")

    def batch(self, step: int, batch_size: int, share: slice) -> Batch:
        rate = self.masking.mask_rate
        return training_batch(
            self.packed, step, share, batch_size=batch_size, rate=rate, seed=self.seed
        )

    def loss(self, encoder: Encoder, batch: Batch, rngs: nnx.Rngs) -> tuple[Array, Array]:
        return task_loss(encoder, batch, rngs, negatives=self.masking.negatives)

    def evaluate(self, encoder: Encoder) -> Record:
        scores = score_tokens(encoder, self._sample)
        return {
            "valid_sample_loss": scores.summary()["loss"],
            "valid_sample_targets": scores.summary()["targets"],
            "valid_sample_unigram_loss": scores.unigram_loss(self.packed.text.counts),
        }

    def export(self, encoder: Encoder) -> Encoder:
        return encoder

    def final_scores(self, encoder: Encoder) -> dict[str, Any]:
        """Scores all of the held-out text, at the encoder's full length, as `fe.evaluate` does."""
        length = encoder.config.max_length
        examples = evaluation_examples(self.held_out, self.packed.tokenizer, length)
        scores = score_tokens(encoder, examples)
        return {
            "valid_loss": scores.summary()["loss"],
            "valid_accuracy": scores.summary()["accuracy"],
            "unigram_loss": scores.unigram_loss(self.packed.text.counts),
        }
