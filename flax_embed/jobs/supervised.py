"""Labelled data as a model trains on it."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from flax_embed._base.errors import InputError
from flax_embed.data.examples import Example
from flax_embed.encoder import surgery
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.encoder import Encoder
from flax_embed.inference.texts import Reader
from flax_embed.text.columns import listing
from flax_embed.text.labelled import Labelled, LabelledTexts


def class_names(data: Labelled, more: Iterable[str] = ()) -> tuple[str, ...]:
    """Returns the name of each of a classifier's or a tagger's outputs."""
    names = data.classes()
    if len(names) < 2:
        raise InputError(f"{data.path} has one label, {names.pop()!r}: there is nothing to learn.")
    return tuple(sorted({*names, *more}, key=lambda n: (len(n) if n.isdigit() else 0, n)))


def described(task: str, labels: Sequence[str]) -> str:
    """Spells a task and its classes, for the user to check."""
    return task if task == "regression" else f"{task}, with the labels {listing(labels)}"


def answers(data: LabelledTexts, config: EncoderConfig) -> np.ndarray:
    """Returns the right output for each text: a number, or a label's index."""
    if config.task == "regression":
        return np.array(data.numbers())
    indices = {name: index for index, name in enumerate(config.labels)}
    for index, label in enumerate(data.labels):
        if label not in indices:
            raise InputError(
                f"{data.place(index)}, has the label {label!r}. "
                f"The model's labels are {listing(config.labels)}."
            )
    return np.array([indices[label] for label in data.labels])


@dataclasses.dataclass(frozen=True)
class LabelScale:
    """A regressor trains on standardised labels: a new head could never reach ones such as 900."""

    mean: float = 0.0
    stddev: float = 1.0

    def to_labels(self, encoder: Encoder) -> Encoder:
        """Folds the scale into the head, which then gives values in the labels' own unit."""
        return _affine_head(encoder, self.stddev, self.mean)

    def to_standard(self, encoder: Encoder) -> Encoder:
        """The inverse of `to_labels`."""
        return _affine_head(encoder, 1 / self.stddev, -self.mean / self.stddev)


def _affine_head(encoder: Encoder, factor: float, shift: float) -> Encoder:
    if (factor, shift) == (1, 0):
        return encoder
    weights = surgery.weights(encoder)
    table, bias = weights["head/table"] * factor, weights["head/bias"] * factor + shift
    return surgery.rebuilt(encoder, {"head/table": table, "head/bias": bias})


def text_examples(texts: LabelledTexts, labels: np.ndarray, reader: Reader) -> list[Example]:
    """Returns every window of every text, with that text's label."""
    groups = (
        group for chunk in reader.in_chunks(texts.texts) for group in reader.whole_texts(chunk)
    )
    return [
        example._replace(labels=label)
        for group, label in zip(groups, labels[:, None], strict=True)
        for example, _ in group
    ]
