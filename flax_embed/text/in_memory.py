"""Data in memory: lists, dictionaries of columns, data frames and Hugging Face data sets.

They are known by what they can do, so none of their libraries is imported.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import cache
from pathlib import Path
from typing import Any

from flax_embed._base.errors import InputError
from flax_embed._base.storage import PathLike
from flax_embed.text.columns import listing

Data = PathLike | Iterable[Any] | Any
"""A file; or a list, a dictionary of columns, a data frame or a Hugging Face data set."""

_TUPLES = {2: ("text", "label"), 3: ("text", "text_pair", "label")}
_LONGEST_PATH = 1024
_FILE_NAME = re.compile(r".*\w\.[A-Za-z][A-Za-z0-9]{0,7}")
_SENTENCE_END = re.compile(r"[\w\"')][.!?]+(\s|$)|[，。！？；\n]")


def as_path(data: Data) -> Any:
    """Returns a file's name as a `Path`, and data in memory as it is."""
    return Path(data) if isinstance(data, str | os.PathLike) else data


def describe(data: Any) -> str:
    """Returns what messages call a file, or some data in memory."""
    return str(data) if isinstance(data, Path) else f"the {type(data).__name__}"


def is_frame(data: object) -> bool:
    """Whether iterating over `data` would give column names or records, and not texts."""
    has_columns = hasattr(type(data), "columns") or hasattr(type(data), "column_names")
    return has_columns or isinstance(data, Mapping)


def are_paths(items: Sequence[Any]) -> bool:
    """Whether a list names files and folders, perhaps mistyped ones, or else holds the data.

    >>> are_paths(["notes.txt", "more"]), are_paths(["The cat purrs.", "猫在叫。"])
    (True, False)
    """
    if not all(isinstance(item, str) for item in items):
        return any(isinstance(item, os.PathLike) for item in items)
    filled = [item for item in items if item.strip()]
    if 2 * sum(map(_may_be_path, filled[:1000])) >= len(filled[:1000]):
        return True
    short = (item for item in filled if len(item) < _LONGEST_PATH)
    if file := next((s for s in short if _FILE_NAME.fullmatch(s) and _exists(s)), None):
        raise InputError(f"The list holds both texts and the file {file}. Pass one kind.")
    # A name such as "my corpus" is far likelier to be a mistyped folder than a whole corpus.
    return len(filled) == 1 and len(filled[0]) < 100 and not _SENTENCE_END.search(filled[0])


def _may_be_path(text: str) -> bool:
    if len(text) >= _LONGEST_PATH or "\n" in text:
        return False
    one_word = text.isascii() and " " not in text and len(text) < 256
    return one_word or bool(_FILE_NAME.fullmatch(text)) or _exists(text)


def _exists(text: str) -> bool:
    return os.path.exists(text)  # noqa: PTH110  # `Path.exists` raises for a name that is too long.


def plain(cell: Any) -> Any:
    """Returns an array, a tuple or a set as a list, and an array library's scalar as Python's."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, tuple | set | frozenset):
        return list(cell) if isinstance(cell, tuple) else sorted(cell, key=str)
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(type(cell), method):
            return getattr(cell, method)()
    return cell


def as_records(data: Any) -> list[Any]:
    """Returns each item of a list as a dictionary or a text. A tuple ends with its label."""
    if not isinstance(data, Iterable):
        raise InputError(f"Expected a file, a list or a data frame, got {data!r:.60}.")
    records: list[Any] = []
    for number, item in enumerate(data):
        if isinstance(item, Mapping):
            records.append({str(name): plain(cell) for name, cell in item.items()})
        elif hasattr(item, "_asdict"):
            records.append({name: plain(cell) for name, cell in item._asdict().items()})
        elif not isinstance(cells := plain(item), list):
            records.append(cells)
        elif len(cells) in _TUPLES and (not records or len(cells) == len(records[0])):
            records.append(dict(zip(_TUPLES[len(cells)], map(plain, cells), strict=True)))
        else:
            raise InputError(
                f"{describe(data)}, item {number}, has {len(cells)} parts. Pass (text, label) or "
                "(text, pair, label) for every example, or {'text': texts, 'label': labels}."
            )
    return records


def with_named_pairs(data: Any) -> Any:
    """Returns a list of pairs as records. `as_records` would take each for a labelled text."""
    if not isinstance(data, list | tuple):
        return data
    return [
        dict(zip(_TUPLES[3], item, strict=False)) if type(item) in (tuple, list) else item
        for item in data
    ]


def feature_names(data: Any, column: str) -> list[str]:
    """Returns what a column's numbers stand for in a Hugging Face data set."""
    features = data.features if hasattr(type(data), "features") else None
    feature = features.get(column) if isinstance(features, Mapping) else None
    feature = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
    return [str(name) for name in getattr(feature, "names", None) or ()]


def has_columns(data: Any) -> bool:
    """Whether `Frame` can read the data. A data set that streams gives only records."""
    return is_frame(data) and isinstance(data, Sized)


class Frame:
    """Columns in memory: a dictionary, or a data frame of pandas, Polars, Arrow or `datasets`."""

    unit = "row"

    def __init__(self, data: Any) -> None:
        keys = data
        if not isinstance(data, Mapping):
            keys = data.column_names if hasattr(type(data), "column_names") else data.columns
        elif data and all(hasattr(type(part), "column_names") for part in data.values()):
            raise InputError(
                f"The {type(data).__name__} holds the splits {listing(list(map(str, data)))}. "
                f"Pass one, such as data[{next(iter(data))!r}]."
            )
        self._data = data
        self._keys = {str(key): key for key in keys}
        self.header = [str(key) for key in keys]
        self._column = cache(self._as_list)  # A column may be an iterator, which is read only once.

    def _as_list(self, name: str) -> Sequence[Any]:
        column = self._data[self._keys[name]]
        if isinstance(column, str | bytes | Mapping) or not isinstance(column, Iterable):
            raise InputError(f"The column {name!r} is a {type(column).__name__}, not a list.")
        if hasattr(column, "isna"):  # pandas has several kinds of missing value.
            column = column.astype(object).mask(column.isna(), None)  # type: ignore[attr-defined]
        return list(map(plain, plain(column)))

    def records(self, names: Mapping[str, str]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields each row's number, and its cell in each of the named columns."""
        columns = [self._column(name) for name in names.values()]
        if len(set(map(len, columns))) > 1:
            raise InputError(f"The columns {list(names.values())} differ in length.")
        for number, cells in enumerate(zip(*columns, strict=True)):
            yield number, dict(zip(names, cells, strict=True))

    def whole_records(self) -> Iterator[dict[str, Any]]:
        """Yields each row's cells by column."""
        return (cells for _, cells in self.records({name: name for name in self.header}))
