"""Named columns from CSV, TSV, JSON Lines and Parquet files, as a stream."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from flax_embed.errors import InputError
from flax_embed.text.files import check_file, read_lines, read_records, suffix, well_formed

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *RECORD_SUFFIXES)

USUAL_NAMES = {
    "text": ("text", "sentence", "sentence1", "text_a", "premise", "review", "content"),
    "pair": ("text_pair", "sentence2", "text_b", "hypothesis"),
    "label": ("label", "score", "class", "category", "target"),
}
_HEADER_WITHIN = 20  # Rows of title that may stand above the header.
_LONGEST_CELL = 2**31 - 1

Columns = Mapping[str, str | None]
"""Each wanted role ("text", "pair", "label") and its column's name, or None for a usual name."""
Row = tuple[int, dict[str, Any]]


def read_table(path: Path, columns: Columns, encoding: str = "utf-8") -> Iterator[Row]:
    """Yields each row's line number and its cells by role. An unnamed "pair" may be absent."""
    if suffix(path) == ".parquet":
        rows = _parquet(path, columns)
    elif suffix(path) in RECORD_SUFFIXES:
        rows = _records(path, columns, encoding)
    else:
        rows = _delimited(path, columns, encoding)
    for number, cells in rows:
        for role in cells.keys() - {"label"}:
            if isinstance(cells[role], dict | list):
                raise InputError(f"{path}, line {number}: the {role} is not text.")
            cells[role] = "" if cells[role] is None else well_formed(str(cells[role])).strip()
        yield number, cells


def _find(header: Sequence[str], columns: Columns) -> dict[str, int]:
    folded, found = [name.strip().casefold() for name in header], {}
    for role, name in columns.items():
        candidates = USUAL_NAMES[role] if name is None else (name.strip().casefold(),)
        if match := next((c for c in candidates if c in folded), None):
            found[role] = folded.index(match)
    return found


def _require(where: str, header: Sequence[str], columns: Columns) -> dict[str, int]:
    found = _find(header, columns)
    for role, name in columns.items():
        wanted = name or " or ".join(USUAL_NAMES[role][:2])
        if role not in found and (role != "pair" or name is not None):
            raise InputError(
                f"{where} has no column named {wanted}; it has {[cell[:30] for cell in header]}. "
                f"Name one with `--{role}-column`."
            )
        if role in found and header.count(header[found[role]]) > 1:
            raise InputError(f"{where} has two columns named {header[found[role]]!r}.")
    return found


def _parquet(path: Path, columns: Columns) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    check_file(path)
    try:
        file = pyarrow.parquet.ParquetFile(path)
        header = file.schema_arrow.names
        names = {role: header[i] for role, i in _require(str(path), header, columns).items()}
        batches = file.iter_batches(4096, columns=list(names.values()))
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield number, {role: row[name] for role, name in names.items()}
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a Parquet file that can be read: {error}") from None


def _records(path: Path, columns: Columns, encoding: str) -> Iterator[Row]:
    for number, record in read_records(path, encoding):
        fields = record if isinstance(record, dict) else {"text": record}
        found, values = (
            _require(f"{path}, line {number},", list(fields), columns),
            list(fields.values()),
        )
        yield number, {role: values[index] for role, index in found.items()}


def _parse(lines: Iterable[str], delimiter: str, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=delimiter,
        quoting=quoting,
        strict=True,
        skipinitialspace=True,
    )
    start = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {start}: {error}") from None


def _locate_header(path: Path, columns: Columns, encoding: str) -> tuple[int, str, list[str]]:
    """Returns the number, delimiter and cells of the first line that names the most columns."""
    top = itertools.islice(read_lines(path, encoding), _HEADER_WITHIN)
    delimiters = "\t,;" if suffix(path) == ".tsv" else ",;\t"
    candidates = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(top, 1)
        for delimiter in sorted(delimiters, key=line.count, reverse=True)
        if line.strip()
    ]
    if not candidates:
        raise InputError(f"{path} has no header in its first {_HEADER_WITHIN} lines.")
    return max(candidates, key=lambda candidate: len(_find(candidate[2], columns)))


def _delimited(path: Path, columns: Columns, encoding: str) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    skipped, delimiter, header = _locate_header(path, columns, encoding)
    found = _require(str(path), header, columns)
    least = max(index for index, name in enumerate(header) if name.strip()) + 1

    def body(quoted: bool) -> Iterator[tuple[int, list[str]]]:
        lines = enumerate(read_lines(path, encoding), 1)
        for number, cells in _parse((line * (n > skipped) for n, line in lines), delimiter, quoted):
            if len(cells) < least or any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"line {number}: {len(cells)} cells under {len(header)} headings")
            yield number, cells

    def count(quoted: bool) -> int:
        try:
            return sum(1 for _ in body(quoted))
        except csv.Error:
            return -1

    # Spreadsheets quote the cells of a tab-separated file and data sets do not, so that there a
    # quote mark is text. Quotes count unless they would merge or break rows.
    quoted = delimiter != "\t" or count(quoted=True) >= count(quoted=False)
    try:
        for number, cells in body(quoted):
            yield number, {role: cells[index] for role, index in found.items()}
    except csv.Error as error:
        raise InputError(
            f"{path}, {error}. Quote any cell that holds {delimiter!r} or '\"'."
        ) from None
