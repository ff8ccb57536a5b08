"""Tagged sentences in a data file: a list of words beside a list of tags."""

from typing import Any

from flax_embed._base.errors import InputError
from flax_embed.text.columns import Columns
from flax_embed.text.labelled import TaggedSentences
from flax_embed.text.tabular import Table
from flax_embed.text.words import by_character


def of_words(table: Table) -> Table:
    """Returns the same data, with lists of words and of tags in place of texts and labels."""
    roles = {"text": "words", "label": "tags"}
    named = {roles[role]: name for role, name in table.columns.named.items() if role in roles}
    trained = {roles[role]: name for role, name in table.columns.trained.items() if role in roles}
    return table.with_columns(Columns(named, trained))


def holds_lists(table: Table) -> bool:
    """Whether the first record has a list of words and, if labels are wanted, as many tags."""
    columns = of_words(table).columns
    first = [c for name in columns.find(table.header).values() for c in table.sample(name)[:1]]
    lengths = [len(cell) for cell in first if isinstance(cell, list)]
    return len(lengths) == len(columns.named) and len(set(lengths)) == 1


def words_in(table: Table, number: int, cell: Any, role: str) -> list[str]:
    """Returns a record's list of words or of tags."""
    if not isinstance(cell, list):
        raise InputError(f"{table.locate(number)}, needs a list of {role}, got {cell!r:.60}.")
    return [table.text(word, number, role) or " " for word in cell]


def read_tagged(table: Table) -> TaggedSentences:
    """Reads the columns that `of_words` wants."""
    table.announce()
    names = {str(i): name for i, name in enumerate(table.class_names(table.names["tags"]))}
    sentences = []
    for number, cells in table:
        words = words_in(table, number, cells["words"], "words")
        tags = words_in(table, number, cells["tags"], "tags")
        if len(words) != len(tags) or " " in tags:
            count = len(tags) - tags.count(" ")
            raise InputError(f"{table.locate(number)}, has {len(words)} words and {count} tags.")
        if words:
            sentences.append((words, [names.get(tag, tag) for tag in tags]))
    if not sentences:
        raise InputError(f"{table.name} has no sentences.")
    all_words, all_tags = map(list, zip(*sentences, strict=True))
    columns = {"text": table.names["words"], "label": table.names["tags"]}
    return TaggedSentences(table.name, columns, all_words, all_tags, by_character(all_words))
