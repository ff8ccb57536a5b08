"""CoNLL files: a word on each line with its tags, and a blank line after each sentence."""

import logging
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from flax_embed.errors import InputError
from flax_embed.text.columns import Columns
from flax_embed.text.entities import Scheme
from flax_embed.text.files import numbered_lines, read_lines

logger = logging.getLogger(__name__)

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".bmes")
_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U numbers contractions 1-2, and elided words 1.1.
_CELL = re.compile(r"[^ \t]+")  # Other kinds of space may be words.
_FIELD = re.compile(r"# .*[=:] ")
_HEADER = re.compile(r"(?i)(\w+\s+)?(word|token)s?\s+(\w+\s+)*(\w+_)?(tag|label|ner)s?\s*")


class Sentences(NamedTuple):
    """Each sentence's words and their tags, and the numbers of the columns that held them."""

    words: list[list[str]]
    tags: list[list[str]]
    columns: dict[str, str]


class _Line(NamedTuple):
    number: int
    text: str
    opens: bool


def read_conll(
    path: Path,
    encoding: str,
    columns: Columns,
) -> Sentences:
    """Reads a file, whose columns are named by their numbers, from 1.

    If no "label" is wanted, the tags are whatever the last column holds.
    """
    need_tags = "label" in columns.named
    word_column, tag_column = columns.named["text"], columns.named.get("label")
    if columns.as_format_2:
        return _first_and_last(path, encoding)
    lines = _word_lines(path, encoding)
    rows = _cells(lines)
    for line, cells in zip(lines, rows, strict=True):
        if len(cells) < 2 and need_tags:
            raise InputError(
                f"{path}, line {line.number}, needs a word and a tag, got {line.text[:60]!r}."
            )
    width = min(map(len, rows))
    numbered = 0
    while numbered < width - 2 and all(_NUMBER.fullmatch(cells[numbered]) for cells in rows):
        numbered += 1
    word = numbered if word_column is None else _index(path, "text", word_column, width)
    if not need_tags:
        tag = -1
    elif tag_column is None:
        tag = _tag_column(
            path, rows, range(word + 1, width), numbered > 0, columns.trained.get("label")
        )
    else:
        tag = _index(path, "label", tag_column, width)
    taken = f", tags from column {tag % width + 1}" if need_tags else ""
    logger.info("%s: words from column %d%s", path, word + 1, taken)

    words: list[list[str]] = []
    tags: list[list[str]] = []
    for line, cells in zip(lines, rows, strict=True):
        if line.opens:
            words.append([])
            tags.append([])
        if not numbered or cells[0].isdigit():
            words[-1].append(cells[word])
            tags[-1].append(cells[tag])
    return Sentences(words, tags, {"text": str(word + 1), "label": str(tag % width + 1)})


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


def _word_lines(path: Path, encoding: str) -> list[_Line]:
    """Returns the lines that hold a word. One that begins with "#" may, or may be a comment."""
    lines = list(numbered_lines(path, encoding))
    tags = {"#"} | {text.split()[-1] for _, text in lines if text.strip() and text[0] != "#"}

    def is_comment(text: str) -> bool:
        last = text.split()[-1]
        tagged = len(text.split()) > 1 and (last in tags or re.fullmatch(r"[BISU]-\w+", last))
        return bool(_FIELD.match(text)) or not tagged

    kept: list[_Line] = []
    opens = True
    for number, text in lines:
        if not text.strip() or text.startswith("-DOCSTART-"):
            opens = True
        elif not (opens and (_HEADER.fullmatch(text) or (text[0] == "#" and is_comment(text)))):
            kept.append(_Line(number, text, opens))
            opens = False
    if not kept:
        raise InputError(f"{path} has no sentences.")
    return kept


def _cells(lines: Sequence[_Line]) -> list[list[str]]:
    """Divides lines at tabs, or else at spaces. A word may hold spaces, or be one."""
    tabbed = [line.text.strip() for line in lines if "\t" in line.text.strip()]
    tabs_only = len(tabbed) < 3 or not all(" " in text.partition("\t")[0] for text in tabbed)
    spaced = [len(_CELL.findall(line.text)) for line in lines if "\t" not in line.text.strip()]
    usual = min(statistics.multimode(spaced), default=0)

    def divide(text: str) -> list[str]:
        cells = _CELL.findall(text)
        if len(cells) == 1 and text[0] in " \t":
            return [" ", *cells]
        if "\t" in text.strip() and tabs_only:
            first, *rest = (cell.strip(" ") for cell in text.split("\t") if cell.strip(" "))
            return [first, *rest] if len(rest) > 1 else [first, *_CELL.findall("".join(rest))]
        if len(cells) > usual > 1 and not cells[0].isdigit():
            return [" ".join(cells[: 1 - usual]), *cells[1 - usual :]]
        return cells

    return [divide(line.text) for line in lines]


def _index(path: Path, role: str, column: str, width: int) -> int:
    if not (column.isdecimal() and 1 <= int(column) <= width):
        raise InputError(
            f"{path} is a CoNLL file, so `--{role}-column` takes a number from 1 to {width}, "
            f"not {column!r}."
        )
    return int(column) - 1


def _tag_column(
    path: Path, rows: Sequence[list[str]], candidates: range, numbered: bool, trained: str | None
) -> int:
    """The tag is last. In a file that numbers its words, it is the one column of entity tags."""
    placed = [c for c in candidates if Scheme(cells[c] for cells in rows).has_places]
    if len(candidates) <= 1 or (not numbered and placed[-1:] in ([], [candidates[-1]])):
        return -1
    if numbered and len(placed) == 1:
        return placed[0]
    if trained in [str(c + 1) for c in candidates]:
        return int(trained) - 1
    examples = ", ".join(f"{c + 1} ({rows[0][c][:20]})" for c in candidates)
    raise InputError(
        f"{path} has several columns that could be the tag: {examples}. "
        "Give the number of one with `--label-column`."
    )
