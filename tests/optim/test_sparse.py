from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import flax_embed as fe
from flax_embed.optim import lazy_adam, lookup_rows

TABLE = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
ADAM = lazy_adam(0.1)


def step(table, state, ids, optimizer=ADAM):
    gradients = jax.grad(lambda rows: jnp.sin(rows).sum())(lookup_rows(table, ids))
    return optimizer.update(ids, gradients, state, table)


def with_torch(batches, start=TABLE):
    layer = torch.nn.Embedding.from_pretrained(torch.tensor(start), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(layer.parameters(), 0.1)
    for ids in map(np.asarray, batches):
        optimizer.zero_grad()
        layer(torch.tensor(ids[ids >= 0])).sin().sum().backward()
        optimizer.step()
    return layer.weight.detach().numpy()


@given(st.lists(st.lists(st.integers(-1, 7), min_size=6, max_size=6), min_size=1, max_size=5))
def test_it_is_torch_s_sparse_adam_with_repeated_ids_and_padding(batches):
    table, state = jnp.array(TABLE), ADAM.init(TABLE)
    for ids in batches:
        table, state = jax.jit(step)(table, state, np.reshape(ids, (2, 3)))
    np.testing.assert_allclose(table, with_torch(batches), atol=1e-5)
    untouched = np.setdiff1d(range(8), batches)
    assert np.asarray(table)[untouched].tobytes() == TABLE[untouched].tobytes()


def test_a_tree_of_tables_with_a_schedule_and_weight_decay():
    optimizer = lazy_adam(lambda count: 0.5**count, weight_decay=0.5)
    tables = {"bias": jnp.ones(3), "rows": linen.Partitioned(jnp.ones((2, 2)), ("model", None))}
    ids, state = {"bias": np.array([2]), "rows": np.array([0])}, optimizer.init(tables)
    for _ in range(2):
        zeros = jax.tree.map(jnp.zeros_like, lookup_rows(tables, ids))
        tables, state = optimizer.update(ids, zeros, state, tables)
    assert tables["bias"].tolist() == [1, 1, 0.5 * 0.75]
    assert (tables["rows"].names, tables["rows"].value[:, 0].tolist()) == (
        ("model", None),
        [0.375, 1],
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_donated_table_is_never_copied(dtype):
    if dtype == "bfloat16" and jax.__version_info__ < (0, 11):
        pytest.skip("This XLA widens a whole array to scatter into it on a CPU.")
    table = jax.ShapeDtypeStruct((1_000_000, 32), dtype)
    inputs = table, jax.eval_shape(ADAM.init, table), np.zeros(256, np.int32)
    memory = jax.jit(step, donate_argnums=(0, 1)).lower(*inputs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1e6
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 1e3


@pytest.mark.devices
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("how", ["vmap", "pmap", "shard_map", "Auto", "Explicit"])
def test_four_shares_of_a_batch_make_one_step(how, dtype):
    table, ids = jnp.array(TABLE, dtype), np.array([[1, 2], [2, 7], [-1, 2], [0, 1]])
    expected = with_torch([ids], np.asarray(table, np.float32))
    shared = partial(step, optimizer=lazy_adam(0.1, axis_name="data"))
    if how in ("vmap", "pmap"):
        mapped = getattr(jax, how)(shared, in_axes=(None, None, 0), axis_name="data")
        new = mapped(table, ADAM.init(table), ids)[0][3]
    else:
        mesh = jax.make_mesh((4,), ("data",), (getattr(AxisType, how, AxisType.Auto),))
        split, whole = PartitionSpec("data"), PartitionSpec()
        function = jax.shard_map(shared, mesh=mesh, in_specs=(whole, whole, split), out_specs=whole)
        if how != "shard_map":
            function = step
            table, ids = jax.device_put((table, ids), NamedSharding(mesh, split))
        with jax.set_mesh(mesh):
            new, state = jax.jit(function)(table, ADAM.init(table), ids)
        assert (
            new.sharding.is_fully_replicated
            == state.nu.sharding.is_fully_replicated
            == (how == "shard_map")
        )
    assert new.dtype == dtype
    np.testing.assert_allclose(
        np.asarray(new, float), expected, atol=1e-5 if dtype == "float32" else 0.01
    )


def test_bad_input_is_refused_before_the_table_is_used_up():
    table, state = jnp.array(TABLE), ADAM.init(TABLE)
    with pytest.raises(fe.InputError, match="not by the table"):
        ADAM.update(np.array([1]), TABLE, state, table)
    with pytest.raises(fe.InputError, match="holds 8"):
        ADAM.update(np.array([8]), TABLE[:1], state, table)
    np.testing.assert_array_equal(table, TABLE)
