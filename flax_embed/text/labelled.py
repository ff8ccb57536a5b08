"""Labelled texts, pairs and tagged sentences, and the texts to run a model on."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from flax_embed.errors import InputError
from flax_embed.options import LabelledTask
from flax_embed.text.files import read_lines, suffix
from flax_embed.text.tables import TABLE_SUFFIXES, Columns, read_table

_CONLL_SUFFIXES = (".conll", ".iob", ".bio")
_MOST_CLASSES = 50  # More whole numbers than this are quantities, not names.
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")

Text = str | tuple[str, str]
"""One text, or a pair."""


@dataclasses.dataclass(frozen=True)
class LabelledTexts:
    """A table's texts or pairs, each with its label as written and its line."""

    path: Path
    texts: list[Text]
    labels: list[str]
    lines: list[int]

    @property
    def task(self) -> LabelledTask:
        """Regression if the labels are numbers with fractions, or very many whole numbers."""
        if not all(_NUMBER.fullmatch(label) for label in self.labels):
            fractions = [
                label for label in self.labels if _NUMBER.fullmatch(label) and not label.isdigit()
            ]
            # Mostly fractions: `numbers` will then name the stray cell.
            return "regression" if len(fractions) >= len(self.labels) / 2 else "classification"
        values = {float(label.replace(",", ".")) for label in self.labels}
        whole = all(value.is_integer() for value in values)
        return "classification" if whole and len(values) <= _MOST_CLASSES else "regression"

    def classes(self) -> set[str]:
        """Returns the labels' names. Two that look like one name typed two ways are an error."""
        spellings: dict[str, str] = {}
        for label, line in zip(self.labels, self.lines, strict=True):
            folded = re.sub(r"\.0*$", "", unicodedata.normalize("NFKC", label).casefold())
            if spellings.setdefault(folded, label) != label:
                raise InputError(
                    f"{self.path}, line {line}, has the label {label!r}, and an earlier line "
                    f"{spellings[folded]!r}. Spell them alike, or clearly apart."
                )
        return set(spellings.values())

    def numbers(self) -> list[float]:
        """Returns the labels as numbers. A comma marks decimals unless it may group thousands."""
        for label, line in zip(self.labels, self.lines, strict=True):
            if not _NUMBER.fullmatch(label) or not math.isfinite(float(label.replace(",", "."))):
                raise InputError(
                    f"{self.path}, line {line}: the label {label!r} is not a number. "
                    "If the labels are names, pass `--task classification`."
                )
        commas = [label for label in self.labels if "," in label]
        if commas and all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", label) for label in commas):
            line = self.lines[self.labels.index(commas[0])]
            raise InputError(
                f"{self.path}, line {line}: the comma in {commas[0]!r} may mark decimals or "
                "thousands. Write the numbers with a decimal point and no grouping."
            )
        return [float(label.replace(",", ".")) for label in self.labels]


@dataclasses.dataclass(frozen=True)
class TaggedSentences:
    """A CoNLL file's sentences, each with a tag for each word."""

    path: Path
    words: list[list[str]]
    tags: list[list[str]]
    task: LabelledTask = "tagging"


def read_labelled(
    path: Path, columns: Columns, *, task: LabelledTask | None = None, encoding: str = "utf-8"
) -> LabelledTexts | TaggedSentences:
    """Reads a table, or for tagging a CoNLL file. Without a `task`, the extension says which."""
    if task == "tagging" or (task is None and suffix(path) in _CONLL_SUFFIXES):
        return _read_conll(path, encoding)
    table = LabelledTexts(path, [], [], [])
    for line, cells in read_table(path, columns, encoding):
        label = "" if cells["label"] is None else str(cells["label"]).strip()
        if not label or isinstance(cells["label"], list | dict):
            raise InputError(f"{path}, line {line}, needs one label, got {cells['label']!r}.")
        table.texts.append(_text(cells))
        narrow = unicodedata.normalize("NFKC", label)
        table.labels.append(narrow if _NUMBER.fullmatch(narrow) else label)
        table.lines.append(line)
    if not table.texts:
        raise InputError(f"{path} has no rows.")
    if not any("".join(text) for text in table.texts):
        raise InputError(f"{path} has no text in its text column.")
    return table


def _text(cells: dict[str, str]) -> Text:
    return (cells["text"], cells["pair"]) if "pair" in cells else cells["text"]


def _read_conll(path: Path, encoding: str) -> TaggedSentences:
    sentences = TaggedSentences(path, [], [])
    opens = True
    for number, line in enumerate(read_lines(path, encoding), 1):
        cells = re.findall(r"[^ \t]+", line)  # Other kinds of space may be words.
        if not line.strip() or cells[0] == "-DOCSTART-":
            opens = True
        elif opens and re.match(r"# .*[=:] ", line):
            continue
        elif len(cells) < 2:
            raise InputError(f"{path}, line {number}, needs a word and a tag, got {line[:60]!r}.")
        else:
            if opens:
                sentences.words.append([])
                sentences.tags.append([])
            sentences.words[-1].append(cells[0])
            sentences.tags[-1].append(cells[-1])
            opens = False
    if not sentences.words:
        raise InputError(f"{path} has no sentences.")
    return sentences


def read_texts(path: Path, columns: Columns, encoding: str = "utf-8") -> Iterator[Text]:
    """Yields a text for each row of a table, sentence of a CoNLL file, or line, blank ones too."""
    if suffix(path) in TABLE_SUFFIXES:
        return (_text(cells) for _, cells in read_table(path, columns, encoding))
    if suffix(path) in _CONLL_SUFFIXES:
        return map(" ".join, _read_conll(path, encoding).words)
    return read_lines(path, encoding)
