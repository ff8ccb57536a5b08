import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import flax_embed as fe
import shapes

IDS = jnp.array([[1, 2, 3, 0]])


def make(**options):
    return fe.TransformerEmbedding(
        **{"num_embeddings": 4, "features": 8} | options, rngs=nnx.Rngs(0)
    )


@nnx.jit(static_argnums=1)
def one_step(layer, loss):
    optimizer = nnx.Optimizer(layer, optax.adamw(0.1, weight_decay=0.1), wrt=nnx.Param)
    optimizer.update(layer, nnx.grad(loss)(layer))


@pytest.mark.parametrize(
    ("options", "name", "bad"),
    [
        ({}, "ids", -1),
        ({}, "ids", -4),
        ({}, "ids", 4),
        ({"num_segments": 1}, "segments", 1),
        ({"max_length": 4, "position_offset": 2}, "positions", 4),
        ({"max_length": 4, "position_offset": 2}, "positions", -1),
    ],
)
def test_out_of_range_is_an_error_eagerly_and_nan_under_jit(options, name, bad):
    layer, inputs = make(**options), {"ids": np.array([0, 0])} | {name: np.array([0, bad])}
    with pytest.raises(ValueError, match=f"`{name}` holds {bad}"):
        layer(**inputs)
    good, wrong = jax.jit(lambda inputs: layer(**inputs))(inputs)
    assert np.isfinite(good).all()
    assert np.isnan(wrong).all()


def test_an_id_too_large_for_32_bits_does_not_wrap_round():
    with pytest.raises(ValueError, match=str(2**32 + 1)):
        make()(np.array([2**32 + 1]))


def test_no_segments_means_segment_zero():
    layer = make()
    np.testing.assert_array_equal(layer(IDS), layer(IDS, segments=jnp.zeros_like(IDS)))
    assert not np.allclose(layer(IDS), layer(IDS, segments=jnp.ones_like(IDS)))


@pytest.mark.parametrize("param_dtype", ["float32", "bfloat16"])
def test_an_embedding_s_gradient_is_summed_in_full_precision(param_dtype):
    layer = make(dtype=jnp.bfloat16, param_dtype=param_dtype, norm="off", positions="none")
    gradients = nnx.grad(lambda m: m(jnp.full(1000, 2)).astype("float32").sum())(layer)
    np.testing.assert_array_equal(gradients["embedding"][2].astype("float32"), 1000)


def test_the_padding_embedding_stays_zero_under_a_tied_head():
    layer = make(padding_id=0)
    before = np.array(layer.embedding[...])
    one_step(
        layer,
        lambda m: optax.softmax_cross_entropy_with_integer_labels(m.attend(m(IDS)), IDS).sum(),
    )
    assert layer.embedding[0].tobytes() == bytes(32)
    assert (layer.embedding[1:] != before[1:]).all()


def test_sinusoids_are_not_parameters():
    layer = make(features=4, positions="sinusoidal")
    one_step(layer, lambda m: (m(IDS) ** 3).sum())
    expected = [np.sin(1), np.cos(1), np.sin(0.01), np.cos(0.01)]
    np.testing.assert_allclose(layer.parts(IDS)[2][0, 1], expected, atol=1e-6)
    assert layer(jnp.ones(5000, int)).shape == (5000, 4)


@pytest.mark.parametrize(
    ("segments", "moves"), [("on", True), ("frozen", False), ("zeroed", False)]
)
def test_only_a_segment_table_that_is_on_trains(segments, moves):
    layer = make(segments=segments)
    before = np.array(layer.segment_table[...])
    one_step(layer, lambda m: (m(IDS) ** 3).sum())
    assert (layer.segment_table[...] != before).any() == moves
    assert before.any() == (segments != "zeroed")


def test_the_limit_leaves_out_the_reserved_positions():
    layer = make(max_length=512, position_offset=2)
    assert layer.position_table.shape[0] == 514
    np.testing.assert_array_equal(layer.parts(jnp.ones(512, int))[2], layer.position_table[2:])
    with pytest.raises(ValueError, match=r"length 513.*max_length=512"):
        layer(jnp.ones(513, int))
    layer.extend_positions(1024, "tile")
    np.testing.assert_array_equal(*np.split(layer(jnp.ones(1024, int)), 2))


@pytest.mark.parametrize("order", ["before", "after"])
def test_dropout_acts_in_training_only_and_on_the_chosen_side_of_the_norm(order):
    layer = make(features=64, dropout_rate=0.5, dropout_order=order)
    first = layer(IDS)
    assert not np.array_equal(first, layer(IDS))
    assert (first == 0).any() == (order == "after")
    assert np.allclose(first.std(-1), 1, atol=1e-4) == (order == "before")
    layer.eval()
    np.testing.assert_array_equal(layer(IDS), layer(IDS))


def test_float16_survives_a_constant_vector():
    layer = make(dtype=jnp.float16, padding_id=0, positions="none", segments="off")
    chex.assert_type(layer(IDS), jnp.float16)
    np.testing.assert_array_equal(layer(IDS)[0, 3], 0)


