"""Writes records to CSV, JSON Lines or Parquet, as a stream."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from flax_embed._base.errors import InputError
from flax_embed._base.files import well_formed
from flax_embed._base.streams import chunked

SUFFIXES = (".csv", ".jsonl", ".parquet")

Record = dict[str, Any]

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠].|[\t\r]", re.DOTALL)
_NUMBER = re.compile(r"[+-](\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?%?")
_GROUP_CHARACTERS = 1 << 22
_ENCODER = msgspec.json.Encoder(enc_hook=str)


def spreadsheet_text(text: str) -> str:
    """Puts an apostrophe before a text that a spreadsheet would run as a formula.

    >>> [spreadsheet_text(text) for text in ("=1+1", "-0.5", "a=b")]
    ["'=1+1", '-0.5', 'a=b']
    """
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _readable(cell: Any) -> Any:
    """Returns a cell whose strings, at any depth, can be encoded."""
    if isinstance(cell, str):
        return well_formed(cell)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, dict):
        return {_readable(key): _readable(value) for key, value in cell.items()}
    return list(map(_readable, cell)) if isinstance(cell, list) else cell


def _as_text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        return _ENCODER.encode(cell).decode()
    return str(cell)


def write_json_lines(path: Path, records: Iterable[Record]) -> None:
    """Writes a record on each line."""
    with path.open("wb") as file:
        for record in records:
            file.write(_ENCODER.encode(_readable(record)) + b"\n")


def write_csv(path: Path, header: Sequence[str], records: Iterable[Record]) -> None:
    """Writes lists as JSON. Without its byte-order mark, Excel would garble any Chinese."""

    def cell(value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        return spreadsheet_text(_as_text(_readable(value)))

    with path.open("w", encoding="utf-8-sig", newline="") as file:
        # All text is quoted, or a spreadsheet that splits at ";" would find formulas inside it.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(cell, header))
        writer.writerows([cell(record.get(name)) for name in header] for record in records)


def _groups(records: Iterable[Record]) -> Iterator[list[Record]]:
    def size(record: Record) -> int:
        return sum(
            64 + len(cell) if isinstance(cell, str | bytes | list) else 64
            for cell in record.values()
        )

    return chunked(records, size, _GROUP_CHARACTERS)


def arrow_types(records: Iterable[Record]) -> dict[str, Any]:
    """Returns each column's Arrow type, or None where its cells have no type in common."""
    import pyarrow

    types: dict[str, Any] = {}
    for group in _groups(map(_readable, records)):
        for name in dict.fromkeys(itertools.chain.from_iterable(group)):
            try:
                found = pyarrow.array([record.get(name) for record in group]).type
                both = [pyarrow.schema([("", t)]) for t in (types.get(name, found), found)]
                merged = pyarrow.unify_schemas(both, promote_options="permissive").types[0]
                types[name] = None if "struct<>" in str(merged) else merged  # Parquet has none.
            except (pyarrow.ArrowException, OverflowError, TypeError):
                types[name] = None
    return types


def write_parquet(path: Path, types: Mapping[str, Any], records: Iterable[Record]) -> None:
    """Writes columns of these Arrow types. One without a type becomes text."""
    import pyarrow.parquet

    def converter(kind: Any) -> Callable[[Any], Any]:
        if kind is None:
            return lambda cell: None if cell is None else _as_text(_readable(cell))
        return (lambda cell: cell) if "binary" in str(kind) else _readable

    converters = {name: converter(kind) for name, kind in types.items()}
    schema = pyarrow.schema((n, pyarrow.string() if t is None else t) for n, t in types.items())
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for group in _groups(records):
            columns = {n: [convert(r.get(n)) for r in group] for n, convert in converters.items()}
            try:
                writer.write_table(pyarrow.table(columns, schema))
            except pyarrow.ArrowException as error:
                raise InputError(f"Parquet cannot hold a cell: {error}. Write .jsonl.") from None
