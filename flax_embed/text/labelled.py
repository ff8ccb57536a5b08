"""Labelled texts, pairs and tagged sentences, and the texts to run a model on."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from flax_embed._base.errors import InputError
from flax_embed._base.files import read_lines, suffix
from flax_embed._base.options import LabelledTask
from flax_embed._base.outputs import OUTPUTS
from flax_embed.text import labels
from flax_embed.text.columns import Columns
from flax_embed.text.conll import CONLL_SUFFIXES, read_conll
from flax_embed.text.entities import Scheme, Span
from flax_embed.text.tabular import TABLE_SUFFIXES, TYPED_SUFFIXES, Table
from flax_embed.text.words import by_character, join_words

_TOTAL = re.compile(r"(?i)((grand )?total|sum|合计|总计)?:?")

Text = str | tuple[str, str]
"""One text, or a pair."""


@dataclasses.dataclass(frozen=True)
class LabelledTexts:
    """A data file's texts or pairs, each with its label as written and its record's number."""

    path: Path
    columns: Mapping[str, str]
    texts: list[Text]
    labels: list[str]
    records: list[int]
    locate_record: Callable[[int], str]

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def content(self) -> list[Any]:
        """All that training depends on."""
        return [self.texts, self.labels]

    @property
    def task(self) -> LabelledTask:
        """Classification or regression. Labels that could be either are an error."""
        return labels.guess_task(self.labels, self.place)

    def place(self, index: int) -> str:
        """Says where an example is, for a message."""
        return self.locate_record(self.records[index])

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

    def subset(self, indices: Sequence[int]) -> Self:
        """Returns some of the examples."""
        return _subset(self, indices, "texts", "labels", "records")


@dataclasses.dataclass(frozen=True)
class TaggedSentences:
    """Sentences with a tag for each word."""

    path: Path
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
            labels.class_names(names, lambda _: f"A sentence of {self.path}")
        return set(names)

    @cached_property
    def sentences(self) -> list[tuple[str, list[Span]]]:
        """Each sentence as raw text, and its words' spans."""
        return [join_words(words, characters=self.characters) for words in self.words]

    def subset(self, indices: Sequence[int]) -> Self:
        """Returns some of the sentences."""
        return _subset(self, indices, "words", "tags")


Labelled = LabelledTexts | TaggedSentences


def _subset(data: Any, indices: Sequence[int], *fields: str) -> Any:
    chosen = {name: [getattr(data, name)[i] for i in indices] for name in fields}
    return dataclasses.replace(data, **chosen)


def read_labelled(
    path: Path, columns: Columns, *, task: LabelledTask | None = None, encoding: str = "utf-8"
) -> Labelled:
    """Reads a data file or a CoNLL file. Without a `task`, its name and cells say what it holds."""
    tagged = suffix(path) in CONLL_SUFFIXES if task is None else OUTPUTS[task].per_token
    typed = suffix(path) in TYPED_SUFFIXES
    if tagged and not typed:
        words, tags, taken = read_conll(path, encoding, columns)
        return TaggedSentences(path, taken, words, tags, by_character(words))
    table = Table(path, columns, encoding)
    if tagged or (typed and task is None and _holds_lists(table)):
        return _tagged_table(path, _of_words(table))
    return _labelled_table(path, table)


def _of_words(table: Table) -> Table:
    """Returns the same data, with lists of words and of tags in place of texts and labels."""
    roles = {"text": "words", "label": "tags"}
    named = {roles[role]: name for role, name in table.columns.named.items() if role in roles}
    trained = {roles[role]: name for role, name in table.columns.trained.items() if role in roles}
    return table.with_columns(Columns(named, trained))


def _holds_lists(table: Table) -> bool:
    """Whether the first record has a list of words and, if labels are wanted, as many tags."""
    columns = _of_words(table).columns
    first = [c for name in columns.find(table.header).values() for c in table.sample(name)[:1]]
    lengths = [len(cell) for cell in first if isinstance(cell, list)]
    return len(lengths) == len(columns.named) and len(set(lengths)) == 1