@pytest.mark.parametrize(
    "options",
    [
        {"positions": "sine"},
        {"features": 7, "positions": "sinusoidal"},
        {"combine": "concat", "positions": "rope"},
        {"position_features": 3},
        {"dropout_rate": 1},
        {"padding_id": 4},
        {"epsilon": 0},
        {"norm": False},
        {"position_base": 500.0, "positions": "rope"},
        {"position_scale": 2.0},
        {"position_offset": 2, "positions": "none"},
        {"embedding_init": lambda *_: jnp.ones((5, 8))},
        {"position_init": lambda *_: jnp.ones(8)},
    ],
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match="|".join(options)):
        make(**options)


@shapes.unchecked()
def test_floats_and_misshapen_segments_are_refused():
    with pytest.raises(TypeError, match="integers"):
        make()(jnp.ones(3))
    with pytest.raises(ValueError, match=r"`segments` of shape \(3,\)"):
        make()(IDS, segments=jnp.zeros(3, int))


def test_gradient_with_table_and_batch_sharded_on_an_explicit_mesh():
    mesh = jax.make_mesh((2, 2), ("data", "vocab"))
    graphdef, params = nnx.split(make(padding_id=0))
    ids = np.array([[1, 2, 3], [3, 3, 0]], np.int32)

    @jax.jit
    @jax.grad
    def gradient(params, ids):
        layer = nnx.merge(graphdef, params)
        return (layer.attend(layer(ids, segments=ids % 2)) ** 2).sum()

    def place(x, *axes):
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*axes)))

    expected = jax.device_get(gradient(params, ids))
    sharded = jax.tree.map(lambda x: place(x, "vocab") if x.shape == (4, 8) else place(x), params)
    with jax.set_mesh(mesh):
        actual = jax.device_get(gradient(sharded, place(ids, "data")))
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("module", [fe, fe.linen])
def test_a_factorised_layer_from_tables_is_electra_s(module):
    sizes = {"vocab_size": 4, "embedding_size": 4, "hidden_size": 8, "num_hidden_layers": 0}
    peer = transformers.ElectraModel(transformers.ElectraConfig(**sizes)).eval()
    torch.manual_seed(0)
    w = {name: torch.nn.init.normal_(x) for name, x in peer.state_dict().items()}
    layer = module.TransformerEmbedding.from_tables(
        *(w[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")),
        norm_scale=w["embeddings.LayerNorm.weight"],
        norm_bias=w["embeddings.LayerNorm.bias"],
        projection=w["embeddings_project.weight"].T,
        projection_bias=w["embeddings_project.bias"],
        padding_id=0,
    )
    if module is fe.linen:
        layer = layer.bind(layer.init(jax.random.key(0), IDS))
    ids = torch.tensor(IDS.tolist())
    expected = peer(ids, token_type_ids=ids % 2)[0].detach().numpy()
    np.testing.assert_allclose(layer(IDS, segments=IDS % 2), expected, atol=1e-5)
    w = {name: x.numpy() for name, x in w.items()}
    narrow, table = (
        expected @ w["embeddings_project.weight"],
        w["embeddings.word_embeddings.weight"],
    )
    for x in (expected, narrow):
        np.testing.assert_allclose(layer.attend(x), narrow @ table.T, atol=1e-4)


def test_a_loaded_padding_embedding_outlasts_gradients_and_weight_decay():
    table = jnp.arange(1.0, 9).reshape(4, 2)
    layer = fe.TransformerEmbedding.from_tables(table, padding_id=0)
    np.testing.assert_array_equal(layer.attend(layer(IDS))[0], (table @ table.T)[IDS[0]])
    one_step(layer, lambda m: m.attend(m(IDS)).sum())
    assert layer(IDS)[0, 3].tolist() == layer.tied_table()[0].tolist() == [1, 2]
    assert (layer.tied_table()[1:] != table[1:]).all()


def test_vectors_that_the_caller_looked_up_give_padding_no_gradient():
    layer = make(padding_id=0, norm="off")
    gradient = jax.grad(lambda x: layer(IDS, token_vectors=x).sum())(jnp.ones((1, 4, 8)))
    assert gradient[0, :, 0].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"positions": np.ones((5, 3))}, r"position_init.*\(5, 3\), not \(5, 2\)"),
        ({"positions": np.ones((1, 5, 2))}, "must be a matrix"),
        ({"positions": "learned"}, "as their table"),
        ({"norm_scale": np.ones(3)}, "norm_scale"),
        ({"norm_bias": np.ones(2), "norm": "rms"}, "has no `norm_bias`"),
        ({"projection": np.ones((8, 2))}, "must change the width"),
        ({"projection": np.ones((3, 8))}, "projection"),
        ({"features": 3}, "follows from the tables"),
    ],
)
def test_tables_that_do_not_fit_are_refused(given, message):
    with pytest.raises(fe.InputError, match=message):
        fe.TransformerEmbedding.from_tables(np.ones((4, 2)), **given)
