"""A new head starts out reading the mean of the tokens, unsaturated."""

import jax.numpy as jnp
import numpy as np
import pytest

import flax_embed as fe
from flax_embed.encoder import head_start
from flax_embed.encoder.residual import Normed
from support import small_encoder

ROWS = fe.Rows.from_padded([[2, 7, 8, 9, 3, 0]], [[1, 1, 1, 1, 1, 0]])
LABELS = {"task": "classification", "labels": ("a", "b")}


def test_bert_s_last_attention_starts_as_a_mean():
    encoder = head_start.with_mean_pooling(small_encoder("bert", **LABELS))
    attention = encoder.layers[-1].attention
    x = jnp.float32(np.random.default_rng(0).normal(size=(1, 6, 32)))
    expected = attention.out(attention.value(x[:, :5].mean(1, keepdims=True)))
    found = attention.at_targets(Normed(x), ROWS, np.array([[0]]), None)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_modernbert_s_head_takes_the_mean_itself():
    assert head_start.with_mean_pooling(small_encoder(**LABELS)).config.pooling == "mean"


@pytest.mark.parametrize("arch", ["bert", "modern"])
def test_the_dense_layer_passes_features_on_at_half_of_unit_size(arch):
    encoder = head_start.with_identity_dense(small_encoder(arch, **LABELS))
    hidden = encoder(ROWS)
    expected = 0.5 * hidden / np.sqrt(np.mean(hidden**2))
    np.testing.assert_allclose(encoder.head.dense(hidden), expected, rtol=0.1)
