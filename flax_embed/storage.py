"""Where caches live, and how to write a file or folder whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"


def cache_folder(name: str) -> Path:
    """Returns a folder under `$FLAX_EMBED_CACHE`, or under the user's cache folder."""
    root = os.environ.get("FLAX_EMBED_CACHE") or platformdirs.user_cache_dir("flax_embed")
    folder = Path(root, name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which becomes `path` if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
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
