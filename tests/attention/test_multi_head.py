"""`fe.Attention` against a softmax written out in NumPy, and its cache against itself."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_embed as fe
import shapes
from support import ON_CPU, one_device_mesh

HEADS, WIDTH = 4, 32


def make(positions="none", **options):
    if positions == "relative":
        normal = nnx.initializers.normal(1)
        positions = fe.positions.RelativeBias(HEADS, table_init=normal, rngs=nnx.Rngs(1))
    return fe.Attention(HEADS, WIDTH, positions=positions, rngs=nnx.Rngs(0), **options)


def normal(*shape):
    return np.random.default_rng(0).normal(size=(*shape, WIDTH)).astype(np.float32)


def alone(layer, x):
    """One document, with each head and its keys written out."""
    steps = np.arange(len(x))
    query, key, value = (
        (x @ linear.kernel[...]).reshape(len(x), -1, layer.head_features)
        for linear in (layer.query, layer.key, layer.value)
    )
    if layer.positions == "rope":
        query, key = (fe.positions.rope(y, steps) for y in (query, key))
    key, value = (jnp.repeat(y, HEADS // layer.num_kv_heads, 1) for y in (key, value))
    scores = jnp.einsum("qhf,khf->hqk", query, key) * (layer.scale or layer.head_features**-0.5)
    behind = np.subtract.outer(steps, steps)[None]
    if layer.positions == "alibi":
        scores -= 4.0 ** -np.arange(1, 5)[:, None, None] * abs(behind)
    elif callable(layer.positions):
        scores += layer.positions(steps)
    seen = (abs(behind) <= (layer.window or np.inf)) & (behind >= (0 if layer.causal else -np.inf))
    mixed = jnp.einsum("hqk,khf->qhf", jax.nn.softmax(jnp.where(seen, scores, -np.inf)), value)
    return mixed.reshape(len(x), -1) @ layer.out.kernel[...]


@partial(jax.jit, static_argnums=0)
def with_gradients(function, layer, x):
    with jax.default_matmul_precision("highest"):
        output, pull = jax.vjp(function, layer, x)
        return output, jax.tree.leaves(pull(jnp.cos(output)))


OPTIONS = [
    {"positions": "rope", "causal": True, "num_kv_heads": 2},
    {"positions": "alibi", "causal": True, "num_kv_heads": 1, "window": 9},
    {"positions": "relative", "causal": True, "scale": 0.5},
]


@pytest.mark.parametrize("options", [*OPTIONS, {"positions": "relative", "window": 9}], ids=str)
@pytest.mark.parametrize("sizes", [(5, 20), (250, 350)])
def test_packed_documents_and_their_gradients_are_as_each_is_alone(options, sizes):
    layer, end = make(use_bias=False, **options), sum(sizes)
    documents = np.repeat([1, 2, 0], [*sizes, 3])

    def apart(layer, x):
        return jnp.vstack([alone(layer, x[: sizes[0]]), alone(layer, x[sizes[0] : end])])

    with jax.set_mesh(one_device_mesh()):
        packed = with_gradients(
            lambda m, x: m(x, documents=documents)[:end], layer, normal(end + 3)
        )
    expected = with_gradients(apart, layer, normal(end + 3))
    chex.assert_trees_all_close(*jax.device_get((packed, expected)), atol=3e-4, rtol=1e-3)


decode = jax.jit(fe.Attention.decode)


@pytest.mark.parametrize("options", OPTIONS[::2], ids=str)
@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=2, max_size=2))
def test_decoding_equals_the_full_pass_whichever_side_a_prompt_is_padded_on(options, paddings):
    layer, x = make(use_bias=False, **options), normal(2, 9)
    mask = np.array(
        [[0] * left + [1] * (6 - left - right) + [0] * right for left, right in paddings]
    )
    y, cache = decode(layer, x[:, :6], layer.init_cache(2, 12), documents=mask)
    steps = [y]
    for index in range(6, 9):
        y, cache = decode(layer, x[:, index : index + 1], cache)
        steps.append(y)
    for row, real in enumerate(np.pad(mask > 0, ((0, 0), (0, 3)), constant_values=True)):
        with jax.default_matmul_precision("highest"):
            expected = jax.jit(alone)(layer, x[row, real])
        np.testing.assert_allclose(np.hstack(steps)[row, real], expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_prompt_is_decoded_as_it_is_read(dtype):
    layer, x = make(dtype=dtype, **OPTIONS[1]), normal(1, 301)
    with jax.set_mesh(one_device_mesh()):
        prompt, cache = decode(layer, x[:, :300], layer.init_cache(1, 700))
        last, _ = decode(layer, x[:, 300:], cache)
        chex.assert_type([last, cache.keys], dtype)
        expected = jax.jit(fe.Attention.__call__)(layer, x).astype("float32")
    tolerance = 1e-5 if dtype == "float32" else 0.04
    np.testing.assert_allclose(
        np.hstack([prompt, last]).astype("float32"), expected, atol=tolerance
    )


def test_a_full_cache_is_an_error_or_nan_and_never_overwritten_in_silence():
    layer = make(causal=True)
    y, cache = decode(layer, normal(1, 3), layer.init_cache(1, 3))
    assert np.isfinite(y).all()
    assert np.isnan(decode(layer, normal(1, 1), cache)[0]).all()
    with pytest.raises(fe.InputError, match="3 slots, too few for 4"):
        layer.decode(normal(1, 1), cache)


def test_cross_attention_pairs_documents_and_gives_nothing_to_one_with_no_context():
    layer, x, context = make(use_bias=False, context_features=8), normal(4), normal(300)[:, :8]
    theirs = np.repeat([1, 2], [100, 200])
    with jax.set_mesh(one_device_mesh()):
        y = layer(
            np.tile(x, (2, 1)),
            context,
            documents=np.tile([2, 1, 3, 0], 2),
            context_documents=theirs,
        )
    expected = [layer(x[:1], context[100:])[0], layer(x[1:2], context[:100])[0], 0 * x[0], 0 * x[0]]
    np.testing.assert_allclose(y[:4], np.stack(expected), atol=1e-5)
    np.testing.assert_allclose(
        layer(x, context, documents=np.arange(1, 5)), layer(x, context), atol=1e-6
    )


def test_dropout_follows_train_and_eval():
    layer, x = make(dropout_rate=0.5), normal(6)
    assert not np.allclose(layer(x), layer(x))
    layer.eval()
    np.testing.assert_array_equal(layer(x), make()(x))


@pytest.mark.parametrize(
    "options",
    [
        {"num_kv_heads": 3},
        {"positions": "learned"},
        {"rope_parameters": {"rope_theta": 5.0}},
        {"window": -1},
        {"dropout_rate": 1},
        {"attention": "splash"},
    ],
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(fe.InputError, match=next(iter(options))):
        make(**options)


@shapes.unchecked()
def test_bad_calls_are_refused():
    x = normal(1, 3)
    with pytest.raises(fe.InputError, match="goes in as `documents=`"):
        make()(x, np.ones((1, 3), int))
    with pytest.raises(fe.InputError, match="must be integers"):
        make("rope")(x, positions=np.arange(3) / 2)
    with pytest.raises(fe.InputError, match="another batch or layer"):
        make(causal=True).decode(x, make(num_kv_heads=1).init_cache(1, 3))
    with pytest.raises(fe.InputError, match="causal=True"):
        make().decode(x, make().init_cache(1, 3))
    with pytest.raises(fe.InputError, match="for self-attention"):
        make(causal=True)(x, x)
    with pytest.raises(fe.InputError, match="holds -1e"):  # An additive mask.
        make()(x, documents=np.array([0, 0, -1e30]))


@ON_CPU
@pytest.mark.parametrize("length", [48, 37])
@pytest.mark.parametrize("causal", [False, True])
def test_cudnn_needs_no_mask_for_whole_sequences(length, causal, monkeypatch, cudnn_calls):
    stand_in, masks = jax.nn.dot_product_attention, []

    def spy(*inputs, mask, **options):
        masks.append(mask is not None)
        return stand_in(*inputs, mask=mask, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", spy)
    options = {"positions": "rope", "causal": causal, "num_kv_heads": 2, "scale": 0.3}
    fused = make(dtype=fe.Compute("float32", "gpu", "cudnn"), **options)
    np.testing.assert_allclose(fused(normal(length)), make(**options)(normal(length)), atol=1e-5)
    assert masks == [length == 37 and not causal]


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="Needs an NVIDIA GPU.")
@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
def test_cudnn_is_taken_in_bfloat16(options):
    layer = make(dtype="bfloat16", use_bias=False, **options)
    assert layer.compute.attention == "cudnn"
    ours = with_gradients(lambda m, x: m(x).astype("float32"), layer, normal(600))
    for a, b in zip(
        *map(jax.tree.leaves, (ours, with_gradients(alone, layer, normal(600)))), strict=True
    ):
        assert np.linalg.norm(a - b) < 0.03 * np.linalg.norm(b)


def test_a_relative_bias_takes_no_fused_kernel():
    with pytest.raises(fe.InputError, match="no learned bias"):
        make("relative", attention="cudnn", dtype="bfloat16")


def test_the_encoder_s_layers_are_this_module():
    config = fe.EncoderConfig.preset(
        vocab_size=9, features=WIDTH, num_heads=HEADS, attention_bias=False
    )
    layer = fe.Encoder(config, rngs=nnx.Rngs(0)).layers[0].attention
    assert isinstance(layer, fe.Attention)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(layer(normal(7)), alone(layer, normal(7)), atol=1e-6)
