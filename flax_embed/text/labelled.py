"""Labelled data, once it has been read: texts or pairs, and tagged sentences."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

from flax_embed._base.errors import InputError
from flax_embed._base.options import LabelledTask
from flax_embed.text import labels
from flax_embed.text.entities import Scheme, Span
from flax_embed.text.label_sets import LabelSet
from flax_embed.text.words import join_words

_TOTAL = re.compile(r"(?i)((grand )?total|sum|合计|总计)?:?")

Text = str | tuple[str, str]
"""One text, or a pair."""
Label = TypeVar("Label", str, LabelSet)


@dataclasses.dataclass(frozen=True)
class Records(Generic[Label]):
    """Texts or pairs, each with its label and its record's number in the `source`."""

    source: str
    columns: Mapping[str, str]
    texts: list[Text]
    labels: list[Label]
    records: list[int]
    locate_record: Callable[[int], str]

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def content(self) -> list[Any]:
        """All that training depends on."""
        return [self.texts, self.labels]

    def place(self, index: int) -> str:
        """Says where an example is, for a message."""
        return self.locate_record(self.records[index])

    def subset(self, indices: Sequence[int]) -> Self:
        """Returns some of the examples."""
        return _subset(self, indices, "texts", "labels", "records")


class LabelledTexts(Records[str]):
    """Each text has one label, as it was written."""

    @property
    def task(self) -> LabelledTask:
        """Classification or regression. Labels that could be either are an error."""
        return labels.guess_task(self.labels, self.place)

    def classes(self) -> set[str]:
        """Returns the labels' names."""
        return labels.class_names(self.labels, self.place)

    def numbers(self) -> list[float]:
        """Returns the labels as numbers."""
        *rest, last = values = labels.numbers(self.labels, self.place)
        is_sum = len(rest) > 1 and last and math.isclose(last, sum(rest), rel_tol=1e-4)
        if is_sum and _TOTAL.fullmatch("".join(self.texts[-1])):
            raise InputError(f"{self.place(-1)}, is the total of those above it. Delete it.")
        return values


@dataclasses.dataclass(frozen=True)
class MultiLabelledTexts(Records[LabelSet]):
    """Each text has any number of labels."""

    headings: LabelSet = ()
    """The labels that have a column each, even if no text has them."""
    task: LabelledTask = "multi_label"

    def classes(self) -> set[str]:
        """Returns the labels' names."""
        owners = [index for index, names in enumerate(self.labels) for _ in names]
        names = list(itertools.chain.from_iterable(self.labels))
        return labels.class_names(names, lambda i: self.place(owners[i])).union(self.headings)


@dataclasses.dataclass(frozen=True)
class TaggedSentences:
    """Sentences with a tag for each word."""

    source: str
    columns: Mapping[str, str]
    words: list[list[str]]
    tags: list[list[str]]
    characters: bool
    """Whether the whole file is tagged by character."""
    task: LabelledTask = "tagging"

    def __len__(self) -> int:
        return len(self.words)

    @property
    def content(self) -> list[Any]:
        """All that training depends on."""
        return [self.words, self.tags]

    def classes(self) -> set[str]:
        """Returns the tags' names. Entity tags that differ only in case are an error."""
        names = sorted(set(itertools.chain.from_iterable(self.tags)))
        if Scheme(names).marks_boundaries:
            labels.class_names(names, lambda _: f"A sentence of {self.source}")
        return set(names)

    @cached_property
    def sentences(self) -> list[tuple[str, list[Span]]]:
        """Each sentence as raw text, and its words' spans."""
        return [join_words(words, characters=self.characters) for words in self.words]

    def subset(self, indices: Sequence[int]) -> Self:
        """Returns some of the sentences."""
        return _subset(self, indices, "words", "tags")


Labelled = LabelledTexts | MultiLabelledTexts | TaggedSentences


def _subset(data: Any, indices: Sequence[int], *fields: str) -> Any:
    chosen = {name: [getattr(data, name)[i] for i in indices] for name in fields}
    return dataclasses.replace(data, **chosen)


def text_in(cells: Mapping[str, str]) -> Text:
    """Returns a record's text, or its pair."""
    return (cells["text"], cells["pair"]) if "pair" in cells else cells["text"]
