"""How to write a file or folder whole or not at all.

A file is written under a scratch name and renamed. A mounted bucket cannot rename folders, so a
folder is written as a draft with a name of its own, and counts once its commit file is there.
"""

import errno
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from glob import escape
from pathlib import Path

from flax_embed._base import scratch
from flax_embed._base.errors import InputError
from flax_embed._base.hashing import checksum

PathLike = str | os.PathLike[str]
LOCK = ".lock"
RUN_FILE = "run.toml"
UNFINISHED = ".unfinished"
"""Stands in a run's folder for as long as the run has a model still to write."""
_INCOMING = ".incoming"
_CONFIG = "config.json"
_MODULES = "modules.json"
# `Path` turns "gs://bucket" into "gs:/bucket". A scheme of one letter is a Windows drive.
_URL = re.compile(r"([a-z][a-z0-9+.:-]+):(?:/+|$)(.*)", re.IGNORECASE)


def local_path(path: PathLike) -> Path:
    """Returns `Path(path)`, but refuses a URL, which that would take for a relative path."""
    if url := _URL.match(Path(path).as_posix()):
        raise InputError(
            f"{url[1]}://{url[2]} is a URL, and only paths on this machine can be read or written. "
            "Mount the bucket, as with `gcsfuse --implicit-dirs BUCKET /mnt/bucket` or "
            "`s3fs BUCKET /mnt/bucket`, and give a path under /mnt/bucket; or use a local copy."
        )
    return Path(path)


def entries(folder: Path) -> set[str]:
    """Returns the names in a folder, or none if it is missing.

    Unlike `glob` and `exists`, this raises if the folder cannot be read.
    """
    try:
        return {path.name for path in folder.iterdir()}
    except FileNotFoundError:
        if folder.is_symlink():  # Perhaps to a disk that is not mounted.
            raise FileNotFoundError(
                f"{folder} links to {folder.readlink()}, which is missing. Bring that back, or "
                "delete the link."
            ) from None
        return set()


def files_under(folder: Path) -> Iterator[Path]:
    """Yields the files at any depth of a folder."""
    for name in sorted(entries(folder)):
        path = folder / name
        if stat.S_ISDIR(path.stat().st_mode):
            yield from files_under(path)
        else:
            yield path


def file_checksum(path: Path) -> str:
    """Returns a file's CRC-32."""
    with path.open("rb") as file:
        return checksum(iter(lambda: file.read(1 << 22), b""))


def _flush(path: Path) -> None:
    """Waits until a file is on the disk. A network file system may only now find that full."""
    with path.open("rb+") as file:
        try:
            os.fsync(file)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
                raise


def contents(folder: Path) -> set[str]:
    """Returns the names in a folder that may not exist yet, without our lock and scratch files."""
    if folder.is_file():
        raise InputError(f"{folder} is a file, not a folder.")
    names = entries(folder) - {LOCK, UNFINISHED}
    return {n for n in names if not n.endswith(scratch.SUFFIX) and not n.startswith(_INCOMING)}


