"""Keywords, configuration files and run.toml, without training."""

import tarfile

import jax.numpy as jnp
import numpy as np
import pytest

import flax_embed as fe
from flax_embed._base.hardware import Hardware
from flax_embed.jobs import starting
from flax_embed.jobs.run_folder import RunFolder
from flax_embed.jobs.settings import FinetuneSettings, TrainSettings
from flax_embed.jobs.train import from_scratch
from support import ROOT, small_encoder

CPU = Hardware([None], "cpu", "float32", 10**10)


def stored_toml(command):
    with tarfile.open(ROOT / "tests/fixtures/runs-7775646.tar.xz") as archive:
        return archive.extractfile(f"{command}/run.toml").read().decode()


def written(folder, text):
    (folder / "run.toml").write_text(text)
    return folder / "run.toml"


def decided(tokenizer, config=None, **given):
    asked = TrainSettings.create(config, **given)
    return starting.new_config(from_scratch(asked, CPU), tokenizer)[1]


def shape_and_rate(settings):
    return settings.num_heads, settings.mlp_features, settings.learning_rate


def test_what_a_run_derived_is_derived_again(run, tokenizer):
    settings = decided(tokenizer, run / "run.toml", size="base")
    assert shape_and_rate(settings) == (12, 1536, 0.00082)
    assert (settings.steps, settings.batch_size, settings.warmup_steps) == (60, 8, None)


def test_an_edited_run_toml_is_followed(run, tokenizer, tmp_path):
    text = (run / "run.toml").read_text().replace('size = "tiny"', 'size = "base"', 1)
    text = text.replace("learning_rate = 0.002", "learning_rate = 0.5", 1)
    assert shape_and_rate(decided(tokenizer, written(tmp_path, text))) == (12, 1536, 0.5)


def test_in_format_2_a_value_that_is_the_default_counts_as_derived(tokenizer, tmp_path):
    config = written(tmp_path, stored_toml("train"))  # It asked for `mlp_features=8`.
    assert shape_and_rate(decided(tokenizer, config, size="base")) == (12, 8, 0.00082)
    bert = decided(tokenizer, config, arch="bert")
    assert (bert.positions, bert.segments, bert.epsilon) == ("learned", "on", 1e-12)


@pytest.mark.parametrize("budget", [{"minutes": 2.0}, {"epochs": 2.0}])
def test_a_budget_outlives_a_resumption_that_leaves_it_out(tmp_path, budget):
    for asked in (FinetuneSettings(**budget), FinetuneSettings()):
        folder = RunFolder(tmp_path, "finetune", asked, {})
        folder.record(folder.settings.decide(steps=7), decay_start=1)
        assert FinetuneSettings.create(tmp_path / "run.toml") == FinetuneSettings(**budget)


def test_a_flag_s_budget_replaces_the_file_s_and_two_at_once_are_refused(tmp_path):
    config = written(tmp_path, "steps = 9")
    assert FinetuneSettings.create(config, epochs=5) == FinetuneSettings(epochs=5)
    with pytest.raises(fe.InputError, match="`steps` or `epochs`, not both"):
        FinetuneSettings.create(steps=9, epochs=5)
    with pytest.raises(fe.InputError, match="`minutes` or `epochs`, not both"):
        FinetuneSettings.create(written(tmp_path, "minutes = 1\nepochs = 2"))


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
    taken = getattr(TrainSettings.create(**{name: value}), name)
    assert (taken, type(taken)) == (plain, type(plain))


@pytest.mark.parametrize(("format_2", "rate"), [(False, 0), (True, 0.1)])
def test_dropout_reaches_the_head_unless_the_run_began_without_that(tmp_path, format_2, rate):
    encoder = small_encoder("bert", task="classification", labels=("a", "b"), head_dropout=0.1)
    if format_2:
        written(tmp_path, stored_toml("finetune") + "dropout = 0.0\n")
    for _ in range(2):  # The second time it is of today's format.
        folder = RunFolder(tmp_path, "finetune", FinetuneSettings(dropout=0.0, steps=6), {})
        changed = starting.with_head_dropout(encoder, folder.settings, folder)
        assert changed.config.head_dropout == rate
        folder.record(folder.settings, decay_start=1)
