"""What to hold out: items in a fixed pseudo-random order, until they fill a budget.

The order depends on no seed, so held-out losses compare across runs.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from flax_embed._base.errors import InputError
from flax_embed.data.randomness import random_bits
from flax_embed.text.corpus import Corpus, passage_length

_MAX_EXAMPLES = 5000
_MAX_TOKENS = 100_000
_MAX_CHARACTERS = 400_000
_MANY_DOCUMENTS = 100


def _fill(sizes: np.ndarray, budget: float) -> np.ndarray:
    """Returns the indices, in order, of the items to hold out. None is larger than the budget."""
    order = np.argsort(random_bits(np.arange(len(sizes))))
    order = order[sizes[order] <= budget]
    return np.sort(order[np.cumsum(sizes[order]) <= budget])


def held_out_tokens(starts: np.ndarray, ends: np.ndarray, share: float) -> np.ndarray:
    """Returns the start and the end of each held-out span of these documents, in one flat array.

    A span is a whole document, unless the documents are few or long.
    """
    lengths = ends - starts
    tokens = int(lengths.sum())
    if tokens < 2:
        raise InputError("The corpus has one token: too little to train on and to hold out.")
    budget = max(min(round(share * tokens), _MAX_TOKENS), 1)
    if len(starts) < _MANY_DOCUMENTS or lengths[lengths <= budget // 4].sum() < tokens / 2:
        span = max(budget // 16, min(budget, 128))
        cuts = [np.arange(start, end, span) for start, end in zip(starts, ends, strict=True)]
        starts = np.concatenate(cuts)
        ends = np.minimum(starts + span, np.repeat(ends, list(map(len, cuts))))
    chosen = _fill(ends - starts, budget)
    return np.c_[starts[chosen], ends[chosen]].ravel()


def held_out_characters(corpus: Corpus) -> list[int]:
    """Returns the bounds for `Corpus.split_at`: a twentieth, of at most 400,000 characters.

    Passages are not divided, so where they are long the budget is that of a typical one.
    """
    characters = sum(passage_length(text) for text, _ in corpus.passages())
    budget = min(characters // 20, _MAX_CHARACTERS)
    # A large corpus offers only evenly spaced candidates, so memory does not grow with it.
    stride = max(characters // (20 * _MAX_CHARACTERS), 1)
    spans = np.array(list(itertools.islice(_passage_spans(corpus, budget), 0, None, stride)))
    if len(spans) < 2:
        raise InputError(f"{corpus.name} is one passage: too little to hold any out. Pass `valid`.")
    sizes = spans[:, 1] - spans[:, 0]
    return spans[_fill(sizes, max(budget, np.median(sizes)))].ravel().tolist()


def _passage_spans(corpus: Corpus, budget: int) -> Iterator[tuple[int, int]]:
    """Groups passages into spans of characters: whole documents, unless those are long."""
    start = end = 0
    for text, opens in corpus.passages():
        length = passage_length(text)
        if start < end and end + length - start > budget // (200 if opens else 10):
            yield start, end
            start = end
        end += length
    yield start, end


def _tenth(examples: int) -> int:
    return min(math.ceil(examples / 10), _MAX_EXAMPLES)


def random_tenth(examples: int) -> np.ndarray:
    """Returns the indices, in order, of a tenth of the examples, and of at most 5,000."""
    return _fill(np.ones(examples, int), _tenth(examples))


def stratified_tenth(labels: np.ndarray, *, classes: bool) -> np.ndarray:
    """As `random_tenth`, but in proportion from each of the `classes`, or else from each quantile.

    No class loses its last example, unless every class has only one.

    >>> labels = np.repeat([0, 1, 2], [1, 29, 10])
    >>> labels[stratified_tenth(labels, classes=True)].tolist()
    [1, 1, 1, 2]
    """
    # This is `StratifiedShuffleSplit`'s draw, which that refuses for more classes than examples
    # to hold out. Importing scikit-learn takes a second.
    from sklearn.utils import resample

    count = _tenth(len(labels))
    if not classes:
        labels = np.argsort(np.argsort(labels, stable=True)) * count // len(labels)
    _, strata, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    eligible = np.flatnonzero(sizes[strata] > 1)
    if not len(eligible):
        return random_tenth(len(labels))
    count = min(count, len(eligible) // 2)
    return np.sort(
        resample(
            eligible, n_samples=count, replace=False, stratify=strata[eligible], random_state=0
        )
    )
