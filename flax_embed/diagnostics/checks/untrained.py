"""Finds the embeddings that training never shaped, from their values alone.

Such an embedding is its random initialisation, plus the update that every unseen token got alike
from a tied head and weight decay. So it is noise, perhaps round a centre that others share.
"""

import numpy as np

from flax_embed.ops.functions import unit_length_numpy

_SAMPLE = 8192
_SEEDS = 2048
_CORE = 24
_CLUSTERS_TRIED = 24
_MOST_STRUCTURE = 1.6  # Noise scores 1; in a well-trained table, numbers or names score 2 or more.
# After a short run, a family such as surnames is also noise round a centre, but loose or small.
_TIGHT = 0.9
_TIGHT_IF_LARGE = 0.7
_LARGE = 64
_NEAR_CORE = 0.8


def units(vectors: np.ndarray, centre: np.ndarray | float = 0.0) -> np.ndarray:
    """Returns each vector's direction from `centre`, or zero where it has none or is not finite."""
    offsets = vectors - centre  # The only copy: a table may be a gigabyte.
    offsets[~np.isfinite(offsets.sum(1))] = 0
    return unit_length_numpy(offsets, out=offsets)


def centred_units(table: np.ndarray) -> np.ndarray:
    """Returns each embedding's direction from the median, which a few outliers do not move."""
    sample = table[:: max(len(table) // _SAMPLE, 1)]
    return units(table, np.median(np.nan_to_num(sample), axis=0))


def untrained_ids(table: np.ndarray) -> np.ndarray:
    """Returns the ids whose embeddings look untrained, in order."""
    if len(table) < 8 * _CORE or table.shape[1] < _CORE:
        return np.zeros(0, int)
    sample = np.random.default_rng(0).permutation(len(table))[:_SAMPLE]
    return np.flatnonzero(_clustered(centred_units(table), sample) | _random(table, sample))


def _clustered(directions: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Marks the members of each tight cluster within which there is only noise."""
    seeds = sample[:_SEEDS]
    density = np.partition(directions[seeds] @ directions[sample].T, -3, axis=1)[:, -3]
    found = np.zeros(len(directions), bool)
    for _ in range(_CLUSTERS_TRIED):
        centre = directions[seeds[density.argmax()]]
        for _ in range(3):
            core = directions[np.argpartition(directions @ centre, -_CORE)[-_CORE:]]
            centre = units(core.mean(0, keepdims=True))[0]
        cosines = directions @ centre
        tightness = float(np.median(core @ centre))
        members = cosines > _NEAR_CORE * tightness
        least = _TIGHT_IF_LARGE if members.sum() >= _LARGE else _TIGHT
        if tightness > least and _structure(core) < _MOST_STRUCTURE:
            found |= members
        density[density.argmax()] = -1
        density[cosines[seeds] > _NEAR_CORE**2 * tightness] = -1
    return found


def _structure(vectors: np.ndarray) -> float:
    """The standard deviation of the cosines between the centred vectors, over that of noise."""
    offsets = units(vectors, vectors.mean(0))
    cosines = (offsets @ offsets.T)[np.triu_indices(len(vectors), 1)]
    return float(cosines.std() * np.sqrt(vectors.shape[1]))


def _random(table: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Marks embeddings that, like noise, follow neither the main axes nor any other embedding."""
    directions = units(table)
    width = table.shape[1]
    axes = np.linalg.eigh(directions[sample].T @ directions[sample])[1][:, -(width // 8) :]
    shares = np.square(directions @ axes).sum(1)
    chance = axes.shape[1] / width
    noise = chance + 3 * np.sqrt(2 * chance * (1 - chance) / width)  # Of a beta distribution.
    found = (shares > 0) & (shares < noise) & (np.median(shares) > noise)
    if found.any():
        # The largest of so many cosines between random vectors is about √(2 ln count / width).
        by_chance = 1.1 * np.sqrt(2 * np.log(len(table)) / width)
        usual = np.median(_nearest(directions, sample[:256]))
        found[found] = _nearest(directions, np.flatnonzero(found)) < min(by_chance, 0.62 * usual)
    return found


def _nearest(directions: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Returns the cosine between each of `ids` and the embedding most like it."""
    best = []
    for part in np.array_split(ids, len(ids) // 128 + 1):
        cosines = directions[part] @ directions.T
        cosines[np.arange(len(part)), part] = 0
        best.append(cosines.max(1))
    return np.concatenate(best)
