"""CoNLL files: a word on each line with its tags, and a blank line after each sentence."""

import collections
import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from flax_embed._base.errors import InputError
from flax_embed._base.files import numbered_lines, read_lines
from flax_embed.text.columns import Columns
from flax_embed.text.entities import Scheme

logger = logging.getLogger(__name__)

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".bmes")
_CONTRACTION = re.compile(r"\d+[-.]\d+")  # CoNLL-U numbers those 1-2, and elided words 1.1.
_NUMBER = re.compile(rf"\d+|{_CONTRACTION.pattern}")
_ENTITY_TAG = re.compile(r"[BISU]-\w+")
_CELL = re.compile(r"[^ \t]+")  # Other kinds of space may be words.
_FIELD = re.compile(r"# .*[=:] ")
_HEADER = re.compile(r"(?i)(\w+\s+)?(word|token)s?\s+(\w+\s+)*(\w+_)?(tag|label|ner)s?\s*")


class Sentences(NamedTuple):
    """Each sentence's words and their tags, and the numbers of the columns that held them."""

    words: list[list[str]]
    tags: list[list[str]]
    columns: dict[str, str]


def read_conll(path: Path, encoding: str, columns: Columns) -> Sentences:
    """Reads a file, whose columns are named by their numbers, from 1.

    If no "label" is wanted, the tags are whatever the last column holds.
    """
    if columns.as_format_2:
        return _first_and_last(path, encoding)
    lines = _word_lines(path, encoding)
    # Most lines recur, so each distinct one is divided once.
    cells = _cells(collections.Counter(lines.values()))
    if "label" in columns.named:
        _check_tagged(path, lines, cells)
    grid = _Grid(path, list(cells.values()), columns)
    word = grid.word_column()
    tag = grid.tag_column(word)
    taken = {"text": str(word + 1), "label": str(tag % grid.width + 1)}
    said = (f"{role} from column {taken[role]}" for role in taken if role in columns.named)
    logger.info("%s: %s", path, ", ".join(said))

    contractions = {t for t, parts in cells.items() if word and _CONTRACTION.fullmatch(parts[0])}
    sentences = Sentences([], [], taken)
    previous = -1
    for number, text in lines.items():
        if number > previous + 1:
            sentences.words.append([])
            sentences.tags.append([])
        if text not in contractions:
            sentences.words[-1].append(cells[text][word])
            sentences.tags[-1].append(cells[text][tag])
        previous = number
    return sentences


def _first_and_last(path: Path, encoding: str) -> Sentences:
    """Reads a file as the run folders of format 2 did."""

    def is_break(line: str) -> bool:
        return not line.strip() or _CELL.findall(line)[0] == "-DOCSTART-"

    sentences = Sentences([], [], {})
    for breaks, block in itertools.groupby(read_lines(path, encoding), is_break):
        lines = list(map(_CELL.findall, itertools.dropwhile(_FIELD.match, block)))
        if lines and not breaks:
            sentences.words.append([cells[0] for cells in lines])
            sentences.tags.append([cells[-1] for cells in lines])
    return sentences


def _word_lines(path: Path, encoding: str) -> dict[int, str]:
    """Returns the lines that hold a word, by number. One that begins with "#" may be a comment."""
    lines = dict(numbered_lines(path, encoding))
    distinct = {text for text in lines.values() if text.strip()}
    tags = {"#"} | {text.split()[-1] for text in distinct if text[0] != "#"}

    def is_comment(text: str) -> bool:
        *word, last = text.split()
        tagged = word and (last in tags or _ENTITY_TAG.fullmatch(last))
        return bool(_FIELD.match(text)) or not tagged

    words = {text for text in distinct if not text.startswith("-DOCSTART-")}
    preambles = {t for t in words if _HEADER.fullmatch(t) or (t[0] == "#" and is_comment(t))}
    kept: dict[int, str] = {}
    for number, text in lines.items():
        if text in words and (text not in preambles or number - 1 in kept):
            kept[number] = text
    if not kept:
        raise InputError(f"{path} has no sentences.")
    return kept


