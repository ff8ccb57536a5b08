"""Where caches live, and how to write a file or folder whole or not at all."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from flax_embed.errors import InputError

PathLike = str | os.PathLike[str]
LOCK = ".lock"
_SCRATCH_SUFFIX = ".partial"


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
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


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
    return {p.name for p in folder.iterdir() if p.name != LOCK and p.suffix != _SCRATCH_SUFFIX}
