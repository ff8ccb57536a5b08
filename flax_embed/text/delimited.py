"""CSV and TSV files as people save them: any separator, a title on top, several joined."""

import csv
import itertools
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from flax_embed._base.errors import InputError
from flax_embed._base.files import numbered_lines, suffix
from flax_embed.text.columns import USUAL_NAMES, Columns, fold

_HEADER_WITHIN = 20  # Lines, since a title may stand above the header.
_LONGEST_HEADER = 1 << 20
_LONGEST_CELL = 2**31 - 1
_HEADINGS = {"id", "idx", "index"}.union(*(USUAL_NAMES[r] for r in ("text", "pair", "label")))


class _Line(NamedTuple):
    number: int
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells, less empty ones at the end."""
        return max((i for i, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


class Delimited:
    """A CSV or TSV file. Its records are the rows of pandas, less repeated headers."""

    unit = "line"

    def __init__(self, path: Path, columns: Columns, encoding: str) -> None:
        csv.field_size_limit(_LONGEST_CELL)
        self.path = path
        self.encoding = encoding
        self._columns = columns
        self._header = _locate_header(path, columns, encoding)
        self.header = self._header.cells

    def records(self, names: Mapping[str, str]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields each record's line, and its cell in each of the named columns."""
        indices = {role: self.header.index(name) for role, name in names.items()}
        try:
            for number, cells in self._body(self._quoted):
                yield number, {role: cells[i] for role, i in indices.items()}
        except csv.Error as error:
            fix = f"Quote any cell that holds {self._header.delimiter!r} or '\"'."
            raise InputError(f"{self.path}, {error}. {fix}") from None

    def whole_records(self) -> Iterator[dict[str, Any]]:
        """Yields each record's cells by heading. As in pandas, a repeated one ends in ".1"."""
        names: list[str] = []
        for heading in self.header:
            numbered = (f"{heading}.{number}" for number in itertools.count(1))
            free = (name for name in numbered if name not in (*names, *self.header))
            names.append(next(free) if heading in names else heading)
        for _, cells in self._body(self._quoted):
            yield dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))

    @cached_property
    def _quoted(self) -> bool:
        """Spreadsheets quote the cells of a tab-separated file and data sets do not.

        There, quote marks are text if quoting would break records, or merge what look like whole
        ones. With one column every line looks whole, so that says nothing.
        """

        def count(quoted: bool) -> int:
            try:
                return sum(1 for _ in self._body(quoted))
            except csv.Error:
                return -1

        if self._header.delimiter != "\t":
            return True
        return count(quoted=True) >= (0 if self._header.width == 1 else count(quoted=False))

    def _body(self, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        width = self._header.width
        headings = [fold(name) for name in self.header]
        known = set() if self._columns.as_format_2 else set(headings)
        for number, cells in self._parse(quoted):
            if not any(cell.strip() for cell in cells):
                cells = [""] * width
            elif len(cells) < width or any(cell.strip() for cell in cells[len(headings) :]):
                raise csv.Error(f"line {number}: {len(cells)} cells under {len(headings)} headings")
            elif width > 1 and all(len(c) < 200 and fold(c) in known for c in cells[:width]):
                again = [fold(cell) for cell in cells[:width]]
                if again == headings[:width]:
                    continue
                if sorted(again) == sorted(headings[:width]):
                    raise InputError(
                        f"{self.path}, line {number}, is a second header, in another order. "
                        "Give all records the same order of columns."
                    )
            yield number, cells

    def _parse(self, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        """Yields the records below the header. A blank line is none, but `""` and `,` are."""
        delimiter = self._header.delimiter
        start = self._header.number + 1
        blank = False

        def lines() -> Iterator[str]:
            nonlocal blank
            below = itertools.islice(numbered_lines(self.path, self.encoding), start - 1, None)
            for _, line in below:
                blank = (not line or line.isspace()) and delimiter not in line
                yield line + "\n"

        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(
            lines(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
        )
        number = start
        try:
            for cells in reader:
                if not blank:
                    yield number, cells
                number = start + reader.line_num
        except csv.Error as error:
            raise csv.Error(f"line {number}: {error}") from None


def _locate_header(path: Path, columns: Columns, encoding: str) -> _Line:
    """Returns the first line that names the most columns, if only titles stand above it."""
    first_lines = itertools.islice(numbered_lines(path, encoding), _HEADER_WITHIN)
    top = [(number, line[:_LONGEST_HEADER]) for number, line in first_lines]
    delimiters = "\t,;|" if suffix(path) == ".tsv" else ",;\t|"
    lines = [
        _Line(n, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for n, line in top
        for delimiter in sorted(delimiters, key=line.count, reverse=True)
        if line.strip(delimiters + " ") not in ("", "sep=")
    ]
    if not lines:
        raise InputError(f"{path} has no header in its first {_HEADER_WITHIN} lines.")
    best = max(lines, key=lambda line: len(columns.find(line.cells)))
    given = {fold(name) for name in [*columns.named.values(), *columns.trained.values()] if name}
    if columns.as_format_2 or len((_HEADINGS | given) & set(map(fold, best.cells))) > 1:
        return best
    # One known name may be a mere cell, such as "review", under a header that has none.
    earlier = (line for line in lines if line.number < best.number)
    above = [line for line in earlier if line.delimiter == best.delimiter]
    if best.width > 1:
        rivals = [line for line in above if line.width >= best.width]
    elif all(line.number < best.number - 1 for line in above):  # A blank line sets them apart.
        rivals = []
    else:
        rivals = [line for line in above if line.width == 1 and " " not in line.cells[0].strip()]
    return rivals[0] if rivals and not given & set(map(fold, best.cells)) else best
