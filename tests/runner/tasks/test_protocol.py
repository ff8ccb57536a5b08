"""A new task is one class and one line."""

import json

import numpy as np
import pytest

import flax_embed as fe
from flax_embed.encoder.losses import task_loss
from flax_embed.runner.tasks import TASKS
from flax_embed.runner.tasks.text_labels import Classification
from flax_embed.training.metrics import read_metrics
from support import QUICK, files_in, small_encoder


class Weighted(Classification):
    """As in docs/architecture.md: the second class counts ten times."""

    main_score = "accuracy"

    def loss(self, encoder, batch, rngs):
        weights = batch.weights * (1 + 9 * (batch.labels == 1))
        return task_loss(encoder, batch._replace(weights=weights), rngs)


@pytest.fixture
def inputs(tmp_path, tokenizer):
    """One text, with the label `rare` a quarter of the time."""
    fe.Model(small_encoder(), tokenizer).save(tmp_path / "base")
    records = [{"text": "cat", "label": label} for label in ["common"] * 3 + ["rare"]] * 8
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return tmp_path / "base", tmp_path / "a.jsonl"


def test_a_task_of_one_s_own_trains_saves_and_resumes(inputs, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "weighted", f"{__name__}:Weighted")
    settings = QUICK | {"steps": 60, "eval_every": 60, "learning_rate": 1e-2, "valid": inputs[1]}
    result = fe.finetune(*inputs, tmp_path / "out", task="weighted", **settings)
    assert (result["task"], result["accuracy"]) == ("weighted", 0.25)
    (prediction,) = fe.load(tmp_path / "out").predict(["cat"])
    assert prediction == {"label": "rare", "probability": pytest.approx(10 / 13, abs=0.05)}
    assert np.isfinite(read_metrics(tmp_path / "out")[-1]["valid_accuracy"])
    assert fe.finetune(*inputs, tmp_path / "out", valid=inputs[1])["resumed_from"] == 60


def test_a_dry_run_of_finetune_shows_the_plan_and_writes_nothing(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(fe.Trainer, "memory", lambda *_: {})  # Spares a compilation.
    before = files_in(tmp_path)
    plan = fe.finetune(*inputs, tmp_path / "out", dry_run=True, batch_size=4, epochs=10)
    # 28 examples of three tokens fill two sequences of 64.
    assert plan["budget"] == {"steps": 5, "epochs": 10}
    assert (plan["settings"]["task"], plan["settings"]["optimizer"]) == ("classification", "adamw")
    assert (files_in(tmp_path), (tmp_path / "out").exists()) == (before, False)
