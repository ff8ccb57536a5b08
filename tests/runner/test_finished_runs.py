"""What a mistake, a clean-up or a passing fault may not cost a run."""

import os
import shutil
import tomllib

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pytest

import flax_embed as fe
from flax_embed.runner.opening import claim
from flax_embed.runner.run_folder import RunFolder
from flax_embed.runner.settings import Overrides
from flax_embed.training.metrics import read_metrics
from support import QUICK, ROOT, files_in

FINISHED = QUICK | {"steps": 60}


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "[2027] project/run")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Holds finished runs of format 2, and their inputs."""
    shutil.unpack_archive(ROOT / "tests/fixtures/runs-7775646.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def opened(path, command="train"):
    return RunFolder(path, Overrides(command, {}))


def test_a_length_given_by_mistake_can_be_taken_back(run, copy, corpus):
    model = fe.load(run)

    def interrupt(record, _):
        with pytest.raises(fe.InputError, match="Another run is writing"):
            model.save(copy)
        if record["step"] == 38:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fe.train(corpus, copy, save_every=1, progress=interrupt, **QUICK | {"steps": 20_000})
    with pytest.raises(fe.InputError, match="has not finished"):
        model.save(copy)

    assert fe.train(corpus, copy, **FINISHED).resumed_from == 60
    assert (weights(copy), read_metrics(copy)) == (weights(run), read_metrics(run))

    assert fe.train(corpus, copy, **QUICK | {"steps": 64}).resumed_from == 38
    assert [record["step"] for record in read_metrics(copy)] == list(range(1, 65))
    assert (weights(copy) != weights(run), opened(copy).has_finished(64)) == (True, True)
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["38", "64"]


def test_without_checkpoints_another_length_is_refused_untouched(copy, corpus):
    shutil.rmtree(copy / "checkpoints")
    before = files_in(copy)
    for steps, message in ((2, "cannot be shortened"), (70, "has no checkpoint")):
        with pytest.raises(fe.InputError, match=message):
            fe.train(corpus, copy, **QUICK | {"steps": steps})
    assert files_in(copy) == before


def test_without_checkpoints_the_same_command_reports_the_finished_run(stored, monkeypatch):
    shutil.rmtree(stored / "finetune/checkpoints")
    before, records = weights(stored / "finetune"), read_metrics(stored / "finetune")
    best = max(records, key=lambda record: record["valid_accuracy"])
    monkeypatch.delattr(fe.Trainer, "step")
    result = fe.finetune("base", "pets.jsonl", "finetune")
    assert (result["resumed_from"], result["best_step"]) == (6, best["step"])
    assert result["accuracy"] == best["valid_accuracy"]
    assert (weights(stored / "finetune"), read_metrics(stored / "finetune")) == (before, records)


def test_a_restore_holds_no_second_state_and_changes_nothing_if_it_fails(copy, corpus, monkeypatch):
    def load(path, like):
        assert all(isinstance(x, jax.ShapeDtypeStruct) for x in like.values())
        assert sum(x.nbytes for x in jax.live_arrays()) < live + 100_000
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    before, live = files_in(copy), sum(x.nbytes for x in jax.live_arrays())
    monkeypatch.setattr(ocp, "load", load)
    with pytest.raises(OSError, match=r"Could not load .*36: RESOURCE_EXHAUSTED"):
        fe.train(corpus, copy, **QUICK | {"steps": 70})
    assert files_in(copy) == before


def test_a_model_saved_over_a_finished_run_s_is_never_written_over(copy, corpus):
    model = fe.load(copy)
    model.encoder.head.bias[...] += 1
    model.save(copy)
    before = files_in(copy)
    with pytest.raises(fe.InputError, match="no longer the one that the run wrote"):
        fe.train(corpus, copy, **FINISHED)
    assert files_in(copy) == before
    np.testing.assert_array_equal(fe.load(copy).logits("cat"), model.logits("cat"))


def test_a_folder_is_the_run_s_before_anything_is_in_it(run, tmp_path):
    with claim(tmp_path), pytest.raises(fe.InputError, match="Another run is writing"):
        fe.load(run).save(tmp_path)


def test_format_2_s_model_counts_as_finished_only_if_it_is_the_recorded_run_s(stored):
    folder = stored / "train"
    assert opened(folder).has_finished(6)
    os.utime(folder / "model.safetensors", (0, 0))  # A longer run died before writing its own.
    assert not opened(folder).has_finished(6)
    file = folder / "run.toml"
    file.write_text(file.read_text().replace("\nsteps = 6", "\nsteps = 9"))
    assert opened(folder).finished is None


def test_a_derived_setting_binds_only_once_there_is_work_to_keep(copy):
    assert opened(copy).overrides.values["warmup_steps"] == 3
    shutil.rmtree(copy / "checkpoints")
    (copy / "model.safetensors").unlink()
    assert "warmup_steps" not in opened(copy).overrides
    assert opened(copy).overrides.values["batch_size"] == 8


def test_resuming_remembers_what_was_asked(copy):
    def document():
        return tomllib.loads((copy / "run.toml").read_text())

    before, folder = document(), opened(copy)
    folder.record(folder.overrides.values, decay_start=36)
    assert document()["finished"] == before["finished"]
    assert {"num_heads", "warmup_steps"} <= document()["derived"].keys() <= before["derived"].keys()
