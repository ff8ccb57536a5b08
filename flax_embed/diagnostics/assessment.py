"""How predictions compare with labels: scores, a table by class, confusions and mistakes."""

import collections
import dataclasses
import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from flax_embed.inference.predictions import probabilities
from flax_embed.text.entities import entity_f1
from flax_embed.text.labelled import Text

NOTHING = "(none)"
_MISTAKES = 25
_CONTEXT = 80  # Characters on each side of a wrong entity.


class Mistake(NamedTuple):
    """A wrong prediction. Its `size` is its probability, or a regressor's error."""

    text: Text
    right: str
    predicted: str
    size: float


class Entity(NamedTuple):
    """A label for the characters `start:end` of a sentence."""

    label: str
    start: int
    end: int
    probability: float = 1.0


@dataclasses.dataclass(frozen=True)
class Assessment:
    """All that is known of some predictions.

    Attributes:
      scores: The task's figures.
      per_class: Each class's or entity type's `precision`, `recall`, `f1` and `support`.
      confusions: How often a right label, the first, was given as the second.
      mistakes: The most confident ones, or a regressor's largest.
    """

    scores: dict[str, float]
    per_class: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    confusions: collections.Counter[tuple[str, str]] = dataclasses.field(
        default_factory=collections.Counter
    )
    mistakes: Sequence[Mistake] = ()


def _per_class(
    names: Iterable[str], hits: Iterable[int], given: Iterable[int], support: Iterable[int]
) -> dict[str, dict[str, float]]:
    """Leaves out a class that neither occurs nor is predicted, as scikit-learn's averages do."""
    return {
        name: {
            "precision": float(right / max(guessed, 1)),
            "recall": float(right / max(wanted, 1)),
            "f1": float(2 * right / (guessed + wanted)),
            "support": int(wanted),
        }
        for name, right, guessed, wanted in zip(names, hits, given, support, strict=True)
        if guessed or wanted
    }


def _macro_f1(per_class: dict[str, dict[str, float]]) -> float:
    return sum(scores["f1"] for scores in per_class.values()) / max(len(per_class), 1)


def _largest(sizes: np.ndarray, wrong: np.ndarray) -> list[int]:
    return heapq.nlargest(_MISTAKES, np.flatnonzero(wrong).tolist(), key=sizes.__getitem__)


def assess_classes(
    texts: Sequence[Text], labels: np.ndarray, logits: np.ndarray, names: Sequence[str]
) -> Assessment:
    """Takes each text's class id."""
    guesses = logits.argmax(1)
    right = guesses == labels
    counts = (np.bincount(ids, minlength=len(names)) for ids in (labels[right], guesses, labels))
    per_class = _per_class(names, *counts)
    log_totals = np.logaddexp.reduce(logits, axis=1)
    loss = (log_totals - logits[np.arange(len(labels)), labels]).mean()
    confidence = np.exp(logits.max(1) - log_totals)
    pairs = [(names[label], names[guess]) for label, guess in zip(labels, guesses, strict=True)]
    return Assessment(
        {"accuracy": float(right.mean()), "macro_f1": _macro_f1(per_class), "loss": float(loss)},
        per_class,
        collections.Counter(pair for pair in pairs if pair[0] != pair[1]),
        [Mistake(texts[i], *pairs[i], confidence[i]) for i in _largest(confidence, ~right)],
    )


