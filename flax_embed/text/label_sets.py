"""Several labels for a text: in a list, in one cell, or in a column each."""

import collections
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from flax_embed._base.errors import InputError
from flax_embed.text.columns import fold

LabelSet = tuple[str, ...]

_SEPARATORS = ("[|｜]", "[;；]", "[,，、]", r"(?<=\d) +(?=\d)")  # The first in a file is its own.
_PUNCTUATION = re.compile("|".join(_SEPARATORS[:3]))
_JOINER = re.compile(r" *[ /+&] *")  # These separate only what are labels by themselves.
_LIST = re.compile(r"\[(.*)\]", re.DOTALL)  # As pandas writes a list or an array into a cell.
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s](?:[^,]*[^,\s])?)""")
_GROUPED_DIGITS = re.compile(r"\D?\d{1,3}([,. ]\d{3})+([.,]\d+)?\D?")
# A number with a decimal comma, and perhaps a unit.
_DECIMAL = re.compile(r"([+-]?|[^\d,|]{0,4}\d+),\d+([eE][+-]?\d+|[^\d,|]{0,8})")
_MARKS = dict.fromkeys(("1", "1.0", "true", "yes", "y", "x", "是"), True)
_MARKS |= dict.fromkeys(("0", "0.0", "false", "no", "n", "否"), False)
_MOSTLY = 0.75  # A column with a few stray cells is taken too, so that those are named.


def _folded(cell: str) -> str:
    return fold(unicodedata.normalize("NFKC", cell))


def _split(separator: str | re.Pattern[str], cell: str) -> list[str]:
    return [name for part in re.split(separator, cell) if (name := part.strip())]


def _listed(cell: str) -> list[str] | None:
    if not (match := _LIST.fullmatch(cell)):
        return None
    if re.fullmatch(r"[\d.\s]*", match[1]):
        return match[1].split()
    with suppress(ValueError):
        return [str(name).strip() for name in json.loads(cell)]
    return ["".join(groups).strip() for groups in _LIST_ITEM.findall(match[1])]


def split_cells(cells: Sequence[str], known: Collection[str] = ()) -> list[list[str]]:
    """Returns the labels in each cell. One that is `known` is never divided.

    >>> split_cells(["card|fee", "", "fee, late | card"])
    [['card', 'fee'], [], ['fee, late', 'card']]
    """
    distinct = [cell for cell in dict.fromkeys(cells) if cell not in known]
    names = {cell: listed for cell in distinct if (listed := _listed(cell)) is not None}
    bare = [cell for cell in distinct if cell not in names]
    separator: Any = next((s for s in _SEPARATORS if any(re.search(s, c) for c in bare)), None)
    whole = {*bare, *known}
    if separator is None and any(_is_compound(cell, whole) for cell in bare):
        separator = _JOINER
    parts = {cell: _split(separator or r"\Z", cell) for cell in bare}
    alone = {name for split in parts.values() for name in split}.union(known)

    def divided(name: str) -> list[str]:
        """A file that was typed by hand may mix its separators."""
        pieces = _split(_PUNCTUATION, name)
        return pieces if name not in known and alone.issuperset(pieces) else [name]

    names |= {cell: [n for name in parts[cell] for n in divided(name)] for cell in bare}
    return [names.get(cell, [cell]) for cell in cells]


def _is_compound(cell: str, cells: Collection[str]) -> bool:
    joined = _JOINER.split(cell)
    return len(joined) > 1 and all(name in cells for name in joined)


def hold_several(cells: Sequence[str], locate: Callable[[int], str]) -> bool:
    """Whether cells hold several labels each. Cells that might be single names are an error.

    They do if they are written as lists, if some have a bar and some have not, or if in half of
    those with a separator, a name that follows it begins another cell.
    """
    distinct = dict.fromkeys(cell for cell in cells if cell)
    lists = [_listed(cell) for cell in distinct]
    # "[0, 10]" and "[10, 20]" may be ranges, and "[other]" a name.
    if None not in lists and (
        len({len(x or ()) for x in lists}) > 1 or re.search("['\"]", "".join(distinct))
    ):
        return bool(distinct)
    narrow = {cell: unicodedata.normalize("NFKC", cell) for cell in distinct}
    anywhere = "|".join(_SEPARATORS)
    parts = {c: [p.strip("'\"[]() ") for p in _split(anywhere, narrow[c])] for c in distinct}
    positions = collections.defaultdict(set)
    for names in parts.values():
        for position, name in enumerate(names):
            positions[name].add(position if len(names) > 1 else None)
    bars_vary = len({cell.count("|") for cell in narrow.values()}) > 1
    doubtful = None
    votes = []
    for cell, names in parts.items():
        if _GROUPED_DIGITS.fullmatch(cell) or _DECIMAL.fullmatch(cell):
            continue
        bar = "|" in narrow[cell]
        numbers = len(names) > 2 and all(map(str.isdigit, names))
        leading = any(positions[name] & {0, None} for name in names[1:])
        moving = len(names) > 1 and any(len(positions[name]) > 1 for name in names)
        if len(names) > 1:
            votes.append((bar and bars_vary) or (leading and narrow[cell][0] not in "[("))
        if bar or numbers or moving or _is_compound(cell, distinct):
            doubtful = doubtful or cell
    if votes and 2 * sum(votes) >= len(votes):
        return True
    if doubtful:
        raise InputError(
            f"{locate(cells.index(doubtful))}: {doubtful!r} could be several labels, or one. Pass "
            "`task='multi_label'` or `task='classification'`."
        )
    return False


def from_lists(lists: Sequence[Sequence[str]]) -> list[LabelSet]:
    """Returns sorted sets. Lists of one length that hold only 0 and 1 have a place for each label.

    >>> from_lists([["b", "a", "b"], []]), from_lists([["0", "1", "1"], ["1", "0", "0"]])
    ([('a', 'b'), ()], [('1', '2'), ('0',)])
    """
    names = {name.casefold() for listed in lists for name in listed}
    lengths = set(map(len, lists))
    if len(lengths) == 1 and max(lengths) > 1 and names <= {"0", "1", "0.0", "1.0", "0.", "1."}:
        lists = [[str(i) for i, mark in enumerate(marks) if float(mark)] for marks in lists]
    return [tuple(sorted(set(listed) - {""})) for listed in lists]


def indicator_columns(samples: Mapping[str, Sequence[str]]) -> list[str]:
    """Returns the columns of 0s and 1s, given some cells of all but the text's.

    There are none unless all the others are ids: one whose cells recur may be the true label.
    """
    found = []
    for name, cells in samples.items():
        filled = [_folded(cell) for cell in cells if cell]
        if name.strip() and sum(cell in _MARKS for cell in filled) >= _MOSTLY * len(filled):
            found.append(name)
        elif len(set(filled)) < len(filled) or any(
            re.fullmatch(r"-?\d*\.\d*[1-9]", c) for c in filled
        ):
            return []
    return found if sum(any(samples[name]) for name in found) > 1 else []


def from_indicators(
    records: Sequence[Mapping[str, str]], locate: Callable[[int], str]
) -> list[LabelSet]:
    """Returns the names of each record's marked columns. Blank means 0 where no cell says 0."""
    with_zeros = {n for r in records for n, cell in r.items() if _MARKS.get(_folded(cell)) is False}
    for index, record in enumerate(records):
        for name, cell in record.items():
            if _folded(cell) not in _MARKS and (cell or name in with_zeros):
                raise InputError(f"{locate(index)}, has {cell[:40]!r} under {name!r}, not 0 or 1.")
    return [tuple(sorted(n for n, cell in r.items() if _MARKS.get(_folded(cell)))) for r in records]
