import resource
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import flax_embed as fe
from flax_embed.training.checkpoints import Checkpoints
from flax_embed.training.step import TrainState


def state(step, *, layers=2, rows=64):
    params = {
        f"layer{i}": jax.random.normal(jax.random.key(step), (rows, 512)) for i in range(layers)
    }
    return TrainState(params, {}, (), jnp.int32(step))


def saved(folder, *steps):
    checkpoints = Checkpoints(folder)
    for step in steps:
        checkpoints.save(state(step))
    checkpoints.wait()
    return checkpoints


def test_a_relative_path_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    restored = saved(Path("runs/a"), 3).resume(state(0))
    np.testing.assert_array_equal(restored.params["layer1"], state(3).params["layer1"])


@pytest.mark.parametrize("step", [5, 10])
def test_saving_an_earlier_or_the_same_step_is_an_error(tmp_path, step):
    with pytest.raises(fe.InputError, match=f"Cannot save step {step}"):
        saved(tmp_path, 10).save(state(step))


def test_unfinished_and_empty_checkpoints_are_passed_over(tmp_path, caplog):
    checkpoints = saved(tmp_path, 1)
    (tmp_path / "2.orbax-checkpoint-tmp").mkdir()
    (tmp_path / "3").mkdir()
    assert checkpoints.resume(state(0)).step == 1
    assert "damaged" in caplog.text
    assert saved(tmp_path, 2, 3).resume(state(0)).step == 3


def test_a_flipped_bit_is_noticed(tmp_path):
    checkpoints = saved(tmp_path, 1, 2)
    largest = max(
        (path for path in (tmp_path / "2").rglob("*") if path.is_file()),
        key=lambda p: p.stat().st_size,
    )
    content = bytearray(largest.read_bytes())
    content[len(content) // 3] ^= 1
    largest.write_bytes(content)
    with pytest.raises(OSError, match=r"checksum|cannot be read"):
        checkpoints.load(2, state(0))
    assert checkpoints.resume(state(0)).step == 1


@pytest.mark.parametrize(
    ("other", "path"),
    [
        (state(0, layers=3), "layer2"),
        (state(0, layers=1), "layer1"),
        (state(0, rows=70), "layer0"),
        (jax.device_get(state(0, rows=70)), "layer0"),
    ],
)
def test_another_shape_is_refused_by_path(tmp_path, other, path):
    with pytest.raises(fe.InputError, match=f"params/{path}"):
        saved(tmp_path, 1).resume(other)


def test_a_failed_background_write_is_raised(tmp_path):
    checkpoints = saved(tmp_path, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    later = state(2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # As if the disk were full.
    try:
        with pytest.raises(OSError, match="Could not save step 2"):  # noqa: PT012
            checkpoints.save(later)
            checkpoints.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints.resume(state(0)).step == 1


@pytest.mark.parametrize("devices", [1, 2])
def test_saved_on_four_devices_and_restored_on_fewer(tmp_path, devices):
    def placed(tree, count):
        mesh = Mesh(np.array(jax.devices()[:count]), ("data",))
        return jax.tree.map(
            lambda x: jax.device_put(x, NamedSharding(mesh, PartitionSpec(*["data"][: x.ndim]))),
            tree,
        )

    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(placed(state(1), 4))
    checkpoints.wait()
    table = checkpoints.resume(placed(state(0), devices)).params["layer0"]
    assert len(table.sharding.device_set) == devices
    np.testing.assert_array_equal(table, state(1).params["layer0"])


def test_a_save_that_never_committed_is_swept_away_unread(tmp_path, caplog):
    checkpoints = saved(tmp_path, 1)
    checkpoints.save(state(2))
    checkpoints._pending[0].result()
    (tmp_path / "2/commit_success.txt").unlink()  # As if killed just before it.
    assert Checkpoints(tmp_path).resume(state(0)).step == 1
    assert ([path.name for path in tmp_path.iterdir()], caplog.text) == (["1"], "")


def test_a_save_counts_as_soon_as_it_commits(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(state(1))
    checkpoints._pending[0].result()  # As if killed before `wait`.
    assert Checkpoints(tmp_path).resume(state(0)).step == 1


def test_a_half_deleted_checkpoint_is_swept_away_unread(tmp_path, monkeypatch, caplog):
    def delete_a_part(path):
        (path / "_CHECKPOINT_METADATA").unlink()
        raise KeyboardInterrupt

    checkpoints = saved(tmp_path, 1, 2)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", delete_a_part)
        with pytest.raises(KeyboardInterrupt):
            checkpoints.discard_after(1)
    assert checkpoints.resume(state(0)).step == 1
    assert ([path.name for path in tmp_path.iterdir()], caplog.text) == (["1"], "")


def test_a_checkpoint_that_was_committed_by_renaming_needs_no_commit_file(tmp_path):
    checkpoints = saved(tmp_path, 1)
    (tmp_path / "1/commit_success.txt").unlink()
    assert checkpoints.resume(state(0)).step == 1
