"""How `train` and `adapt` listed, read and split a corpus in format 2, which did not record it.

They also guessed documents and held tokens out as we still do, so a change to either rule must
leave the old one here.
"""

import os
from pathlib import Path

from flax_embed._base.files import check_file
from flax_embed.text.columns import Columns
from flax_embed.text.corpus import Corpus, passage_length
from flax_embed.text.tabular import Table


class Format2Corpus(Corpus):
    """Lists files and reads tables as runs of format 2 did.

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

    def without(self, other: Corpus) -> "Format2Corpus":
        """Held-out files inside the corpus's folder were trained on."""
        return self


def format_2_held_out_characters(corpus: Corpus) -> list[int]:
    """Returns the bounds of `adapt`'s held-out text: every twentieth stretch or so."""
    characters = sum(len(text) for text, _ in corpus.passages())
    budget = min(characters // 20, 400_000)
    period = max(characters // max(budget, 1), 20)
    bounds = []
    stretch = size = offset = 0
    for text, opens in corpus.passages():
        if size > budget // (200 if opens else 10):
            stretch, size = stretch + 1, 0
            if stretch % period in (1, 2):  # Either side of a held-out stretch.
                bounds.append(offset)
        size += len(text)
        offset += passage_length(text)
    return [*bounds, offset] if len(bounds) % 2 else bounds
