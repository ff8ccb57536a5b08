"""Keywords, configuration files and run.toml, without training."""

import dataclasses
import tarfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flax_embed as fe
from flax_embed._base.hardware import Hardware
from flax_embed.runner import recipe
from flax_embed.runner.opening import open_run
from flax_embed.runner.overrides import read_overrides
from flax_embed.runner.plan import resolve
from flax_embed.runner.preparation.finetuning import prepare_finetuning
from flax_embed.runner.run_folder import RunFolder
from flax_embed.runner.settings import Spec, setting
from support import QUICK, ROOT, files_in

CPU = Hardware([None], "cpu", "float32", 10**10)


def stored_toml(command):
    with tarfile.open(ROOT / "tests/fixtures/runs-7775646.tar.xz") as archive:
        return archive.extractfile(f"{command}/run.toml").read().decode()


def written(folder, text):
    (folder / "run.toml").write_text(text)
    return folder / "run.toml"


def shape_and_rate(config, **given):
    asked = read_overrides("train", config, **given)
    shape = recipe.architecture(asked, CPU)
    return (
        shape.num_heads,
        shape.mlp_features,
        recipe.optimization(asked, CPU, None, None).learning_rate,
    )


def test_what_a_run_derived_is_derived_again(run):
    assert shape_and_rate(run / "run.toml", size="base") == (12, 1536, 0.00082)
    assert read_overrides("train", run / "run.toml").values == QUICK | {"steps": 60}


def test_an_edited_run_toml_is_followed(run, tmp_path):
    text = (run / "run.toml").read_text().replace('size = "tiny"', 'size = "base"', 1)
    text = text.replace("learning_rate = 0.002", "learning_rate = 0.5", 1)
    assert shape_and_rate(written(tmp_path, text)) == (12, 1536, 0.5)


def test_in_format_2_a_value_that_is_the_default_counts_as_derived(tmp_path):
    config = written(tmp_path, stored_toml("train"))  # It asked for `mlp_features=8`.
    assert shape_and_rate(config, size="base") == (12, 8, 0.00082)
    bert = recipe.architecture(read_overrides("train", config, arch="bert"), CPU)
    assert (bert.positions, bert.segments, bert.epsilon) == ("learned", "on", 1e-12)


