import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import flax_embed as fe
from flax_embed import positions


@pytest.mark.parametrize(
    ("layout", "expected"),
    [("halves", [np.cos(1), 0, np.sin(1), 0]), ("interleaved", [np.cos(1), np.sin(1), 0, 0])],
)
def test_rope_layouts(layout, expected):
    np.testing.assert_allclose(
        positions.rope(jnp.array([1.0, 0, 0, 0]), 1, layout=layout), expected, atol=1e-6
    )


def test_rope_keeps_its_angles_in_bfloat16():
    x = jnp.tile(jnp.repeat(jnp.array([1, 0], jnp.bfloat16), 32), (3, 1))
    rotated = np.asarray(positions.rope(x, jnp.array([4095, 256, 257])), np.float64)
    np.testing.assert_allclose(
        rotated[0, :32], np.cos(4095 * 10000 ** (-np.arange(32) / 32)), atol=0.01
    )
    assert np.abs(rotated[1] - rotated[2]).max() > 0.5


@given(
    st.integers(0, 500),
    st.integers(0, 500),
    st.integers(0, 500),
    st.sampled_from(["halves", "interleaved"]),
)
def test_rope_products_depend_on_distance_only(m, n, shift, layout):
    query, key = np.random.default_rng(0).normal(size=(2, 16)).astype(np.float32)
    here, there = (
        positions.rope(query, m + s, layout=layout) @ positions.rope(key, n + s, layout=layout)
        for s in (0, shift)
    )
    np.testing.assert_allclose(here, there, atol=2e-3)


def test_rope_refuses_positions_that_fit_another_axis():
    with pytest.raises(ValueError, match="do not fit"):
        positions.rope(jnp.ones((2, 4, 9, 8)), jnp.arange(9))


@pytest.mark.parametrize("heads", [1, 2, 3, 6, 8, 12, 20])
def test_alibi_slopes_are_those_of_bloom(heads):
    reference = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    np.testing.assert_allclose(positions.alibi_slopes(heads), reference, rtol=1e-5)


def test_alibi_of_eight_heads_is_symmetric_with_halving_slopes():
    distance = np.array([[0, 1, 2], [1, 0, 1], [2, 1, 0]])
    np.testing.assert_array_equal(
        positions.alibi_bias(8, jnp.arange(3)), [-distance / 2**k for k in range(1, 9)]
    )


def test_interpolating_to_the_same_length_changes_nothing():
    table = jax.random.normal(jax.random.key(0), (3, 4))
    np.testing.assert_array_equal(positions.interpolate(table, 3), table)


@pytest.mark.parametrize(
    ("method", "expected"),
    [("tile", [0, 3, 0, 3]), ("interpolate", [0, 1, 2, 3]), ("hierarchical", [0, 3, 2, 5])],
)
def test_extension_leaves_reserved_embeddings_alone(method, expected):
    longer = positions.extend(jnp.array([[70.0], [90], [0], [3]]), 4, method, reserved=2)
    np.testing.assert_allclose(longer.ravel(), [70, 90, *expected], atol=1e-6)


def test_hierarchical_refuses_more_positions_than_it_can_tell_apart():
    with pytest.raises(ValueError, match="length=10"):
        positions.hierarchical(jnp.ones((3, 2)), 10)


@pytest.mark.parametrize("wrap", [positions.with_rope, positions.with_alibi])
def test_schemes_plug_into_flax_s_attention_and_respect_its_mask(wrap):
    embed = fe.TransformerEmbedding(9, 16, positions="none", rngs=nnx.Rngs(0))
    ids, mask = jnp.array([[1, 2, 3, 4, 5]]), jnp.tri(5, dtype=bool)[None, None]

    def attention(function):
        return nnx.MultiHeadAttention(8, 16, attention_fn=function, decode=False, rngs=nnx.Rngs(1))

    layer = attention(wrap(nnx.dot_product_attention))
    fe.testing.assert_positions_have_effect(lambda ids: layer(embed(ids)), ids)
    with pytest.raises(AssertionError, match="no effect"):
        fe.testing.assert_positions_have_effect(
            lambda ids: attention(nnx.dot_product_attention)(embed(ids)), ids
        )
    query, key, value = (project(embed(ids)) for project in (layer.query, layer.key, layer.value))
    expected = layer.out(wrap(jax.nn.dot_product_attention)(query, key, value, is_causal=True))
    np.testing.assert_allclose(layer(embed(ids), mask=mask), expected, atol=1e-5)
