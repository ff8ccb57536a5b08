"""`fe.fit`, and `Trainer` on models with state of their own."""

import itertools
import os
import signal

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flax_embed as fe
from flax_embed.testing import snapshot
from flax_embed.training.metrics import read_metrics
from support import batch_of, small_encoder


class Stateful(nnx.Module):
    def __init__(self, features=64):
        self.weight = nnx.Param(jnp.zeros(features))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))


def objective(model, batch, rngs):
    """Each weight's gradient is 2 where it is kept."""
    model.norm(batch)
    model.seen = nnx.Intermediate(batch)
    count = jnp.float32(len(batch))
    return count * model.dropout(model.weight[...]).sum(), count, {"input": batch.mean()}


def new_trainer(features=64, **options):
    return fe.Trainer(Stateful(features), optax.sgd(1), objective, has_aux=True, **options)


def batch_at(step):
    return np.full((4, 1), step, np.float32)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_dropout_and_batch_statistics_go_on_from_step_to_step(micro_batches):
    trainer = new_trainer(micro_batches=micro_batches)
    for _ in range(2):
        trainer.step(batch_at(16))
    model, calls = trainer.whole_model(), 2 * micro_batches
    assert len(set(model.weight[...].tolist())) == calls + 1  # One mask would give two values.
    assert model.norm.mean[...].item() == 16 * (1 - 0.5**calls)


def test_a_step_that_is_not_finite_leaves_the_statistics():
    def poisoned(model, batch, rngs):
        return model.norm(batch).sum(), jnp.float32(1)

    trainer = fe.Trainer(Stateful(), optax.sgd(1), poisoned)
    trainer.step(batch_at(np.nan))
    assert trainer.model.norm.mean[...].item() == 0


def test_figures_are_weighted_by_their_counts():
    def counted(model, batch, rngs):
        count = (batch > 0).sum(dtype=jnp.float32)
        return model.weight[0], count, {"mean": batch.sum() / count}

    trainer = fe.Trainer(Stateful(), optax.sgd(1), counted, has_aux=True, micro_batches=3)
    assert trainer.step(np.float32([1, 0, 0, 2, 6, 0])).aux["mean"] == pytest.approx(3)


def test_only_what_wrt_picks_is_trained_and_a_mismatch_is_named():
    trainer = new_trainer(wrt=nnx.PathContains("norm"))
    trainer.step(batch_at(1))
    assert not trainer.model.weight[...].any()
    assert sorted(snapshot(trainer.state.params)) == ["norm/bias", "norm/scale"]
    with pytest.raises(fe.InputError, match="picks none"):
        new_trainer(wrt=nnx.LoRAParam)
    with pytest.raises(fe.InputError, match="has_aux=False"):
        fe.Trainer(Stateful(), optax.sgd(1), objective).step(batch_at(1))


@pytest.mark.parametrize("iterable", [False, pytest.param(True, marks=pytest.mark.devices)])
def test_an_interrupted_run_ends_as_a_whole_one_does(tmp_path, iterable):
    def fit(folder, **options):
        trainer = new_trainer()
        batches = map(batch_at, itertools.count()) if iterable else batch_at
        result = fe.fit(
            trainer,
            batches,
            tmp_path / folder,
            steps=8,
            warmup_steps=2,
            decay_steps=2,
            log_every=2,
            **options,
        )
        return result, snapshot(trainer.whole_model())

    def interrupt(record, steps):
        if (record["step"], steps) == (2, 8):
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        fit("broken", progress=interrupt)
    (whole, expected), (resumed, weights) = fit("whole"), fit("broken")
    chex.assert_trees_all_equal(weights, expected)
    assert (whole.resumed_from, resumed.resumed_from, fit("broken")[0].resumed_from) == (0, 3, 8)
    assert [record["input"] for record in whole.records] == [0.5, 2.5, 4.5, 6.5]
    assert resumed.records == read_metrics(tmp_path / "broken")


def test_the_best_step_is_kept_and_is_scored_without_dropout(tmp_path):
    def evaluate(model):
        assert model.dropout.deterministic
        return {"distance": abs(model.norm.mean[0] - 1.25)}  # 0, 0.5, 1.25, 2.125.

    trainer = new_trainer()
    result = fe.fit(trainer, batch_at, tmp_path, steps=4, evaluate=evaluate, minimize="distance")
    assert (result.kept_step, trainer.model.norm.mean[0]) == (3, 1.25)
    assert not trainer.model.dropout.deterministic


def test_nothing_that_a_folder_or_a_trainer_holds_is_thrown_away(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(fe.InputError, match="holds other files"):
        fe.fit(new_trainer(), batch_at, tmp_path, steps=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]

    out, trainer, other = tmp_path / "run", new_trainer(), new_trainer(3)
    for stepped in (trainer, other):
        stepped.step(batch_at(0))
    assert fe.fit(trainer, batch_at, out, steps=3).resumed_from == 1
    with pytest.raises(fe.InputError, match="another model"):
        fe.fit(other, batch_at, out, steps=3)
    assert other.model.weight[...].any()
    with pytest.raises(fe.InputError, match=r"holds steps \[3\]"):
        fe.fit(new_trainer(), batch_at, out, steps=2)
    trainer.step(batch_at(3))
    with pytest.raises(fe.InputError, match="trainer is at step 4"):
        fe.fit(trainer, batch_at, out, steps=9)
    with pytest.raises(fe.InputError, match="no batch for step 4"):
        fe.fit(new_trainer(), [batch_at(0)] * 4, out, steps=9)
    assert fe.fit(new_trainer(), batch_at, out, steps=5).resumed_from == 3


def test_an_encoder_s_run_logs_its_monitors_and_its_speed(tmp_path):
    trainer = fe.Trainer(small_encoder(num_layers=1), optax.sgd(0.1), fe.task_loss)
    (record,) = fe.fit(trainer, [batch_of([[[5, 6, 7]]], 4)] * 3, tmp_path, steps=3).records
    assert min(record["tokens_per_second"], record["embed/embedding/update_ratio"]) > 0


def test_a_warning_names_no_flag_of_the_commands(tmp_path, caplog):
    def poisoned(model, batch, rngs):
        return jnp.sqrt(model.weight[0] + batch.mean()), jnp.float32(1)  # Steep without end at 0.

    trainer = fe.Trainer(Stateful(), optax.sgd(0.1), poisoned)
    fe.fit(trainer, batch_at, tmp_path / "run", steps=2, log_every=1)
    assert "a step was skipped because its gradient was not finite" in caplog.text
    assert "`--" not in caplog.text
