"""Random numbers without state: each is a hash of where it is used."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def random_bits(*coordinates: ArrayLike) -> np.ndarray:
    """Hashes integer coordinates, which broadcast together, to 64 bits with SplitMix64."""
    bits = np.zeros(1, np.uint64)
    for coordinate in coordinates:
        bits = (bits ^ np.asarray(coordinate).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> 31
    return bits


def uniform(*coordinates: ArrayLike) -> np.ndarray:
    """Like `random_bits`, but in `[0, 1)`."""
    return (random_bits(*coordinates) >> 11) * 2.0**-53


def permute(indices: np.ndarray, size: int, *key: ArrayLike) -> np.ndarray:
    """Returns where `indices` go in a shuffle of `range(size)` that is never held in memory.

    A Feistel network permutes a power of four; a value that lands past `size` goes through again.

    >>> sorted(permute(np.arange(5), 5, 7).tolist())
    [0, 1, 2, 3, 4]
    """
    half = max(((size - 1).bit_length() + 1) // 2, 1)
    low: Any = np.uint64((1 << half) - 1)
    values: np.ndarray = indices.astype(np.uint64)
    moving = np.ones(indices.shape, bool)
    keys = random_bits(*key)
    while moving.any():
        left = values >> half
        right = values & low
        for i in range(4):
            left, right = right, left ^ (random_bits(keys + np.uint64(i) + (right << 2)) & low)
        values = np.where(moving, left << half | right, values)
        moving = values >= size
    return values.astype(np.int64)


def shuffled_indices(size: int, step: int, batch_size: int, seed: int) -> tuple[np.ndarray, ...]:
    """Returns the serial number in the run, the epoch and the index of each example of a batch."""
    serials = step * batch_size + np.arange(batch_size)
    epochs, offsets = np.divmod(serials, size)
    return serials, epochs, permute(offsets, size, seed, 0, epochs)
