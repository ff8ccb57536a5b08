"""A recommender whose step costs the rows that it touches, however many users and items there are.

python scripts/recommender.py --items 100000

The data is made up: each user buys items of one of ten genres. `lazy_adam` trains the embedding
tables, and plain Adam the dense layer.
"""

import argparse
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import flax_embed as fe

USERS, GENRES, FEATURES, BATCH_SIZE = 1000, 10, 32, 256

SPARSE = fe.optim.lazy_adam(0.05)
DENSE = optax.adam(1e-3)


def margins(tower: nnx.Linear, rows: dict[str, jax.Array]) -> jax.Array:
    """Returns how much higher each user scores the item that they bought than the other one."""
    scores = jnp.einsum("bf,bif->bi", tower(rows["users"]), rows["items"])
    return scores[:, 0] - scores[:, 1]


def loss_fn(tower: nnx.Linear, rows: dict[str, jax.Array]) -> jax.Array:
    return -jax.nn.log_sigmoid(margins(tower, rows)).mean()


@partial(jax.jit, donate_argnums=0)  # Without donation, each step would copy the tables.
def train_step(state: tuple[Any, ...], ids: dict[str, jax.Array]) -> tuple[Any, ...]:
    tower, tables, dense_state, sparse_state = state
    of_tower, of_rows = jax.grad(loss_fn, (0, 1))(tower, fe.optim.lookup_rows(tables, ids))
    updates, dense_state = DENSE.update(of_tower, dense_state)
    tables, sparse_state = SPARSE.update(ids, of_rows, sparse_state, tables)
    return optax.apply_updates(tower, updates), tables, dense_state, sparse_state


def purchases(step: int, items: int) -> dict[str, np.ndarray]:
    """Returns users, each with an item of their own genre and one of another."""
    rng = np.random.default_rng(step)
    users = rng.integers(0, USERS, BATCH_SIZE)
    genres = np.stack([users, users + rng.integers(1, GENRES, BATCH_SIZE)], axis=1) % GENRES
    return {
        "users": users,
        "items": genres + GENRES * rng.integers(0, items // GENRES, genres.shape),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=100_000)
    items = parser.parse_args().items

    rngs = nnx.Rngs(0)
    tower = nnx.Linear(FEATURES, FEATURES, rngs=rngs)
    sizes = {"users": USERS, "items": items}
    tables = {name: fe.init.normal()(rngs(), (size, FEATURES)) for name, size in sizes.items()}
    state = tower, tables, DENSE.init(tower), SPARSE.init(tables)

    steps, started = max(300, 20 * items // BATCH_SIZE), time.perf_counter()
    for step in range(steps):
        state = train_step(state, purchases(step, items))
    tower, tables, *_ = jax.block_until_ready(state)
    print(f"{steps} steps in {time.perf_counter() - started:.1f} s")

    unseen = margins(tower, fe.optim.lookup_rows(tables, purchases(steps, items)))
    print(f"share of new purchases ranked above another item: {(unseen > 0).mean():.3f}")


if __name__ == "__main__":
    main()
