"""Labels for a whole text or pair: a class, any number of classes, or a number."""

import abc
import collections
import logging
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from flax_embed._base.errors import InputError
from flax_embed.data.batch import Batch
from flax_embed.data.examples import Example
from flax_embed.data.splits import stratified_tenth
from flax_embed.diagnostics import assessment, baseline
from flax_embed.diagnostics.assessment import Assessment
from flax_embed.diagnostics.baseline import Baseline
from flax_embed.encoder import surgery
from flax_embed.encoder.encoder import Encoder
from flax_embed.inference.model import Model
from flax_embed.inference.texts import Reader
from flax_embed.runner.tasks.supervised import SupervisedTask
from flax_embed.text.columns import listing
from flax_embed.text.labelled import LabelledTexts, MultiLabelledTexts, Text

logger = logging.getLogger(__name__)

Data = TypeVar("Data", LabelledTexts, MultiLabelledTexts)


class TextTask(SupervisedTask[Data]):
    """A subclass says how labels become numbers, and how outputs are compared with those."""

    @staticmethod
    @abc.abstractmethod
    def targets(data: Data, names: Sequence[str]) -> np.ndarray:
        """Returns each text's label as the head's outputs stand for it, or raises."""

    @staticmethod
    @abc.abstractmethod
    def judge(
        texts: Sequence[Text], targets: np.ndarray, outputs: np.ndarray, names: Sequence[str], /
    ) -> Assessment:
        """Compares outputs with targets."""

    def training_targets(self, names: Sequence[str]) -> np.ndarray:
        """Returns the training texts' `targets`, once the held-out labels have been checked."""
        self.targets(self.splits.held_out, names)
        return self.targets(self.splits.train, names)

    def windows(self, targets: np.ndarray) -> list[Example]:
        """Returns every window of every training text, with that text's target."""
        reader = self.model.reader()
        chunks = reader.in_chunks(self.splits.train.texts)
        texts = (text for chunk in chunks for text in reader.whole_texts(chunk))
        examples = [
            example._replace(labels=target)
            for windows, target in zip(texts, targets[:, None], strict=True)
            for example, _ in windows
        ]
        reader.report()
        return examples

    @classmethod
    def assess(cls, model: Model, data: Data, reader: Reader) -> Assessment:
        names = model.config.labels
        targets = cls.targets(data, names)
        outputs = np.concatenate(list(model.outputs(data.texts, reader)), dtype=float)
        return cls.judge(data.texts, targets, outputs, names)

    @classmethod
    def fit_baseline(cls, data: Data, names: tuple[str, ...]) -> Baseline:
        sizes = [len("".join(text)) for text in data.texts]
        sample = data.subset(baseline.affordable(sizes, len(names)))
        counts = baseline.text_counts(sample.texts, subwords=baseline.are_short(sample.texts))
        return Baseline.fit(counts, cls.targets(sample, names), names)

    @classmethod
    def assess_baselines(
        cls, fitted: Baseline | None, data: Data, names: tuple[str, ...]
    ) -> dict[str, Assessment]:
        targets = cls.targets(data, names)
        constant = fitted.constant if fitted else baseline.constant(targets, len(names))
        outputs = {cls.constant_name: np.broadcast_to(constant, (len(data), len(names)))}
        if fitted:
            outputs["tfidf"] = fitted.outputs_for(data.texts)
        return {key: cls.judge(data.texts, targets, x, names) for key, x in outputs.items()}


class Classification(TextTask[LabelledTexts]):
    """Accuracy would not see a rare class, so macro-F1 picks the step to keep."""

    head = "classification"
    main_score = "macro_f1"
    judge = staticmethod(assessment.assess_classes)

    def examples(self) -> list[Example]:
        names = self.class_names()
        self.give_head(names)
        examples = self.windows(self.training_targets(names))
        counts = np.bincount([example.labels[0] for example in examples], minlength=len(names))
        least = self.supervision.class_balance * counts.mean()
        self._weights = np.maximum(least / np.maximum(counts, 1), 1, dtype=np.float32)
        return examples

    def batch(self, step: int, batch_size: int, share: slice) -> Batch:
        batch = super().batch(step, batch_size, share)
        return batch._replace(weights=batch.weights * self._weights[batch.labels])

    @staticmethod
    def targets(data: LabelledTexts, names: Sequence[str]) -> np.ndarray:
        return _label_ids(data, [[label] for label in data.labels], names)

    @staticmethod
    def hold_out(data: LabelledTexts) -> np.ndarray:
        return stratified_tenth(np.array(data.labels, object), classes=True)


