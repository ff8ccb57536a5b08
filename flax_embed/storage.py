"""Where caches live, and how to write a file or folder whole or not at all."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
from filelock import FileLock

from flax_embed.errors import InputError

PathLike = str | os.PathLike[str]
LOCK = ".lock"
_SCRATCH_SUFFIX = ".partial"
_INCOMING = ".incoming"


def cache_folder(name: str) -> Path:
    """Returns a folder under `$FLAX_EMBED_CACHE`, or under the user's cache folder."""
    root = os.environ.get("FLAX_EMBED_CACHE") or platformdirs.user_cache_dir("flax_embed")
    folder = Path(root, name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which becomes `path` if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}{_SCRATCH_SUFFIX}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        _remove(scratch)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def clear_scratch(folder: Path, name: str = "*") -> None:
    """Deletes what killed writers left of `name`. The caller must hold a lock on it."""
    for scratch in folder.glob(f".{name}.{'[0-9a-f]' * 32}{_SCRATCH_SUFFIX}"):
        _remove(scratch)


@contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files replace the model in `folder` if the block succeeds.

    The folder may hold other things, so it cannot be swapped whole. Instead one rename commits the
    new files, and whoever comes next, writer or reader, moves them into place.
    """
    folder.mkdir(parents=True, exist_ok=True)
    finish_replacing(folder)
    with replacing(folder / _INCOMING) as scratch:
        scratch.mkdir()
        yield scratch
    finish_replacing(folder)


def finish_replacing(folder: Path) -> None:
    """Moves committed files into place. No library opens a mixture: config.json comes last."""
    incoming, key = folder / _INCOMING, "config.json"
    if not incoming.is_dir() or incoming.is_symlink():
        return
    with FileLock(incoming / LOCK):
        if (incoming / key).exists():
            if (folder / key).exists():
                (folder / "modules.json").unlink(missing_ok=True)  # The old model's pooling rules.
                (folder / key).unlink()
            for name in sorted(contents(incoming), key=lambda name: name == key):
                if (incoming / name).is_dir():
                    _remove(folder / name)
                (incoming / name).replace(folder / name)
    shutil.rmtree(incoming, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """Replaces `path` with `text` in UTF-8."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    """Replaces `path` with `value` as JSON."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def contents(folder: Path) -> set[str]:
    """Returns the names in a folder that may not exist yet, without our lock and scratch files."""
    if not folder.exists():
        return set()
    if not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder.")
    names = {path.name for path in folder.iterdir() if path.suffix != _SCRATCH_SUFFIX}
    return names - {LOCK, _INCOMING}
