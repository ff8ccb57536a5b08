"""Orbax checkpoints, one folder for each step, with a checksum that Orbax does not keep.

A mounted bucket cannot rename folders, so a step is written and deleted in place, with a marker
file beside it. A marked step counts only while it holds Orbax's commit file. An unmarked one is
never taken for a leftover, whatever it lacks.
"""

import logging
import shutil
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint.experimental.v1 as ocp
from jaxtyping import Array

from flax_embed.errors import InputError
from flax_embed.scratch import remove
from flax_embed.storage import local_path, move_files
from flax_embed.training import hosts
from flax_embed.training.step import TrainState
from flax_embed.trees import map_named, named_leaves

logger = logging.getLogger(__name__)

_KEEP_NEWEST = 2
_COMMIT_FILE = "commit_success.txt"


@jax.jit
def _checksum(arrays: dict[str, Array]) -> Array:
    """Adds up all 32-bit words, which any flipped bit changes and no sharding does."""
    words = [jax.lax.bitcast_convert_type(x, jnp.uint32).sum() for x in arrays.values()]
    return jnp.stack(words).sum()


class Checkpoints:
    """The checkpoints in one folder. A save runs in the background until the next call."""

    def __init__(self, folder: Path) -> None:
        self.folder = local_path(folder).absolute()
        self._pending: tuple[Any, int, Collection[int]] | None = None

    def steps(self) -> list[int]:
        """Returns the steps that were saved to the end, oldest first."""
        return sorted(step for step in self._folders() if not self._is_unfinished(step))

    def _folders(self) -> list[int]:
        return [int(path.name) for path in self.folder.glob("*") if path.name.isdigit()]

    def _marker(self, step: int) -> Path:
        return self.folder / f"{step}.marker-tmp"

    def _is_unfinished(self, step: int) -> bool:
        return self._marker(step).exists() and not (self.folder / str(step) / _COMMIT_FILE).exists()

    def _mark_unfinished(self, step: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._marker(step).touch()
        (self.folder / str(step) / _COMMIT_FILE).unlink(missing_ok=True)

    def _sweep(self) -> None:
        """Deletes the unfinished steps, and only then the markers."""
        for step in filter(self._is_unfinished, self._folders()):
            shutil.rmtree(self.folder / str(step))
        for leftover in self.folder.glob("*-tmp*"):
            remove(leftover)

    def save(self, state: TrainState, *, keep: Collection[int] = ()) -> None:
        """Starts a save. Once it is whole, all but the two newest steps and `keep` are deleted."""
        self.wait()
        step, arrays = int(state.step), named_leaves(state)
        if step <= max(self.steps(), default=-1):
            raise InputError(f"Cannot save step {step}: {self.folder} holds {self.steps()[-1]}.")
        hosts.on_leader(self._sweep)  # A failed save of this step would be in the way.
        hosts.on_leader(partial(self._mark_unfinished, step))
        metadata = {"checksum": int(_checksum(arrays))}
        context = ocp.Context()
        context.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE
        with context:
            response = ocp.save_async(self.folder / str(step), arrays, custom_metadata=metadata)
        self._pending = response, step, keep

    def wait(self) -> None:
        """Finishes the save in progress, and raises `OSError` if it failed."""
        if self._pending is None:
            return
        (response, step, keep), self._pending = self._pending, None
        try:
            response.result()
        except ValueError as error:  # How TensorStore reports a full disk.
            raise OSError(f"Could not save step {step}: {str(error)[:300]}") from error
        self._delete(lambda steps: set(steps[:-_KEEP_NEWEST]).difference(keep))

    def _delete(self, choose: Callable[[list[int]], Collection[int]]) -> None:
        """Deletes some steps, newest first, and whatever an interrupted save or deletion left."""

        def delete() -> None:
            for step in sorted(choose(self.steps()), reverse=True):
                self._mark_unfinished(step)
            self._sweep()

        hosts.on_leader(delete)

    def load(self, step: int, like: TrainState) -> TrainState:
        """Returns a saved state, laid out as `like`. Raises `OSError` if the files are damaged."""
        path, wanted = self.folder / str(step), named_leaves(like)
        try:
            saved = ocp.metadata(path)
            shapes = {name: tuple(leaf.shape) for name, leaf in saved.metadata.items()}
            expected = {name: leaf.shape for name, leaf in wanted.items()}
            if different := sorted({name for name, _ in shapes.items() ^ expected.items()}):
                raise InputError(
                    f"{path} is of another model or optimiser. "
                    f"These differ: {', '.join(different[:6])}."
                )
            arrays = ocp.load(path, wanted)
        except InputError:
            raise
        except Exception as error:  # Orbax and TensorStore raise a dozen kinds.
            raise OSError(f"{path} cannot be read: {str(error)[:200]}") from error
        if saved.custom_metadata != {"checksum": int(_checksum(arrays))}:
            raise OSError(f"{path} fails its checksum")
        return map_named(lambda name, _: arrays[name], like)

    def resume(self, fresh: TrainState) -> TrainState:
        """Returns the newest good state, or `fresh`. Damaged newer ones are moved aside."""
        self._delete(lambda _: ())
        for step in reversed(self.steps()):
            try:
                return self.load(step, fresh)
            except OSError as error:
                logger.warning("Skipping a damaged checkpoint: %s", error)
                hosts.on_leader(partial(self._set_aside, step))
        return fresh

    def _set_aside(self, step: int) -> None:
        aside = self.folder / f"{step}.damaged"
        remove(aside)
        self._mark_unfinished(step)
        move_files(self.folder / str(step), aside)
        self._sweep()

    def discard_after(self, step: int) -> None:
        """Deletes the checkpoints past `step`."""
        self._delete(lambda steps: [later for later in steps if later > step])
