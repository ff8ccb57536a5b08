import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flax_embed as fe
from flax_embed.ops.matmul import matmul

size = st.sampled_from([1, 2, 9, 64, 130])


@given(
    size,
    size,
    size,
    st.sampled_from([(), (1,), (3, 2)]),
    st.booleans(),
    st.sampled_from(["float32", "bfloat16"]),
    st.sampled_from([jax.default_backend(), "gpu"]),
)
def test_product_and_gradients_match_numpy_between_transposes(
    rows, inner, columns, batch, flip, dtype, platform
):
    # Small integers are exact in bfloat16. The transposes are what XLA would like to fold in.
    compute = fe.Compute(dtype, platform)
    rng = np.random.default_rng(0)
    a, b, g = (
        rng.integers(-4, 5, (*batch, *shape)).astype(np.float32)
        for shape in ((inner, rows), (inner, columns), (columns, rows))
    )

    @jax.jit
    def both(a, b, g):
        y, back = jax.vjp(
            lambda a, b: (
                matmul(a.mT, b.mT if flip else b, compute, transpose_right=flip, wide=True).mT
            ),
            a,
            b,
        )
        return y, *back(g)

    for actual, expected in zip(both(a, b, g), (b.mT @ a, b @ g, a @ g.mT), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("platform", [jax.default_backend(), "tpu"])
def test_operands_are_rounded_but_the_sum_is_not(platform):
    left = jnp.full((8, 1001), 1 + 2**-10)  # Rounds to 1; a bfloat16 sum would stop at 256.
    product = matmul(left, jnp.ones((1001, 8)), fe.Compute("bfloat16", platform), wide=True)
    np.testing.assert_array_equal(product, 1001)
