"""The simple models that a fine-tuned one has to beat: a constant, and a linear one on TF-IDF.

scikit-learn is imported on use, since it would add a second to `predict`.
"""

import dataclasses
import io
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from flax_embed._base.streams import chunked
from flax_embed.data.randomness import random_bits
from flax_embed.text.labelled import Text
from flax_embed.text.tokenizers.extending import HAN

Counts = list[Any]
"""Sparse matrices of counts, with a row for each example. Each is weighted and scaled by itself."""

_BUCKETS = 2**22
_WORD = re.compile(rf"[{HAN}]|[^\W{HAN}]{{1,40}}|[^\w\s]")
_LONGEST_TEXT = 100_000  # Characters that are read of one text.
_SHORT_TEXT = 400  # Mean characters. In longer texts, parts of words add only time.
_MOST_WEIGHTS = 2**22
_MOST_CHARACTERS = 2**24
_MOST_WORK = 2**29  # Characters times outputs, which the time to fit follows.


def _hashed(terms: Iterable[list[str]]) -> Any:
    from sklearn.feature_extraction import FeatureHasher

    hasher = FeatureHasher(_BUCKETS, input_type="string", alternate_sign=False, dtype=np.float32)
    return hasher.transform(terms)


def _words(text: str) -> list[str]:
    return _WORD.findall(text[:_LONGEST_TEXT].lower())


def _with_bigrams(words: list[str]) -> list[str]:
    return [*words, *map(" ".join, itertools.pairwise(words))]


def _character_ngrams(word: str) -> list[str]:
    word = f" {word} "
    return [word[i : i + n] for n in (2, 3, 4, 5) for i in range(len(word) - n + 1)]


def _subword_counts(texts: list[list[str]]) -> Any:
    """Hashes each distinct word's character n-grams only once."""
    from scipy import sparse

    ids: dict[str, int] = {"": 0}
    columns = [ids.setdefault(word, len(ids)) for words in texts for word in words]
    starts = np.cumsum([0, *map(len, texts)])
    words = sparse.csr_matrix(
        (np.ones(len(columns), np.float32), columns, starts), (len(texts), len(ids))
    )
    return words @ _hashed(map(_character_ngrams, ids))


def are_short(texts: Sequence[Text]) -> bool:
    """Whether `text_counts` should count the `subwords` of such texts."""
    return sum(len("".join(text)) for text in texts) < _SHORT_TEXT * len(texts)


def text_counts(texts: Sequence[Text], *, subwords: bool) -> Counts:
    """Counts words and bigrams, a Chinese character being a word. A pair's are shared or not."""
    if not all(isinstance(text, str) for text in texts):
        pairs = [[set(_with_bigrams(_words(part))) for part in text] for text in texts]
        return [_hashed(map(_compared, pairs))]
    words = [_words(str(text)) for text in texts]
    counts = [_hashed(map(_with_bigrams, words))]
    return [*counts, _subword_counts(words)] if subwords else counts


def _compared(pair: list[set[str]]) -> list[str]:
    first, second = pair
    tenths = round(20 * len(first & second) / max(len(first) + len(second), 1))
    overlap = [f"overlap {level} {level < tenths}" for level in range(10)]
    sides = {"both": first & second, "first": first - second, "second": second - first}
    return [f"{side} {term}" for side, terms in sides.items() for term in terms] + 50 * overlap


def word_counts(sentences: Sequence[Sequence[str]]) -> Counts:
    """Describes each word by itself, its shape and ends, and two neighbours on each side."""

    def described() -> Iterator[list[str]]:
        for words in sentences:
            padded = ["", "", *(word.lower() for word in words), "", ""]
            for index, word in enumerate(words):
                window = padded[index : index + 5]
                own = window[2]
                yield [
                    *(f"{offset} {neighbour}" for offset, neighbour in enumerate(window)),
                    f"< {window[1]} {own}",
                    f"> {own} {window[3]}",
                    f"^ {own[:3]}",
                    f"$ {own[-3:]}",
                    f"# {word.istitle()} {word.isupper()} {word.isalpha()}",
                ]

    return [_hashed(described())]


