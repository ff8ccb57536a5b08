"""Opens a run: what all training commands do first."""

import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from jax.sharding import Mesh

from flax_embed._base.errors import InputError
from flax_embed._base.hardware import Hardware
from flax_embed._base.scratch import clear_scratch
from flax_embed._base.storage import (
    LOCK,
    RUN_FILE,
    PathLike,
    contents,
    finish_replacing,
    local_path,
    refuse_other_files,
    run_lock,
)
from flax_embed.encoder.config import EncoderConfig
from flax_embed.inference.model import Model
from flax_embed.runner import devices, recipe
from flax_embed.runner.overrides import read_overrides
from flax_embed.runner.plan import resolve
from flax_embed.runner.run_folder import RunFolder
from flax_embed.runner.settings import Command, Overrides, Spec
from flax_embed.runner.setup import Setup, SomeTask
from flax_embed.training import hosts

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    """A run's folder, and the hardware that it trains on."""

    folder: RunFolder
    hardware: Hardware

    @property
    def asked(self) -> Overrides:
        """What the user asked for, now or when the run began."""
        return self.folder.overrides

    @cached_property
    def inputs(self) -> recipe.Inputs:
        """The settings that every command starts from."""
        return self.asked.apply(recipe.Inputs())

    def set_up(
        self,
        task: SomeTask,
        model: EncoderConfig,
        build: Callable[[Mesh], Model],
        preparation: tuple[Spec, ...],
        first_new_token: int = 0,
    ) -> Setup[SomeTask]:
        """Resolves the plan for a task and a model, and fits it to the devices."""
        plan = resolve(self.asked, self.hardware, model, task.size, preparation, first_new_token)
        logger.info("Training %s parameters", f"{plan.parameters:,}")
        return devices.fitted(Setup(plan, task, self.hardware, build))


@contextmanager
def open_run(
    command: Command, out: PathLike | None, config: PathLike | None, settings: Mapping[str, object]
) -> Iterator[Run]:
    """Checks the settings, joins any other hosts, and locks the folder. A dry run has no `out`."""
    if isinstance(settings.get("from_model"), Model):  # The run knows it by its digest.
        settings = {**settings, "from_model": "a model in memory"}
    asked = read_overrides(command, config, **settings)
    hardware = devices.start_devices(asked)
    with tempfile.TemporaryDirectory() if out is None else claim(out) as path:
        yield Run(RunFolder(Path(path), asked), hardware)


@contextmanager
def claim(out: PathLike, marker: str = RUN_FILE) -> Iterator[Path]:
    """Locks a run's folder. One that holds files, but not the `marker`, is refused untouched."""
    path = local_path(out)
    with ExitStack() as stack:
        hosts.on_leader(lambda: stack.enter_context(_locked(path, marker)))
        if not hosts.from_all((path / LOCK).exists()).all():
            raise InputError(f"{path} must be on a file system that all hosts share.")
        yield path


@contextmanager
def _locked(path: Path, marker: str) -> Iterator[None]:
    refuse_other_files(path, unless=[marker])
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.enter_context(run_lock(path))
        try:
            clear_scratch(path)
            finish_replacing(path)
            yield
        finally:
            stack.close()
            if not contents(path):  # A command that never started leaves nothing behind.
                (path / LOCK).unlink(missing_ok=True)
                for folder in created:
                    if not any(folder.iterdir()):
                        folder.rmdir()
