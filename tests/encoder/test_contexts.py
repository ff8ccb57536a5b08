import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flax_embed as fe
from support import tokenized

KEY = jax.random.key(0)


def test_tokens_of_one_class_start_together():
    """Ten classes of five tokens follow each other in a cycle."""
    ids = 5 * (np.arange(50_000) % 10) + np.random.default_rng(0).integers(0, 5, 50_000)
    table = np.asarray(fe.from_contexts(ids.astype(np.uint16), 0.05)(KEY, (60, 16)))
    np.testing.assert_allclose(np.sqrt(np.square(table).mean(1)), 0.05, rtol=1e-5)
    cosines = table[:50] @ table[:50].T / (16 * 0.05**2)
    alike = np.equal.outer(np.arange(50) // 5, np.arange(50) // 5)
    assert cosines[alike].min() > 0.9 > 0.5 > cosines[~alike].max()


@given(st.lists(st.integers(0, 6), max_size=9))
def test_any_text_gives_a_healthy_table(ids):
    fe.testing.assert_table_healthy(fe.from_contexts(np.array(ids, np.uint16))(KEY, (7, 32)))


def test_an_id_outside_the_table_is_refused():
    with pytest.raises(fe.InputError, match="holds 9"):
        fe.from_contexts(np.array([1, 9]))(KEY, (7, 4))


@given(sizes=st.lists(st.integers(1, 90), min_size=2, max_size=20), tokens=st.integers(16, 2000))
def test_the_sample_never_holds_held_out_text(sizes, tokens):
    numbers = np.arange(sum(sizes))
    text, held_out = tokenized(np.split(numbers, np.cumsum(sizes)[:-1]), len(numbers)).hold_out(0.3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flax_embed.data.tokenized._STRETCH", 16)
        sample, whole = text.sample(tokens), text.sample(len(numbers))
    assert whole.tolist() == np.flatnonzero(held_out.counts == 0).tolist()
    assert set(sample) <= set(whole)
    assert len(sample) <= tokens + 16
