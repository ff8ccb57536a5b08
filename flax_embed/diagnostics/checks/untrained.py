"""Finds the rows that training never shaped, from their values alone.

Such a row is its random start, plus whatever push every unseen token got alike from a tied head
and weight decay. So it is either noise, or noise round a centre that it shares with its kind.
"""

import numpy as np

_SAMPLE, _SEEDS, _CORE = 8192, 2048, 24
_CLUSTERS_TRIED = 24
_MOST_STRUCTURE = 1.6  # Noise scores 1; in a well-trained table, numbers or names score 2 or more.
# After a short run, a family such as surnames is also noise round a centre, but loose or small.
_TIGHT, _TIGHT_FOR_A_CROWD, _CROWD = 0.9, 0.7, 64
_NEAR_CORE = 0.8


def units(rows: np.ndarray, centre: np.ndarray | float = 0.0) -> np.ndarray:
    """Returns each row's direction from `centre`, or zero where it has none or is not finite."""
    offsets = rows - centre  # The only copy: a table may be a gigabyte.
    lengths = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
    usable = np.isfinite(lengths) & (lengths > 0)
    offsets[~usable] = 0
    offsets /= np.where(usable, lengths, 1)[:, None]
    return offsets


def centred_units(table: np.ndarray) -> np.ndarray:
    """Returns each row's direction from the table's centre, which a few wild rows do not move."""
    sample = table[:: max(len(table) // _SAMPLE, 1)]
    return units(table, np.median(np.nan_to_num(sample), axis=0))


def untrained_rows(table: np.ndarray) -> np.ndarray:
    """Returns the numbers of the rows that look untrained, in order."""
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
        cosines, tightness = directions @ centre, float(np.median(core @ centre))
        members = cosines > _NEAR_CORE * tightness
        least = _TIGHT_FOR_A_CROWD if members.sum() >= _CROWD else _TIGHT
        if tightness > least and _structure(core) < _MOST_STRUCTURE:
            found |= members
        density[density.argmax()] = -1
        density[cosines[seeds] > _NEAR_CORE**2 * tightness] = -1
    return found


def _structure(rows: np.ndarray) -> float:
    """The spread of the cosines between rows' offsets from their mean, over that of noise."""
    offsets = units(rows, rows.mean(0))
    cosines = (offsets @ offsets.T)[np.triu_indices(len(rows), 1)]
    return float(cosines.std() * np.sqrt(rows.shape[1]))


def _random(table: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Marks rows that, like a random vector, follow neither the table nor any other row."""
    directions, width = units(table), table.shape[1]
    axes = np.linalg.eigh(directions[sample].T @ directions[sample])[1][:, -(width // 8) :]
    shares = np.square(directions @ axes).sum(1)
    chance = axes.shape[1] / width
    noise = chance + 3 * np.sqrt(2 * chance * (1 - chance) / width)  # Of a beta distribution.
    found = (shares > 0) & (shares < noise) & (np.median(shares) > noise)
    if found.any():
        # The largest of so many cosines between random vectors is about √(2 ln rows / width).
        by_chance = 1.1 * np.sqrt(2 * np.log(len(table)) / width)
        usual = np.median(_nearest(directions, sample[:256]))
        found[found] = _nearest(directions, np.flatnonzero(found)) < min(by_chance, 0.62 * usual)
    return found


def _nearest(directions: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns the cosine between each of `rows` and the row most like it."""
    best = []
    for part in np.array_split(rows, len(rows) // 128 + 1):
        cosines = directions[part] @ directions.T
        cosines[np.arange(len(part)), part] = 0
        best.append(cosines.max(1))
    return np.concatenate(best)