def refuse_other_files(
    folder: Path, *, own: Iterable[str] = (), unless: Iterable[str] = ()
) -> None:
    """Raises if an output folder holds files that are not ours to replace.

    Args:
      folder: The output, which may not exist yet.
      own: The names that it may hold.
      unless: Names that mark the whole folder as ours, whatever else it holds.
    """
    held = contents(folder)
    if held.isdisjoint(unless) and (others := held.difference(own)):
        raise InputError(f"{folder} holds other files, such as {min(others)}. Choose a new folder.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, whose file becomes `path` if the block succeeds."""
    with scratch.scratch_for(path) as file:
        yield file
        _flush(file)
        file.replace(path)


def write_text(path: Path, text: str) -> None:
    """Replaces `path` with `text` in UTF-8."""
    with replacing(path) as file:
        file.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    """Replaces `path` with `value` as JSON."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def move_files(source: Path, target: Path, *, skip: Iterable[str] = ()) -> None:
    """Moves a folder's files one by one, never through a link, and perhaps beside another mover."""
    target.mkdir(exist_ok=True)
    for name in entries(source).difference(skip):
        path = source / name
        moved = target / name
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(path.lstat().st_mode):
                if moved.is_symlink():
                    moved.unlink()
                move_files(path, moved)
            else:
                path.replace(moved)


@contextmanager
def drafting(path: Path, commit_file: str) -> Iterator[Path]:
    """Yields a new folder named after `path`, which stays only if it gets its commit file."""
    draft = path.with_name(f"{path.name}.{scratch.stamp()}")
    draft.mkdir()
    try:
        yield draft
    finally:
        if commit_file not in entries(draft):
            scratch.remove(draft)


def committed_drafts(path: Path, commit_file: str) -> list[Path]:
    """Returns the whole drafts of `path`."""
    drafts = sorted(path.parent.glob(f"{escape(path.name)}*"))
    return [draft for draft in drafts if (draft / commit_file).exists() and not draft.is_symlink()]


def clear_drafts(folder: Path, pattern: str, commit_file: str) -> None:
    """Deletes what killed writers left in `folder`, but for drafts that they had committed."""
    scratch.clear_scratch(folder)
    for draft in folder.glob(f"{pattern}.{scratch.STAMP_PATTERN}"):
        if scratch.is_abandoned(draft) and commit_file not in entries(draft):
            scratch.remove(draft)


@contextmanager
def replacing_model(folder: Path, *, own_run: bool = False) -> Iterator[Path]:
    """Yields a draft folder, whose files replace the model in `folder`.

    Write config.json last, with `write_json`: that commits the draft, and whoever comes next,
    writer or reader, moves it into place. A run's folder takes a model from anyone but its
    `own_run` only once that run has finished.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if not own_run and entries(folder) & {LOCK, RUN_FILE}:
            stack.enter_context(run_lock(folder))
        finish_replacing(folder)
        if not own_run:
            check_no_unfinished_run(folder)
        clear_drafts(folder, _INCOMING, _CONFIG)
        with drafting(folder / _INCOMING, _CONFIG) as draft:
            yield draft
        finish_replacing(folder)


def check_no_unfinished_run(folder: Path) -> None:
    """Refuses a folder whose run still needs its files, and has its own model to write."""
    held = entries(folder)
    if RUN_FILE in held and (UNFINISHED in held or _CONFIG not in held):
        raise InputError(
            f"{folder} holds a run that has not finished, and would write its own model over "
            "this one. Save to another folder."
        )


@contextmanager
def run_lock(folder: Path) -> Iterator[None]:
    """Holds a run's folder, or raises if anyone does already, in this process too."""
    with ExitStack() as stack:
        try:
            stack.enter_context(scratch.lock(folder / LOCK, wait=False))
        except BlockingIOError:
            raise InputError(
                f"Another run is writing to {folder}. Choose another folder."
            ) from None
        yield


def finish_replacing(folder: Path) -> None:
    """Moves any committed draft of a model into place."""
    for draft in committed_drafts(folder / _INCOMING, _CONFIG):
        with scratch.host_lock(folder / _INCOMING):
            _install(draft, folder)


def _install(draft: Path, folder: Path) -> None:
    """No library opens a mixture of two models, since config.json goes first and comes back last.

    The two files that are deleted come back as copies, so that several hosts may do this at once:
    one that lags behind puts back what it deletes.
    """
    copies = {}
    for name in (_MODULES, _CONFIG):
        with suppress(FileNotFoundError):
            copies[name] = (draft / name).read_text(encoding="utf-8")
    if _CONFIG not in copies:  # Another process has finished.
        return
    with suppress(FileNotFoundError):
        for file in files_under(draft):
            _flush(file)
    if (folder / _CONFIG).exists():
        (folder / _MODULES).unlink(missing_ok=True)  # The old model's pooling rules.
        (folder / _CONFIG).unlink(missing_ok=True)
    move_files(draft, folder, skip={*copies, LOCK})
    for name, text in copies.items():
        write_text(folder / name, text)
    (draft / _CONFIG).unlink(missing_ok=True)
    scratch.remove(draft)
