"""The suite checks the annotated shapes; see pyproject.toml."""

import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import TypeCheckError

import flax_embed as fe


def test_a_shape_that_would_broadcast_is_caught():
    with pytest.raises(TypeCheckError, match="parameter 'scale'"):
        fe.ops.layer_norm(jnp.ones((2, 8)), jnp.ones(1), epsilon=1e-5)
    with pytest.raises(TypeCheckError, match="parameter 'bias'"):
        fe.ops.cross_entropy(jnp.ones((2, 8)), jnp.ones((5, 8)), jnp.ones(1), np.zeros(2, int))
