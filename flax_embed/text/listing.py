"""Which files the paths of a corpus stand for."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from flax_embed._base.errors import InputError
from flax_embed._base.files import check_file, suffix

logger = logging.getLogger(__name__)

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson", ".parquet")
_DELIMITED_SUFFIXES = (".csv", ".tsv")  # As often a corpus's metadata as its text.
_MODEL_FILES = {"run.toml", "model.safetensors"}


def find_files(paths: Sequence[Path], check_table: Callable[[Path], object]) -> list[Path]:
    """Returns the files that are named and those in the folders, each once.

    Args:
      paths: Files and folders.
      check_table: Raises `InputError` for a CSV or TSV file without a text column.
    """
    found = [f for p in paths for f in (_in_folder(p, check_table) if p.is_dir() else [p])]
    distinct: dict[Path, Path] = {}
    for file in found:
        check_file(file)
        distinct.setdefault(file.resolve(), file)
    if repeats := len(found) - len(distinct):
        logger.info("Left out %d links to, or repeats of, files that are read already", repeats)
    return list(distinct.values())


def _in_folder(folder: Path, check_table: Callable[[Path], object]) -> list[Path]:
    files = []
    others = []
    refusals = []
    for file in sorted(_walk(folder)):
        if suffix(file) in _TEXT_SUFFIXES:
            files.append(file)
        elif suffix(file) in _DELIMITED_SUFFIXES:
            try:
                check_table(file)
                files.append(file)
            except InputError as error:
                refusals.append(error)
        else:
            others.append(file)
    if refusals and all(file.stem.lower() == "readme" for file in files):
        raise refusals[0]  # The CSV files must be the corpus.
    if not files:
        suffixes = ", ".join(_TEXT_SUFFIXES + _DELIMITED_SUFFIXES)
        raise InputError(f"{folder} holds no {suffixes} file. Name other files one by one.")
    if refusals:
        logger.warning(
            "Left out %d CSV or TSV files that give no text. %s", len(refusals), refusals[0]
        )
    if others:
        logger.warning("Left out %d files of other types, such as %s", len(others), others[0])
    return files


def _walk(top: Path) -> Iterator[Path]:
    """Yields the files below `top`, except hidden ones and those of runs and models.

    Links to folders are followed last, so that a folder goes by its own name where it has one.
    """
    pending = deque([top])
    visited = set(top.resolve().parents)  # A link to one of these leads back into `top`.
    while pending:
        folder = pending.popleft()
        if (real := folder.resolve()) in visited:
            continue
        visited.add(real)
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        if any(entry.name in _MODEL_FILES for entry in entries):
            continue
        for entry in entries:
            path = folder / entry.name
            if entry.name.startswith(".") or entry.name == "lost+found":
                continue
            if not path.is_dir():
                yield path
            elif not entry.is_symlink():
                pending.appendleft(path)
            elif path.resolve() not in real.parents:
                pending.append(path)