def _cells(counts: Mapping[str, int]) -> dict[str, list[str]]:
    """Divides each line at tabs, or else at spaces. A word may hold spaces, or be one."""
    tabbed = [text.strip() for text in counts if "\t" in text.strip()]
    tabs_only = len(tabbed) < 3 or not all(" " in text.partition("\t")[0] for text in tabbed)
    widths = collections.Counter[int]()
    for text, count in counts.items():
        if "\t" not in text.strip():
            widths[len(_CELL.findall(text))] += count
    usual = max(sorted(widths), key=widths.__getitem__, default=0)

    def divide(text: str) -> list[str]:
        cells = _CELL.findall(text)
        if len(cells) == 1 and text[0] in " \t":
            return [" ", *cells]
        if "\t" in text.strip() and tabs_only:
            first, *rest = (cell.strip(" ") for cell in text.split("\t") if cell.strip(" "))
            return [first, *rest] if len(rest) > 1 else [first, *_CELL.findall("".join(rest))]
        if len(cells) > usual > 1 and not (usual > 2 and cells[0].isdigit()):
            return [" ".join(cells[: 1 - usual]), *cells[1 - usual :]]
        return cells

    return {text: divide(text) for text in counts}


def _check_tagged(path: Path, lines: Mapping[int, str], cells: Mapping[str, list[str]]) -> None:
    inline = all(
        "/" in cell for parts in cells.values() for cell in parts
    )  # As in "Paris/B-LOC is/O".
    if faulty := {text for text, parts in cells.items() if inline or len(parts) < 2}:
        number = next(number for number, text in lines.items() if text in faulty)
        raise InputError(
            f"{path}, line {number}, needs one word and its tag, with a tab or a space between "
            f"them, got {lines[number][:60]!r}."
        )


class _Grid:
    """A file's distinct lines as cells. Finds the indices of the word's column and the tag's."""

    def __init__(self, path: Path, lines: Sequence[list[str]], columns: Columns) -> None:
        self._path = path
        self._lines = lines
        self._columns = columns
        self.width = min(map(len, lines))
        self._skip = 0  # Leading columns of numbers.
        while self._skip < self.width - 2 and all(map(_NUMBER.fullmatch, self._values(self._skip))):
            self._skip += 1

    def word_column(self) -> int:
        """The word is first, unless that column has tags, or far fewer values than a later one."""
        if (named := self._named("text")) is not None:
            return named
        candidates = range(self._skip, self.width)
        first, *later = map(self._values, candidates)
        has_tags = any(map(_ENTITY_TAG.fullmatch, first)) and Scheme(first).marks_boundaries
        if not has_tags and all(len(values) < 2 * len(first) for values in later[:-1]):
            return candidates[0]
        return self._trained("text", "word", candidates)

    def tag_column(self, word: int) -> int:
        """The tag is last. If the word is not first, it is the one column of entity tags."""
        if "label" not in self._columns.named:
            return -1
        if (named := self._named("label")) is not None:
            return named
        candidates = [column for column in range(self._skip, self.width) if column != word]
        entities = [c for c in candidates if Scheme(self._values(c)).marks_boundaries]
        if word == 0 and entities[-1:] in ([], candidates[-1:]):
            return -1
        if len(candidates) == 1 or (word > 0 and len(entities) == 1):
            return (entities or candidates)[0]
        return self._trained("label", "tag", candidates)

    def _values(self, column: int) -> set[str]:
        return {cells[column] for cells in self._lines}

    def _named(self, role: str) -> int | None:
        """Returns the column that the user gave, if any."""
        if (name := self._columns.named.get(role)) is None:
            return None
        if not (name.isdecimal() and 1 <= int(name) <= self.width):
            raise InputError(
                f"{self._path} is a CoNLL file, so `{role}_column` takes a number from 1 to "
                f"{self.width}, not {name!r}."
            )
        return int(name) - 1

    def _trained(self, role: str, noun: str, candidates: Sequence[int]) -> int:
        """Returns the column that the model was trained on, or asks for one."""
        for column in candidates:
            if str(column + 1) == self._columns.trained.get(role):
                return column
        examples = ", ".join(f"{c + 1} ({self._lines[0][c][:20]})" for c in candidates)
        raise InputError(
            f"{self._path} has several columns that could be the {noun}: {examples}. "
            f"Give the number of one with `{role}_column`."
        )