def affordable(sizes: Sequence[int], outputs: int) -> list[int]:
    """Returns the examples to fit on, given their characters: all, or a sample of a large set."""
    order = np.argsort(random_bits(np.arange(len(sizes)))).tolist()
    budget = min(_MOST_CHARACTERS, _MOST_WORK // outputs)
    return sorted(next(chunked(order, lambda i: min(sizes[i], _LONGEST_TEXT), budget)))


def constant(targets: np.ndarray, count: int) -> np.ndarray:
    """Returns outputs that ignore the text: the mean, or the labels' shares less a half."""
    if targets.dtype.kind == "f":
        return targets.mean(keepdims=True)
    totals = np.bincount(targets, minlength=count) if targets.ndim == 1 else targets.sum(0)
    return totals / len(targets) - 0.5


@dataclasses.dataclass(frozen=True)
class Baseline:
    """Both simple models. N-grams are kept as hashes, so it holds none of the training text.

    Attributes:
      labels: The names of the outputs.
      constant: See the function of that name.
      features: The hashes that have weights, those of each matrix of `Counts` after the last's.
      idf: Their inverse document frequencies.
      weights: Of shape `(features, outputs)`.
      bias: Of each output.
    """

    labels: tuple[str, ...]
    constant: np.ndarray
    features: np.ndarray
    idf: np.ndarray
    weights: np.ndarray
    bias: np.ndarray

    @classmethod
    def fit(
        cls, counts: Counts, targets: np.ndarray, labels: tuple[str, ...], *, balanced: bool = True
    ) -> Self:
        """Fits ridge regression to numbers, and an SVM to class ids or to rows of booleans."""
        frequencies = np.concatenate([np.bincount(c.indices, minlength=_BUCKETS) for c in counts])
        seen = np.flatnonzero(frequencies)
        commonest = np.argsort(-frequencies[seen], kind="stable")[
            : _MOST_WEIGHTS // max(len(labels), 16)
        ]
        features = np.union1d(seen[commonest], np.arange(len(counts)) * _BUCKETS).astype(np.int32)
        idf = (np.log((1 + len(targets)) / (1 + frequencies[features])) + 1).astype(np.float32)
        x = _tfidf(counts, features, idf)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # As on convergence.
            weights, bias = _linear_model(x, targets, len(labels), balanced)
        return cls(labels, constant(targets, len(labels)), features, idf, weights, bias)

    def outputs_for(self, texts: Sequence[Text]) -> np.ndarray:
        """`outputs` for texts, which are counted as in fitting, some at a time."""
        subwords = bool(self.features[-1] >= _BUCKETS)
        chunks = chunked(texts, lambda text: len("".join(text)), _MOST_CHARACTERS // 4)
        return np.concatenate([self.outputs(text_counts(c, subwords=subwords)) for c in chunks])

    def outputs(self, counts: Counts) -> np.ndarray:
        """Returns the linear model's values, or its scores, which stand in for logits."""
        return _tfidf(counts, self.features, self.idf) @ self.weights.astype(np.float32) + self.bias

    def to_bytes(self) -> bytes:
        """Returns a NumPy `.npz` file."""
        file = io.BytesIO()
        arrays: Any = vars(self) | {"labels": json.dumps(self.labels)}
        np.savez(file, **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        """Reads what `to_bytes` wrote."""
        arrays = dict(np.load(io.BytesIO(stored), allow_pickle=False))
        labels = tuple(json.loads(arrays.pop("labels").item()))
        return cls(labels, **arrays)


def _tfidf(counts: Counts, features: np.ndarray, idf: np.ndarray) -> Any:
    from scipy import sparse
    from sklearn.preprocessing import normalize

    blocks = []
    for number, matrix in enumerate(counts):
        if (own := features // _BUCKETS == number).any():
            block = matrix[:, features[own] % _BUCKETS]
            block.data = (1 + np.log(block.data)) * idf[own][block.indices]
            blocks.append(normalize(block))
    return sparse.hstack(blocks, "csr")


def _linear_model(
    x: Any, targets: np.ndarray, count: int, balanced: bool
) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.linear_model import Ridge

    if targets.dtype.kind == "f":
        ridge = Ridge(solver="sparse_cg").fit(x, targets)
        return ridge.coef_[:, None].astype(np.float32), np.array([ridge.intercept_])
    if targets.ndim == 1:
        return _svm(x, targets, count, balanced)
    weights, biases = zip(
        *(_svm(x, marks.astype(int), 2, balanced) for marks in targets.T), strict=True
    )
    return np.stack(weights, 1)[..., 1], np.stack(biases)[:, 1]


def _svm(x: Any, classes: np.ndarray, count: int, balanced: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns weights and a bias for each of `count` classes. One with no example never wins."""
    from sklearn.svm import LinearSVC

    present = np.unique(classes)
    weights, bias = np.zeros((x.shape[1], count), np.float16), np.full(count, -1e4)
    if len(present) == 1:
        bias[present] = 1
        return weights, bias
    svm = LinearSVC(
        C=0.5,
        dual=True,
        tol=0.1,
        max_iter=50,
        class_weight="balanced" if balanced else None,
        random_state=0,
    )
    svm.fit(x, classes)
    signs = np.array([-1, 1]) if len(present) == 2 else 1  # Two classes share one score.
    weights[:, present], bias[present] = svm.coef_.T * signs, svm.intercept_ * signs
    return weights, bias
