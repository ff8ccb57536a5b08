"""A corpus: some files, and the rule that divides them into documents."""

import bisect
import copy
import hashlib
import itertools
import json
import logging
import os
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from flax_embed._base import hashing
from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.files import read_lines, suffix
from flax_embed._base.options import Documents
from flax_embed._base.storage import PathLike
from flax_embed.text import in_memory
from flax_embed.text.columns import Columns
from flax_embed.text.listing import find_files
from flax_embed.text.tabular import TABLE_SUFFIXES, Table

logger = logging.getLogger(__name__)

Paths = PathLike | Iterable[PathLike] | in_memory.Data
"""Files and folders, or documents in memory."""

# A passage ends before a space where it can, so that its words tokenize as they would have.
_PASSAGE = re.compile(r".{1,8192}(?:\Z|(?<=\S)(?=\s))|.{1,8191}\W|.{1,8192}", re.DOTALL)


class Corpus:
    """Text files, data files (JSON Lines, CSV, TSV, Parquet), and folders of them, as a stream.

    Args:
      paths: Files and folders. Or the documents themselves: a list of texts or of dictionaries, a
        dictionary of columns, a data frame or a Hugging Face data set.
      documents: What a document is in a text file: a "line", a "block" of lines between blank
        lines, or the whole "file". "auto" takes blocks in a file that has several, and lines
        otherwise. A data file's record is always one document.
      text_column: The column or key that holds a record's text, if its name is not a usual one.
      encoding: That of files without a byte-order mark.

    Attributes:
      files: The files that are read, in order and each once.

    Raises:
      InputError: If a path is missing, or a folder holds no file of text.

    Example:
      >>> import tempfile
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     for name in ("b.txt", "a.txt", ".hidden.txt"):
      ...         Path(folder, name).touch()
      ...     [file.name for file in Corpus(folder).files]
      ['a.txt', 'b.txt']
    """

    def __init__(
        self,
        paths: Paths,
        *,
        documents: Documents = "auto",
        text_column: str | None = None,
        encoding: str = "utf-8",
    ) -> None:
        check_choice("documents", documents, Documents)
        self._copy: _TemporaryCopy | None = None
        data: Any = [paths] if isinstance(paths, str | os.PathLike) else paths
        if isinstance(data, Iterable) and not in_memory.is_frame(data):
            data = list(data)
        if isinstance(paths, str) or (isinstance(data, list) and in_memory.are_paths(data)):
            self.paths = [Path(path) for path in data]
            self.name = ", ".join(map(str, self.paths))
        else:
            self._copy = _TemporaryCopy(Table(data, Columns({"text": text_column}), encoding))
            self.paths = [self._copy.path]
            self.name = in_memory.describe(data)
            text_column, encoding = None, "utf-8"
        if not self.paths:
            raise InputError("The corpus needs at least one file, folder or text.")
        self.documents = documents
        self.text_column = text_column
        self.encoding = encoding
        self.files = self._find_files()

    def _find_files(self) -> list[Path]:
        return find_files(self.paths, check_table=lambda path: next(self._records(path), None))

    @cached_property
    def digest(self) -> str:
        """A hash of the files' contents and of the arguments, whatever the files' names."""
        self._hashed_versions = self._versions()
        parts = [f"{self.documents} {self.text_column} {self.encoding}".encode()]
        for path in self.files:
            with path.open("rb") as file:
                parts.append(hashlib.file_digest(file, "sha256").digest())
            parts.append(b"records" if suffix(path) in TABLE_SUFFIXES else b"text")
        return hashing.digest(b"".join(parts))

    @property
    def cache_key(self) -> str:
        """Everything that `passages` depends on."""
        return f"{self.digest} {self.units}"

    def _versions(self) -> dict[Path, tuple[int, int]]:
        statuses = {path: path.stat() for path in self.files}
        return {path: (status.st_size, status.st_mtime_ns) for path, status in statuses.items()}

    def check_unchanged(self) -> None:
        """Raises if a file was written after `digest` was taken, which then names other text."""
        for path, version in self._versions().items():
            if version != self._hashed_versions[path]:
                raise InputError(f"{path} changed while it was being read. Try again.")

    @cached_property
    def units(self) -> list[str]:
        """What a document is in each file: "line", "block", "file" or "record"."""
        return [self._unit(path) for path in self.files]

    def _unit(self, path: Path) -> str:
        if suffix(path) in TABLE_SUFFIXES:
            return "record"
        if self.documents != "auto":
            return self.documents
        runs = itertools.groupby(map(str.strip, read_lines(path, self.encoding)), bool)
        blocks = itertools.islice(filter(None, (filled for filled, _ in runs)), 2)
        return "block" if len(list(blocks)) == 2 else "line"

    def with_units(self, units: Sequence[str]) -> Self:
        """Returns a copy that takes these `units`, and guesses none."""
        other = copy.copy(self)
        other.units = list(units)
        return other

    def without(self, other: "Corpus") -> "Corpus":
        """Returns the corpus less the files of `other`, or all of it if it has no others."""
        taken = {path.resolve() for path in other.files}
        files = [path for path in self.files if path.resolve() not in taken]
        if len(files) in (0, len(self.files)):
            return self
        logger.info("Left out %d files that are held-out text", len(self.files) - len(files))
        rest = copy.copy(self)
        rest.files = files
        for cached in ("digest", "units"):
            vars(rest).pop(cached, None)
        return rest

    def for_lengths(self) -> Self:
        """Returns the corpus as reports of documents' lengths read it: "auto" takes lines.

        A few stray blank lines among documents look just like the gaps between a few long ones.
        Either guess does for training, but a report would be off by orders of magnitude.
        """
        if self.documents != "auto":
            return self
        return self.with_units(["line" if unit == "block" else unit for unit in self.units])

    def require_documents(self) -> None:
        """Raises if "auto" would join lines into documents, which is only a guess."""
        for path, unit in zip(self.files, self.units, strict=True):
            guessed = self.documents == "auto" and unit == "block"
            if guessed and not all(opens for _, opens in self._lines(path, unit)):
                raise InputError(
                    f"{path} has blank lines between blocks of several lines, so a document could "
                    "be either. Pass `documents='line'` or `documents='block'`."
                )

    def passages(self) -> Iterator[tuple[str, bool]]:
        """Reads all the text, in passages of at most 8,192 characters.

        Yields:
          Each passage, and whether it starts a document. A document's passages add up to its text,
          less blank lines and the white space round each line.

        Raises:
          InputError: If a file cannot be read, or the corpus holds no text.

        Example:
          >>> import tempfile
          >>> with tempfile.TemporaryDirectory() as folder:
          ...     _ = Path(folder, "a.txt").write_text("One,\\ntwo.\\n\\nThree.")
          ...     list(Corpus(folder).passages())
          [('One,', True), ('\\ntwo.', False), ('Three.', True)]
        """
        empty = True
        for path, unit in zip(self.files, self.units, strict=True):
            for text, opens in self._records(path) if unit == "record" else self._lines(path, unit):
                for index, passage in enumerate(split_passages(text)):
                    empty = False
                    yield passage, opens and index == 0
        if empty:
            raise InputError(f"{self.name} holds no text.")

    def numbered_lines(self) -> Iterator[tuple[Path, int, str]]:
        """Yields each line or record that holds text, with its file and line number."""
        for path in self.files:
            if suffix(path) in TABLE_SUFFIXES:
                lines: Iterable[tuple[int, str]] = ((n, c["text"]) for n, c in self._table(path))
            else:
                lines = enumerate(map(str.strip, read_lines(path, self.encoding)), 1)
            yield from ((path, number, text) for number, text in lines if text)

    def split_at(self, bounds: Sequence[int]) -> tuple["Corpus", "Corpus"]:
        """Returns the text outside and the text inside spans that `bounds` start and end."""
        return _Part(self, bounds, held=False), _Part(self, bounds, held=True)

    def _lines(self, path: Path, unit: str) -> Iterator[tuple[str, bool]]:
        opens = True
        for line in read_lines(path, self.encoding):
            if text := line.strip():
                yield text if opens else "\n" + text, opens
                opens = unit == "line"
            elif unit == "block":
                opens = True

    def _table(self, path: Path) -> Table:
        return Table(path, Columns({"text": self.text_column}), self.encoding)

    def announce(self) -> None:
        """Says which column holds the text, once for each header."""
        if self._copy is not None:
            return
        tables = [self._table(path) for path in self.files if suffix(path) in TABLE_SUFFIXES]
        for table in {tuple(table.header): table for table in tables if table.header}.values():
            table.announce()

    def _records(self, path: Path) -> Iterator[tuple[str, bool]]:
        for _, cells in self._table(path):
            yield cells["text"], True


