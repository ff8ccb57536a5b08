"""Every way of attending against a dense softmax written out here."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_embed as fe
from flax_embed.model import tiled
from flax_embed.model.attention import attend
from flax_embed.model.scores import Places, Rule
from support import batch_of

HEADS = 2


def inputs(documents, length, features=8):
    rows = batch_of([[[5] * size for size in row] for row in documents], length).rows
    shape = (3, len(documents), length, HEADS, features)
    return rows, tuple(np.random.default_rng(0).normal(size=shape).astype("float32"))


def dense(query, key, value, rows, rule):
    scores = jnp.einsum("rqhf,rkhf->rhqk", query, key) / np.sqrt(query.shape[-1])
    distance = abs(np.subtract.outer(*[np.arange(key.shape[1])] * 2))[None, None]
    if rule.alibi:
        apart = abs(rows.positions[:, None, :, None] - rows.positions[:, None, None])
        scores -= np.array([2**-4, 2**-8])[None, :, None, None] * apart
    same = rows.documents[:, None, :, None] == rows.documents[:, None, None]
    scores = jnp.where(same & (distance <= (rule.window or np.inf)), scores, -jnp.inf)
    return jnp.einsum("rhqk,rkhf->rqhf", jax.nn.softmax(scores), value)


@partial(jax.jit, static_argnums=0)
def with_gradients(function, arrays):
    output, pull = jax.vjp(function, *arrays)
    return output, pull(jnp.cos(output))


@pytest.mark.parametrize("some_targets", [False, True])
@pytest.mark.parametrize("rule", [Rule(), Rule(window=40), Rule(alibi=True)], ids=str)
def test_long_rows_in_tiles(rule, some_targets):
    rows, arrays = inputs([[3, 400, 1, 200], [701], []], 701)
    targets = np.random.default_rng(1).integers(0, 701, (3, 300)) if some_targets else None

    def pick(x):
        return x if targets is None else x[np.arange(3)[:, None], targets]

    chex.assert_trees_all_close(
        with_gradients(lambda q, k, v: attend(pick(q), k, v, rows, targets, rule=rule), arrays),
        with_gradients(lambda *x: pick(dense(*x, rows, rule)), arrays),
        atol=1e-4,
    )


def test_tiled_dropout_has_the_same_mask_in_both_passes():
    rows, (query, key, value) = inputs([[300]], 300)
    options = {"rule": Rule(dropout=0.5), "dropout_key": jax.random.key(0)}
    output, pull = jax.vjp(lambda v: attend(query, key, v, rows, None, **options), value)
    # The output is linear in the values, so <output, u> = <values, gradient> under one mask.
    assert np.vdot(output, query) == pytest.approx(np.vdot(value, pull(query)[0]), rel=1e-3)
    assert not np.allclose(output, dense(query, key, value, rows, Rule()), atol=0.01)


@pytest.mark.parametrize(
    ("documents", "window", "tiles"),
    [
        ([8192], None, 64 * 64),
        ([128] * 64, None, 64),
        ([8192], 64, 3 * 64 - 2),
        ([8], None, 64 * 64),
    ],
)
def test_work_follows_documents_and_windows(documents, window, tiles):
    rows, _ = inputs([documents], 8192)
    places = Places(
        *(x.reshape(1, 64, 128) for x in (np.arange(8192), rows.documents, rows.positions))
    )
    assert tiled._live(Rule(window=window), places, places).sum() == tiles


def test_memory_is_linear_in_the_length():
    def temporary_bytes(length):
        rows, arrays = inputs([[length]], length)
        step = with_gradients.lower(lambda *x: attend(*x, rows, None, rule=Rule()), arrays)
        return step.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8192) < 4 * temporary_bytes(2048)


@pytest.mark.parametrize("window", [None, 40])
def test_splash_in_interpret_mode(window):
    (rows, arrays), rule = inputs([[100, 130], [256]], 256, 64), Rule(window=window)
    chex.assert_trees_all_close(
        with_gradients(lambda *x: attend(*x, rows, None, rule=rule, kernel="splash"), arrays),
        with_gradients(lambda *x: dense(*x, rows, rule), arrays),
        atol=1e-4,
    )


@pytest.mark.parametrize("rule", [Rule(window=40), Rule(alibi=True)], ids=str)
def test_what_cudnn_is_given_means_the_same_to_jax_s_own_attention(rule, monkeypatch):
    own = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *x, implementation, **options: own(*x, **options)
    )
    rows, arrays = inputs([[50, 70], [128]], 128)
    fused = attend(*arrays, rows, None, rule=rule, kernel="cudnn")
    np.testing.assert_allclose(fused, dense(*arrays, rows, rule), atol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="Needs an NVIDIA GPU.")
@pytest.mark.parametrize("window", [None, 40])
def test_cudnn(window):
    (rows, arrays), rule = inputs([[100, 130], [256]], 256, 64), Rule(jnp.bfloat16, window)

    def fused(*x):
        return attend(*x, rows, None, rule=rule, kernel="cudnn").astype(jnp.float32)

    expected = with_gradients(lambda *x: dense(*x, rows, rule), arrays)
    chex.assert_trees_all_close(with_gradients(fused, arrays), expected, atol=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention": "cudnn"}, "multiple of 128.*bfloat16"),
        ({"attention": "splash", "positions": "alibi", "dropout": 0.1}, "dropout 0.*ALiBi.*a TPU"),
    ],
)
def test_a_kernel_says_what_it_needs(corpus, settings, message):
    with pytest.raises(fe.InputError, match=message):
        fe.dry_run(corpus, max_length=32, precision="float32", **settings)
