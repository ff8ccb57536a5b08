"""One checkpoint: Orbax's files, and the checksums that tell a damaged one from an unreadable one.

A library's error cannot: Orbax reports a file that it may not read as one that is missing. So a
checkpoint is damaged only if we read its files ourselves, and one is missing or has changed.
"""

import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import orbax.checkpoint.experimental.v1 as ocp
from etils import epath
from jaxtyping import Array

from flax_embed._base.errors import InputError
from flax_embed._base.storage import file_checksum, files_under, write_json, write_text
from flax_embed.training import checkpoint_keys, hosts, migration
from flax_embed.training.step import TrainState

COMMIT_FILE = "checksums.json"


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
def _bits(x: Array) -> Array:
    """Reads any array, a random key too, as unsigned integers in the shape that Orbax stores."""
    is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(x) if is_key else x.view(f"uint{8 * x.itemsize}")


@jax.jit
def _checksum(arrays: dict[str, Array]) -> Array:
    """Adds up all words, which any flipped bit changes and no sharding does."""
    return jnp.stack([_bits(x).sum(dtype=jnp.uint32) for x in arrays.values()]).sum()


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


def start_saving(path: Path, state: TrainState, texts: dict[str, str]) -> Future[None]:
    """Saves a state and text files in the background, and commits them once they can be opened."""
    arrays = checkpoint_keys.flatten(state)
    checksum = int(_checksum(arrays))
    with _context():
        response = ocp.save_async(path, arrays, custom_metadata={"checksum": checksum})

    def commit() -> None:
        response.result()
        if hosts.is_leader():
            _open(path)
            for name, text in texts.items():
                write_text(path / name, text)
            write_json(path / COMMIT_FILE, _file_checksums(path))

    return ThreadPoolExecutor(1).submit(commit)  # The thread ends with its only task.


def load(path: Path, like: TrainState) -> TrainState:
    """Returns a checkpoint's state, with the structure and shardings of `like`.

    Raises:
      DamagedCheckpointError: If a file is missing or a checksum fails.
      InputError: If the arrays are of another model or optimiser.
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


def _load(path: Path, like: TrainState) -> TrainState:
    hosts.on_leader(lambda: migration.add_missing_manifest(_LiteralPath(path), COMMIT_FILE))
    shapes, checksum = _open(path)
    keys = migration.current_keys(shapes)
    leaves = checkpoint_keys.flatten(like, one_count=checkpoint_keys.COUNT in keys.values())
    found = {(keys[name], shape) for name, shape in shapes.items()}
    expected = {(key, _bits.eval_shape(leaf).shape) for key, leaf in leaves.items()}
    if different := sorted({key for key, _ in found ^ expected}):
        raise InputError(
            f"{path} is of another model or optimiser. These differ: {', '.join(different[:6])}."
        )
    with _context():
        arrays = ocp.load(path, {name: leaves[key] for name, key in keys.items()})
    if int(_checksum(arrays)) != checksum:
        raise DamagedCheckpointError(f"{path} fails its checksum")
    return checkpoint_keys.unflatten({key: arrays[name] for name, key in keys.items()}, like)


def _damage(path: Path, error: Exception) -> str | None:
    """Says how the files differ from those that were saved. One that cannot be read raises."""
    found = _file_checksums(path)
    if COMMIT_FILE not in found:
        return migration.damage_in_format_2(path, found, describe(error))
    try:
        expected = json.loads((path / COMMIT_FILE).read_bytes())
    except ValueError:
        return f"has a garbled {COMMIT_FILE}"
    for name, checksum in expected.items():
        if found.get(name) != checksum:
            return f"fails the checksum of {name}" if name in found else f"lacks {name}"
    return None
