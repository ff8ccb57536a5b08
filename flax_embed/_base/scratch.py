"""Scratch files that name their writer, and locks made of them.

On a mounted bucket `flock` may be missing or local to a host, so it cannot tell a killed writer's
leftovers from work in progress. The writer's host and process can.
"""

import os
import random
import secrets
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

import psutil

from flax_embed._base.hashing import checksum

SUFFIX = ".partial"
STAMP_PATTERN = "[0-9a-f]" * 32
_STALE_SECONDS = 24 * 3600
_CLOCK_SLACK_SECONDS = 2


def stamp() -> str:
    """Returns a new name: 8 hex digits each for host, process id, its start time, and a nonce."""
    started = int(psutil.Process().create_time())
    return f"{_host()}{os.getpid():08x}{started:08x}{secrets.token_hex(4)}"


def _host() -> str:
    """Names the space in which process ids are unique: a host, or a container on it."""
    namespace = Path("/proc/self/ns/pid")
    identity = f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else ''}"
    return checksum([identity.encode()])


def _is_running(path: Path) -> bool | None:
    """Whether the writer of a stamped path still runs; None if it is on another host."""
    writer = path.name.removesuffix(SUFFIX)[-32:]
    if writer[:8] != _host():
        return None
    started = int(writer[16:24], 16)
    try:
        process = psutil.Process(int(writer[8:16], 16))
        reused = abs(process.create_time() - started) > _CLOCK_SLACK_SECONDS
        return not reused and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def is_abandoned(path: Path) -> bool:
    """Whether a stamped path's writer has died or, on another host, written nothing for a day."""
    if (running := _is_running(path)) is not None:
        return not running
    try:
        changed = max(part.lstat().st_mtime for part in [*path.rglob("*")] or [path])
    except FileNotFoundError:  # Its writer has just moved it.
        return False
    return time.time() - changed > _STALE_SECONDS


def remove(path: Path) -> None:
    """Deletes a file or folder, which another process may be deleting too."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _scratch_in(folder: Path, pattern: str) -> list[Path]:
    return list(folder.glob(f".{pattern}.{STAMP_PATTERN}{SUFFIX}"))


def clear_scratch(folder: Path, pattern: str = "*") -> None:
    """Deletes what killed writers left of the names that match `pattern`."""
    for path in filter(is_abandoned, _scratch_in(folder, pattern)):
        with suppress(PermissionError):  # Another user's, in a folder such as /tmp.
            remove(path)


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """Yields an unused, hidden path beside `path`, and deletes whatever is there afterwards."""
    clear_scratch(path.parent, escape(path.name))
    scratch = path.with_name(f".{path.name}.{stamp()}{SUFFIX}")
    try:
        yield scratch
    finally:
        remove(scratch)


@contextmanager
def host_lock(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Excludes this host's other users of `path`. Without `wait`, raises `BlockingIOError`.

    Each contender makes a scratch file and then looks for the others', so two never both go on.
    """
    with scratch_for(path) as own:
        while True:
            own.touch()
            rivals = set(_scratch_in(path.parent, escape(path.name))) - {own}
            if not any(map(_is_running, rivals)):
                break
            own.unlink()
            if not wait:
                raise BlockingIOError(f"{path} is locked.")
            time.sleep(random.SystemRandom().uniform(0.01, 0.2))
        yield


@contextmanager
def lock(file: Path, *, wait: bool = True) -> Iterator[None]:
    """As `host_lock`, but also excludes other hosts where the file system shares `flock`.

    Not `filelock`: without `flock` it leaves a file that, once its holder is killed, locks out
    every other host for good.
    """
    file.touch()  # A bucket shows other hosts a new file only once it is closed.
    with file.open("a") as handle:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(handle, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if isinstance(error, BlockingIOError):  # Any other means that it is unsupported.
                    raise
        with host_lock(file, wait=wait):
            yield
