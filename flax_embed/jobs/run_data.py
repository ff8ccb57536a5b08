"""What a masked-LM run records of its data, so that it resumes with what it began with.

The record, and not today's rules, says how folders are listed, what a document is in each file,
and which text is held out. Runs before format 3 have none. They guessed documents and held text
out as we still do, so a change to either rule must keep the old one here, as the listing is kept.
"""

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from flax_embed._base.errors import InputError
from flax_embed._base.files import check_file
from flax_embed.data.tokenized import TokenizedText
from flax_embed.jobs.run_folder import RunFolder
from flax_embed.jobs.settings import MaskedLMSettings
from flax_embed.text.columns import Columns
from flax_embed.text.corpus import Corpus, Paths
from flax_embed.text.tabular import Table

Value = TypeVar("Value")

_FIRST_LISTING, _LISTING = 1, 2  # Versions of the rule for which files a corpus has.


class RunData:
    """Opens and splits a run's text. Without a `folder`, as in a dry run, nothing is recorded."""

    def __init__(self, settings: MaskedLMSettings, folder: RunFolder[Any] | None = None) -> None:
        self._settings, self._folder = settings, folder
        self.resumed = folder is not None and bool(folder.earlier)

    def _recall(self, name: str, decide: Callable[[], Value]) -> Value:
        return decide() if self._folder is None else self._folder.recall(name, decide)

    def _recall_bounds(self, name: str, decide: Callable[[], ArrayLike]) -> np.ndarray:
        """Increasing offsets are recorded as their differences, which are short."""
        gaps = self._recall(name, lambda: " ".join(map(str, np.diff(decide(), prepend=0))))
        return np.cumsum(np.array(gaps.split(), np.int64))

    def open(self, corpus: Paths, valid: Paths | None) -> tuple[Corpus, Corpus | None]:
        """Returns the corpus, less any files of the held-out text, and the held-out text."""
        unrecorded = self._folder is not None and self._folder.format < 3
        listing = self._recall("listing", lambda: _FIRST_LISTING if unrecorded else _LISTING)
        kind = _FirstListingCorpus if listing == _FIRST_LISTING else Corpus
        reading: dict[str, Any] = {
            name: getattr(self._settings, name) for name in ("documents", "text_column", "encoding")
        }
        text = kind(corpus, **reading)
        text.announce()
        if valid is None:
            return self._with_units("documents", text), None
        held_out = kind(valid, **reading)
        if listing != _FIRST_LISTING:
            text = text.without(held_out)
        return self._with_units("documents", text), self._with_units("valid_documents", held_out)

    def _with_units(self, name: str, corpus: Corpus) -> Corpus:
        """Neighbouring files with the same unit are recorded together, as "3 line, 1 block"."""

        def decide() -> str:
            runs = itertools.groupby(corpus.units)
            return ", ".join(f"{len(list(files))} {unit}" for unit, files in runs)

        runs = map(str.split, self._recall(name, decide).split(", "))
        units = [unit for count, unit in runs for _ in range(int(count))]
        # Another number of files is another corpus, which `depends_on` refuses.
        return corpus.with_units(units) if len(units) == len(corpus.files) else corpus

    def depends_on(self, corpus: Corpus, held_out: Corpus | None) -> None:
        """Records the texts' hashes, which must be those of the run that is resumed."""
        if self._folder is not None:
            digests = {
                "corpus": corpus.digest,
                "held-out text": held_out.digest if held_out else "",
            }
            self._folder.depends_on(**digests)

    def split(self, corpus: Corpus) -> tuple[Corpus, Corpus]:
        """Returns `corpus.split()` as it was when the run began."""
        bounds = self._recall_bounds("held_out_characters", corpus.held_out_bounds)
        return corpus.split_at(bounds.tolist())

    def hold_out(self, text: TokenizedText) -> tuple[TokenizedText, TokenizedText]:
        """Returns `text.hold_out()` as it was when the run began."""
        return text.split_at(self._recall_bounds("held_out_tokens", text.held_out_bounds))

    def check_size(self, name: str, text: TokenizedText) -> None:
        """Raises if the same files no longer give the documents that the run began with."""
        now = f"{text.num_tokens} tokens in {len(text.starts)} documents"
        if (then := self._recall(name, lambda: now)) != now:
            raise InputError(
                f"This run began with {then}, but the same files now read as {now}. "
                "Resume it with the release of flax_embed that began it, or choose a new folder."
            )


class _FirstListingCorpus(Corpus):
    """Lists files and reads tables as runs before format 3 did.

    They followed no link to a folder, took no CSV or TSV file from one, looked through no
    compression but gzip, and read a file as often as it was found.
    """

    _SUFFIXES = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson", ".parquet")

    def _find_files(self) -> list[Path]:
        files = [f for path in self.paths for f in (self._walk(path) if path.is_dir() else [path])]
        for file in files:
            check_file(file)
        return files

    def _table(self, path: Path) -> Table:
        return Table(path, Columns({"text": self.text_column}, as_format_2=True), self.encoding)

    def _walk(self, top: Path) -> list[Path]:
        found = []
        for folder, subfolders, names in os.walk(top):
            if {"run.toml", "model.safetensors"}.intersection(names):
                subfolders.clear()
                continue
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            found += [Path(folder, name) for name in names if not name.startswith(".")]
        return sorted(
            file
            for file in found
            if Path(file.name.lower().removesuffix(".gz")).suffix in self._SUFFIXES
        )
