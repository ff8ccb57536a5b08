"""The input layer in a Linen model, partitioned over a ("data", "model") mesh of your own.

XLA_FLAGS=--xla_force_host_platform_device_count=4 python scripts/linen_mesh.py

The flag simulates four devices on a CPU. The model learns to name each token's left neighbour.
"""

import math
from functools import partial

import jax
import numpy as np
from flax import linen
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import flax_embed as fe

VOCABULARY, FEATURES, LENGTH, STEPS = 64, 64, 16, 150


class NeighbourNamer(linen.Module):
    @linen.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        """Returns the loss."""
        embed = fe.linen.TransformerEmbedding(
            VOCABULARY,
            FEATURES,
            positions="rope",
            segments="off",
            padding_id=0,
            embedding_init=linen.with_partitioning(fe.init.normal(), ("model", None)),
        )
        attention_fn = fe.positions.with_rope(linen.dot_product_attention)
        x = linen.MultiHeadAttention(2, attention_fn=attention_fn)(embed(ids))
        return fe.ops.cross_entropy(
            x[:, 1:], embed.tied_table(), None, ids[:, :-1], reduction="mean"
        )


@partial(jax.jit, donate_argnums=0)
def train_step(state: TrainState, ids: jax.Array) -> tuple[TrainState, jax.Array]:
    loss, gradients = jax.value_and_grad(lambda p: state.apply_fn({"params": p}, ids))(state.params)
    return state.apply_gradients(grads=gradients), loss


def random_ids(step: int) -> np.ndarray:
    return np.random.default_rng(step).integers(1, VOCABULARY, (32, LENGTH))


def main() -> None:
    shards = math.gcd(2, jax.device_count())
    sizes = jax.device_count() // shards, shards
    mesh = jax.make_mesh(sizes, ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    model = NeighbourNamer()
    optimizer = fe.optim.embedding_groups(fe.optim.warmup_stable_decay(1e-2, STEPS))

    def create() -> TrainState:
        params = model.init(jax.random.key(0), random_ids(0))["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

    with jax.set_mesh(mesh):
        state = jax.jit(create, out_shardings=linen.get_sharding(jax.eval_shape(create), mesh))()
        for step in range(STEPS):
            ids = jax.device_put(random_ids(step), NamedSharding(mesh, PartitionSpec("data")))
            state, loss = train_step(state, ids)
            loss.block_until_ready()  # Simulated devices can deadlock on a long queue of steps.

    table = state.params["TransformerEmbedding_0"]["embedding"].value
    fe.testing.assert_padding_row_untouched(table, padding_id=0)
    print(
        f"each device holds {table.addressable_shards[0].data.shape} of the table's {table.shape}"
    )
    print(f"final loss {loss:.4f}")


if __name__ == "__main__":
    main()
