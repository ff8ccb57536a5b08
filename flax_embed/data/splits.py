"""Which labelled examples to hold out."""

import math

import numpy as np

from flax_embed.data.randomness import random_bits

_MOST_HELD_OUT = 5000


def _count(examples: int) -> int:
    return min(math.ceil(examples / 10), _MOST_HELD_OUT)


def random_tenth(examples: int) -> np.ndarray:
    """Returns the indices of a tenth of the examples, the same ones every time."""
    return np.sort(np.argsort(random_bits(np.arange(examples)))[: _count(examples)])


def stratified_tenth(labels: np.ndarray, *, classes: bool) -> np.ndarray:
    """As `random_tenth`, but evenly over the sorted labels. No class loses its only example.

    >>> labels = np.repeat([0, 1, 2], [1, 29, 10])
    >>> labels[stratified_tenth(labels, classes=True)].tolist()
    [1, 1, 1, 2]
    """
    order = np.lexsort([random_bits(np.arange(len(labels))), labels])
    if classes:
        _, inverse, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        order = order[sizes[inverse[order]] > 1] if sizes.max() > 1 else order
    count = min(_count(len(labels)), len(order) // 2)
    return np.sort(order[(2 * np.arange(count) + 1) * len(order) // (2 * count)])
