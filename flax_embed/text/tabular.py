"""The one reader of tabular data: CSV, TSV, JSON, Parquet and data in memory, as records."""

import copy
import itertools
import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from flax_embed._base import files
from flax_embed._base.errors import InputError
from flax_embed.text import in_memory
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
    """The wanted columns of a file, or of data in memory.

    Iterating gives every record, empty ones too, with its texts as strings. Each format has a
    source with a `header`, its `records`, and the `unit` in which messages count them.
    """

    def __init__(self, data: Any, columns: Columns, encoding: str = "utf-8") -> None:
        self.name = in_memory.describe(data)
        self.columns = columns
        self._encoding = encoding
        self._data = data
        self._source: in_memory.Frame | _Parquet | _Objects | Delimited
        if in_memory.has_columns(data):
            self._source = in_memory.Frame(data)
        elif not isinstance(data, Path):
            records = in_memory.as_records(data)
            self._source = _Objects(self.name, "item", lambda: enumerate(records))
        elif files.suffix(data) == ".parquet":
            self._source = _Parquet(data)
        elif files.suffix(data) in TYPED_SUFFIXES:
            self._source = _json_objects(data, encoding)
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

    def cells(self, names: Mapping[str, str]) -> Iterator[Record]:
        """Yields every record's cells in some other columns, under the keys of `names`."""
        return self._source.records(names)

    def class_names(self, name: str) -> list[str]:
        """Returns what a column's numbers stand for, if the data says."""
        if isinstance(self._source, _Parquet):
            return self._source.class_names(name)
        return in_memory.feature_names(self._data, name)

    @property
    def is_typed(self) -> bool:
        """Whether cells may be lists."""
        return not isinstance(self._source, Delimited)

    @property
    def schema(self) -> Any:
        """The Arrow schema of a Parquet file, or else None."""
        return self._source.schema if isinstance(self._source, _Parquet) else None

    def whole_records(self) -> Iterator[dict[str, Any]]:
        """Yields every record with all of its cells, by column and as they are stored."""
        return self._source.whole_records()

    def locate(self, number: int) -> str:
        """Says where a record is, for a message."""
        return f"{self.name}, {self._source.unit} {number}"

    def announce(self, labels: Sequence[str] = ()) -> None:
        """Says which columns are read, and which are left. `labels` have a column each."""
        taken = ", ".join(f"{role} from {name!r}" for role, name in self.names.items())
        if labels:
            taken += f", labels from {listing(labels)}"
        used = {*self.names.values(), *labels}
        left = [name for name in self.header if name.strip() and name not in used]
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


class _Parquet:
    unit = "row"

    def __init__(self, path: Path) -> None:
        import pyarrow.parquet

        files.check_file(path)
        self._path = path
        with self._reading():
            self._file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
            self.schema = self._file.schema_arrow
        self.header = self.schema.names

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

    def whole_records(self) -> Iterator[dict[str, Any]]:
        return (cells for _, cells in self.records({name: name for name in self.header}))

    def class_names(self, name: str) -> list[str]:
        """The `datasets` library keeps them in the file's metadata."""
        stored = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
        feature = stored.get("info", {}).get("features", {}).get(name, {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return [str(name) for name in feature.get("names", [])]


def _json_objects(path: Path, encoding: str) -> "_Objects":
    if (array := files.read_json_array(path, encoding)) is None:
        return _Objects(str(path), "line", lambda: files.read_json_lines(path, encoding))
    return _Objects(str(path), "record", lambda: enumerate(array, 1))


class _Objects:
    """JSON records or dictionaries, whose keys may differ. The header is that of the first few."""

    def __init__(self, name: str, unit: str, read: Callable[[], Iterator[tuple[int, Any]]]) -> None:
        self._name = name
        self._read = read
        self.unit = unit
        keys = [key for _, r in itertools.islice(self._objects(), _SAMPLE_RECORDS) for key in r]
        self.header = list({fold(key): key for key in keys}.values())

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in self._read():
            yield number, record if isinstance(record, dict) else {"text": record}

    def whole_records(self) -> Iterator[dict[str, Any]]:
        return (record for _, record in self._objects())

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
            f"{self._name}, {self.unit} {number}, has no {name!r}; it has {listing(list(record))}."
        )
