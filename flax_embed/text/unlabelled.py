"""The texts to run a model on: one for each record, sentence or line."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from flax_embed._base.errors import InputError
from flax_embed._base.files import read_lines, suffix
from flax_embed.text import in_memory, word_lists
from flax_embed.text.columns import Columns
from flax_embed.text.conll import CONLL_SUFFIXES, read_conll
from flax_embed.text.labelled import Text, text_in
from flax_embed.text.tabular import TABLE_SUFFIXES, Table
from flax_embed.text.words import by_character, join_words


class Texts:
    """A text for each record of a data file, sentence of tagged data, or line, blank ones too.

    Files are read afresh each time that they are iterated over.

    Attributes:
      table: The records that the texts are from, or None if there are only texts.
    """

    def __init__(self, data: Any, columns: Columns, encoding: str = "utf-8") -> None:
        self.table: Table | None = None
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
            if "pair" in columns.trained:
                data = in_memory.with_named_pairs(data)
            self.table = Table(data, columns, encoding)
            self._read = _table_texts(self.table)

    def __iter__(self) -> Iterator[Text]:
        return iter(self._read())

    def records(self) -> Iterator[dict[str, Any]]:
        """Yields all of the cells that go with each text."""
        if self.table is not None:
            return self.table.whole_records()
        return ({"text": text} for text in self)


def _sentences(words: list[list[str]]) -> Iterator[str]:
    characters = by_character(words)
    return (join_words(sentence, characters=characters)[0] for sentence in words)


def _table_texts(table: Table) -> Callable[[], Iterable[Text]]:
    typed = table.is_typed
    text = table.columns.find(table.header).get("text")
    first = table.sample(text)[:1] if typed and text is not None else []
    if typed and all(isinstance(cell, list) for cell in first) and word_lists.holds_lists(table):
        lists = word_lists.of_words(table)
        lists.announce()
        return lambda: _sentences(
            [word_lists.words_in(lists, n, c["words"], "words") for n, c in lists]
        )
    if table.header:
        table.announce()
    return lambda: (text_in(cells) for _, cells in table)
