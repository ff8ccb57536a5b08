"""Reads labelled data, and tells from its cells what kind of labels it has."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flax_embed._base.errors import InputError
from flax_embed._base.files import suffix
from flax_embed._base.options import LabelledTask
from flax_embed._base.outputs import OUTPUTS, Outputs
from flax_embed.text import label_sets, labels, word_lists
from flax_embed.text.columns import Columns, fold
from flax_embed.text.conll import CONLL_SUFFIXES, read_conll
from flax_embed.text.in_memory import Data, as_path
from flax_embed.text.labelled import (
    Labelled,
    LabelledTexts,
    MultiLabelledTexts,
    Records,
    TaggedSentences,
    text_in,
)
from flax_embed.text.tabular import TYPED_SUFFIXES, Table
from flax_embed.text.words import by_character


def read_labelled(
    data: Data,
    columns: Columns,
    *,
    task: LabelledTask | None = None,
    known: Sequence[str] = (),
    encoding: str = "utf-8",
) -> Labelled:
    """Reads a data file, a CoNLL file or data in memory.

    Args:
      data: The file, or the data.
      columns: Those that are wanted.
      task: What the labels are for. Without it, the file's name and its cells say.
      known: The labels of the model or of the training data that this data goes with.
      encoding: Of a file with no byte-order mark.
    """
    data = as_path(data)
    outputs = None if task is None else OUTPUTS[task]
    tagged = outputs is not None and outputs.per_token
    if isinstance(data, Path) and suffix(data) not in TYPED_SUFFIXES:
        named_conll = outputs is None and suffix(data) in CONLL_SUFFIXES
        if tagged or named_conll:
            words, tags, taken = read_conll(data, encoding, columns)
            return TaggedSentences(str(data), taken, words, tags, by_character(words))
    table = Table(data, columns, encoding)
    if not table.header:
        raise InputError(f"{table.name} has no records.")
    if tagged or (table.is_typed and outputs is None and word_lists.holds_lists(table)):
        return word_lists.read_tagged(word_lists.of_words(table))
    if headings := _label_columns(table, outputs, known):
        return _with_a_column_each(table, headings, outputs)
    return _with_one_column(table, outputs, known)


def _checked(data: Records[Any]) -> None:
    if not data.texts:
        raise InputError(f"{data.source} has no records.")
    if not any(map(any, data.texts)):
        raise InputError(f"{data.source} has no text in its text column.")


def _with_one_column(table: Table, outputs: Outputs | None, known: Sequence[str]) -> Labelled:
    table.announce()
    texts, numbers = [], []
    cells: list[Any] = []
    for number, record in table:
        cell = record["label"]
        parts = cell if isinstance(cell, list) else [cell]
        written = [labels.tidy(table.text(part, number, "label")) for part in parts]
        if any(written) or any(text_in(record)):
            texts.append(text_in(record))
            numbers.append(number)
            cells.append(written if isinstance(cell, list) else written[0])
    data: Records[Any] = Records(table.name, table.names, texts, cells, numbers, table.locate)
    _checked(data)
    names = _class_names(table, outputs, known)
    strings = [cell if isinstance(cell, str) else "" for cell in cells]
    if outputs is not None:
        several = outputs.independent
    else:
        has_lists = any(isinstance(cell, list) for cell in cells)
        several = has_lists or label_sets.hold_several(strings, data.place)
    if several:
        split = label_sets.split_cells(strings, known)
        lists = [c if isinstance(c, list) else s for c, s in zip(cells, split, strict=True)]
        sets = [tuple(names.get(n, n) for n in found) for found in label_sets.from_lists(lists)]
        return MultiLabelledTexts(**vars(dataclasses.replace(data, labels=sets)))
    return _with_single_labels(data, names)


def _with_single_labels(data: Records[Any], names: dict[str, str]) -> LabelledTexts:
    single = []
    for index, cell in enumerate(data.labels):
        found = [cell] if isinstance(cell, str) else cell
        if len(found) != 1 or not found[0] or (names and found[0] not in names):
            remedy = (
                "" if names else " If a text may have none or several, pass `task='multi_label'`."
            )
            raise InputError(f"{data.place(index)}, needs one label, got {cell!r:.60}.{remedy}")
        single.append(names.get(found[0], found[0]))
    return LabelledTexts(**vars(dataclasses.replace(data, labels=single)))


def _class_names(table: Table, outputs: Outputs | None, known: Sequence[str]) -> dict[str, str]:
    """Returns the names that a data set gives its class ids, unless a model knows just ids."""
    names = table.class_names(table.names["label"])
    wants_ids = bool(known) and set(known).isdisjoint(names)
    if wants_ids or table.columns.as_format_2 or (outputs is not None and outputs.continuous):
        return {}
    return {str(index): name for index, name in enumerate(names)}


def _label_columns(table: Table, outputs: Outputs | None, known: Sequence[str]) -> dict[str, str]:
    """Returns the column of each label, if there is a column of 0s and 1s for each."""
    found = table.columns.find(table.header)
    if "text" not in found or (outputs is not None and outputs.continuous):
        return {}
    others = {fold(name): name for name in table.header if name not in found.values()}
    named = table.columns.named["label"]
    if named is None and known and all(fold(label) in map(fold, table.header) for label in known):
        return {
            label: name for label in known for name in table.header if fold(name) == fold(label)
        }
    if "label" in found:
        return {}
    if named is not None:
        wanted = [fold(name) for name in named.split(",")]
        if len(wanted) < 2 or not others.keys() >= set(wanted):
            return {}
        spelled = {fold(label): label for label in known}
        return {spelled.get(name, others[name].strip()): others[name] for name in wanted}
    samples = {
        name: ["" if c is None else str(c) for c in table.sample(name)] for name in others.values()
    }
    return {name.strip(): name for name in label_sets.indicator_columns(samples)}


def _with_a_column_each(
    table: Table, headings: dict[str, str], outputs: Outputs | None
) -> Labelled:
    """Where every text has just one of the labels, they are classes."""
    wanted = {role: name for role, name in table.columns.named.items() if role != "label"}
    table = table.with_columns(dataclasses.replace(table.columns, named=wanted))
    table.announce(list(headings.values()))
    texts, numbers, marks = [], [], []
    for (number, record), (_, cells) in zip(table, table.cells(headings), strict=True):
        written = {label: table.text(cell, number, "label") for label, cell in cells.items()}
        if any(written.values()) or any(text_in(record)):
            texts.append(text_in(record))
            numbers.append(number)
            marks.append(written)
    sets = label_sets.from_indicators(marks, lambda index: table.locate(numbers[index]))
    columns = table.names | {"label": ",".join(headings.values())}
    data = Records(table.name, columns, texts, sets, numbers, table.locate)
    _checked(data)
    several = set(map(len, sets)) != {1} if outputs is None else outputs.independent
    if several:
        filled = (label for label in headings if any(written[label] for written in marks))
        return MultiLabelledTexts(**vars(data), headings=tuple(filled))
    return _with_single_labels(data, {})
