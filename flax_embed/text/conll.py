"""CoNLL files: a word on each line with its tags, and a blank line after each sentence."""

import collections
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
    rows = list(cells.values())
    word, tag = _choose_columns(path, rows, columns)
    taken = {"text": str(word + 1), "label": str(tag % min(map(len, rows)) + 1)}
    said = (f"{role} from column {taken[role]}" for role in taken if role in columns.named)
    logger.info("%s: %s", path, ", ".join(said))

    contractions = {t for t, row in cells.items() if word and _CONTRACTION.fullmatch(row[0])}
    sentences, previous = Sentences([], [], taken), -1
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
    words: list[list[str]] = [[]]
    tags: list[list[str]] = [[]]
    for line in read_lines(path, encoding):
        cells = _CELL.findall(line)
        if not line.strip() or cells[0] == "-DOCSTART-":
            words.append([])
            tags.append([])
        elif words[-1] or not _FIELD.match(line):
            words[-1].append(cells[0])
            tags[-1].append(cells[-1])
    return Sentences(list(filter(None, words)), list(filter(None, tags)), {})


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
    inline = all("/" in cell for row in cells.values() for cell in row)  # As in "Paris/B-LOC is/O".
    if faulty := {text for text, row in cells.items() if inline or len(row) < 2}:
        number = next(number for number, text in lines.items() if text in faulty)
        raise InputError(
            f"{path}, line {number}, needs one word and its tag, with a tab or a space between "
            f"them, got {lines[number][:60]!r}."
        )


def _choose_columns(path: Path, rows: Sequence[list[str]], columns: Columns) -> tuple[int, int]:
    """Returns the indices of the word and of the tag. The word follows any columns of numbers."""
    width = min(map(len, rows))
    named = {
        role: _index(path, role, name, width)
        for role, name in columns.named.items()
        if name is not None and role != "pair"
    }
    numbered = 0
    while numbered < width - 2 and all(_NUMBER.fullmatch(cells[numbered]) for cells in rows):
        numbered += 1
    if (word := named.get("text")) is None:
        word = _word_column(path, rows, range(numbered, width), columns.trained.get("text"))
    if "label" in named or "label" not in columns.named:
        return word, named.get("label", -1)
    candidates = [c for c in range(numbered, width) if c != word]
    return word, _tag_column(path, rows, candidates, word > 0, columns.trained.get("label"))


def _word_column(
    path: Path, rows: Sequence[list[str]], candidates: range, trained: str | None
) -> int:
    """The word is first, unless that column has tags, or far fewer values than a later one."""
    first, *later = ({cells[c] for cells in rows} for c in candidates)
    has_tags = any(map(_ENTITY_TAG.fullmatch, first)) and Scheme(first).has_places
    if not has_tags and all(len(values) < 2 * len(first) for values in later[:-1]):
        return candidates[0]
    return _settle(path, rows, candidates, trained, "word", "text")


def _index(path: Path, role: str, column: str, width: int) -> int:
    if not (column.isdecimal() and 1 <= int(column) <= width):
        raise InputError(
            f"{path} is a CoNLL file, so `{role}_column` takes a number from 1 to {width}, "
            f"not {column!r}."
        )
    return int(column) - 1


def _tag_column(
    path: Path, rows: Sequence[list[str]], candidates: list[int], unusual: bool, trained: str | None
) -> int:
    """The tag is last. If the word is not first, it is the one column of entity tags."""
    placed = [c for c in candidates if Scheme(cells[c] for cells in rows).has_places]
    if not unusual and placed[-1:] in ([], candidates[-1:]):
        return -1
    if len(candidates) == 1 or (unusual and len(placed) == 1):
        return (placed or candidates)[0]
    return _settle(path, rows, candidates, trained, "tag", "label")


def _settle(
    path: Path,
    rows: Sequence[list[str]],
    candidates: Sequence[int],
    trained: str | None,
    wanted: str,
    flag: str,
) -> int:
    """Returns the column that the model was trained on, or asks for one."""
    for column in candidates:
        if str(column + 1) == trained:
            return column
    examples = ", ".join(f"{c + 1} ({rows[0][c][:20]})" for c in candidates)
    raise InputError(
        f"{path} has several columns that could be the {wanted}: {examples}. "
        f"Give the number of one with `{flag}_column`."
    )
