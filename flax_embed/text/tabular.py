"""The one reader of tabular data: CSV, TSV, JSON, Parquet and data frames, as records."""

import copy
import itertools
import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from flax_embed._base import files
from flax_embed._base.errors import InputError
from flax_embed.text.columns import USUAL_NAMES, Columns, fold, listing
from flax_embed.text.delimited import Delimited

logger = logging.getLogger(__name__)

TYPED_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
"""Of the formats whose cells may be lists."""
TABLE_SUFFIXES = (".csv", ".tsv", *TYPED_SUFFIXES)
_SAMPLE_RECORDS = 50

Record = tuple[int, dict[str, Any]]
"""A record's number in `unit`s, and its cells by role."""


class Table:
    """The wanted columns of a file, or of a data frame or a dictionary of columns.

    Iterating gives every record, empty ones too, with its texts as strings. Each format has a
    source with a `header`, its `records`, and the `unit` in which messages count them.
    """

    def __init__(self, data: Any, columns: Columns, encoding: str = "utf-8") -> None:
        self.name = str(data) if isinstance(data, Path) else f"the {type(data).__name__}"
        self.columns = columns
        self._encoding = encoding
        self._source: _Frame | _Parquet | _Json | Delimited
        if not isinstance(data, Path):
            self._source = _Frame(data)
        elif files.suffix(data) == ".parquet":
            self._source = _Parquet(data)
        elif files.suffix(data) in TYPED_SUFFIXES:
            self._source = _Json(data, encoding)
        else:
            self._source = Delimited(data, columns, encoding)
        self.header = self._source.header

    def with_columns(self, columns: Columns) -> "Table":
        """Returns other columns of the same records, without opening them again."""
        other = copy.copy(self)
        other.columns = columns
        vars(other).pop("names", None)
        return other

    @cached_property
    def names(self) -> dict[str, str]:
        """The name of each role's column."""
        return self.columns.choose(self.name, self.header, self.sample)

    def sample(self, name: str) -> list[Any]:
        """Returns a column's first few cells."""
        records = itertools.islice(self._source.records({"any": name}), _SAMPLE_RECORDS)
        return [cells["any"] for _, cells in records]

    def class_names(self, name: str) -> list[str]:
        """Returns what a column's numbers stand for, if the file says."""
        return self._source.class_names(name) if isinstance(self._source, _Parquet) else []

    def locate(self, number: int) -> str:
        """Says where a record is, for a message."""
        return f"{self.name}, {self._source.unit} {number}"

    def announce(self) -> None:
        """Says which columns are read, and which are left."""
        taken = ", ".join(f"{role} from {name!r}" for role, name in self.names.items())
        left = [name for name in self.header if name.strip() and name not in self.names.values()]
        logger.info("%s: %s%s", self.name, taken, f"; not using {listing(left)}" if left else "")

    def __iter__(self) -> Iterator[Record]:
        if not self.header:
            return
        texts = self.names.keys() & {"text", "pair"}
        for number, cells in self._source.records(self.names):
            for role in texts:
                cells[role] = self.text(cells[role], number, role)
            yield number, cells

    def text(self, cell: Any, number: int, role: str) -> str:
        """Returns a cell as text. A missing value is empty."""
        if isinstance(cell, bytes) and self.columns.as_format_2:
            return str(cell)
        if isinstance(cell, bytes):
            try:
                cell = files.codec(self._encoding).codec_info.decode(cell)[0]
            except UnicodeDecodeError as error:
                raise InputError(
                    f"{self.locate(number)}: the {role} is not valid {error.encoding}. "
                    "Name its encoding with `encoding`."
                ) from None
        if isinstance(cell, str):
            return files.well_formed(cell).strip()
        if isinstance(cell, Iterable):
            raise InputError(f"{self.locate(number)}: the {role} is a {type(cell).__name__}.")
        missing = cell is None or (isinstance(cell, float) and math.isnan(cell))
        return "" if missing else str(cell)


