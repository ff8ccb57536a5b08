"""One checkpoint: Orbax's files, and the checksums that tell a damaged one from an unreadable one.

A library's error cannot: Orbax reports a file that it may not read as one that is missing. So a
checkpoint is damaged only if we read its files ourselves, and one is missing or has changed.
"""

import asyncio
import json
from collections.abc import Container, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import orbax.checkpoint.experimental.v1 as ocp
import tensorstore
from etils import epath
from jaxtyping import Array
from orbax.checkpoint.type_handlers import merge_ocdbt_per_process_files

from flax_embed._base.errors import InputError
from flax_embed._base.storage import entries, file_checksum, files_under, write_json, write_text
from flax_embed.training import hosts

COMMIT_FILE = "checksums.json"
_MANIFEST = "manifest.ocdbt"


class DamagedCheckpointError(OSError):
    """A checkpoint lacks a file or fails a checksum, so that no later attempt can load it."""


class _LiteralPath(type(epath.Path())):  # type: ignore[misc]
    """Orbax's own paths take any `[`, `*` or `?` in a folder's name for part of a pattern."""

    def glob(self, pattern: str) -> Iterator[Self]:
        return map(type(self), Path(self).glob(pattern))


def _context() -> ocp.Context:
    context = ocp.Context()
    context.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE
    context.file_options.path_class = _LiteralPath
    return context


def check_path(path: Path) -> None:
    """Refuses an absolute path that Orbax would rewrite, and so save somewhere else."""
    for part in path.parts[1:]:
        if "\\" in part or part.endswith("gs:"):
            raise InputError(f"Orbax cannot save under a folder named `{part}`. Choose another.")


@jax.jit
def _checksum(arrays: dict[str, Array]) -> Array:
    """Adds up all 32-bit words, which any flipped bit changes and no sharding does."""
    words = [jax.lax.bitcast_convert_type(x, jnp.uint32).sum() for x in arrays.values()]
    return jnp.stack(words).sum()


def _file_checksums(path: Path) -> dict[str, str]:
    return {file.relative_to(path).as_posix(): file_checksum(file) for file in files_under(path)}


def _open(path: Path) -> tuple[dict[str, tuple[int, ...]], int]:
    """Returns the shapes of a checkpoint's arrays, and their checksum."""
    with _context():
        saved: Any = ocp.metadata(path)
    if saved.metadata is None or not saved.custom_metadata:  # Orbax only logs why.
        raise OSError("Orbax could not read its metadata")
    shapes = {name: tuple(leaf.shape) for name, leaf in saved.metadata.items()}
    return shapes, saved.custom_metadata["checksum"]


def start_saving(path: Path, arrays: dict[str, Array], texts: dict[str, str]) -> Future[None]:
    """Saves arrays and text files in the background, and commits them once they can be opened."""
    with _context():
        response = ocp.save_async(
            path, arrays, custom_metadata={"checksum": int(_checksum(arrays))}
        )

    def commit() -> None:
        response.result()
        if hosts.is_leader():
            _open(path)
            for name, text in texts.items():
                write_text(path / name, text)
            write_json(path / COMMIT_FILE, _file_checksums(path))

    pool = ThreadPoolExecutor(1)
    saving = pool.submit(commit)
    pool.shutdown(wait=False)
    return saving


def load(path: Path, like: dict[str, Any]) -> dict[str, Array]:
    """Returns a checkpoint's arrays, with the shapes and shardings of `like`.

    Raises:
      DamagedCheckpointError: If a file is missing or a checksum fails.
      InputError: If the arrays are of another model.
      OSError: If anything else is in the way, such as a lack of memory or permission.
    """
    try:
        return _load(path, like)
    except Exception as error:  # Orbax and TensorStore raise a dozen kinds.
        try:
            damage = _damage(path, error)
        except (OSError, MemoryError) as obstacle:
            raise _load_failure(path, obstacle) from error
        if damage:
            raise DamagedCheckpointError(f"{path} {damage}") from error
        if isinstance(error, InputError | DamagedCheckpointError):
            raise
        raise _load_failure(path, error) from error


def _load_failure(path: Path, error: Exception) -> OSError:
    return OSError(
        f"Could not load {path}: {describe(error)}. Nothing was deleted, and the same command "
        "goes on once that is mended. If it cannot be, delete that checkpoint."
    )


def describe(error: BaseException) -> str:
    """Returns the start of an error's first cause, whose message may be empty or pages long."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition("\n")[0][:300].rstrip(". ") or type(error).__name__


def _load(path: Path, like: dict[str, Any]) -> dict[str, Array]:
    hosts.on_leader(lambda: _add_missing_manifest(path))
    shapes, checksum = _open(path)
    expected = {name: leaf.shape for name, leaf in like.items()}
    if different := sorted({name for name, _ in shapes.items() ^ expected.items()}):
        raise InputError(
            f"{path} is of another model or optimiser. These differ: {', '.join(different[:6])}."
        )
    with _context():
        arrays: dict[str, Array] = ocp.load(path, like)
    if int(_checksum(arrays)) != checksum:
        raise DamagedCheckpointError(f"{path} fails its checksum")
    return arrays


def _damage(path: Path, error: Exception) -> str | None:
    """Says how the files differ from those that were saved. One that cannot be read raises."""
    found = _file_checksums(path)
    if COMMIT_FILE not in found:
        return _damage_in_format_2(path, found, error)
    if not _is_json(path / COMMIT_FILE):
        return f"has a garbled {COMMIT_FILE}"
    for name, checksum in json.loads((path / COMMIT_FILE).read_bytes()).items():
        if found.get(name) != checksum:
            return f"fails the checksum of {name}" if name in found else f"lacks {name}"
    return None


def _damage_in_format_2(path: Path, files: Container[str], error: Exception) -> str | None:
    """It has no checksums of files, so this goes by Orbax's own and by TensorStore's verdict."""
    for name in ("_CHECKPOINT_METADATA", "state/_METADATA"):
        if name not in files:
            return f"lacks {name}"
        if not _is_json(path / name):
            return f"has a garbled {name}"
    lost = describe(error).startswith(("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE"))
    return f"has lost data: {describe(error)}" if lost else None


def _is_json(file: Path) -> bool:
    try:
        json.loads(file.read_bytes())
    except ValueError:
        return False
    return True


def _add_missing_manifest(path: Path) -> None:
    """Completes what format 2 saved under a path with `[`: all but the index of the arrays."""
    state = path / "state"
    held = entries(state)
    if COMMIT_FILE not in entries(path) and "ocdbt.process_0" in held and _MANIFEST not in held:
        context = tensorstore.Context({"cache_pool#ocdbt": {}})
        merging = merge_ocdbt_per_process_files(_LiteralPath(state), context, use_zarr3=True)
        with ThreadPoolExecutor(1) as pool:  # A notebook's thread runs an event loop of its own.
            pool.submit(asyncio.run, merging).result()
