import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_embed as fe
import shapes
from flax_embed.ops import cross_entropy

HERE = jax.default_backend()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
@pytest.mark.parametrize(("classes", "platform"), [(5, HERE), (200, HERE), (200, "gpu")])
def test_cross_entropy_and_its_gradient_match_optax_and_ignore_negative_labels(
    classes, platform, dtype, tolerance
):
    rng = np.random.default_rng(0)
    inputs = [
        rng.normal(size=shape).astype(np.float32) / 2 for shape in ((6, 16), (classes, 16), classes)
    ]
    labels = np.array([0, 4, 2, 2, 1, -100])

    def reference(x, table, bias):
        return optax.softmax_cross_entropy_with_integer_labels(
            jnp.dot(x[:5], table.T, precision="highest") + bias[None], labels[:5]
        ).sum()

    compute = fe.Compute(dtype, platform)
    ours = jax.value_and_grad(lambda *a: cross_entropy(*a, labels, dtype=compute).sum(), (0, 1, 2))
    chex.assert_trees_all_close(
        jax.jit(ours)(*inputs), jax.value_and_grad(reference, (0, 1, 2))(*inputs), atol=tolerance
    )


def test_the_loss_is_float32_and_survives_large_logits():
    def loss(x, table, bias):
        return cross_entropy(x, table, bias, jnp.array([1]), dtype="bfloat16").item()

    assert loss(jnp.zeros((1, 8)), jnp.ones((1000, 8)), jnp.zeros(1000)) == pytest.approx(
        np.log(1000), abs=1e-5
    )
    assert loss(
        jnp.ones((1, 1)), jnp.array([[1024.0], [0]]), jnp.array([-30.0, 0])
    ) == pytest.approx(994, abs=0.01)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@settings(max_examples=5)
@given(tokens=st.integers(1, 11), block_size=st.integers(1, 12))
def test_blocks_change_neither_the_losses_nor_their_gradient(reduction, tokens, block_size):
    rng = np.random.default_rng(tokens)
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in ((2, tokens, 4), (7, 4), 7)]
    labels = rng.integers(-1, 7, (2, tokens))

    def reference(x, table, bias):
        logits = jnp.dot(x, table.T, precision="highest") + bias[None, None]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0)) * (
            labels >= 0
        )
        mean = losses.sum() / max((labels >= 0).sum(), 1)
        return {"none": losses, "sum": losses.sum(), "mean": mean}[reduction]

    def ours(*inputs):
        return cross_entropy(*inputs, labels, reduction=reduction, block_size=block_size)

    def both_passes(function):
        output, pull = jax.vjp(function, *inputs)
        return output, pull(jnp.cos(output))

    chex.assert_trees_all_close(
        *jax.jit(lambda: (both_passes(ours), both_passes(reference)))(), atol=1e-4
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("gap", [30.0, 110.0, 1024.0])
def test_biases_far_apart(dtype, gap):
    """The class with the largest product is not the one with the largest bias."""
    table, bias = jnp.array([[gap], [0], [0]]), jnp.array([0, gap, -jnp.inf])
    loss = cross_entropy(jnp.ones((1, 1)), table, bias, jnp.array([0]), dtype=dtype)
    assert loss.item() == pytest.approx(np.log(2), abs=1e-4 if dtype == "float32" else 4e-3)


def test_an_ignored_label_does_not_read_a_class_that_is_ruled_out():
    def loss(x):
        labels = jnp.array([-100, 1])
        return cross_entropy(
            x, jnp.ones((3, 1)), jnp.array([-jnp.inf, 0, 0]), labels, reduction="mean"
        )

    value, gradient = jax.value_and_grad(loss)(jnp.ones((2, 1)))
    assert value == pytest.approx(np.log(2))
    np.testing.assert_allclose(gradient, 0, atol=1e-6)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_neither_pass_holds_all_the_logits(reduction):
    tokens, classes = 16_384, 50_000
    inputs = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((tokens, 64), (classes, 64))]

    def loss(x, table, labels):
        return cross_entropy(x, table, None, labels, reduction=reduction).sum()

    step = jax.jit(jax.grad(loss, (0, 1))).lower(*inputs, np.zeros(tokens, np.int32)).compile()
    assert step.memory_analysis().temp_size_in_bytes < 4 * tokens * classes / (
        10 if HERE == "cpu" else 2
    )


@shapes.unchecked()
def test_bad_labels_are_refused_or_give_nan():
    x, table = jnp.ones((2, 3, 4)), jnp.ones((5, 4))
    with pytest.raises(fe.InputError, match=r"each of `labels` \(2, 2\)"):
        cross_entropy(x, table, None, np.zeros((2, 2), int))
    with pytest.raises(fe.InputError, match="`labels` holds 5"):
        cross_entropy(x, table, None, np.full((2, 3), 5))
    assert np.isnan(jax.jit(cross_entropy)(x, table, None, np.full((2, 3), 5))).all()
