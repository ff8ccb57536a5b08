"""Every public layer and function against NumPy, under each of JAX's transformations.

A case maps an embedding table and a sequence of ids to an array.
Its reference is written in float64 NumPy.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy.special import erf, logsumexp

import flax_embed as fe

VOCABULARY, WIDTH, LENGTH = 12, 8, 6
RNG = np.random.default_rng(0)
TABLE = RNG.integers(-32, 32, (VOCABULARY, WIDTH)) / 16  # Exact in bfloat16.
IDS = RNG.integers(1, VOCABULARY, (4, LENGTH)).astype(np.int32)
take = fe.ops.lookup


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def sinusoids(positions, width):
    return np.array(
        [
            [(np.sin, np.cos)[c % 2](p / 10000 ** (c // 2 * 2 / width)) for c in range(width)]
            for p in positions
        ]
    )


def rotated(x, positions, layout, base=10000):
    half = x.shape[-1] // 2
    a, b = (
        (slice(half), slice(half, None))
        if layout == "halves"
        else (slice(0, None, 2), slice(1, None, 2))
    )
    z = (x[..., a] + 1j * x[..., b]) * np.exp(
        1j * np.outer(positions, base ** (-np.arange(half) / half))
    )
    out = np.empty_like(x)
    out[..., a], out[..., b] = z.real, z.imag
    return out


def attention(query, key, value, bias=0):
    weights = np.exp(query @ key.T / np.sqrt(WIDTH) + bias)
    return weights / weights.sum(-1, keepdims=True) @ value


def one_head(attend):
    def apply(table, ids):
        x = take(table, ids)[:, None]
        return attend(x, x, x)[:, 0]

    return apply


def layer_case(method="__call__", features=WIDTH, **options):
    def apply(table, ids):
        constant = nnx.initializers.constant(0.5)
        layer = fe.TransformerEmbedding(
            VOCABULARY,
            features,
            LENGTH,
            param_dtype=table.dtype,
            embedding_init=lambda *_: table,
            position_init=lambda _, shape, dtype: jnp.asarray(
                sinusoids(range(LENGTH), shape[1]), dtype
            ),
            segment_init=constant,
            rngs=nnx.Rngs(0),
            **options,
        )
        return layer(ids) if method == "__call__" else layer.attend(take(table, ids))

    return apply


def linen_case(table, ids):
    layer = fe.linen.TransformerEmbedding(
        VOCABULARY, WIDTH, positions="none", segments="off", norm="plain", dtype=table.dtype
    )
    return layer.apply({"params": {"embedding": table}}, ids)


def hierarchy(t, length, alpha=0.4):
    basis = (t - alpha * t[0]) / (1 - alpha)  # Su Jianlin's own form.
    return np.array(
        [
            alpha * basis[p // VOCABULARY] + (1 - alpha) * basis[p % VOCABULARY]
            for p in range(length)
        ]
    )


def rms(x):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True))


def scaled_rope(table, ids):
    parameters = {"rope_type": "linear", "factor": 2, "partial_rotary_factor": 0.5}
    frequencies, amplitude = fe.positions.rope_frequencies(WIDTH, parameters)
    return fe.positions.rope(take(table, ids), ids, frequencies=frequencies, amplitude=amplitude)


def relative_bias(table, ids):
    sizes = {"num_buckets": VOCABULARY, "max_distance": 24}
    bias = fe.positions.RelativeBias(WIDTH, **sizes, table_init=lambda *_: table, rngs=nnx.Rngs(0))
    return bias(STEPS, ids)


def buckets(ahead):
    """Three exact distances, and then buckets that begin at 3, 6 and 12."""
    return 6 * (ahead > 0) + np.digitize(abs(ahead), [1, 2, 3, 6, 12])


def attention_case(call, causal=True):
    def apply(table, ids):
        layer = fe.Attention(
            1,
            WIDTH,
            positions="rope",
            causal=causal,
            param_dtype=table.dtype,
            kernel_init=lambda _, shape, dtype: jnp.eye(*shape, dtype=dtype),
            rngs=nnx.Rngs(0),
        )
        return call(layer, take(table, ids))

    return apply


def decoded(layer, x):
    prompt, cache = layer.decode(x[None, :-1], layer.init_cache(1, LENGTH + 1))
    return jnp.hstack([prompt, layer.decode(x[None, -1:], cache)[0]])[0]


def causal_attention(t, i):
    return attention(
        *[rotated(t[i], STEPS, "halves")] * 2, t[i], np.where(np.tri(LENGTH), 0, -np.inf)
    )


def cross_entropies(t, i):
    logits = t[i] @ t.T + t[:, 0]
    return logsumexp(logits, 1) - logits[STEPS, 11 - i]


STEPS = np.arange(LENGTH)
SINUSOIDS = sinusoids(STEPS, WIDTH)
DISTANCE = -abs(STEPS[:, None] - STEPS)
CASES = {
    "lookup": (take, lambda t, i: t[i]),
    "learned": (layer_case(), lambda t, i: normalised(t[i] + 0.5 + SINUSOIDS)),
    "sinusoidal": (
        layer_case(positions="sinusoidal"),
        lambda t, i: normalised(t[i] * WIDTH**0.5 + 0.5 + SINUSOIDS),
    ),
    "no norm": (layer_case(norm="off", segments="frozen"), lambda t, i: t[i] + 0.5 + SINUSOIDS),
    "zeroed": (layer_case(norm="off", segments="zeroed", positions="rope"), lambda t, i: t[i]),
    "concat": (
        layer_case(features=WIDTH + 4, combine="concat", position_features=4, norm="plain"),
        lambda t, i: normalised(np.hstack([t[i] + 0.5, sinusoids(STEPS, 4)])),
    ),
    "attend": (layer_case("attend"), lambda t, i: t[i] @ t.T),
    "linen": (linen_case, lambda t, i: normalised(t[i])),
    "fractional sinusoids": (
        lambda t, i: fe.positions.sinusoidal(take(t, i)[:, 0], 6, scale=2, dtype=t.dtype),
        lambda t, i: sinusoids(t[i, 0] / 2, 6),
    ),
    "sinusoids in halves": (
        lambda t, i: fe.positions.sinusoidal(take(t, i)[:, 0], 4, layout="halves", dtype=t.dtype),
        lambda t, i: sinusoids(t[i, 0], 4)[:, [0, 2, 1, 3]],
    ),
    "rope": (
        lambda t, i: fe.positions.rope(take(t, i), i),
        lambda t, i: rotated(t[i], i, "halves"),
    ),
    "rope interleaved": (
        lambda t, i: fe.positions.rope(take(t, i), i, layout="interleaved", base=50, scale=4),
        lambda t, i: rotated(t[i], i / 4, "interleaved", 50),
    ),
    "alibi": (
        lambda t, i: fe.positions.alibi_bias(2, take(t, i)[:, 0], i),
        lambda t, i: -np.array([1 / 16, 1 / 256])[:, None, None] * abs(t[i, :1] - i),
    ),
    "with_rope": (
        one_head(fe.positions.with_rope(jax.nn.dot_product_attention)),
        lambda t, i: attention(*[rotated(t[i], STEPS, "halves")] * 2, t[i]),
    ),
    "with_alibi": (
        one_head(fe.positions.with_alibi(jax.nn.dot_product_attention)),
        lambda t, i: attention(t[i], t[i], t[i], DISTANCE / 256),
    ),
    "interpolate": (
        lambda t, _: fe.positions.interpolate(t, 20),
        lambda t, _: (
            np.array(
                [np.interp(np.linspace(0, VOCABULARY - 1, 20), range(VOCABULARY), c) for c in t.T]
            ).T
        ),
    ),
    "tile": (lambda t, _: fe.positions.tile(t, 20, reserved=2), lambda t, _: np.vstack([t, t[2:]])),
    "hierarchical": (lambda t, _: fe.positions.hierarchical(t, 30), lambda t, _: hierarchy(t, 30)),
    "push": (lambda t, _: fe.tables.push_from_centre(t), lambda t, _: 1.3 * t - 0.3 * t.mean(0)),
    "resize": (
        lambda t, _: fe.tables.resize(
            t,
            VOCABULARY + 2,
            sources={VOCABULARY: [1, 4]},
            shift=fe.tables.whole_word_shift(t, {2: [3, 5]}),
        ),
        lambda t, _: np.vstack([t, (t[1] + t[4]) / 2 + t[2] - (t[3] + t[5]) / 2, t.mean(0)]),
    ),
    "layer_norm": (lambda t, _: fe.ops.layer_norm(t, epsilon=1e-12), lambda t, _: normalised(t)),
    "rms_norm": (
        lambda t, _: fe.ops.rms_norm(t, take(t, 0), epsilon=1e-12),
        lambda t, _: rms(t) * t[0],
    ),
    "from_tables": (
        lambda t, i: fe.TransformerEmbedding.from_tables(t, t, norm="rms", norm_scale=take(t, 0))(
            i
        ),
        lambda t, i: rms(t[i] + t[:LENGTH]) * t[0],
    ),
    "factorised": (
        lambda t, i: fe.TransformerEmbedding.from_tables(t, projection=take(t, np.arange(10)).T)(i),
        lambda t, i: t[i] @ t[:10].T,
    ),
    "scaled partial rope": (
        scaled_rope,
        lambda t, i: np.hstack([rotated(t[i, :4], i / 2, "halves"), t[i, 4:]]),
    ),
    "relative bias": (
        relative_bias,
        lambda t, i: t[buckets(i[None] - STEPS[:, None])].transpose(2, 0, 1),
    ),
    "resize_grid": (  # Halving takes the cubic kernel at 0.5 and 1.5 to each side.
        lambda t, _: fe.positions.resize_grid(t, (3, 4), (3, 2)),
        lambda t, _: (
            np.array([[16, 19, -3, 0], [0, -3, 19, 16]]) / 32 @ t.reshape(3, 4, -1)
        ).reshape(6, -1),
    ),
    "sinusoidal_2d": (
        lambda t, i: (
            take(t, i)
            * fe.positions.sinusoidal_2d((2, 3), WIDTH, layout="interleaved", dtype=t.dtype)
        ),
        lambda t, i: t[i] * np.hstack([sinusoids(STEPS // 3, 4), sinusoids(STEPS % 3, 4)]),
    ),
    "Attention": (attention_case(lambda layer, x: layer(x)), causal_attention),
    "decode": (attention_case(decoded), causal_attention),
    "cross-attention": (
        attention_case(lambda layer, x: layer(x[:2], x), causal=False),
        lambda t, i: attention(
            rotated(t[i], STEPS, "halves")[:2], rotated(t[i], STEPS, "halves"), t[i]
        ),
    ),
    "cross_entropy": (
        lambda t, i: fe.ops.cross_entropy(take(t, i), t, t[:, 0], 11 - i, block_size=4),
        cross_entropies,
    ),
    "mean cross_entropy": (
        lambda t, i: fe.ops.cross_entropy(
            take(t, i), t, t[:, 0], 11 - i, block_size=4, reduction="mean"
        ),
        lambda t, i: cross_entropies(t, i).mean(),
    ),
    "lookup_rows": (
        lambda t, i: fe.optim.lookup_rows(t, i - 3),
        lambda t, i: t[i - 3] * (i >= 3)[:, None],
    ),
    "gelu": (lambda t, _: fe.ops.gelu(t), lambda t, _: t * (1 + erf(t / 2**0.5)) / 2),
    "unit_length": (
        lambda t, _: fe.ops.unit_length(t),
        lambda t, _: t / np.linalg.norm(t, axis=1, keepdims=True),
    ),
}

pytestmark = [
    pytest.mark.parametrize("dtype", ["float32", "bfloat16"]),
    pytest.mark.parametrize("case", CASES),
]


@pytest.fixture(autouse=True)
def _strict_unless_jax_attends(request, case):
    if not case.startswith("with_"):
        request.getfixturevalue("strict")


def assert_close(actual, expected, dtype):
    tolerance = (2e-5 if dtype == "float32" else 3e-2) * np.abs(expected).max()
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, atol=tolerance)


def test_values_match_numpy_eagerly_and_under_jit_vmap_and_pmap(case, dtype):
    function, reference = CASES[case]
    table = jnp.asarray(TABLE, dtype)
    expected = np.stack([reference(TABLE, ids) for ids in IDS])
    assert_close(function(table, IDS[0]), expected[0], dtype)
    assert_close(jax.jit(function)(table, IDS[0]), expected[0], dtype)
    assert_close(jax.jit(jax.vmap(function, (None, 0)))(table, IDS), expected, dtype)
    assert_close(jax.pmap(function, in_axes=(None, 0))(table, IDS), expected, dtype)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_values_match_numpy_with_the_vocabulary_sharded(case, dtype, axis_type):
    function, reference = CASES[case]
    mesh = jax.make_mesh((4,), ("vocab",), axis_types=(axis_type,))
    table = jax.device_put(jnp.asarray(TABLE, dtype), NamedSharding(mesh, PartitionSpec("vocab")))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(function)(table, IDS[0]), reference(TABLE, IDS[0]), dtype)


@pytest.mark.parametrize("devices", [1, 4])
def test_values_and_gradients_alone_and_under_shard_map(case, dtype, devices):
    """The gradient is checked against finite differences, summed over the devices' sequences."""
    function, reference = CASES[case]
    batch = IDS[:devices]

    def expected(table):
        return np.stack([reference(table, ids) for ids in batch])

    def apply(table, ids):
        return function(table, ids[0])[None].astype("float32")

    if devices > 1:
        mesh, split = jax.make_mesh((4,), ("data",), (AxisType.Auto,)), PartitionSpec("data")
        apply = jax.shard_map(apply, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split)

    @jax.jit
    def both_passes(table, weights):
        values, pull = jax.vjp(lambda t: apply(t, batch), table)
        return values, pull(weights)[0]

    weights = np.random.default_rng(1).normal(size=expected(TABLE).shape).astype(np.float32)
    nudges = 1e-6 * np.eye(TABLE.size).reshape(-1, *TABLE.shape)
    slopes = [((expected(TABLE + d) - expected(TABLE - d)) * weights).sum() / 2e-6 for d in nudges]
    values, gradient = both_passes(jnp.asarray(TABLE, dtype), weights)
    assert_close(values, expected(TABLE), dtype)
    assert_close(gradient, np.reshape(slopes, TABLE.shape), dtype)
