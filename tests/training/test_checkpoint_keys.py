"""A checkpoint's keys name what an array is, so it restores under another chain of Optax's."""

import dataclasses
import tempfile
from pathlib import Path
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_embed as fe
from flax_embed.training.checkpoint_keys import flatten
from flax_embed.training.checkpoints import Checkpoints, Schedule

MESH = fe.make_mesh(devices=jax.devices()[:1])
SCHEDULE = Schedule(steps=100, decay_start=60)
PATHS = ("embedding", "layers/0/bias", "layers/0/kernel")
# The rates depend on the count, so a wrong one would show in the weights.
GROUPS = (
    fe.optim.Group("table", "embedding", rate=lambda count: 2.0**-count),
    fe.optim.Group("muon", "kernel", rule=fe.optim.scale_by_muon()),
    fe.optim.Group("biases", "bias"),
)
GROUPED = fe.optim.grouped(GROUPS, 0.125)


def counting():
    return optax.scale_by_schedule(lambda count: 1.0)


# None of these changes an update.
WRAPPERS = {
    "stateless link": lambda inner: optax.chain(optax.identity(), inner),
    "counting link first": lambda inner: optax.chain(counting(), inner),
    "counting link last": lambda inner: optax.chain(inner, counting()),
    "named chain": lambda inner: optax.named_chain(("main", inner), ("extra", counting())),
    "one group": lambda inner: optax.partition({"all": inner}, "all"),
    "new_rows_first": lambda inner: fe.optim.new_rows_first(inner, {"embedding": 2}, steps=0),
    "layerwise_decay": lambda inner: fe.optim.layerwise_decay(inner, 1.0),
}


class Network(nnx.Module):
    def __init__(self):
        self.embedding = nnx.Param(np.eye(4, 2, dtype="float32"))
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=nnx.Rngs(0))])
        self.offset = nnx.Variable(np.int32(3))


def loss(model, batch, rngs):
    """Elementwise, so that no order of summation, which XLA may choose, enters a gradient."""
    weights = jax.tree.leaves(nnx.state(model, nnx.Param))
    return sum(jnp.sum((x - batch[0]) ** 2) for x in weights), jnp.float32(1)


def trainer_of(optimizer):
    return fe.Trainer(Network(), optimizer, loss, mesh=MESH)


def train(trainer, finite):
    """Takes a step for each of `finite`, and returns a copy of the state's arrays."""
    for is_finite in finite:
        batch = np.random.default_rng(int(trainer.state.step)).random(1, np.float32)
        trainer.step(batch if is_finite else batch * np.nan)
    return jax.tree.map(jnp.copy, trainer.state)


def saved(folder, state):
    checkpoints = Checkpoints(Path(folder), SCHEDULE)
    checkpoints.save(state)
    checkpoints.wait()
    return checkpoints


def assert_goes_on_alike(first, second, history=(True, False, True)):
    first.restart()
    with tempfile.TemporaryDirectory() as folder:
        second.state = saved(folder, train(first, history)).resume(second.release())
    expected, got = (flatten(train(trainer, [True] * 2)) for trainer in (first, second))
    chex.assert_trees_all_equal(got, expected)
    assert (got["step"], got["count"]) == (len(history) + 2, sum(history) + 2)


@pytest.fixture(scope="module")
def plain():
    return trainer_of(GROUPED)


def test_the_keys_name_no_position_and_no_group(plain):
    assert set(flatten(plain.state)) == {
        "step",
        "count",
        "frozen/offset",
        *(f"params/{path}" for path in PATHS),
        *(f"adam/{moment}/{path}" for moment in ("mu", "nu") for path in PATHS[:2]),
        "momentum/layers/0/kernel",
    }


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_run_goes_on_under_a_wrapped_chain_and_back(plain, wrap):
    wrapped = trainer_of(wrap(GROUPED))
    assert_goes_on_alike(plain, wrapped)
    assert_goes_on_alike(wrapped, plain)


