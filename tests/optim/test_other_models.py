"""The optimisers on parameter trees that are not our encoder's."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.traverse_util import unflatten_dict

import flax_embed as fe
from flax_embed import optim
from flax_embed._base.trees import named_leaves


def tree(*paths, shape=(2, 2)):
    return unflatten_dict(dict.fromkeys(paths, jnp.ones(shape)), sep="/")


def updates(optimizer, params, gradients=None):
    gradients = params if gradients is None else gradients
    return named_leaves(jax.jit(optimizer.update)(gradients, optimizer.init(params), params)[0])


@pytest.mark.parametrize(
    "rule",
    [
        optax.adam(1e-3),
        optax.sgd(optax.linear_schedule(0, 1, 100, transition_begin=500)),
        optax.MultiSteps(optax.lion(1e-3), 8),
        optax.adamw(1e-3, mask={"a": True, "b": False}),
    ],
)
def test_a_whole_optimiser_as_a_rule_is_refused_not_run_uphill(rule):
    with pytest.raises(fe.InputError, match="whole optimiser"):
        jax.jit(optim.grouped([optim.Group("all", rule=rule)], 1).init)(tree("a", "b"))


@pytest.mark.parametrize("rule", [optax.scale_by_lion(), optax.trace(0.9), optim.scale_by_muon()])
def test_a_direction_descends(rule):
    optimizer = optim.grouped([optim.Group("own", "a", rule=rule), optim.Group("rest")], 1)
    assert (updates(optimizer, tree("a") | {"b": jnp.ones(3)})["a"] < 0).all()


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize("module", [nnx.MultiHeadAttention, fe.Attention])
def test_muon_takes_attention_s_heads_together_and_scanned_layers_apart(module, stack):
    rng = np.random.default_rng(0)
    shapes = nnx.state(nnx.eval_shape(lambda: module(2, 8, rngs=nnx.Rngs(0))))
    layers = jax.tree.map(lambda x: rng.normal(size=stack + x.shape).astype("f4"), shapes)
    params = {"embedding": jnp.ones((2, 2)), "layers": {"attention": layers} if stack else [layers]}
    optimizer = optim.embedding_groups(
        1, optimizer="muon", muon_rate=1, weight_decay=0, clip_norm=None
    )
    ours = [x for path, x in updates(optimizer, params).items() if path.endswith("kernel")]
    kernels = [x for path, x in named_leaves(params).items() if path.endswith("kernel")]
    matrices = list(np.reshape([x.ravel() for x in kernels], (-1, 8, 8)))
    expected = list(updates(optax.contrib.muon(1, consistent_rms=0.2), matrices).values())
    np.testing.assert_allclose(np.ravel([x.ravel() for x in ours]), np.ravel(expected), atol=1e-4)


def test_stacked_vectors_do_not_decay():
    vectors = [
        "h/ln_1/weight",
        "h/ln_f/g",
        "h/input_layernorm/weight",
        "h/RMSNorm_0/gamma",
        "h/attn_norm",
        "h/qkv_bias",
    ]
    matrices = ["h/norm_proj/kernel", "h/normal/weight", "h/kiln/weight", "h/upscale"]
    params = tree(*vectors, *matrices)
    moved = updates(
        optim.grouped([optim.Group("all", weight_decay=1)], 1),
        params,
        optax.tree.zeros_like(params),
    )
    assert {path for path, x in moved.items() if x.any()} == set(matrices)


@pytest.mark.parametrize(
    ("below", "above"),
    [
        (["wte/embedding", "wpe/embedding"], ["ln_f/scale", "lm_head/kernel"]),
        (["embed/embedding", "pos_emb", "cls_token"], ["unembed/embedding", "embed_out/kernel"]),
        (["Embed_0/embedding"], ["Dense_0/kernel", "head/embedding"]),
        ([], ["head/kernel", "norm/scale"]),
    ],
)
def test_layerwise_decay_tells_embeddings_from_heads(below, above):
    moved = updates(
        optim.layerwise_decay(optax.sgd(1), 0.5), tree(*below, "blocks_0/w", *above, shape=())
    )
    chex.assert_trees_all_close(
        moved, dict.fromkeys(below, -0.25) | {"blocks_0/w": -0.5} | dict.fromkeys(above, -1.0)
    )


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        (["embed/w", "layers/0/w"], {"embeddings": "embde"}, "matches no parameter"),
        (["tokens/w", "layers/0/w"], {}, "whether tokens/w is below"),
        (["encoder/layers/0/w", "decoder/layers/0/w"], {}, "layers under each"),
        (["embed/w", "ScanBlock_0/w"], {}, "Scanned"),
    ],
)
def test_layerwise_decay_does_not_guess(paths, options, message):
    with pytest.raises(fe.InputError, match=message):
        optim.layerwise_decay(optax.sgd(1), 0.5, **options).init(tree(*paths))


def test_freezing_rows_asks_which_of_two_tables_of_one_length():
    params = tree("tokens/embedding", "positions/embedding")
    with pytest.raises(fe.InputError, match="several embedding tables"):
        optim.freeze_rows(optax.sgd(1), [0]).init(params)
    moved = updates(optim.freeze_rows(optax.sgd(1), [0], match="tokens"), params)
    assert [moved[f"{name}/embedding"][0, 0] for name in ("tokens", "positions")] == [0, -1]


def test_many_bfloat16_micro_batches_add_up():
    ones = jnp.ones(512, "bfloat16")
    sums, gradient = optim.mean_gradient(lambda w, x: (w * x, x), ones[0], ones)
    assert (*sums, gradient, gradient.dtype) == (512, 512, 1, "bfloat16")
