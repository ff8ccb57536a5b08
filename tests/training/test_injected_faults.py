"""An error at each file operation of a save or a restore loses no checkpoint and no model."""

import builtins
import errno
import io
import itertools
import os
import shutil
from contextlib import contextmanager

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tensorstore

import flax_embed as fe
from flax_embed._base import scratch, storage
from flax_embed.hub.sentence import SentenceRules
from flax_embed.runner.opening import claim
from flax_embed.runner.publishing import publish
from flax_embed.runner.run_folder import RunFolder
from flax_embed.runner.settings import Overrides
from flax_embed.training.checkpoints import Checkpoints, Schedule
from flax_embed.training.step import TrainState
from support import files_in, small_encoder

# Orbax drops its other tasks when one fails.
pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* was never awaited"
)

SCHEDULE = Schedule(steps=100, decay_start=60)
FAULTS = [
    lambda: OSError(errno.ENOSPC, "No space left on device"),
    lambda: PermissionError(errno.EACCES, "Permission denied"),
    MemoryError,
]
CALLS = ("open", "listdir", "scandir", "mkdir", "rmdir", "unlink", "rename", "replace")
BY_PATH = [(builtins, "open"), (io, "open"), *((os, name) for name in CALLS)]
# TensorStore and safetensors do their own I/O, so they fail where Python calls them.
OTHERS = [
    (os, "fsync"),
    (tensorstore, "open"),
    (tensorstore.KvStore, "open"),
    (tensorstore.KvStore, "experimental_copy_range_to"),
    (tensorstore.Transaction, "commit_async"),
    (tensorstore.TensorStore, "read"),
    (tensorstore.TensorStore, "write"),
    (safetensors.numpy, "save_file"),
    (safetensors.numpy, "load_file"),
]


@contextmanager
def failing(folder, moment, fault):
    """Fails the operation of that number, and yields a list that then holds its name."""
    count, failed = itertools.count(), []

    def fallible(owner, name):
        operation = getattr(owner, name)

        def call(*arguments, **options):
            ours = (owner, name) in OTHERS or options.get("dir_fd") is not None
            if (ours or str(folder) in str(arguments[:1])) and next(count) == moment:
                failed.append(name)
                raise fault()
            return operation(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in BY_PATH + OTHERS:
            patch.setattr(owner, name, fallible(owner, name))
        patch.setattr(scratch, "_host", lambda: "0" * 8)  # So its locks end with it.
        yield failed


def after_each_failure(start, action, *, first_fault=0):
    """Yields a copy of `start` for each operation of `action`, and whether the failure got out.

    The faults take turns.
    """
    for moment in itertools.count():
        folder = shutil.copytree(start, start.with_name(f"copy-{moment}"))
        raised = False
        with failing(folder, moment, FAULTS[(first_fault + moment) % len(FAULTS)]) as failed:
            try:
                action(folder)
            except (OSError, MemoryError):
                raised = True
        if not failed:
            assert (moment > 5, raised) == (True, False)
            return
        yield folder, raised


def state(step):
    return TrainState({"weight": jnp.full(8, float(step))}, {}, (), jnp.int32(step))


def save(folder, step):
    checkpoints = Checkpoints(folder, SCHEDULE)
    checkpoints.save(state(step))
    checkpoints.wait()


def resume(folder):
    restored = Checkpoints(folder, SCHEDULE).resume(state(0))
    np.testing.assert_array_equal(restored.params["weight"], int(restored.step))
    return int(restored.step)


def contents(folder):
    return {path.relative_to(folder): data for path, data in files_in(folder).items()}


@pytest.fixture
def start(tmp_path):
    (tmp_path / "start").mkdir()
    return tmp_path / "start"


@pytest.mark.parametrize("earlier", [[], [1, 2]])
def test_saving_a_checkpoint(start, earlier):
    for step in earlier:
        save(start, step)
    for folder, raised in after_each_failure(
        start, lambda folder: save(folder, 3), first_fault=len(earlier)
    ):
        steps = Checkpoints(folder, SCHEDULE).steps()
        if 3 in steps:
            assert resume(folder) == 3
        else:
            assert (steps, raised) == (earlier, True)
        for name in map(str, set(steps) & set(earlier)):
            assert contents(folder / name) == contents(start / name)
        assert set(earlier[1:]) <= set(steps)


@pytest.mark.parametrize("first_fault", range(len(FAULTS)))
def test_restoring_a_checkpoint(start, first_fault):
    def newest(folder):
        assert resume(folder) == 2

    save(start, 1)
    save(start, 2)
    for folder, _ in after_each_failure(start, newest, first_fault=first_fault):
        assert contents(folder) == contents(start)


@pytest.fixture(scope="module")
def models(tokenizer):
    old = fe.Model(small_encoder("bert", num_layers=1), tokenizer)
    new = fe.Model(small_encoder("modern", num_layers=1), tokenizer)
    new.sentence = SentenceRules("cls", True, 16)
    return old, new


def model_files(folder):
    """What a reader finds, once it has finished any move into place."""
    storage.finish_replacing(folder)
    return {path: data for path, data in contents(folder).items() if str(path)[0] != "."}


def test_saving_a_first_model(start, models):
    models[1].save(whole := start.with_name("whole"))
    for folder, raised in after_each_failure(start, models[1].save):
        assert model_files(folder) in ([{}] * raised + [contents(whole)])


def test_a_longer_run_replaces_a_model_and_run_toml_stays_true(start, models):
    def opened(path):
        return RunFolder(path, Overrides("train", {}))

    def finish(path, steps, model):
        folder = opened(path)
        folder.record({"steps": steps}, decay_start=1)
        publish(folder, model, steps)

    def model_in(path):
        return {name: data for name, data in model_files(path).items() if name.suffix != ".toml"}

    finish(start, 2, models[0])
    models[1].save(whole := start.with_name("whole"))
    expected = {2: model_in(start), 4: model_in(whole)}
    for path, raised in after_each_failure(start, lambda path: finish(path, 4, models[1])):
        with claim(path):
            folder = opened(path)
        assert raised or folder.has_finished(4)
        assert model_in(path) in expected.values()
        assert all(model_in(path) == expected[n] for n in expected if folder.has_finished(n))


def test_finishing_a_killed_writer_s_model(start, models):
    old, new = models
    old.save(start)
    new.save(start / ".incoming")
    for folder, _ in after_each_failure(start, storage.finish_replacing):
        assert model_files(folder) == contents(start / ".incoming")
