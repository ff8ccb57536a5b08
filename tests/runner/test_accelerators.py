"""What a run decides for devices that are not here."""

import jax
import pytest

import flax_embed as fe
from flax_embed._base.hardware import Hardware
from flax_embed.runner import devices, recipe
from flax_embed.runner.overrides import read_overrides
from support import QUICK


def hardware(platform, count):
    return Hardware([None] * count, platform, "bfloat16", 60 * 10**9)


@pytest.mark.parametrize(
    ("platform", "count", "corpus_tokens", "epochs", "batch_tokens", "steps"),
    [
        ("cpu", 1, 100_000, 5, 2048, 245),
        ("gpu", 1, 100_000, 5, 2048, 245),
        ("gpu", 8, 100_000, 5, 8 * 512, 245),
        ("tpu", 64, 100_000, 5, 64 * 512, 62),  # Twenty epochs are the most.
        ("gpu", 8, 10**6, 20, 8192, 2442),
        ("gpu", 1, 10**7, 20, 16_384, 12_208),
        ("gpu", 8, 10**7, 20, 65_536, 3052),
        ("gpu", 8, 10**9, 20, 8 * 16_384, 152_588),
        ("cpu", 4, 10**9, 20, 2048, 9_765_625),
    ],
)
def test_the_batch_and_the_budget_follow_the_corpus_and_the_devices(
    platform, count, corpus_tokens, epochs, batch_tokens, steps
):
    asked = read_overrides("adapt" if epochs == 5 else "train")
    machine = hardware(platform, count)
    data = recipe.DataSize(corpus_tokens / 512, tokens=corpus_tokens)
    batch_size = recipe.batching(asked, machine, data, 512).batch_size
    budget = recipe.budget(asked, machine, data, None, 512, batch_size)
    assert (512 * batch_size, budget.steps, budget.minutes) == (batch_tokens, steps, 10)


def test_a_batch_size_that_is_asked_for_stands():
    asked, data = read_overrides("adapt", batch_size=256), recipe.DataSize(256, tokens=100_000)
    assert recipe.batching(asked, hardware("gpu", 8), data, 512).batch_size == 256
    assert recipe.budget(asked, hardware("gpu", 8), data, None, 512, 256).epochs == 5


def test_adapt_on_accelerators_takes_as_many_steps_as_on_a_cpu(run, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "fitted", lambda setup: setup)
    monkeypatch.setattr("flax_embed.jobs.adapt.describe", lambda setup: setup.plan)
    plans = []
    for machine in (hardware("cpu", 1), hardware("gpu", 8)):
        monkeypatch.setattr(devices, "start_devices", lambda _, here=machine: here)
        plan = fe.adapt(run, corpus, tmp_path, new_tokens=0, dry_run=True)
        plans.append((plan.batching, plan.budget))
    assert plans[0] == plans[1]


def compiler_that_fits(micro_batches, remat, monkeypatch, error="RESOURCE_EXHAUSTED: out of hbm"):
    tried = []

    def memory(trainer, batch):
        tried.append((trainer.micro_batches, trainer.model.compute.remat))
        if tried[-1] < (micro_batches, remat):
            raise jax.errors.JaxRuntimeError(error)
        return {"weights": 1, "optimizer": 1, "gradients_and_activations": 1}

    monkeypatch.setattr(fe.Trainer, "memory", memory)
    monkeypatch.setattr(devices, "device_memory", lambda: 4 * 10**6)
    return tried


@pytest.mark.devices
def test_a_step_that_the_compiler_refuses_is_split_further(corpus, monkeypatch):
    tried = compiler_that_fits(6, True, monkeypatch)
    settings = fe.dry_run(corpus, **QUICK | {"batch_size": 24})["settings"]
    assert tried[:4] == [(1, False), (2, False), (6, False), (6, True)]
    assert (settings["micro_batches"], settings["remat"]) == (6, True)


@pytest.mark.devices
def test_a_step_that_the_compiler_always_refuses_is_an_error(corpus, monkeypatch):
    compiler_that_fits(99, True, monkeypatch)
    with pytest.raises(fe.InputError, match="A step needs more on each device"):
        fe.dry_run(corpus, **QUICK)
    tried = compiler_that_fits(99, True, monkeypatch, "INTERNAL: something else")
    with pytest.raises(jax.errors.JaxRuntimeError, match="something else"):
        fe.dry_run(corpus, **QUICK)
    assert len(tried) == 1
