import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from flax_embed import optim
from flax_embed._base.trees import named_leaves
from flax_embed.hub.families import FAMILIES
from flax_embed.optim import Group
from support import small_encoder

SGD = optax.identity()


def ones(**shapes):
    return {name: jnp.ones(shape) for name, shape in shapes.items()}


def descend(optimizer, params, gradients, steps=1):
    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params


@pytest.mark.parametrize("rule", [SGD, optax.scale_by_adam()])
def test_frozen_weight_stays_under_any_rule_and_decay(rule):
    params = ones(a=(1, 1), b=(1, 1))
    groups = [
        Group("a", "a", frozen=True, weight_decay=0.1),
        Group("b", rule=rule, weight_decay=0.1),
    ]
    after = descend(optim.grouped(groups, 0.1), params, params)
    assert after["a"].item() == 1
    assert after["b"].item() == pytest.approx(1 - 0.1 - 0.01, abs=1e-5)


@pytest.mark.parametrize("frozen_gradient", [100.0, np.inf])
def test_frozen_gradients_do_not_count_towards_the_norm(frozen_gradient):
    optimizer = optim.grouped([Group("a", "a", frozen=True), Group("b", rule=SGD)], 1, clip_norm=1)
    after = descend(
        optimizer, ones(a=(), b=()), {"a": jnp.array(frozen_gradient), "b": jnp.array(1.0)}
    )
    assert after == {"a": 1, "b": pytest.approx(0, abs=1e-6)}


def test_a_group_is_clipped_alone_and_then_with_the_rest():
    optimizer = optim.grouped(
        [Group("a", "a", rule=SGD, clip_norm=3), Group("b", rule=SGD)], 1, clip_norm=1
    )
    after = descend(optimizer, ones(a=(), b=()), {"a": jnp.array(30.0), "b": jnp.array(4.0)})
    assert after == pytest.approx({"a": 1 - 0.6, "b": 1 - 0.8}, abs=1e-6)


def test_frozen_embeddings_keep_every_bit_and_stay_out_of_the_norm():
    params = {"embedding": jax.random.normal(jax.random.key(0), (5, 3))}
    optimizer = optim.freeze_rows(optax.adamw(0.1, weight_decay=0.1), [0, 1, 2])
    after = descend(optimizer, params, ones(embedding=(5, 3)), 10)["embedding"]
    assert after[:3].tobytes() == params["embedding"][:3].tobytes()
    assert (after[3:] != params["embedding"][3:]).all()

    clipped = optim.freeze_rows(
        optax.chain(optax.clip_by_global_norm(1), optax.sgd(1)), np.array([True, False])
    )
    after = descend(clipped, ones(embedding=(2, 1)), {"embedding": jnp.array([[100.0], [1]])})
    np.testing.assert_allclose(after["embedding"], [[1], [0]], atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_scaled_embeddings_scale_weight_decay_too_on_a_sharded_table_and_under_pmap(dtype):
    optimizer = optim.scale_rows(
        optim.grouped([Group("all", rule=SGD, weight_decay=0.5)], 0.5, clip_norm=9), [1], 0.25
    )
    params, expected = (
        {"embedding": jnp.ones((4, 2), dtype)},
        np.array([[0.25], [0.8125], [0.25], [0.25]]).repeat(2, 1),
    )
    sharded = jax.device_put(
        params, NamedSharding(jax.make_mesh((4,), ("vocab",)), PartitionSpec("vocab"))
    )
    np.testing.assert_array_equal(
        np.asarray(descend(optimizer, sharded, sharded)["embedding"], float), expected
    )
    for transform in (jax.vmap, jax.pmap):
        mapped = transform(lambda p: descend(optimizer, p, p))(
            jax.tree.map(lambda x: jnp.stack([x] * 4), params)
        )
        np.testing.assert_array_equal(np.asarray(mapped["embedding"], float), [expected] * 4)


@pytest.mark.parametrize(("steps", "moved"), [(1, 0.1), (100, 10), (101, 11)])
def test_embedding_warm_up_slows_the_table_under_adam(steps, moved):
    params = ones(embedding=(2, 2), kernel=(2, 2))
    optimizer = optim.embedding_groups(1e-3, weight_decay=0, embedding_warmup_steps=100)
    after = descend(optimizer, params, params, steps)
    np.testing.assert_allclose(1 - after["embedding"], 1e-3 * moved, rtol=2e-3)
    np.testing.assert_allclose(1 - after["kernel"], 1e-3 * steps, rtol=2e-3)


def test_one_group_is_optax_s_adamw():
    params = {"kernel": jax.random.normal(jax.random.key(0), (3, 4))}
    schedule = optax.linear_schedule(0.1, 0, 9)
    reference = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.98, weight_decay=0.1)
    )
    ours = optim.grouped([Group("all", weight_decay=0.1)], schedule, clip_norm=1)
    chex.assert_trees_all_close(
        descend(ours, params, params, 5), descend(reference, params, params, 5), atol=1e-6
    )


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert"])
def test_decay_moves_no_norm_or_bias(family, optimizer):
    arch = "modern" if family == "modernbert" else "bert"
    encoder = small_encoder(arch, num_layers=1, **FAMILIES[family].structure)
    params = nnx.state(encoder, nnx.Param)
    groups = optim.embedding_groups(0.1, optimizer=optimizer, weight_decay=0.1)
    after = named_leaves(descend(groups, params, optax.tree.zeros_like(params)))
    for path, before in named_leaves(params).items():
        assert np.array_equal(before, after[path]) == path.endswith(("bias", "scale")), path


