import resource
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import flax_embed as fe
from flax_embed.training import checkpoint_files
from flax_embed.training.checkpoints import Checkpoints, Schedule
from flax_embed.training.step import TrainState
from support import files_in

LONG = Schedule(steps=1000, decay_start=600)


def state(step, *, layers=2, size=64):
    params = {
        f"layer{i}": jax.random.normal(jax.random.key(step), (size, 512)) for i in range(layers)
    }
    return TrainState(params, {}, (), jnp.int32(step))


def saved(folder, *steps, schedule=LONG):
    checkpoints = Checkpoints(folder, schedule)
    for step in steps:
        checkpoints.save(state(step), [{"step": step, "of": schedule.steps}])
    checkpoints.wait()
    return checkpoints


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def as_in_format_2(folder):
    for name in ("checksums.json", "schedule.json", "metrics.jsonl"):
        for path in folder.glob(f"*/{name}"):
            path.unlink()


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
    with pytest.raises(OSError, match="checksum"):
        checkpoints.load(2, state(0))
    assert checkpoints.resume(state(0)).step == 1


@pytest.mark.parametrize(
    ("other", "path"),
    [
        (state(0, layers=3), "layer2"),
        (state(0, layers=1), "layer1"),
        (state(0, size=70), "layer0"),
        (jax.device_get(state(0, size=70)), "layer0"),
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

    checkpoints = Checkpoints(tmp_path, LONG)
    checkpoints.save(placed(state(1), 4))
    checkpoints.wait()
    weight = checkpoints.resume(placed(state(0), devices)).params["layer0"]
    assert len(weight.sharding.device_set) == devices
    np.testing.assert_array_equal(weight, state(1).params["layer0"])


def test_a_save_that_never_committed_is_swept_away_unread(tmp_path, caplog):
    checkpoints = saved(tmp_path, 1)
    checkpoints.save(state(2))
    checkpoints._pending[0].result()
    (tmp_path / "2/checksums.json").unlink()  # As if killed just before it.
    assert Checkpoints(tmp_path, LONG).resume(state(0)).step == 1
    assert ([path.name for path in tmp_path.iterdir()], caplog.text) == (["1"], "")


def test_a_save_counts_as_soon_as_it_commits(tmp_path):
    checkpoints = Checkpoints(tmp_path, LONG)
    checkpoints.save(state(1))
    checkpoints._pending[0].result()  # As if killed before `wait`.
    assert Checkpoints(tmp_path, LONG).resume(state(0)).step == 1


def test_a_half_deleted_checkpoint_is_swept_away_unread(tmp_path, monkeypatch, caplog):
    def delete_a_part(path):
        (path / "_CHECKPOINT_METADATA").unlink()
        raise KeyboardInterrupt

    checkpoints = saved(tmp_path, 1, 2)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", delete_a_part)
        with pytest.raises(KeyboardInterrupt):
            saved(tmp_path, 3)
    assert checkpoints.resume(state(0)).step == 3
    assert (names(tmp_path), caplog.text) == (["2", "3"], "")


def test_a_checkpoint_of_format_2_needs_no_commit_file(tmp_path):
    checkpoints = saved(tmp_path, 1)
    as_in_format_2(tmp_path)
    assert checkpoints.resume(state(0)).step == 1


@pytest.mark.parametrize("name", ["[2027] project", "a*b?c**", "50% #1 中文"])
def test_a_path_is_never_taken_for_a_pattern(tmp_path, name):
    checkpoints = saved(tmp_path / name, 1, 2, 3)
    assert (checkpoints.resume(state(0)).step, names(tmp_path / name)) == (3, ["2", "3"])


@pytest.mark.parametrize("name", ["a\\b", "logs:"])
def test_a_path_that_orbax_would_rewrite_is_refused(tmp_path, name):
    with pytest.raises(fe.InputError, match="cannot save under"):
        Checkpoints(tmp_path / name, LONG)


def test_format_2_s_checkpoints_under_a_bracket_get_their_manifest(tmp_path):
    checkpoints = saved(tmp_path / "[2027]", 1)
    as_in_format_2(checkpoints.folder)
    (checkpoints.folder / "1/state/manifest.ocdbt").unlink()
    shutil.rmtree(checkpoints.folder / "1/state/d")
    restored = checkpoints.resume(state(0))
    np.testing.assert_array_equal(restored.params["layer0"], state(1).params["layer0"])


def test_a_save_that_cannot_be_opened_does_not_count(tmp_path, monkeypatch):
    checkpoints = saved(tmp_path, 1, 2)
    monkeypatch.setattr(checkpoint_files._LiteralPath, "glob", lambda *_: iter(()))
    with pytest.raises(OSError, match="Could not save step 3"):
        saved(tmp_path, 3)
    assert checkpoints.steps() == [1, 2]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax's tasks.
@pytest.mark.parametrize("format_2", [False, True])
def test_damage_is_set_aside_only_once_an_earlier_checkpoint_has_loaded(tmp_path, format_2):
    checkpoints = saved(tmp_path, 1, 2)
    if format_2:
        as_in_format_2(tmp_path)
    max(files_in(tmp_path / "2"), key=lambda path: path.stat().st_size).write_bytes(b"")
    (tmp_path / "1/state/_METADATA").rename(tmp_path / "elsewhere")
    before = files_in(tmp_path)
    with pytest.raises(OSError, match=r"No checkpoint can be loaded.*1 lacks state/_METADATA"):
        checkpoints.resume(state(0))
    assert files_in(tmp_path) == before

    (tmp_path / "elsewhere").rename(tmp_path / "1/state/_METADATA")
    assert (checkpoints.resume(state(0)).step, names(tmp_path)) == (1, ["1", "2.damaged"])


def test_a_link_to_a_disk_that_is_away_is_not_an_empty_folder(tmp_path):
    (tmp_path / "checkpoints").symlink_to(tmp_path / "unmounted")
    with pytest.raises(OSError, match="unmounted, which is missing"):
        Checkpoints(tmp_path / "checkpoints", LONG).steps()


def test_what_a_user_keeps_among_the_checkpoints_is_left_alone(tmp_path):
    (tmp_path / "1-tmp-copy").mkdir()
    (tmp_path / "²").touch()
    saved(tmp_path, 1)
    assert names(tmp_path) == ["1", "1-tmp-copy", "²"]


def test_each_length_goes_on_from_the_steps_that_it_shares_with_the_others(tmp_path):
    short, middling = Schedule(20, 12), Schedule(100, 60)
    saved(tmp_path, 12, 20, schedule=short)
    saved(tmp_path, 20, 50, 150)
    assert names(tmp_path) == ["12", "150", "20", "50"]
    lengths = [Checkpoints(tmp_path, schedule) for schedule in (short, middling, LONG)]
    assert [checkpoints.steps() for checkpoints in lengths] == [[12, 20], [12, 50], [12, 50, 150]]

    saved(tmp_path, 60, 100, schedule=middling).prune()
    assert names(tmp_path) == ["100", "150", "60"]


def test_the_two_newest_are_kept_with_the_decay_s_start_and_the_steps_asked_for(tmp_path):
    checkpoints = Checkpoints(tmp_path, Schedule(steps=7, decay_start=3))
    for step in range(1, 8):
        checkpoints.save(state(step), keep={1})
    checkpoints.wait()
    assert names(tmp_path) == ["1", "3", "6", "7"]
    checkpoints.prune()
    assert names(tmp_path) == ["3", "6", "7"]


def test_pruning_no_checkpoints_makes_no_folder(tmp_path):
    Checkpoints(tmp_path / "checkpoints", LONG).prune()
    assert names(tmp_path) == []


def test_two_lengths_may_each_hold_the_same_step(tmp_path):
    short, long = saved(tmp_path, 20, schedule=Schedule(20, 12)), saved(tmp_path, 20)
    assert names(tmp_path) == ["20", "20-of-1000"]
    assert [checkpoints.records(20)[0]["of"] for checkpoints in (short, long)] == [20, 1000]
