"""Where caches live, and how an entry is built.

Token ids spell out a corpus and compiled programs are code, so a cache is its user's alone. It is
also disposable: whatever fails its checksum is built again.
"""

import logging
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from glob import escape
from pathlib import Path
from typing import Any

import platformdirs

from flax_embed._base import hashing, scratch, storage
from flax_embed._base.errors import InputError

logger = logging.getLogger(__name__)

_CACHES = ("compiled", "tokenizers", "tokens")
# The names of our entries and their locks, and of JAX's and XLA's.
_ENTRY = re.compile(r"\.?[0-9a-f]{32}(\..+)?|.+-[0-9a-f]{64}-(cache|atime)|xla_gpu_.+")
_CHECKSUMS = "checksums"
_GROUP_AND_OTHERS = 0o077
_USER = 0 if sys.platform == "win32" else os.geteuid()  # Windows reports 0 for every file.


class NoCacheError(InputError):
    """No folder can hold a cache."""


def cache_folder(name: str) -> Path:
    """Returns a private folder under `$FLAX_EMBED_CACHE`, or under the user's cache folder.

    If `name` is taken there, as by another user, the user's id is added to it. If nothing can be
    written there, the folder is among the system's temporary files.
    """
    location = os.environ.get("FLAX_EMBED_CACHE") or platformdirs.user_cache_dir("flax_embed")
    root = storage.local_path(location)
    for other in _CACHES:  # Earlier releases left them open, and this command may not need them.
        with suppress(OSError):
            _make_private(root / other)
    for folder in (root / name, root / f"{name}-{_USER}"):
        if _claim(folder):
            return folder
    with suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"flax_embed-{name}-{_USER}")
        if not folder.is_symlink() and _claim(folder):
            _note_fallback(root, folder.parent)
            return folder
    raise NoCacheError(
        f"Neither {root} nor the folder for temporary files can hold a cache. "
        "Set $FLAX_EMBED_CACHE to a folder of your own."
    )


@cache
def _note_fallback(root: Path, temporary: Path) -> None:
    logger.info("%s cannot be written to, so caches are kept in %s", root, temporary)


def _claim(folder: Path) -> bool:
    """Creates `folder` if need be, and returns whether it is a cache that this user can write."""
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        # A mount may report any owner for this user's files, so a new one shows which.
        with tempfile.TemporaryFile(dir=folder, prefix=".") as probe:
            is_own = os.fstat(probe.fileno()).st_uid == folder.stat().st_uid
        return is_own and _make_private(folder)
    except OSError:
        return False


def _make_private(folder: Path) -> bool:
    """Closes a cache to other users, and returns whether `folder` is one.

    A folder that holds anything else only shares a cache's name, and keeps its permissions.
    """
    if not folder.stat().st_mode & _GROUP_AND_OTHERS:
        return True
    entries = {path for path in folder.iterdir() if _ENTRY.fullmatch(path.name)}
    is_cache = all(path in entries or path.name.startswith(".") for path in folder.iterdir())
    for path in [folder] if is_cache else entries:
        with suppress(OSError):  # A mounted bucket has no permissions to change.
            if (status := path.stat()).st_uid == _USER:
                path.chmod(status.st_mode & ~_GROUP_AND_OTHERS)
    return is_cache


def cache_entry(name: str, key: str, commit_file: str, build: Callable[[Path], str]) -> Path:
    """Returns the folder that a cache holds for `key`, building it if it is absent or damaged.

    Hosts that share no locks may build at the same time. None ever replaces a file, which another
    may have mapped into memory: the later ones drop their drafts.

    Args:
      name: The cache's name.
      key: Everything that the entry depends on.
      commit_file: The name of the file that is written last.
      build: Writes any other files into a folder, and returns the text of `commit_file`.
    """
    entry = cache_folder(name) / hashing.digest(key)
    if found := _find_intact(entry, commit_file):
        return found
    with scratch.lock(entry.with_suffix(storage.LOCK)):
        storage.clear_drafts(entry.parent, "*", commit_file)
        if found := _find_intact(entry, commit_file):
            return found
        with storage.drafting(entry, commit_file) as draft:
            text = build(draft)
            if found := _find_intact(entry, commit_file):
                return found
            storage.write_text(draft / _CHECKSUMS, _checksums(draft, commit_file, text))
            storage.write_text(draft / commit_file, text)
        return draft


def _find_intact(entry: Path, commit_file: str) -> Path | None:
    """Returns the first draft of `entry` that matches its checksums, and deletes any before it."""
    for draft in storage.committed_drafts(entry, commit_file):
        with suppress(OSError, UnicodeDecodeError):
            text = (draft / commit_file).read_text(encoding="utf-8")
            if (draft / _CHECKSUMS).read_text("utf-8") == _checksums(draft, commit_file, text):
                return draft
        logger.info("Rebuilding the damaged cache entry %s", draft)
        scratch.remove(draft)
    return None


def _checksums(draft: Path, commit_file: str, text: str) -> str:
    """Lists the CRC-32 of each file in a draft whose commit file has, or will have, this text."""
    others = [p for p in sorted(draft.glob("[!.]*")) if p.name not in (_CHECKSUMS, commit_file)]
    sums = {commit_file: hashing.checksum([text.encode()])}
    sums |= {path.name: storage.file_checksum(path) for path in others}
    return "".join(f"{checksum} {name}\n" for name, checksum in sums.items())


class ChecksummedCache:
    """Wraps JAX's persistent compilation cache, so that a damaged entry is a miss.

    JAX's own writes an entry in place and never replaces one. So after a kill or a full disk it
    would warn and compile in every later process.
    """

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._path = inner._path

    def get(self, key: str) -> bytes | None:
        """Returns an entry that is intact, and deletes one that is not."""
        stored = self._inner.get(key)
        if stored is None:
            return None
        if stored and stored == self._with_checksum(value := stored[:-4]):
            return value
        for path in Path(self._path).glob(f"{escape(key)}-*"):
            scratch.remove(path)
        return None

    def put(self, key: str, value: bytes) -> None:
        """Stores an entry, unless there is one."""
        self._inner.put(key, self._with_checksum(value))

    @staticmethod
    def _with_checksum(value: bytes) -> bytes:
        return value + zlib.crc32(value, 1).to_bytes(4)  # From 1, or four zeros would be intact.
