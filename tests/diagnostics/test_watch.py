"""Faults planted in real runs, and the monitors that reveal them."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import flax_embed as fe
from flax_embed.diagnostics.watch import Watch
from flax_embed.encoder import surgery
from flax_embed.encoder.probe import probe
from flax_embed.training.metrics import MetricsLog, read_metrics
from support import QUICK, batch_of, faults, small_encoder, story

RUN_CHECKS = {"exploding_gradients", "dead_gradients", "dead_positions", "plateau", "overfitting"}


def warned(folder, caplog):
    """The checks that spoke during the run, and that `doctor` repeats afterwards."""
    found = faults(fe.doctor(folder))
    return {check for check in found if found[check]["message"] in caplog.text}


def test_a_healthy_run_gets_no_warning(run):
    assert not RUN_CHECKS & set(faults(fe.doctor(run)))


@pytest.mark.parametrize(
    ("settings", "check"),
    [
        ({"positions": "none"}, "dead_positions"),
        (
            {
                "steps": 300,
                "learning_rate": 1e-9,
                "optimizer": "adamw",
                "log_every": 100,
                "batch_size": 1,
            },
            "plateau",
        ),
    ],
)
@pytest.mark.usefixtures("shrunk")
def test_a_fault_in_the_settings(corpus, tmp_path, caplog, settings, check):
    fe.train(corpus, tmp_path, **QUICK | settings)
    assert check in warned(tmp_path, caplog)


def test_a_learning_rate_that_explodes_the_gradients(corpus, tmp_path, caplog):
    schedule = {"steps": 30, "warmup_steps": 30, "learning_rate": 30.0, "embedding_rate": 0.0}
    optimizer = {"optimizer": "adamw", "weight_decay": 0.0, "freeze": "attention|up|down|gate"}
    fe.train(corpus, tmp_path, **QUICK | schedule | optimizer)
    assert "exploding_gradients" in warned(tmp_path, caplog)


@pytest.mark.parametrize(("loss", "warnings"), [(0.1, 0), (0.9, 1)])
def test_large_gradients_are_no_fault_in_a_run_that_is_learning(loss, warnings):
    watch = Watch()
    for step, (now, norm) in enumerate([(0.7, 0.1)] * 5 + [(loss, 30)] * 3):
        watch.see({"step": step, "loss": now, "embed/embedding/gradient_norm": norm})
    assert len(watch.findings) == warnings


def test_a_layer_that_blocks_the_table_s_gradient(run, corpus, tmp_path, caplog):
    model = fe.load(run)
    dead = {"head/norm/scale": jnp.zeros(128)}
    dataclasses.replace(model, encoder=surgery.rebuilt(model.encoder, dead)).save(tmp_path / "dead")
    fe.train(corpus, tmp_path / "run", from_model=tmp_path / "dead", freeze="head/norm", **QUICK)
    assert "dead_gradients" in warned(tmp_path / "run", caplog)


@pytest.mark.usefixtures("shrunk")
def test_memorising_a_small_text(tmp_path, caplog):
    """The words come in random order, so all that can be learned of it is false elsewhere."""
    words = story(1)[0].split()
    lines = [" ".join(np.random.default_rng(n).permutation(words)) for n in range(100)]
    (tmp_path / "a.txt").write_text("\n".join(lines[:4]))
    (tmp_path / "b.txt").write_text("\n".join(lines[4:]))
    fe.train(
        tmp_path / "a.txt", tmp_path / "run", valid=tmp_path / "b.txt", **QUICK | {"steps": 80}
    )
    assert "overfitting" in warned(tmp_path / "run", caplog)


def test_the_step_s_monitors_equal_numpy_s():
    model, batch = small_encoder("bert"), batch_of([[[2, 6, 7, 3]], [[2, 9], [2, 8, 3]]] * 2, 8)
    before = np.array(model.embed.embedding[...])
    trainer = fe.Trainer(model, optax.sgd(0.5), fe.task_loss, probe=probe)
    seen = trainer.step(batch, monitor=True).monitors
    model, rows = trainer.model, batch.rows
    after, real = np.array(model.embed.embedding[...]), rows.documents > 0
    gradient = (before - after) / 0.5
    x = np.asarray(model.embed(rows.ids, positions=rows.positions))[real]
    cls = np.asarray(model(rows))[rows.ids == 2]
    expected = {
        "embed/embedding/gradient_norm": np.linalg.norm(gradient),
        "embed/embedding/gradient_mean": gradient.mean(),
        "embed/embedding/gradient_std": gradient.std(),
        "embed/embedding/update_ratio": np.linalg.norm(after - before) / np.linalg.norm(before),
        "embed/embedding/row_norm_max": np.linalg.norm(after, axis=1).max(),
        "output_mean": x.mean(),
        "output_std": x.std(),
        "output_norm": np.linalg.norm(x, axis=1).mean(),
        "cls_mean_norm": np.linalg.norm(cls.mean(0)),
        "cls_spread_norm": np.linalg.norm(cls.std(0)),
        "padding_share": 7 / 16,
    }
    assert {k: float(seen[k]) for k in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert seen["embed/position_table/gradient_norm"] > 0
    assert seen["position_effect"] > 0.01
    assert not any(trainer.step(batch).monitors.values())


def test_tensorboard_reads_what_the_log_holds_and_not_the_lost_steps(tmp_path):
    for start, losses in ((0, [5, 4, 9]), (2, [3, 2])):
        log = MetricsLog(tmp_path, start)
        for step, loss in enumerate(losses, start + 1):
            log.add({"step": step, "loss": loss})
        log.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    expected = [(1, 5), (2, 4), (3, 3), (4, 2)]
    assert [(event.step, event.value) for event in events] == expected
    assert [(record["step"], record["loss"]) for record in read_metrics(tmp_path)] == expected