def _words(table: Table, number: int, cell: Any, role: str) -> list[str]:
    if not isinstance(cell, list):
        raise InputError(f"{table.locate(number)}, needs a list of {role}, got {cell!r:.60}.")
    return [table.text(word, number, role) or " " for word in cell]


def _tagged_table(path: Path, table: Table) -> TaggedSentences:
    table.announce()
    names = {str(i): name for i, name in enumerate(table.class_names(table.names["tags"]))}
    sentences = []
    for number, cells in table:
        words = _words(table, number, cells["words"], "words")
        tags = _words(table, number, cells["tags"], "tags")
        if len(words) != len(tags) or " " in tags:
            count = len(tags) - tags.count(" ")
            raise InputError(f"{table.locate(number)}, has {len(words)} words and {count} tags.")
        if words:
            sentences.append((words, [names.get(tag, tag) for tag in tags]))
    if not sentences:
        raise InputError(f"{path} has no sentences.")
    all_words, all_tags = map(list, zip(*sentences, strict=True))
    columns = {"text": table.names["words"], "label": table.names["tags"]}
    return TaggedSentences(path, columns, all_words, all_tags, by_character(all_words))


def _labelled_table(path: Path, table: Table) -> LabelledTexts:
    if not table.header:
        raise InputError(f"{path} has no records.")
    table.announce()
    data = LabelledTexts(path, table.names, [], [], [], table.locate)
    for number, cells in table:
        if isinstance(cells["label"], list):
            raise InputError(
                f"{table.locate(number)}, needs one label, got {cells['label']!r:.60}. "
                "Multi-label training is not supported."
            )
        text = _text(cells)
        label = table.text(cells["label"], number, "label")
        if label:
            data.texts.append(text)
            data.labels.append(labels.tidy(label))
            data.records.append(number)
        elif any(text):
            raise InputError(f"{table.locate(number)}, needs one label, got {cells['label']!r}.")
    if not data.texts:
        raise InputError(f"{path} has no records.")
    if not any(map(any, data.texts)):
        raise InputError(f"{path} has no text in its text column.")
    return data


def _text(cells: dict[str, str]) -> Text:
    return (cells["text"], cells["pair"]) if "pair" in cells else cells["text"]


class Texts:
    """A text for each record of a data file, sentence of tagged data, or line, blank ones too.

    Files are read afresh each time that they are iterated over.
    """

    def __init__(self, data: Any, columns: Columns, encoding: str = "utf-8") -> None:
        self._read: Callable[[], Iterable[Text]]
        if isinstance(data, Path) and suffix(data) in CONLL_SUFFIXES:
            words = read_conll(data, encoding, columns).words
            self._read = lambda: _sentences(words)
        elif isinstance(data, Path) and suffix(data) not in TABLE_SUFFIXES:
            if given := [name for name in columns.named.values() if name is not None]:
                raise InputError(
                    f"{data} is read as a text on each line, so it has no column {given[0]!r}. "
                    "If it has columns, name it .csv or .tsv."
                )
            if "pair" in columns.trained:
                raise InputError(
                    f"The model was trained on pairs, and {data} has one text on each line. Give "
                    f"it a CSV file with the columns {list(columns.trained.values())}."
                )
            self._read = lambda: read_lines(data, encoding)
        else:
            self._read = _table_texts(data, columns, encoding)

    def __iter__(self) -> Iterator[Text]:
        return iter(self._read())


def _sentences(words: list[list[str]]) -> Iterator[str]:
    characters = by_character(words)
    return (join_words(sentence, characters=characters)[0] for sentence in words)


def _table_texts(data: Any, columns: Columns, encoding: str) -> Callable[[], Iterable[Text]]:
    table = Table(data, columns, encoding)
    typed = not isinstance(data, Path) or suffix(data) in TYPED_SUFFIXES
    text = columns.find(table.header).get("text")
    first = table.sample(text)[:1] if typed and text is not None else []
    if typed and all(isinstance(cell, list) for cell in first) and _holds_lists(table):
        lists = _of_words(table)
        lists.announce()
        return lambda: _sentences([_words(lists, n, c["words"], "words") for n, c in lists])
    if table.header:
        table.announce()
    return lambda: (_text(cells) for _, cells in table)
