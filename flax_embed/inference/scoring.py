"""Masked-LM loss and accuracy on held-out text."""

import dataclasses
import itertools
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from flax_embed._base.errors import InputError
from flax_embed._base.streams import chunked, prefetched
from flax_embed.data.batch import Batch
from flax_embed.data.examples import Example
from flax_embed.data.masking import unigram_log_probabilities
from flax_embed.encoder.encoder import Encoder
from flax_embed.inference import engine

_BANDS = {"1-100": slice(0, 100), "101-1000": slice(100, 1000), "1001+": slice(1000, None)}


@dataclasses.dataclass(frozen=True)
class TokenScores:
    """For each id: how often it was masked, its summed loss, and how often it was guessed."""

    targets: np.ndarray
    losses: np.ndarray
    hits: np.ndarray

    def summary(self, ids: np.ndarray | slice = slice(None)) -> dict[str, float]:
        """Averages the scores.

        Args:
          ids: The tokens whose masked positions count; by default all.

        Returns:
          `targets`, the number of masked positions; the mean `loss`; and the `accuracy`.

        Example:
          >>> TokenScores(np.array([3, 1]), np.array([2.0, 4.0]), np.array([3, 0])).summary()
          {'targets': 4, 'loss': 1.5, 'accuracy': 0.75}
        """
        count = int(self.targets[ids].sum())
        loss, accuracy = (float(sums[ids].sum() / count) for sums in (self.losses, self.hits))
        return {"targets": count, "loss": loss, "accuracy": accuracy}

    def bands(self, counts: np.ndarray) -> dict[str, dict[str, float]]:
        """Averages the scores by how frequent the masked token is.

        Args:
          counts: How often each token occurs.

        Returns:
          The `summary` of the frequency ranks "1-100", "101-1000" and "1001+", if any is masked.

        Example:
          >>> TokenScores(np.array([2]), np.array([3.0]), np.array([1])).bands(np.array([9]))
          {'1-100': {'targets': 2, 'loss': 1.5, 'accuracy': 0.5}}
        """
        ranked = np.argsort(-counts, kind="stable")
        bands = {name: ranked[ranks] for name, ranks in _BANDS.items()}
        return {name: self.summary(ids) for name, ids in bands.items() if self.targets[ids].any()}

    def unigram_loss(self, counts: np.ndarray) -> float:
        """Returns the loss on the same masked positions of guessing by `counts` alone."""
        weights = self.targets[: len(counts)]
        return float(-np.average(unigram_log_probabilities(counts), weights=weights))


def loss_and_hit(encoder: Encoder, batch: Batch) -> Array:
    """Reads each target's loss, and 1 where its label has the top score, or its share of a tie."""
    logits = engine.logits(encoder, batch)
    picked = jnp.take_along_axis(logits, batch.labels[..., None], axis=-1)[..., 0]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    top = logits.max(-1)
    tied = (logits == top[..., None]).sum(-1, dtype=loss.dtype)
    return jnp.stack([loss, jnp.where(picked == top, 1 / tied, 0)], axis=-1)


def score_tokens(encoder: Encoder, examples: Iterable[Example]) -> TokenScores:
    """Scores a masked LM on held-out text, on all of this process's devices.

    Args:
      encoder: An encoder with a masked-LM head.
      examples: From `evaluation_examples`.

    Returns:
      Sums for each token, with `summary()` and `bands(counts)`.

    Raises:
      InputError: If the examples have no masked position.

    Example::

      score_tokens(encoder, evaluation_examples(held_out, tokenizer, 128)).summary()["loss"]
    """
    sums = np.zeros((encoder.config.vocab_size, 3))
    chunks = chunked(examples, lambda example: len(example.ids), 2 * engine.chunk_tokens())
    ready = prefetched(lambda _: next(chunks, []), itertools.count(), ahead=1)
    for chunk in itertools.takewhile(bool, ready):
        outputs = np.concatenate(engine.run(encoder, loss_and_hit, chunk, share=0.25))
        labels = np.concatenate([example.labels for example in chunk])
        np.add.at(sums, labels, np.c_[np.ones(len(labels)), outputs])
    if not sums[:, 0].any():
        raise InputError("The held-out text has no token that the tokenizer knows.")
    return TokenScores(*sums.T)
