"""An output replaces only a file of its own kind, so that a mistyped name costs no work."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from flax_embed._base.errors import InputError
from flax_embed._base.storage import local_path


def check_replaceable(path: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Raises unless `path` is absent, empty, or a file of the kind that is about to be written.

    Args:
      path: The output.
      kind: What it is, such as "a vector file".
      is_of_kind: Examines a file's contents. It may raise `ValueError` in place of returning False.
    """
    if not local_path(path).exists():
        return
    try:
        replaceable = path.is_file() and (not path.stat().st_size or is_of_kind(path))
    except ValueError:
        replaceable = False
    if not replaceable:
        raise InputError(f"{path} exists and is not {kind}. Choose another name, or remove it.")


def holds_npy_vectors(path: Path) -> bool:
    """Whether a `.npy` file holds a matrix of floats."""
    array = np.lib.format.open_memmap(path, "r")
    return array.ndim == 2 and array.dtype.kind == "f"
