"""Run folders that released commits wrote open, resume and go on.

Each archive in `fixtures/` holds the inputs and outputs of the calls below, made by the
commit in its name. An archive is never written again: a new release adds its own.
"""

import shutil
from functools import partial

import chex
import pytest
from safetensors.numpy import load_file

import flax_embed as fe
from flax_embed.training.metrics import read_metrics
from support import ROOT

SHARED = {"steps": 6, "precision": "float32", "log_every": 1, "report": False}
COMMANDS = {
    "train": partial(fe.train, "story.txt", "train", max_length=32, mlp_features=8, **SHARED),
    "adapt": partial(fe.adapt, "base", "story.txt", "adapt", new_tokens=8, **SHARED),
    "finetune": partial(
        fe.finetune, "base", "pets.jsonl", "finetune", learning_rate=1e-2, **SHARED
    ),
}
ARCHIVES = sorted((ROOT / "tests/fixtures").glob("runs-*.tar.xz"))


def resumed_from(result):
    return (result if isinstance(result, dict) else vars(result))["resumed_from"]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_stored_run_ends_as_it_did_and_can_be_lengthened(archive, command, tmp_path, monkeypatch):
    shutil.unpack_archive(archive, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / command
    weights, records = load_file(folder / "model.safetensors"), read_metrics(folder)
    assert fe.load(folder).encode(["The cat purrs."]).any()
    assert resumed_from(COMMANDS[command]()) == 6

    shutil.rmtree(folder / "checkpoints/6")
    earlier = 1 if command == "finetune" else 4
    assert resumed_from(COMMANDS[command]()) == earlier
    assert [r["loss"] for r in read_metrics(folder)] == pytest.approx(
        [r["loss"] for r in records], abs=1e-4
    )
    # Adam turns the rounding noise in a gradient of zero, such as a key bias's, into whole steps.
    got = load_file(folder / "model.safetensors")
    stable = [name for name in weights if not name.endswith(("key.bias", "Wqkv.bias"))]
    assert got.keys() == weights.keys()
    chex.assert_trees_all_close(*([side[n] for n in stable] for side in (got, weights)), atol=1e-4)

    assert resumed_from(COMMANDS[command](steps=8)) == earlier
    assert read_metrics(folder)[-1]["step"] == 8


@pytest.mark.parametrize(
    ("task", "file"), [("tagging", "places.conll"), ("regression", "prices.csv")]
)
def test_a_stored_run_keeps_the_examples_that_it_began_with(task, file, tmp_path):
    """Today these files would give other words, tokens, columns, labels and held-out examples."""
    shutil.unpack_archive(ROOT / "tests/fixtures/finetunes-7775646.tar.xz", tmp_path, filter="data")
    folder, settings = tmp_path / task, SHARED | {"learning_rate": 1e-2, "batch_size": 4}
    losses = [record["loss"] for record in read_metrics(folder)]
    for _ in range(2):  # The first time rewrites run.toml in today's format.
        shutil.rmtree(folder / "checkpoints/6")
        assert (
            0
            < fe.finetune(tmp_path / "base", tmp_path / file, folder, **settings)["resumed_from"]
            < 6
        )
        assert [r["loss"] for r in read_metrics(folder)] == pytest.approx(losses, abs=1e-4)