@settings(max_examples=6)
@given(
    groups=st.permutations(GROUPS),
    names=st.permutations("abc"),
    wrappers=st.lists(st.sampled_from(list(WRAPPERS)), min_size=2, max_size=4),
    history=st.lists(st.booleans(), min_size=1, max_size=5),
)
def test_any_composition_goes_on_to_identical_weights(plain, groups, names, wrappers, history):
    renamed = [dataclasses.replace(g, name=name) for g, name in zip(groups, names, strict=True)]
    optimizer = fe.optim.grouped(renamed, 0.125)
    for name in wrappers:
        optimizer = WRAPPERS[name](optimizer)
    assert_goes_on_alike(plain, trainer_of(optimizer), history)


def test_one_adam_goes_on_as_several_and_with_its_links_reordered():
    halving = optax.scale_by_schedule(lambda count: -(2.0**-count))
    adam = optax.scale_by_adam()
    whole = optax.chain(adam, halving, counting())
    groups = [fe.optim.Group(path, path, rule=adam) for path in PATHS]
    split = optax.chain(counting(), fe.optim.grouped(groups, lambda count: 2.0**-count))
    with jax.disable_jit():  # XLA would fuse the two chains differently, and so round differently.
        assert_goes_on_alike(trainer_of(whole), trainer_of(split))


def test_a_first_counter_starts_at_the_step(tmp_path):
    checkpoints = saved(tmp_path, train(trainer_of(optax.sgd(0.1)), [True] * 3))
    state = checkpoints.resume(trainer_of(optax.sgd(lambda count: 0.1)).release())
    assert optax.tree.get(state.optimizer, "count") == 3


class Pair(NamedTuple):
    low: jax.Array
    high: jax.Array


def keeping(init):
    """Adds 1 to each array of a state of its own."""
    return optax.GradientTransformation(
        init, lambda updates, state, _: (updates, jax.tree.map(lambda x: x + 1, state))
    )


@pytest.mark.parametrize(
    ("optimizer", "some_keys"),
    [
        (optax.lion(0.1, mu_dtype="bfloat16"), {"lion/mu/embedding", "count"}),
        (
            optax.chain(optax.trace(0.5), optax.sgd(0.1, momentum=0.9)),
            {"momentum/embedding", "momentum/embedding#2"},
        ),
        (optax.MultiSteps(optax.adam(0.1), 2), {"multisteps/mini_step", "adam/count"}),
        (optax.apply_if_finite(optax.adam(0.1), 2), {"applyiffinite/last_finite", "adam/count"}),
        (optax.noisy_sgd(0.1, key=0), {"addnoise/rng_key", "count"}),
        (
            optax.inject_hyperparams(optax.scale)(step_size=-1),
            {"injectstatefulhyperparams/hyperparams/step_size", "count"},
        ),
        (keeping(lambda _: (jnp.int32(0), jnp.int32(7))), {"optimizer", "optimizer#2"}),
        (
            keeping(lambda params: jax.tree.map(lambda x: Pair(x, -x), params)),
            {"optimizer/embedding/value/low"},
        ),
    ],
)
def test_any_other_state_is_restored_exactly(tmp_path, optimizer, some_keys):
    trainer = trainer_of(optimizer)
    state = train(trainer, [True] * 5)
    assert set(flatten(state)) >= some_keys
    restored = saved(tmp_path, state).resume(trainer.release())
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    for got, expected in zip(*map(jax.tree.leaves, (restored, state)), strict=True):
        assert (got.dtype, bool((got == expected).all())) == (expected.dtype, True)


@pytest.mark.parametrize(
    ("first", "second", "key"),
    [
        (GROUPED, optax.adam(0.1), "adam/mu/layers/0/kernel"),
        (optax.adam(0.1), optax.sgd(0.1), "adam/mu/embedding"),
        # With counters that differ, there is no telling what a new one should be.
        (
            optax.MultiSteps(optax.sgd(0.1), 2),
            optax.MultiSteps(optax.sgd(lambda count: 0.1), 2),
            "schedule/count",
        ),
    ],
)
def test_state_is_never_dropped_or_made_up(tmp_path, first, second, key):
    checkpoints = saved(tmp_path, train(trainer_of(first), [True]))
    with pytest.raises(fe.InputError, match=f"another model or optimiser.*{key}"):
        checkpoints.resume(trainer_of(second).release())