class _TemporaryCopy:
    """Documents from memory in a private file, which is then read and cached like any other."""

    def __init__(self, table: Table) -> None:
        table.announce()
        descriptor, name = tempfile.mkstemp(".jsonl", "flax_embed-")
        self.path = Path(name)
        weakref.finalize(self, self.path.unlink, missing_ok=True)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            for _, cells in table:
                print(json.dumps({"text": cells["text"]}, ensure_ascii=False), file=file)


class _Part(Corpus):
    """The passages of a corpus that start inside some spans, or those that start outside."""

    def __init__(self, whole: Corpus, bounds: Sequence[int], *, held: bool) -> None:
        digest = f"{whole.digest}{'+' if held else '-'}"
        vars(self).update(vars(whole), digest=digest)
        self._bounds = list(bounds)
        self._held = held

    @property
    def cache_key(self) -> str:
        return f"{super().cache_key} {self._bounds}"

    def passages(self) -> Iterator[tuple[str, bool]]:
        offset = passed_before = 0
        for text, opens in super().passages():
            passed = bisect.bisect_right(self._bounds, offset)
            if passed % 2 == self._held:
                yield text, opens or passed != passed_before
            offset += passage_length(text)
            passed_before = passed


def passage_length(passage: str) -> int:
    """Leaves out the break that joins a line to the last, so offsets hold for every unit."""
    return len(passage.removeprefix("\n"))


def split_passages(text: str) -> list[str]:
    """Cuts a text into passages of at most 8,192 characters."""
    return _PASSAGE.findall(text) if len(text) > 8192 or not text else [text]
