import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flax_embed as fe
from flax_embed.training.loop import LoopConfig, run_loop
from flax_embed.training.metrics import best_step, read_metrics
from support import batch_of, small_encoder

# Uneven counts of masked positions, and a sequence with none.
BATCH = batch_of([[[5, 6, 7, 8, 9, 10]], [[11]], [], [[12, 13], [14]]] * 2, 8)


def mesh_of(devices):
    return jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("data",))


class Scalar(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.zeros(()))


def linear_loss(model, batch, rngs):
    """Each label is the gradient at its position."""
    return (model.weight[...] * batch.labels * batch.weights).sum(), batch.weights.sum()


def scalar_batch(gradients, weights):
    rows = batch_of([[[5]]] * len(weights), 1).rows
    return fe.Batch(rows, rows.positions, np.float32(gradients), np.float32(weights))


def after_one_step(*, devices=1, micro_batches=1, batch=BATCH, **changes):
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.sgd(1))
    trainer = fe.Trainer(
        small_encoder(**changes),
        optimizer,
        fe.task_loss,
        mesh=mesh_of(devices),
        micro_batches=micro_batches,
    )
    return jax.device_get((trainer.step(batch), trainer.state.params))


@pytest.mark.devices
@pytest.mark.parametrize(
    ("arch", "dtype", "tolerance"),
    [("modern", "float32", 1e-5), ("bert", "float32", 1e-5), ("modern", "bfloat16", 1e-3)],
)
def test_a_step_on_four_devices_equals_one_on_one(arch, dtype, tolerance):
    one, four = (after_one_step(devices=n, arch=arch, dtype=dtype, dropout=0.1) for n in (1, 4))
    chex.assert_trees_all_close(one, four, atol=tolerance, rtol=tolerance)


@pytest.mark.devices
def test_accumulating_equals_one_large_batch():
    chex.assert_trees_all_close(
        after_one_step(), after_one_step(devices=2, micro_batches=4), atol=1e-5, rtol=1e-5
    )


def test_a_batch_without_masked_positions_is_a_finite_step():
    metrics, params = after_one_step(batch=batch_of([[]] * 8, 8))
    assert metrics[:3] == (0, 0, 0)
    chex.assert_tree_all_finite(params)


@pytest.mark.parametrize(
    ("gradients", "weights", "clip"),
    [([[4, 0, 0], [0, 0, 0]], [[1, 0, 0], [1, 1, 1]], 9), ([[3], [-1]], [[1], [1]], 1)],
)
def test_micro_batches_make_one_update_weighted_by_count(gradients, weights, clip):
    optimizer = optax.chain(
        optax.clip_by_global_norm(clip), optax.sgd(lambda count: 1.0 + 0 * count.astype(float))
    )
    trainer = fe.Trainer(Scalar(), optimizer, linear_loss, mesh=mesh_of(1), micro_batches=2)
    trainer.step(scalar_batch(gradients, weights))
    assert trainer.model.weight[...] == -1
    assert optax.tree.get(trainer.state.optimizer, "count") == 1


@pytest.mark.devices
def test_dropout_differs_from_device_to_device_and_step_to_step():
    class Weights(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jnp.zeros((4, 64)))

    def masked_sum(model, batch, rngs):
        kept = fe.ops.dropout(batch, 0.5, rngs.dropout())
        return (kept * model.weight[...]).sum(), jnp.float32(1)

    trainer = fe.Trainer(Weights(), optax.sgd(1), masked_sum)
    for _ in range(2):
        trainer.step(np.ones((4, 64), np.float32))
    weight = np.asarray(trainer.model.weight[...])
    assert len(np.unique(weight, axis=0)) == 4
    assert set(weight.ravel()) == {0, -2, -4}


@pytest.mark.devices
def test_an_uneven_batch_is_refused_before_compiling():
    trainer = fe.Trainer(Scalar(), optax.sgd(1), None)
    with pytest.raises(ValueError, match=r"batch_size=6.*4 devices"):
        trainer.step(np.ones((6, 1)))


@pytest.mark.parametrize("bad_steps", [2, 3])
def test_gradients_that_are_not_finite_are_skipped_and_then_stop_the_run(tmp_path, bad_steps):
    trainer = fe.Trainer(Scalar(), optax.sgd(1), linear_loss, mesh=mesh_of(1))
    config = LoopConfig(
        steps=6,
        learning_rate=1,
        warmup_steps=0,
        decay_steps=0,
        log_every=1,
        eval_every=9,
        save_every=1,
    )

    def go():
        run_loop(
            trainer,
            lambda step: scalar_batch([[np.nan if 1 <= step <= bad_steps else 1]], [[1]]),
            config,
            tmp_path,
            evaluate=dict,
        )

    if bad_steps == 3:
        with pytest.raises(fe.DivergedError, match="not finite on 3 steps in a row"):
            go()
    else:
        go()
    assert trainer.model.weight[...] == (-1 if bad_steps == 3 else -4)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("gradient", [np.nan, np.inf])
def test_a_step_that_is_not_finite_leaves_the_optimiser_as_it_was(platform, gradient):
    trainer = fe.Trainer(Scalar(), optax.adam(1), linear_loss, mesh=mesh_of(1), platform=platform)
    trainer.step(scalar_batch([[2]], [[1]]))
    before = jax.tree.map(np.array, trainer.state[:3])
    trainer.step(scalar_batch([[gradient]], [[1]]))
    chex.assert_trees_all_equal(trainer.state[:3], before)
    assert (trainer.state.step, float(trainer.model.weight[...])) == (
        2,
        pytest.approx(-1, abs=1e-4),
    )


def test_the_best_step_outlives_later_ones_and_is_restored(tmp_path):
    trainer = fe.Trainer(Scalar(), optax.sgd(1), linear_loss, mesh=mesh_of(1))
    config = LoopConfig(
        steps=6,
        learning_rate=1,
        warmup_steps=0,
        decay_steps=0,
        log_every=1,
        eval_every=1,
        save_every=1,
        best="score",
    )
    outcome = run_loop(
        trainer,
        lambda _: scalar_batch([[1]], [[1]]),
        config,
        tmp_path,
        evaluate=lambda: {"score": -abs(trainer.model.weight[...].item() + 2)},
    )
    assert (outcome.kept_step, trainer.model.weight[...]) == (2, -2)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "5", "6"]


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.devices)])
@pytest.mark.parametrize("donate", [False, True])
def test_the_caller_s_model_stays_usable_unless_it_is_donated(devices, donate):
    model = Scalar()
    trainer = fe.Trainer(model, optax.sgd(1), linear_loss, mesh=mesh_of(devices), donate=donate)
    trainer.step(scalar_batch([[1]] * 4, [[1]] * 4))
    kept = trainer.whole_model()
    trainer.release()
    assert kept.weight[...] == -1
    if not donate:
        assert model.weight[...] == 0
    elif devices == 1:
        assert model.weight.get_value().is_deleted()


def test_the_best_step_passes_over_records_without_a_number():
    scores = [{"f1": np.nan}, {}, {"f1": -1.0}, {"f1": np.nan}, {"f1": -1.0}]
    records = [{"step": step} | score for step, score in enumerate(scores, 1)]
    assert (best_step(records, "f1"), best_step(records[:2], "f1")) == (3, None)


def test_lines_that_a_crash_spoilt_are_passed_over(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\n\0\0\xff\n\n{"step": 2}\n{"step": 3')
    assert read_metrics(tmp_path) == [{"step": 1}, {"step": 2}]
