"""Checkpoints that named the optimiser's arrays by their positions in Optax's chain."""

import shutil

import chex
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint.experimental.v1 as ocp
import pytest
from flax import nnx

import flax_embed as fe
from flax_embed._base.trees import named_leaves
from flax_embed.training.checkpoints import Checkpoints, Schedule
from flax_embed.training.metrics import read_metrics
from flax_embed.training.migration import current_keys
from flax_embed.training.step import TrainState
from support import ROOT, files_in

SCHEDULE = Schedule(steps=6, decay_start=4)
in_group = "optimizer/1/inner_states/{}/inner_state/{}".format


@pytest.fixture
def runs(tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/runs-7775646.tar.xz", tmp_path, filter="data")
    return tmp_path


def ending_in(arrays, marker):
    """Returns the arrays whose keys hold `marker`, under what follows it."""
    return {key.partition(marker)[2]: array for key, array in arrays.items() if marker in key}


@pytest.mark.parametrize("start", ["optimizer/", "optimizer/1/"])
def test_old_keys_are_renamed(start):
    expected = {
        "step": "step",
        "params/mu/count": "params/mu/count",
        in_group("embedding", "0/mu/embed/embedding"): "adam/mu/embed/embedding",
        in_group("rest", "0/nu/layers/0/count"): "adam/nu/layers/0/count",
        in_group("muon", "0/0/trace/layers/0/up/kernel"): "momentum/layers/0/up/kernel",
        in_group("rest", "0/count"): "count",
        in_group("embedding", "2/count"): "count",
    }
    expected = {old.replace("optimizer/", start): new for old, new in expected.items()}
    assert current_keys(expected) == expected


def test_new_keys_stay_even_where_one_looks_old():
    keys = ["step", "count", "adam/mu/embed/embedding", "optimizer/0"]
    assert current_keys(keys) == {key: key for key in keys}


@pytest.mark.parametrize("command", ["train", "adapt", "finetune"])
def test_a_released_checkpoint_loads_whole_under_a_chain_that_it_never_had(runs, command):
    folder = runs / command / "checkpoints"
    shapes = ocp.metadata(folder / "6").metadata
    stored = ocp.load(folder / "6", {k: jnp.zeros(x.shape, x.dtype) for k, x in shapes.items()})
    params = nnx.State(ending_in(stored, "params/"))
    momentum = ending_in(stored, "/trace/")
    optimizer = optax.partition(
        {"a": optax.sgd(lambda count: 1.0, momentum=0.9), "b": optax.adam(1)},
        nnx.State({path: "a" if path in momentum else "b" for path in params}),
    )
    like = TrainState(params, {}, optimizer.init(params), jnp.int32(0))
    state = Checkpoints(folder, SCHEDULE).load(6, jax.tree.map(jnp.zeros_like, like))

    restored = named_leaves(state)
    for marker in ("params/", "/mu/", "/nu/", "/trace/"):
        chex.assert_trees_all_equal(ending_in(restored, marker), ending_in(stored, marker))
    assert bool(momentum) == (command == "train")
    assert [x for x in restored.values() if x.ndim == 0] == [6, 6, 6]


def test_a_released_checkpoint_of_another_model_is_refused_by_today_s_keys(runs):
    like = TrainState({}, {}, (), jnp.int32(0))
    with pytest.raises(fe.InputError, match="These differ: adam/mu/embed/embedding"):
        Checkpoints(runs / "train/checkpoints", SCHEDULE).load(6, like)


def test_format_2_s_checkpoints_get_their_schedule_and_metrics_once(runs):
    folder = runs / "train/checkpoints"
    longer = Schedule(steps=100, decay_start=60)
    Checkpoints(folder, longer, SCHEDULE).add_missing_histories()
    assert read_metrics(folder / "4") == read_metrics(folder.parent)[:4]

    before = files_in(folder)
    (folder.parent / "metrics.jsonl").unlink()
    checkpoints = Checkpoints(folder, longer)
    checkpoints.add_missing_histories()
    assert {saved.schedule for saved in checkpoints.saved()} == {SCHEDULE}
    assert files_in(folder) == before
