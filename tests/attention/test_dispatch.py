"""Every way of attending against a dense softmax written out here."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, PartitionSpec

import flax_embed as fe
from flax_embed.attention import dispatch, tiled
from flax_embed.attention.dispatch import take_targets
from flax_embed.attention.softmax import AttentionSpec, Coordinates
from support import ON_CPU, attend, batch_of, one_device_mesh

HEADS = 2
CPU, GPU = fe.Compute(platform="cpu"), fe.Compute(platform="gpu")
TILES = pytest.param(CPU, marks=ON_CPU)


@pytest.fixture
def unsplit():
    """Tiles are only for sequences that the compiler need not split."""
    with jax.set_mesh(one_device_mesh()):
        yield


def inputs(documents, length, features=8):
    rows = batch_of([[[5] * size for size in row] for row in documents], length).rows
    shape = (3, len(documents), length, HEADS, features)
    return rows, tuple(
        map(jax.device_put, np.random.default_rng(0).normal(size=shape).astype("f4"))
    )


def dense(query, key, value, rows, spec):
    scores = jnp.einsum("rqhf,rkhf->rhqk", query, key, precision="highest") / np.sqrt(
        query.shape[-1]
    )
    distance = abs(np.subtract.outer(*[np.arange(key.shape[1])] * 2))[None, None]
    if spec.alibi:
        apart = abs(rows.positions[:, None, :, None] - rows.positions[:, None, None])
        scores -= np.array([2**-4, 2**-8])[None, :, None, None] * apart
    same = rows.documents[:, None, :, None] == rows.documents[:, None, None]
    if spec.causal:
        same = same & np.tri(key.shape[1], dtype=bool)[None, None]
    scores = jnp.where(same & (distance <= (spec.window or np.inf)), scores, -jnp.inf)
    return jnp.einsum("rhqk,rkhf->rqhf", jax.nn.softmax(scores), value, precision="highest")


@partial(jax.jit, static_argnums=0)
def with_gradients(function, arrays):
    output, pull = jax.vjp(function, *arrays)
    return output, pull(jnp.cos(output))


@pytest.mark.parametrize("some_targets", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"window": 40}, {"alibi": True}, {"causal": True}], ids=str
)
@pytest.mark.parametrize("compute", [TILES, GPU], ids=["tiles", "bands"])
@pytest.mark.usefixtures("unsplit")
def test_long_sequences(compute, options, some_targets, monkeypatch):
    monkeypatch.setattr(dispatch, "_LONGEST_SCORED_AT_ONCE", 256)
    spec = AttentionSpec(compute, **options)
    rows, arrays = inputs([[3, 400, 1, 200], [701], []], 701)
    targets = np.random.default_rng(1).integers(0, 701, (3, 300)) if some_targets else None

    def pick(x):
        return x if targets is None else x[np.arange(3)[:, None], targets]

    chex.assert_trees_all_close(
        with_gradients(lambda q, k, v: attend(pick(q), k, v, rows, targets, spec=spec), arrays),
        with_gradients(lambda *x: pick(dense(*x, rows, spec)), arrays),
        atol=1e-4,
    )


@pytest.mark.parametrize("compute", [TILES, GPU], ids=["tiles", "bands"])
@pytest.mark.usefixtures("unsplit")
def test_dropout_on_long_sequences_has_the_same_mask_in_both_passes(compute, monkeypatch):
    monkeypatch.setattr(dispatch, "_LONGEST_SCORED_AT_ONCE", 256)
    rows, (query, key, value) = inputs([[300]], 300)
    options = {"spec": AttentionSpec(compute, dropout=0.5), "dropout_key": jax.random.key(0)}

    @jax.jit
    def both_passes(value):
        output, pull = jax.vjp(lambda v: attend(query, key, v, rows, None, **options), value)
        return output, pull(query)[0], dense(query, key, value, rows, AttentionSpec())

    output, gradient, undropped = both_passes(value)
    # The output is linear in the values, so <output, u> = <values, gradient> under one mask.
    assert np.vdot(output, query) == pytest.approx(np.vdot(value, gradient), rel=1e-3)
    assert not np.allclose(output, undropped, atol=0.01)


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
    coordinates = Coordinates(
        *(x.reshape(1, 64, 128) for x in (np.arange(8192), rows.documents, rows.positions))
    )
    assert tiled._live(AttentionSpec(window=window), coordinates, coordinates).sum() == tiles


@pytest.mark.parametrize(
    "spec", [AttentionSpec(CPU), AttentionSpec(GPU), AttentionSpec(GPU, window=64)], ids=range(3)
)
@ON_CPU
@pytest.mark.usefixtures("unsplit")
def test_memory_is_linear_in_the_length(spec):
    def temporary_bytes(length):
        rows, arrays = inputs([[length]], length)
        step = with_gradients.lower(lambda *x: attend(*x, rows, None, spec=spec), arrays)
        return step.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) < 4.01 * temporary_bytes(4096)


@pytest.mark.parametrize(
    ("window", "length", "causal"),
    [(None, 256, False), (40, 240, False), (None, 240, True), (40, 256, True)],
)
@ON_CPU
def test_splash_in_interpret_mode(window, length, causal):
    rows, arrays = inputs([[100, 130], [length]], length, 64)
    spec = AttentionSpec(fe.Compute(platform="cpu", attention="splash"), window, causal=causal)

    def fused(*x):
        return attend(*x, rows, None, spec=spec)

    with jax.set_mesh(one_device_mesh()):
        assert "pallas_call" in str(jax.make_jaxpr(fused)(*arrays))
        got = with_gradients(fused, arrays)
    expected = with_gradients(lambda *x: dense(*x, rows, spec), arrays)
    chex.assert_trees_all_close(*jax.device_get((got, expected)), atol=1e-4)


@pytest.mark.devices
def test_splash_is_left_out_where_the_compiler_might_have_to_split_it():
    rows, arrays = inputs([[128]] * 4, 128, 64)
    spec = AttentionSpec(fe.Compute("bfloat16", "tpu", "splash"))

    def own(arrays, rows):
        return attend(*arrays, rows, None, spec=spec)

    mesh = Mesh(jax.devices(), ("mine",), (AxisType.Auto,))
    split = PartitionSpec("mine")
    by_hand = jax.shard_map(own, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    assert "pallas_call" in str(jax.make_jaxpr(by_hand)(arrays, rows))
    assert "pallas_call" not in str(jax.make_jaxpr(own)(arrays, rows))


CUDNN_CASES = pytest.mark.parametrize(
    ("options", "length", "some_targets"),
    [
        ({}, 512, False),
        ({"window": 40}, 131, False),
        ({"window": 40}, 700, False),
        ({"window": 40}, 131, True),
        ({"alibi": True}, 128, False),
        ({"causal": True}, 131, False),
        ({"causal": True, "window": 40}, 700, False),
    ],
    ids=str,
)


def assert_cudnn_is_dense(dtype, options, length, some_targets, tolerance):
    rows, arrays = inputs([[50, 70], [length]], length, 64)
    spec = AttentionSpec(fe.Compute(dtype, "gpu", "cudnn"), **options)
    targets = np.random.default_rng(1).integers(0, length, (2, 37)) if some_targets else None

    def fused(query, key, value):
        mixed = attend(take_targets(query, targets), key, value, rows, targets, spec=spec)
        return mixed.astype(jnp.float32)

    expected = with_gradients(lambda *x: take_targets(dense(*x, rows, spec), targets), arrays)
    chex.assert_trees_all_close(with_gradients(fused, arrays), expected, atol=tolerance)


@CUDNN_CASES
def test_what_cudnn_is_given_means_the_same_to_jax_s_own_attention(
    options, length, some_targets, cudnn_calls
):
    assert_cudnn_is_dense("float32", options, length, some_targets, 1e-4)
    assert cudnn_calls == [160 if length == 700 else -(-length // 16) * 16]


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="Needs an NVIDIA GPU.")
@CUDNN_CASES
def test_cudnn(options, length, some_targets):
    assert_cudnn_is_dense("bfloat16", options, length, some_targets, 0.2)


@pytest.mark.parametrize(
    ("length", "options", "dropout", "fused"),
    [
        (16384, {}, False, True),
        (16400, {}, False, False),
        (16384, {"alibi": True}, False, False),
        (65536, {"window": 64}, False, True),
        (512, {"dropout": 0.1}, True, False),
        (512, {"dropout": 0.1}, False, True),
    ],
)
def test_cudnn_gives_way_to_dropout_and_to_a_mask_too_large(
    length, options, dropout, fused, cudnn_calls
):
    rows, arrays = inputs([[length]], length)
    spec = AttentionSpec(fe.Compute("bfloat16", "gpu", "cudnn"), **options)
    key = jax.random.key(0) if dropout else None
    jax.eval_shape(lambda *x: attend(*x, rows, None, spec=spec, dropout_key=key), *arrays)
    assert bool(cudnn_calls) == fused
