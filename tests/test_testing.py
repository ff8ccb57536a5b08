import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_embed as fe
from flax_embed import testing

HEALTHY = np.random.default_rng(0).normal(size=(50, 16))


def with_embedding(value):
    return np.vstack([HEALTHY[:7], np.broadcast_to(value, 16), HEALTHY[8:]])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (with_embedding(np.nan), r"not finite: \[7\]"),
        (with_embedding(0), r"zero: \[7\]"),
        (with_embedding(HEALTHY[2]), r"repeat earlier ones: \[7\]"),
        (with_embedding(50), r"median length: \[7\]"),
        (HEALTHY + 10, "collapsed"),
    ],
)
def test_each_planted_fault_is_named(table, message):
    with pytest.raises(AssertionError, match=message):
        testing.assert_table_healthy(table)


@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_health_does_not_depend_on_scale_and_allows_zero_padding(scale):
    assert testing.assert_table_healthy(scale * with_embedding(0), padding_id=7) is None


def test_ids_and_the_padding_embedding():
    testing.assert_ids_in_range([0, 3], 4)
    testing.assert_padding_row_untouched(with_embedding(0), 7)
    testing.assert_padding_row_untouched(with_embedding(1), 0, before=HEALTHY)
    with pytest.raises(AssertionError, match="holds 4"):
        testing.assert_ids_in_range([0, 4], 4)
    with pytest.raises(AssertionError, match="moved by up to 1e-09"):
        testing.assert_padding_row_untouched(with_embedding(1e-9), 7)


def test_frozen_check_sees_a_module_updated_in_place():
    layer = fe.TransformerEmbedding(4, 8, dropout_rate=0.1, rngs=nnx.Rngs(0))
    before = testing.snapshot(layer)
    layer.embedding[3] += 1
    testing.assert_frozen_unchanged(before, layer, "position")
    testing.assert_frozen_unchanged(before, layer, "embedding", rows=[0, 1, 2])
    with pytest.raises(AssertionError, match="changed: embedding"):
        testing.assert_frozen_unchanged(before, layer)
    with pytest.raises(ValueError, match="snapshot"):
        testing.assert_frozen_unchanged(layer, layer)


def test_position_ids_that_are_all_zero_are_caught_and_dropout_cannot_hide_it():
    layer, ids = (
        fe.TransformerEmbedding(4, 8, dropout_rate=0.5, rngs=nnx.Rngs(0)),
        jnp.array([[1, 2, 3]]),
    )
    with pytest.raises(AssertionError, match="dropout"):
        testing.assert_positions_have_effect(layer, ids)
    layer.eval()
    testing.assert_positions_have_effect(layer, ids)
    with pytest.raises(AssertionError, match="no effect"):
        testing.assert_positions_have_effect(lambda x: layer(x, positions=jnp.zeros_like(x)), ids)


def two_layers(scheme, *, causal=False, mask=None, pooled=False, window=None):
    embed = fe.TransformerEmbedding(9, 6, positions="none", rngs=nnx.Rngs(0))
    layer = fe.Attention(1, 6, positions=scheme, causal=causal, window=window, rngs=nnx.Rngs(0))

    @jax.jit
    def model(ids, positions=None):
        x = embed(ids)
        for _ in range(2):
            x += layer(x, documents=mask, positions=positions)
        return x[:, 0] if pooled else x

    return model


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"mask": np.array([1, 1, 1, 1, 0, 0])},
        {"mask": np.array([1, 1, 1, 2, 2, 2])},
        {"pooled": True},
        {"window": 1},
        {"window": 1, "mask": np.array([1, 1, 1, 1, 1, 0])},
    ],
    ids=str,
)
def test_order_that_a_mask_or_pooling_gives_does_not_pass_for_positions(options):
    ids, without = [[1, 2, 3, 4, 5, 6]], two_layers("none", **options)
    with pytest.raises(fe.InputError, match="causal, masked or pooled"):
        testing.assert_positions_have_effect(lambda ids: without(ids), ids)
    with pytest.raises(AssertionError, match="no effect"):
        testing.assert_positions_have_effect(without, ids)
    testing.assert_positions_have_effect(two_layers("rope", **options), ids)


def test_a_padded_model_with_positions_passes_as_it_is():
    model = two_layers("rope", mask=np.array([1, 1, 1, 1, 0, 0]))
    assert (
        testing.assert_positions_have_effect(lambda ids: model(ids), [[1, 2, 3, 4, 0, 0]]) is None
    )