def test_a_run_of_format_1_is_refused_untouched_and_its_model_loads(corpus, tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/runs-7775646.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = written(tmp_path / "train", stored_toml("train").replace("at = 2", "at = 1")).parent
    (folder / ".lock").touch()
    before = files_in(folder)
    with pytest.raises(fe.InputError, match=r"format 1, .* Its model still loads"):
        fe.train(corpus, folder)
    assert files_in(folder) == before
    assert fe.load(folder).config.mlp_features == 8


@pytest.mark.parametrize("budget", [{"minutes": 2.0}, {"epochs": 2.0}])
def test_a_budget_outlives_a_resumption_that_leaves_it_out(tmp_path, budget):
    for given_now in (budget, {}):
        folder = RunFolder(tmp_path, read_overrides("finetune", **given_now))
        folder.record({**folder.overrides.values, "steps": 7}, decay_start=1)
        assert read_overrides("finetune", tmp_path / "run.toml").values == budget


def test_a_flag_s_budget_replaces_the_file_s_and_two_at_once_are_refused(tmp_path):
    config = written(tmp_path, "steps = 9")
    assert read_overrides("finetune", config, epochs=5).values == {"epochs": 5}
    with pytest.raises(fe.InputError, match="`steps` or `epochs`, not both"):
        read_overrides("finetune", steps=9, epochs=5)
    with pytest.raises(fe.InputError, match="`minutes` or `epochs`, not both"):
        read_overrides("finetune", written(tmp_path, "minutes = 1\nepochs = 2"))


@pytest.mark.parametrize(
    ("name", "value", "plain"),
    [
        ("learning_rate", np.float64(1e-3), 1e-3),
        ("dropout", jnp.float32(0.5), 0.5),
        ("steps", np.int64(3), 3),
        ("report", np.False_, False),
        ("size", np.str_("mini"), "mini"),
    ],
)
def test_an_array_library_s_scalar_is_taken_as_python_s(name, value, plain):
    taken = read_overrides("train", **{name: value}).values[name]
    assert (taken, type(taken)) == (plain, type(plain))


@pytest.mark.parametrize(("format_2", "rate"), [(False, 0.25), (True, 0)])
def test_dropout_reaches_the_head_unless_the_run_began_without_that(tmp_path, format_2, rate):
    with tarfile.open(ROOT / "tests/fixtures/runs-7775646.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    out = tmp_path / ("finetune" if format_2 else "new")
    if format_2:
        written(out, stored_toml("finetune") + "dropout = 0.25\n")
    for _ in range(2):  # The second time it is of today's format.
        with open_run("finetune", out, None, {"dropout": 0.25, "steps": 6}) as run:
            plan = prepare_finetuning(run, tmp_path / "base", tmp_path / "pets.jsonl", None).plan
            assert (plan.model.head_dropout, plan.model.dropout) == (rate, 0.25)
            run.folder.record(plan.settings(), decay_start=1)


@given(
    command=st.sampled_from(["train", "adapt", "finetune"]),
    platform=st.sampled_from(["cpu", "gpu"]),
    devices=st.sampled_from([1, 3, 8]),
    given_now=st.fixed_dictionaries(
        {},
        optional={
            "steps": st.integers(1, 10**6),
            "learning_rate": st.floats(1e-6, 1),
            "micro_batches": st.integers(1, 5),
            "warmup_steps": st.integers(0, 99),
            "optimizer": st.sampled_from(["adamw", "muon"]),
            "seed": st.integers(0, 99),
        },
    ),
)
def test_a_plan_is_whole_follows_what_was_asked_and_resolves_to_itself(
    command, platform, devices, given_now
):
    hardware = Hardware([None] * devices, platform, "bfloat16", 10**10)
    model = fe.EncoderConfig.preset(vocab_size=50, num_layers=1)
    data = recipe.DataSize(900, tokens=10**5, examples=4000 if command == "finetune" else 0)
    plan = resolve(read_overrides(command, **given_now), hardware, model, data)

    assert None not in jax.tree.leaves(dataclasses.asdict(plan), is_leaf=lambda x: x is None)
    assert plan.settings().items() >= given_now.items()
    assert plan.batching.batch_size % (devices * plan.placement.micro_batches) == 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.optimization.learning_rate = 1

    plan = plan.lasting(plan.budget.steps)
    again = resolve(read_overrides(command, **plan.settings()), hardware, model, data)
    assert again.settings() == plan.settings()


class Smoothing(Spec):
    label_smoothing: float = setting(0.1, ge=0, lt=1)
    """Share of the label to spread over all classes."""


def test_a_declaration_is_all_that_a_new_setting_needs(monkeypatch, tmp_path):
    monkeypatch.setitem(recipe._OWN, "finetune", (Smoothing,))
    declared = recipe.declared("finetune")["label_smoothing"]
    assert declared.help("finetune") == ("Share of the label to spread over all classes.", 0.1)
    asked = read_overrides("finetune", written(tmp_path, "label-smoothing = 0.3"))
    assert asked.apply(Smoothing()).label_smoothing == 0.3
    with pytest.raises(fe.InputError, match=r"`label_smoothing=1` .* < 1"):
        read_overrides("finetune", label_smoothing=1)

    (out := tmp_path / "run").mkdir()
    RunFolder(out, asked).record({**asked.values, "steps": 1}, decay_start=1)
    assert RunFolder(out, read_overrides("finetune")).overrides.values["label_smoothing"] == 0.3
    with pytest.raises(fe.InputError, match=r"label_smoothing was 0\.3, now 0\.2"):
        RunFolder(out, read_overrides("finetune", label_smoothing=0.2))


@pytest.mark.parametrize(
    ("size", "classes", "examples", "tokens", "learning_rate", "epochs"),
    [
        ("tiny", 77, 9000, 16, 1e-3, 12_000 * 77**0.5 / 9000),
        ("tiny", 2, 100, 16, 3e-4, 30),
        ("tiny", 2, 60_000, 16, 3e-4, 2),
        ("tiny", 23, 2000, 400, 1e-3, 5),
        ("base", 4, 1000, 16, 3e-5, 7.2),
        ("base", 4, 9000, 16, 3e-5, 3),
    ],
)
def test_fine_tuning_s_defaults_are_as_documented(
    size, classes, examples, tokens, learning_rate, epochs
):
    labels = tuple(map(str, range(classes)))
    model = fe.EncoderConfig.preset(
        "bert", size, vocab_size=9, task="classification", labels=labels
    )
    asked, data = read_overrides("finetune"), recipe.DataSize(examples, examples * tokens, examples)
    assert recipe.optimization(asked, CPU, model, data).learning_rate == learning_rate
    assert recipe.budget(asked, CPU, data, model, 512, 1).epochs == pytest.approx(epochs, rel=0.01)
