"""A fine-tuned model's score on labelled data, which is always that of `predict`'s own output."""

import numpy as np

from flax_embed.inference.model import Model
from flax_embed.inference.texts import Reader
from flax_embed.jobs.supervised import answers
from flax_embed.text.entities import Scheme, entity_f1, trimmed
from flax_embed.text.labelled import Labelled, TaggedSentences

MAIN_METRIC = {"classification": "macro_f1", "regression": "r2", "tagging": "f1"}
"""Chooses a run's best step. Accuracy would not see a rare class, nor Spearman a wrong scale."""


def score(model: Model, data: Labelled, reader: Reader) -> dict[str, float]:
    """Returns the figures of the model's task."""
    if isinstance(data, TaggedSentences):
        return _tagging(model, data, reader)
    wanted = answers(data, model.config)
    outputs = np.concatenate(list(model.outputs(data.texts, reader)), dtype=float)
    if model.config.task == "regression":
        return _regression(outputs[:, 0], wanted)
    return _classification(outputs, wanted)


def _classification(logits: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    from scipy import special
    from sklearn import metrics

    guessed = logits.argmax(1)
    return {
        "accuracy": float((guessed == wanted).mean()),
        "macro_f1": float(metrics.f1_score(wanted, guessed, average="macro")),
        "loss": float(-special.log_softmax(logits, axis=1)[np.arange(len(wanted)), wanted].mean()),
    }


def _regression(guessed: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    from scipy import stats

    ranked = np.ptp(guessed) > 0 and np.ptp(wanted) > 0
    squared_error = np.square(guessed - wanted).mean()
    return {
        "spearman": float(stats.spearmanr(guessed, wanted).statistic if ranked else 0),
        "rmse": float(np.sqrt(squared_error)),
        "rmse_of_mean": float(wanted.std()),
        "r2": float(1 - squared_error / (wanted.var() if np.ptp(wanted) else 1)),
        "loss": float(squared_error),
    }


def _tagging(model: Model, data: TaggedSentences, reader: Reader) -> dict[str, float]:
    """An entity is right if its label and its characters are. `accuracy` counts words."""
    own, files = Scheme(model.config.labels), Scheme(data.classes())
    results = model.predictions((text for text, _ in data.sentences), reader)
    predicted, gold, right = [], [], []
    for (text, spans), tags, result in zip(data.sentences, data.tags, results, strict=True):
        predicted.append([(e["label"], e["start"], e["end"]) for e in result["entities"]])
        gold.append(
            [
                (label, *trimmed(text, spans[first][0], spans[last][1]))
                for label, first, last in files.entities(tags)
            ]
        )
        words = result["words"]
        guesses = own.retag(
            [w["tag"] for w in words], [(w["start"], w["end"]) for w in words], spans
        )
        right += [guess == tag for guess, tag in zip(guesses, tags, strict=True)]
    return {"f1": entity_f1(predicted, gold), "accuracy": float(np.mean(right))}
