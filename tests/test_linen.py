import dataclasses
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, linen, nnx

import flax_embed as fe

IDS = jnp.array([[1, 2, 3, 0]])
KEY = jax.random.key(0)


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, ids, train):
        embed = fe.linen.TransformerEmbedding(
            4, 8, segments="frozen", dropout_rate=0.5, name="embed"
        )
        return embed.attend(embed(ids, deterministic=not train))


def test_linen_model_has_plain_params_a_tied_head_and_linen_s_dropout():
    model = LinenModel()
    variables = model.init(jax.random.key(0), IDS, True)
    assert set(variables["params"]["embed"]) == {"embedding", "position_table", "norm"}
    twin = fe.TransformerEmbedding(4, 8, segments="frozen", rngs=nnx.Rngs(0))
    nnx.update(twin, variables["params"]["embed"] | variables["Frozen"]["embed"])
    np.testing.assert_allclose(
        model.apply(variables, IDS, False), twin.attend(twin(IDS)), atol=1e-6
    )
    first, again, other = (
        model.apply(variables, IDS, True, rngs={"dropout": jax.random.key(k)}) for k in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    with pytest.raises(ValueError, match="Dropout needs"):  # Not one fixed mask for ever.
        model.apply(variables, IDS, True)


def test_the_options_and_their_defaults_are_the_nnx_layer_s():
    theirs = inspect.signature(fe.TransformerEmbedding.__init__).parameters
    ours = inspect.signature(fe.linen.TransformerEmbedding).parameters
    names = [name for name in theirs if name not in ("self", "keep_rngs", "rngs")]
    assert {*names, "parent", "name"} == {
        f.name for f in dataclasses.fields(fe.linen.TransformerEmbedding)
    }
    assert [ours[name].default for name in names] == [theirs[name].default for name in names]


@pytest.mark.parametrize(
    "options",
    [
        {"norm": "rms", "positions": "sinusoidal", "combine": "concat", "segments": "zeroed"},
        {"norm": "scale", "embedding_features": 4, "dtype": "bfloat16", "position_offset": 2},
        {"norm": "plain", "padding_id": 0, "zero_padding": False, "segments": "off"},
    ],
)
def test_it_computes_what_the_nnx_layer_does_from_the_same_weights(options):
    layer = fe.linen.TransformerEmbedding(4, 8, **options)
    variables = jax.tree.map(
        lambda x: x + 0.1 * jax.random.normal(KEY, x.shape), layer.init(KEY, IDS)
    )
    twin = fe.TransformerEmbedding(4, 8, **options, rngs=nnx.Rngs(0))
    weights = variables["params"] | variables.get("Frozen", {})
    chex.assert_trees_all_equal_shapes(weights, nnx.to_pure_dict(nnx.state(twin)))
    nnx.update(twin, weights)
    bound = layer.bind(variables)
    chex.assert_trees_all_close(*((m(IDS), m.attend(m(IDS))) for m in (bound, twin)), atol=1e-6)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda v: {}, errors.ScopeCollectionNotFound),
        (lambda v: {"params": v["params"]}, errors.ScopeCollectionNotFound),
        (
            lambda v: v | {"params": {"renamed": v["params"]["embed"]}},
            errors.ScopeParamNotFoundError,
        ),
        (
            lambda v: v | {"params": jax.tree.map(lambda x: x[:2], v["params"])},
            errors.ScopeParamShapeError,
        ),
        (lambda v: v | {"Frozen": jax.tree.map(lambda x: x[:1], v["Frozen"])}, fe.InputError),
    ],
)
def test_it_never_runs_on_invented_weights(change, error):
    model = LinenModel()
    with pytest.raises(error):
        model.apply(change(model.init(KEY, IDS, False)), IDS, False)


@pytest.mark.parametrize("transform", [linen.remat, linen.jit])
def test_linen_s_transforms_lift_it(transform):
    options = {
        "embedding_features": 4,
        "segments": "frozen",
        "padding_id": 0,
        "zero_padding": False,
    }
    lifted = transform(fe.linen.TransformerEmbedding)(4, 8, **options)
    variables = lifted.init(KEY, IDS)
    expected = fe.linen.TransformerEmbedding(4, 8, **options).apply(variables, IDS)
    np.testing.assert_allclose(lifted.apply(variables, IDS), expected, atol=1e-6)
