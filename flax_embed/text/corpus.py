"""A corpus: some files, and the rule that divides them into documents."""

import hashlib
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from flax_embed.errors import InputError, check_choice
from flax_embed.options import Documents
from flax_embed.storage import PathLike
from flax_embed.text.files import check_file, read_lines, suffix
from flax_embed.text.tables import TABLE_SUFFIXES, read_table

logger = logging.getLogger(__name__)

Paths = PathLike | Iterable[PathLike]

_FOUND_IN_FOLDERS = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson", ".parquet")
# A passage ends before a space where it can, so that its words tokenize as they would have.
_PASSAGE = re.compile(r".{1,8192}(?:\Z|(?<=\S)(?=\s))|.{1,8191}\W|.{1,8192}", re.DOTALL)


class Corpus:
    """Text files, tables (JSON Lines, CSV, TSV, Parquet), and folders of them, read as a stream.

    Args:
      paths: Files and folders.
      documents: What a document is in a text file: a line, a block of lines between blank lines,
        or the whole file. "auto" takes blocks in a file that has several, and lines otherwise.
        A table's record is always one document.
      text_column: The column or key that holds a record's text, if its name is not a usual one.
      encoding: Of files without a byte-order mark.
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
        given = [Path(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        if not given:
            raise InputError("The corpus needs at least one file or folder.")
        self.paths, self.name = given, ", ".join(map(str, given))
        self.files = [file for path in given for file in _files(path)]
        self.documents, self.text_column, self.encoding = documents, text_column, encoding

    @cached_property
    def digest(self) -> str:
        """A hash of the files' contents and of how they are read, whatever their names."""
        total = hashlib.sha256(f"{self.documents} {self.text_column} {self.encoding}".encode())
        for path in self.files:
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
            total.update(b"records" if suffix(path) in TABLE_SUFFIXES else b"text")
        return total.hexdigest()[:32]

    @cached_property
    def units(self) -> list[str]:
        """What a document is in each file: "line", "block", "file" or "record"."""
        return [self._unit(path) for path in self.files]

    def _unit(self, path: Path) -> str:
        if suffix(path) in TABLE_SUFFIXES:
            return "record"
        if self.documents != "auto":
            return self.documents
        runs = itertools.groupby(read_lines(path, self.encoding), lambda line: bool(line.strip()))
        blocks = itertools.islice(filter(None, (filled for filled, _ in runs)), 2)
        return "block" if len(list(blocks)) == 2 else "line"

    def passages(self) -> Iterator[tuple[str, bool]]:
        """Yields all the text in pieces of bounded size, each with whether it opens a document."""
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
                rows = read_table(path, {"text": self.text_column}, self.encoding)
                yield from ((path, number, cells["text"]) for number, cells in rows)
            else:
                lines = enumerate(map(str.strip, read_lines(path, self.encoding)), 1)
                yield from ((path, number, text) for number, text in lines if text)

    def split(self) -> tuple["Corpus", "Corpus"]:
        """Returns a training part and a held-out twentieth, of about 400,000 characters at most."""
        characters = sum(len(text) for text, _ in self.passages())
        budget = min(characters // 20, 400_000)
        if len(list(itertools.islice(self.passages(), 2))) < 2:
            raise InputError(
                f"{self.name} is one passage: too little to hold any out. Pass `--valid`."
            )
        period = max(characters // max(budget, 1), 20)
        return _Part(self, budget, period, held=False), _Part(self, budget, period, held=True)

    def _lines(self, path: Path, unit: str) -> Iterator[tuple[str, bool]]:
        opens = True
        for line in read_lines(path, self.encoding):
            if text := line.strip():
                yield text if opens else "\n" + text, opens
                opens = unit == "line"
            elif unit == "block":
                opens = True

    def _records(self, path: Path) -> Iterator[tuple[str, bool]]:
        for _, cells in read_table(path, {"text": self.text_column}, self.encoding):
            yield cells["text"], True


class _Part(Corpus):
    """Deals a corpus out in blocks, of whole documents unless they are long, and keeps one hand."""

    def __init__(self, whole: Corpus, budget: int, period: int, *, held: bool) -> None:
        vars(self).update(vars(whole), digest=f"{whole.digest}{'+' if held else '-'}")
        self._budget, self._period, self._held = budget, period, held

    def passages(self) -> Iterator[tuple[str, bool]]:
        block = size = 0
        for text, opens in super().passages():
            if size > self._budget // (200 if opens else 10):
                block, size = block + 1, 0
                opens |= block % self._period in (1, 2)  # Either side of a held-out block.
            size += len(text)
            if (block % self._period == 1) == self._held:
                yield text, opens


def split_passages(text: str) -> list[str]:
    """Cuts a text into pieces of at most 8,192 characters."""
    return _PASSAGE.findall(text) if len(text) > 8192 or not text else [text]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        check_file(path)
        return [path]
    found: list[Path] = []
    for folder, subfolders, names in os.walk(path):
        # A run or a model inside the corpus's folder is not part of the corpus.
        inside_model = {"run.toml", "model.safetensors"}.intersection(names)
        subfolders[:] = [] if inside_model else [s for s in subfolders if not s.startswith(".")]
        found += [] if inside_model else [Path(folder, n) for n in names if not n.startswith(".")]
    files = sorted(file for file in found if suffix(file) in _FOUND_IN_FOLDERS)
    if not files:
        raise InputError(
            f"{path} holds no {', '.join(_FOUND_IN_FOLDERS)} file. Name other files one by one."
        )
    if others := sorted(set(found).difference(files)):
        logger.warning("Left out %d files of other types, such as %s", len(others), others[0])
    return files
