import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from scipy.spatial.distance import pdist

import flax_embed as fe
from flax_embed import init

KEY = jax.random.key(0)
VECTORS = np.random.default_rng(0).normal(size=(1000, 16))
WORDS = [f"w{i}" for i in range(1000)]
STDDEVS = {
    "normal": (init.normal(), 0.02),
    "truncated": (init.truncated_normal(), 0.02),
    "xavier": (init.xavier_uniform(), (2 / 1064) ** 0.5),
    "relative": (init.frequency_weighted(np.full(1000, 7)), 0.02),
    "inverse_sqrt": (init.frequency_weighted(np.full(1000, 4), rule="inverse_sqrt"), 0.01),
    "vectors": (init.from_vectors(WORDS, WORDS, VECTORS, project=True), 0.02),
    "neighbour": (init.neighbour("key", 1000), np.std([3] * 12 + [0] * 52)),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", STDDEVS)
def test_the_stddev_is_the_documented_one_under_every_transformation(name, dtype):
    initializer, stddev = STDDEVS[name]

    def table(key):
        return initializer(key, (1000, 64), jnp.dtype(dtype))

    by_token = NamedSharding(
        jax.make_mesh((4,), ("vocab",), axis_types=(jax.sharding.AxisType.Auto,)),
        PartitionSpec("vocab"),
    )
    keys = jax.random.split(KEY, 4)
    in_flax = nnx.Embed(
        1000, 64, embedding_init=initializer, param_dtype=dtype, rngs=nnx.Rngs(0)
    ).embedding[...]
    for result in (
        in_flax,
        jax.jit(table, out_shardings=by_token)(KEY),
        jax.vmap(table)(keys),
        jax.pmap(table)(keys),
    ):
        assert result.dtype == dtype
        assert np.asarray(result, np.float64).std() == pytest.approx(stddev, rel=0.02)


@pytest.mark.parametrize(
    ("rule", "factors"),
    [
        ("relative", [1, 1, 2.5, (2022 / 5 / 2000) ** 0.5, 2.5]),
        ("inverse_sqrt", [1, 1, 1, 0.1, 0.5]),
    ],
)
def test_frequency_rules_clip_and_spare_special_and_unseen_ids(rule, factors):
    table = init.frequency_weighted([13, 0, 1, 1999, 4], rule=rule, special_ids=[0])(
        KEY, (5, 20_000)
    )
    np.testing.assert_allclose(table.std(1), 0.02 * np.array(factors), rtol=0.02)


def test_words_without_a_vector_keep_their_init_and_coverage_is_reported():
    seeded = init.from_vectors([None, "cat", "dog", "owl"], ["cat"], [[1, 2]], stddev=None)
    table = seeded(KEY, (4, 2))
    np.testing.assert_array_equal(table, init.normal()(KEY, (4, 2)).at[1].set(jnp.array([1.0, 2])))
    assert seeded.coverage == 0.25


@pytest.mark.parametrize(
    ("words", "index"),
    [(["Cat", "cat"], 1), (["cat", "Cat"], 0), (["CAT", "Cat"], 0), (["cat", "cat"], 0)],
)
def test_an_exact_match_wins_and_then_the_first(words, index):
    assert init.from_vectors(["cat"], words, [[0], [1]], stddev=None)(KEY, (1, 1)).item() == index


def test_roberta_s_word_initial_token_gets_the_vector():
    tokenizer = fe.Tokenizer.load("FacebookAI/roberta-base")
    found = init.from_vectors(tokenizer.words(), ["cat"], [[1, 2]]).found
    assert {tokenizer.token(i) for i in np.flatnonzero(found)} == {"Ġcat", "ĠCat", "ĠCAT"}


def test_another_width_needs_a_projection_which_keeps_distances():
    with pytest.raises(ValueError, match="16 wide and the table 64"):
        init.from_vectors(WORDS, WORDS, VECTORS)(KEY, (1000, 64))
    table = init.from_vectors(WORDS, WORDS, VECTORS, project=True, stddev=None)(KEY, (1000, 64))
    np.testing.assert_allclose(pdist(table[:20]), pdist(VECTORS[:20]), rtol=1e-4)


def test_no_match_at_all_is_an_error():
    with pytest.raises(ValueError, match="None of the 1 words"):
        init.from_vectors(["cat"], ["猫"], [[1.0]])


@pytest.mark.parametrize("layout", ["halves", "interleaved"])
def test_neighbour_biases_give_the_closed_form_scores(layout):
    positions = jnp.arange(20)
    query, key = (
        fe.positions.rope(
            jnp.tile(init.neighbour(role, 3, layer=1, layout=layout)(KEY, (3, 64)), (20, 1, 1)),
            positions,
            layout=layout,
        )
        for role in ("query", "key")
    )
    for head, offset in enumerate([2, -1, 1]):  # Layer 0 took -1, +1 and -2.
        expected = 9 * np.cos(
            np.outer(10 - np.arange(20) + offset, 10000 ** (-np.arange(12) / 32))
        ).sum(1)
        np.testing.assert_allclose(key[:, head] @ query[10, head], expected, atol=1e-3)


def test_resize_fills_unused_ids_in_place_and_refuses_to_shrink():
    table = jnp.arange(16.0)[:, None]
    np.testing.assert_array_equal(
        fe.tables.resize(table, 16, sources={10: [1, 2], 11: [4]}).ravel(),
        [*range(10), 1.5, 4, *range(12, 16)],
    )
    assert fe.tables.resize(table, 5016, key=KEY)[16:].std() == pytest.approx(0.02, rel=0.05)
    with pytest.raises(ValueError, match="rows=15"):
        fe.tables.resize(table, 15)
    with pytest.raises(ValueError, match="holds 16"):
        fe.tables.resize(table, 17, sources={16: [16]})