def is_frame(data: object) -> bool:
    """Whether iterating over `data` would give column names or records, and not texts."""
    has_columns = hasattr(type(data), "columns") or hasattr(type(data), "column_names")
    return has_columns or isinstance(data, Mapping)


class _Frame:
    """Columns in memory: a dictionary, or a data frame of pandas, Polars, Arrow or `datasets`."""

    unit = "row"

    def __init__(self, data: Any) -> None:
        keys = data
        if not isinstance(data, Mapping):
            keys = data.column_names if hasattr(type(data), "column_names") else data.columns
        self._data = data
        self._keys = {str(key): key for key in keys}
        self.header = [str(key) for key in keys]
        self._column = cache(self._as_list)  # A column may be an iterator, which is read only once.

    def _as_list(self, name: str) -> Sequence[Any]:
        column = self._data[self._keys[name]]
        if isinstance(column, str | bytes | Mapping) or not isinstance(column, Iterable):
            raise InputError(f"The column {name!r} is a {type(column).__name__}, not a list.")
        if hasattr(column, "isna"):  # pandas has several kinds of missing value.
            return column.astype(object).mask(column.isna(), None).tolist()  # type: ignore[attr-defined]
        return column.to_pylist() if hasattr(column, "to_pylist") else list(column)

    def records(self, names: Mapping[str, str]) -> Iterator[Record]:
        columns = [self._column(name) for name in names.values()]
        if len(set(map(len, columns))) > 1:
            raise InputError(f"The columns {list(names.values())} differ in length.")
        for number, cells in enumerate(zip(*columns, strict=True)):
            yield number, dict(zip(names, cells, strict=True))


class _Parquet:
    unit = "row"

    def __init__(self, path: Path) -> None:
        import pyarrow.parquet

        files.check_file(path)
        self._path = path
        with self._reading():
            self._file = pyarrow.parquet.ParquetFile(path)
            self.header = self._file.schema_arrow.names

    @contextmanager
    def _reading(self) -> Iterator[None]:
        import pyarrow

        try:
            yield
        except pyarrow.ArrowException as error:
            message = f"{self._path} is not a Parquet file that can be read: {error}"
            raise InputError(message) from None

    def records(self, names: Mapping[str, str]) -> Iterator[Record]:
        with self._reading():
            batches = self._file.iter_batches(4096, columns=list(names.values()))
            for number, cells in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
                yield number, {role: cells[name] for role, name in names.items()}

    def class_names(self, name: str) -> list[str]:
        """The `datasets` library keeps them in the file's metadata."""
        stored = json.loads((self._file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        feature = stored.get("info", {}).get("features", {}).get(name, {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return [str(name) for name in feature.get("names", [])]


class _Json:
    """JSON records, whose keys may differ. The header is the keys of the first few."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._path = path
        self._encoding = encoding
        self._array = files.read_json_array(path, encoding)
        self.unit = "line" if self._array is None else "record"
        keys = [key for _, r in itertools.islice(self._objects(), _SAMPLE_RECORDS) for key in r]
        self.header = list({fold(key): key for key in keys}.values())

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        if self._array is None:
            records = files.read_json_lines(self._path, self._encoding)
        else:
            records = enumerate(self._array, 1)
        for number, record in records:
            yield number, record if isinstance(record, dict) else {"text": record}

    def records(self, names: Mapping[str, str]) -> Iterator[Record]:
        for number, record in self._objects():
            yield number, {r: self._cell(number, record, r, name) for r, name in names.items()}

    def _cell(self, number: int, record: dict[str, Any], role: str, name: str) -> Any:
        if name in record:
            return record[name]
        folded = {fold(key): value for key, value in record.items()}
        usual = USUAL_NAMES.get(role, ())
        for key in (fold(name), *(usual if role == "text" and fold(name) in usual else ())):
            if key in folded:
                return folded[key]
        if role in ("any", "pair") or not record:  # Some writers leave out what is empty.
            return None
        raise InputError(
            f"{self._path}, {self.unit} {number}, has no {name!r}; it has {listing(list(record))}."
        )