class MultiLabel(TextTask[MultiLabelledTexts]):
    """Most labels are too rare in a held-out tenth for macro-F1, so micro-F1 picks the step."""

    head = "multi_label"
    main_score = "micro_f1"
    judge = staticmethod(assessment.assess_label_sets)

    def examples(self) -> list[Example]:
        """Each label starts at its own odds, or the first steps would only learn to say no."""
        names = self.class_names()
        marks = self.training_targets(names)
        if not marks.any():
            raise InputError(f"No text in {self.splits.train.source} has any of its labels.")
        counts = marks.sum(0)
        self.give_head(names, bias=np.log((counts + 0.5) / (len(marks) - counts + 0.5)))
        return self.windows(marks)

    @staticmethod
    def targets(data: MultiLabelledTexts, names: Sequence[str]) -> np.ndarray:
        marks = np.zeros((len(data), len(names)), bool)
        owners = np.repeat(np.arange(len(data)), list(map(len, data.labels)))
        marks[owners, _label_ids(data, data.labels, names)] = True
        return marks

    @staticmethod
    def hold_out(data: MultiLabelledTexts) -> np.ndarray:
        """Each text counts as an example of its rarest label."""
        counts = collections.Counter(name for names in data.labels for name in names)
        rarest = [min(names, key=counts.__getitem__, default="") for names in data.labels]
        return stratified_tenth(np.array(rarest, object), classes=True)


class Regression(TextTask[LabelledTexts]):
    """It trains on standardised labels, since a new head could never reach ones such as 900.

    Spearman's correlation would not see a wrong scale, so R² picks the step to keep.
    """

    head = "regression"
    main_score = "r2"
    constant_name = "mean"

    @staticmethod
    def targets(data: LabelledTexts, names: Sequence[str]) -> np.ndarray:
        return np.array(data.numbers())

    @staticmethod
    def judge(
        texts: Sequence[Text], targets: np.ndarray, outputs: np.ndarray, names: Sequence[str]
    ) -> Assessment:
        return assessment.assess_values(texts, targets, outputs[:, 0])

    def examples(self) -> list[Example]:
        values, before = self.training_targets(()), self.model.encoder
        self._mean, self._stddev = self.label_scale(values)
        self.give_head(("value",))
        if self.model.encoder is before:  # A regressor's head is in the labels' own unit.
            factor, shift = 1 / self._stddev, -self._mean / self._stddev
            self.model.encoder = _rescaled_head(before, factor, shift)
        return self.windows((values - self._mean) / self._stddev)

    @staticmethod
    def label_scale(values: np.ndarray) -> tuple[float, float]:
        """Returns the mean and the standard deviation that standardise the labels."""
        return float(values.mean()), float(values.std()) if np.ptp(values) else 1.0

    def export(self, encoder: Encoder) -> Encoder:
        return _rescaled_head(super().export(encoder), self._stddev, self._mean)

    @staticmethod
    def hold_out(data: LabelledTexts) -> np.ndarray:
        return stratified_tenth(np.array(data.numbers()), classes=False)

    @staticmethod
    def announce(model: Model) -> None:
        logger.info("Task: %s", model.config.task)


def _label_ids(data: Data, labels: Sequence[Sequence[str]], names: Sequence[str]) -> np.ndarray:
    """Returns the ids of all texts' labels, end to end."""
    ids = {name: index for index, name in enumerate(names)}
    for index, own in enumerate(labels):
        if unknown := [label for label in own if label not in ids]:
            raise InputError(
                f"{data.place(index)}, has the label {unknown[0]!r}. "
                f"The model's labels are {listing(names)}."
            )
    return np.array([ids[label] for own in labels for label in own], int)


def _rescaled_head(encoder: Encoder, factor: float, shift: float) -> Encoder:
    """Returns an encoder whose outputs are `factor` times this one's, plus `shift`."""
    weights = surgery.weights(encoder)
    table, bias = weights["head/table"] * factor, weights["head/bias"] * factor + shift
    return surgery.rebuilt(encoder, {"head/table": table, "head/bias": bias})