def test_decay_spares_the_two_dimensional_biases_of_flax_s_attention():
    params = nnx.state(
        nnx.MultiHeadAttention(2, 4, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    )
    after = descend(
        optim.grouped([Group("all", weight_decay=1)], 0.1), params, optax.tree.zeros_like(params)
    )
    np.testing.assert_array_equal(after["query"]["bias"][...], np.ones((2, 2)))


def test_patterns_that_miss_are_errors_and_the_first_match_wins():
    params = ones(left=(1,), right=(1,))
    with pytest.raises(ValueError, match=r"`lfet` matches no parameter.*left, right"):
        optim.grouped([Group("a", "lfet"), Group("rest")], 1).init(params)
    with pytest.raises(ValueError, match="No group matches right"):
        optim.grouped([Group("a", "left")], 1).init(params)
    with pytest.raises(ValueError, match="matches no parameter"):
        optim.freeze_rows(optax.sgd(1), [0]).init(params)
    both = optim.grouped([Group("a", "left", rule=SGD, rate=0.5), Group("b", "t", rule=SGD)], 1)
    assert descend(both, params, params) == {"left": 0.5, "right": 0}


def test_muon_takes_only_the_layers_matrices():
    params = nnx.state(small_encoder("bert", tied_head=False), nnx.Param)
    listing = optim.embedding_groups(1, optimizer="muon").describe(params)
    members = listing.partition("muon:")[2].partition("rest:")[0].splitlines()[1:]
    parts = ["attention/query", "attention/key", "attention/value", "attention/out", "up", "down"]
    assert {line.split()[0] for line in members} == {
        f"layers/{i}/{p}/kernel" for i in (0, 1) for p in parts
    }


def test_muon_matches_optax_s():
    keys = jax.random.split(jax.random.key(0), 3)
    params = [
        jax.random.normal(k, shape)
        for k, shape in zip(keys, [(8, 24), (24, 8), (8, 8)], strict=True)
    ]
    ours = optax.chain(optim.scale_by_muon(), optax.scale(-0.1))
    expected = descend(optax.contrib.muon(0.1, consistent_rms=0.2), params, params, 3)
    chex.assert_trees_all_close(descend(ours, params, params, 3), expected, atol=1e-4)


def test_layerwise_decay_falls_towards_the_input():
    one = jnp.ones(())
    params = {"embed": one, "layers": [one, one, one], "head": one}
    after = descend(optim.layerwise_decay(optax.sgd(1), 0.5), params, params)
    assert after == {"embed": 1 - 1 / 16, "layers": [1 - 1 / 8, 1 - 1 / 4, 1 - 1 / 2], "head": 0}


def test_schedules_at_their_edges():
    all_warm_up = optim.warmup_stable_decay(1, 10, warmup_steps=10, decay_steps=0)
    np.testing.assert_allclose(all_warm_up(np.arange(10)), np.arange(1, 11) / 10, rtol=1e-6)
    assert optim.warmup_stable_decay(2, 10, warmup_steps=0)(0) == 2
    assert optim.warmup_stable_decay(2, 1)(0) == 2
