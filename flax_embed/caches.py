"""Where caches live, and how an entry is built."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from flax_embed import scratch
from flax_embed.storage import (
    LOCK,
    clear_drafts,
    committed_drafts,
    drafting,
    local_path,
    write_text,
)


def cache_folder(name: str) -> Path:
    """Returns a folder under `$FLAX_EMBED_CACHE`, or under the user's cache folder."""
    root = os.environ.get("FLAX_EMBED_CACHE") or platformdirs.user_cache_dir("flax_embed")
    folder = local_path(root) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_entry(cache: str, key: str, commit_file: str, build: Callable[[Path], str]) -> Path:
    """Returns the folder that a cache holds for `key`, building it if there is none.

    Hosts that share no locks may build at the same time. None ever replaces a file, which another
    may have mapped into memory: the later ones drop their drafts.

    Args:
      cache: The cache's name.
      key: Everything that the entry depends on.
      commit_file: The name of the file that is written last.
      build: Writes any other files into a folder, and returns the text of `commit_file`.
    """
    entry = cache_folder(cache) / hashlib.sha256(key.encode()).hexdigest()[:32]
    if whole := committed_drafts(entry, commit_file):
        return whole[0]
    with scratch.lock(entry.with_suffix(LOCK)):
        clear_drafts(entry.parent, "*", commit_file)
        if not committed_drafts(entry, commit_file):
            with drafting(entry, commit_file) as draft:
                text = build(draft)
                if not committed_drafts(entry, commit_file):
                    write_text(draft / commit_file, text)
    return committed_drafts(entry, commit_file)[0]
