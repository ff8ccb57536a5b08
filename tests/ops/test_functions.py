import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_embed as fe
from flax_embed.ops.functions import unit_length_numpy


@pytest.mark.parametrize(("epsilon", "size"), [(1e-12, 1.0), (1e-5, 0.3015)])
def test_layer_norm_uses_its_epsilon(epsilon, size):
    result = fe.ops.layer_norm(jnp.array([-0.001, 0.001]), epsilon=epsilon)
    np.testing.assert_allclose(result, [-size, size], atol=1e-4)


def test_unit_length_of_zero_has_finite_value_and_gradient():
    value, gradient = jax.value_and_grad(lambda x: fe.ops.unit_length(x).sum())(jnp.zeros(3))
    assert value == 0
    assert np.isfinite(gradient).all()


def test_unit_length_on_the_host_agrees_and_does_not_hide_nan():
    x = np.array([[3, 4], [0, 0], [np.nan, 1]], np.float32)
    expected = np.array([[0.6, 0.8], [0, 0], [np.nan, np.nan]], np.float32)
    np.testing.assert_allclose(unit_length_numpy(x), expected, rtol=1e-6, strict=True)
    np.testing.assert_allclose(fe.ops.unit_length(jnp.asarray(x[:2])), expected[:2], rtol=1e-6)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_unbiased_and_independent_across_entries_and_keys(rate):
    first, second = (
        np.asarray(fe.ops.dropout(jnp.ones((500, 512)), rate, jax.random.key(k))) for k in (0, 1)
    )
    np.testing.assert_allclose(np.unique(first), [0, 1 / (1 - rate)], rtol=1e-6)
    assert (first == 0).mean() == pytest.approx(rate, abs=0.004)  # Four standard errors.
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1), np.roll(first, 256, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_table_s_gradient_counts_past_256(dtype):
    def total(table):
        return fe.ops.lookup(table, np.ones(4096, int)).astype("float32").sum()

    assert jax.grad(total)(jnp.ones((2, 1), dtype)).tolist() == [[0], [4096]]