def assess_label_sets(
    texts: Sequence[Text], labels: np.ndarray, logits: np.ndarray, names: Sequence[str]
) -> Assessment:
    """Takes a boolean for each text and label. `accuracy` counts texts that are all right."""
    guesses = logits > 0
    hits, wrong = guesses & labels, guesses != labels
    per_class = _per_class(names, hits.sum(0), guesses.sum(0), labels.sum(0))
    against = np.where(labels, -logits, logits)  # The log odds of the wrong answer.
    confidence = probabilities(against.max(1), independent=True)

    def named(marks: np.ndarray) -> list[str]:
        return [names[index] for index in np.flatnonzero(marks).tolist()] or [NOTHING]

    confusions = collections.Counter(
        (missed, extra)
        for i in np.flatnonzero(wrong.any(1))
        for missed in named(labels[i] & wrong[i])[:_MISTAKES]
        for extra in named(guesses[i] & wrong[i])[:_MISTAKES]
    )
    scores = {
        "micro_f1": float(2 * hits.sum() / max(guesses.sum() + labels.sum(), 1)),
        "macro_f1": _macro_f1(per_class),
        "accuracy": float(1 - wrong.any(1).mean()),
        "loss": float(np.logaddexp(0, against).sum(1).mean()),
    }
    mistakes = [
        Mistake(texts[i], ", ".join(named(labels[i])), ", ".join(named(guesses[i])), confidence[i])
        for i in _largest(confidence, wrong.any(1))
    ]
    return Assessment(scores, per_class, confusions, mistakes)


def assess_values(texts: Sequence[Text], labels: np.ndarray, predicted: np.ndarray) -> Assessment:
    """Takes each text's number."""
    from scipy import stats

    ranked = np.ptp(predicted) > 0 and np.ptp(labels) > 0
    errors = np.abs(predicted - labels)
    squared_error = np.square(errors).mean()
    scores = {
        # scikit-learn's is the same for all steps, or NaN, where the labels are all alike.
        "r2": float(1 - squared_error / (labels.var() if np.ptp(labels) else 1)),
        "spearman": float(stats.spearmanr(predicted, labels).statistic if ranked else 0),
        "rmse": float(np.sqrt(squared_error)),
        "rmse_of_mean": float(labels.std()),
        "loss": float(squared_error),
    }
    mistakes = [
        Mistake(texts[i], f"{labels[i]:.6g}", f"{predicted[i]:.4g}", errors[i])
        for i in _largest(errors, errors > 0)
    ]
    return Assessment(scores, mistakes=mistakes)


def assess_entities(
    texts: Sequence[str],
    gold: Sequence[list[Entity]],
    predicted: Sequence[list[Entity]],
    accuracy: float,
) -> Assessment:
    """An entity is right if its label and its characters are. `accuracy` is that of the words."""
    hits, given, support = (collections.Counter[str]() for _ in range(3))
    confusions = collections.Counter[tuple[str, str]]()
    mistakes = []
    for text, wanted, found in zip(texts, gold, predicted, strict=True):
        given.update(entity.label for entity in found)
        support.update(entity.label for entity in wanted)
        exact = {entity[:3] for entity in wanted} & {entity[:3] for entity in found}
        hits.update(label for label, _, _ in exact)
        missed, extra = ([e for e in side if e[:3] not in exact] for side in (wanted, found))
        confusions.update((e.label, NOTHING) for e in missed if not _overlapping(e, extra))
        for entity in extra:
            near = _overlapping(entity, missed)
            ends = ", with other ends" if near and near[0].label == entity.label else ""
            confusions[near[0].label if near else NOTHING, entity.label + ends] += 1
            right, wrong = (_spelled(text, entities) for entities in (near, [entity]))
            mistakes.append(Mistake(_context(text, entity), right, wrong, entity.probability))
    names = sorted(given | support)
    per_class = _per_class(names, *([c[name] for name in names] for c in (hits, given, support)))
    f1 = entity_f1(*([[e[:3] for e in found] for found in side] for side in (predicted, gold)))
    scores = {"f1": f1, "macro_f1": _macro_f1(per_class), "accuracy": accuracy}
    return Assessment(
        scores, per_class, confusions, heapq.nlargest(_MISTAKES, mistakes, lambda m: m.size)
    )


def _context(text: str, entity: Entity) -> str:
    start, end = max(entity.start - _CONTEXT, 0), entity.end + _CONTEXT
    return ("…" if start else "") + text[start:end] + ("…" if end < len(text) else "")


def _overlapping(entity: Entity, others: list[Entity]) -> list[Entity]:
    return [other for other in others if other.start < entity.end and entity.start < other.end]


def _spelled(text: str, entities: list[Entity]) -> str:
    return "; ".join(f"{e.label}: {text[e.start : e.end]}" for e in entities) or NOTHING
