"""One label for each text or pair: a class, or a number."""

import logging

import numpy as np

from flax_embed._base.errors import InputError
from flax_embed.data.examples import Example
from flax_embed.data.splits import stratified_tenth
from flax_embed.encoder import surgery
from flax_embed.encoder.encoder import Encoder
from flax_embed.inference.model import Model
from flax_embed.inference.texts import Reader
from flax_embed.runner.tasks.supervised import SupervisedTask
from flax_embed.text.columns import listing
from flax_embed.text.labelled import LabelledTexts

logger = logging.getLogger(__name__)


class Classification(SupervisedTask[LabelledTexts]):
    """Accuracy would not see a rare class, so macro-F1 picks the step to keep."""

    head = "classification"
    main_score = "macro_f1"

    def examples(self) -> list[Example]:
        self.give_head(self.class_names())
        _label_ids(self.splits.held_out, self.model)  # Refuses a label that training lacks.
        return _examples(self.splits.train, _label_ids(self.splits.train, self.model), self.model)

    @staticmethod
    def score(model: Model, data: LabelledTexts, reader: Reader) -> dict[str, float]:
        from scipy import special
        from sklearn import metrics

        labels = _label_ids(data, model)
        logits = np.concatenate(list(model.outputs(data.texts, reader)), dtype=float)
        log_probabilities = special.log_softmax(logits, axis=1)
        return {
            "accuracy": float(metrics.accuracy_score(labels, logits.argmax(1))),
            "macro_f1": float(metrics.f1_score(labels, logits.argmax(1), average="macro")),
            "loss": float(-log_probabilities[np.arange(len(labels)), labels].mean()),
        }

    @staticmethod
    def hold_out(data: LabelledTexts) -> np.ndarray:
        return stratified_tenth(np.array(data.labels, object), classes=True)


class Regression(SupervisedTask[LabelledTexts]):
    """It trains on standardised labels, since a new head could never reach ones such as 900.

    Spearman's correlation would not see a wrong scale, so R² picks the step to keep.
    """

    head = "regression"
    main_score = "r2"

    def examples(self) -> list[Example]:
        values, before = np.array(self.splits.train.numbers()), self.model.encoder
        self.splits.held_out.numbers()  # Refuses a label that is no number.
        self._mean, self._stddev = self.label_scale(values)
        self.give_head(("value",))
        if self.model.encoder is before:  # A regressor's head is in the labels' own unit.
            factor, shift = 1 / self._stddev, -self._mean / self._stddev
            self.model.encoder = _rescaled_head(before, factor, shift)
        return _examples(self.splits.train, (values - self._mean) / self._stddev, self.model)

    @staticmethod
    def label_scale(values: np.ndarray) -> tuple[float, float]:
        """Returns the mean and the standard deviation that standardise the labels."""
        return float(values.mean()), float(values.std()) if np.ptp(values) else 1.0

    def export(self, encoder: Encoder) -> Encoder:
        return _rescaled_head(super().export(encoder), self._stddev, self._mean)

    @staticmethod
    def score(model: Model, data: LabelledTexts, reader: Reader) -> dict[str, float]:
        from scipy import stats

        labels = np.array(data.numbers())
        predicted = np.concatenate(list(model.outputs(data.texts, reader)), dtype=float)[:, 0]
        ranked = np.ptp(predicted) > 0 and np.ptp(labels) > 0
        squared_error = np.square(predicted - labels).mean()
        return {
            "spearman": float(stats.spearmanr(predicted, labels).statistic if ranked else 0),
            "rmse": float(np.sqrt(squared_error)),
            "rmse_of_mean": float(labels.std()),
            # scikit-learn's is the same for all steps, or NaN, where the labels are all alike.
            "r2": float(1 - squared_error / (labels.var() if np.ptp(labels) else 1)),
            "loss": float(squared_error),
        }

    @staticmethod
    def hold_out(data: LabelledTexts) -> np.ndarray:
        return stratified_tenth(np.array(data.numbers()), classes=False)

    @staticmethod
    def announce(model: Model) -> None:
        logger.info("Task: %s", model.config.task)


def _label_ids(data: LabelledTexts, model: Model) -> np.ndarray:
    ids = {name: index for index, name in enumerate(model.config.labels)}
    for index, label in enumerate(data.labels):
        if label not in ids:
            raise InputError(
                f"{data.place(index)}, has the label {label!r}. "
                f"The model's labels are {listing(model.config.labels)}."
            )
    return np.array([ids[label] for label in data.labels])


def _examples(data: LabelledTexts, labels: np.ndarray, model: Model) -> list[Example]:
    """Returns every window of every text, with that text's label."""
    reader = model.reader()
    texts = (text for chunk in reader.in_chunks(data.texts) for text in reader.whole_texts(chunk))
    examples = [
        example._replace(labels=label)
        for windows, label in zip(texts, labels[:, None], strict=True)
        for example, _ in windows
    ]
    reader.report()
    return examples


def _rescaled_head(encoder: Encoder, factor: float, shift: float) -> Encoder:
    """Returns an encoder whose outputs are `factor` times this one's, plus `shift`."""
    weights = surgery.weights(encoder)
    table, bias = weights["head/table"] * factor, weights["head/bias"] * factor + shift
    return surgery.rebuilt(encoder, {"head/table": table, "head/bias": bias})
