"""`cross_entropy` and `lazy_adam`, against what Optax and PyTorch offer for a large table."""

import argparse
import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import flax_embed as fe
from bench import library
from bench.harness import OURS, Work, compare

LOSS_SIZES = ((2048, 128, 8192, 10), (4096, 768, 50_257, 1))  # Tokens, width, classes and calls.
TABLE_SIZES = ((10_000, 256), (1_000_000, 256), (1_000_000, 16_384))  # Rows, and ids in a step.
TABLE_WIDTH, IDS_IN_ALL = 32, 2**18


def _loss_inputs(tokens: int, width: int, classes: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    x, table = (rng.standard_normal((size, width), np.float32) for size in (tokens, classes))
    return x, 0.02 * table, rng.integers(0, classes, tokens)


def _jax_loss(sizes: tuple[int, ...], calls: int, dtype: str, reduction: Any) -> Work:
    fe.tune_process()

    def loss(x: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
        if reduction:
            return fe.ops.cross_entropy(
                x, table, None, labels, reduction=reduction, dtype=dtype
            ).mean()
        logits = jnp.matmul(
            x.astype(dtype), table.astype(dtype).T, preferred_element_type="float32"
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return library.repeated(jax.value_and_grad(loss, (0, 1)), calls, *_loss_inputs(*sizes))


def _torch_loss(sizes: tuple[int, ...], calls: int, dtype: str, *, chunked: bool) -> Work:
    import torch

    from bench import torch_training

    functional = torch.nn.functional
    x, table, labels = (torch.tensor(y, device=torch_training.DEVICE) for y in _loss_inputs(*sizes))
    weights = x.requires_grad_(), table.requires_grad_()

    def loss() -> Any:
        if chunked:
            options = torch.nn.LinearCrossEntropyOptions()
            return functional.linear_cross_entropy(x, table, labels, options=options)
        return functional.cross_entropy(functional.linear(x, table), labels)

    best = torch_training.compiled(loss)
    return torch_training.repeated(lambda: torch.autograd.grad(best(), weights), calls, dtype)


def cross_entropy(args: argparse.Namespace) -> None:
    import torch

    dtype = args.precision or fe.fastest_precision()
    for tokens, width, classes, calls in LOSS_SIZES:
        job = (tokens, width, classes), calls if jax.default_backend() == "cpu" else 50, dtype
        sides = {
            OURS: partial(_jax_loss, *job, "mean"),
            f"{OURS}, a loss for each token": partial(_jax_loss, *job, "none"),
            "Optax": partial(_jax_loss, *job, None),
            "PyTorch": partial(_torch_loss, *job, chunked=False),
        }
        if hasattr(torch.nn, "LinearCrossEntropyOptions"):
            sides["PyTorch, in chunks"] = partial(_torch_loss, *job, chunked=True)
        title = f"Cross-entropy and its gradient: {tokens:,} × {width} over {classes:,}, {dtype}"
        compare(title, sides, args.rounds, tokens=tokens * job[1], prepare_together=True)


def _ids(rows: int, size: int) -> np.ndarray:
    """Half are spread evenly, and half follow Zipf's law, so that some repeat."""
    rng, shape = np.random.default_rng(0), (IDS_IN_ALL // size, size // 2)
    return np.hstack([rng.integers(0, rows, shape), rng.zipf(1.2, shape) % rows]).astype(np.int32)


def _lazy_adam(rows: int, size: int) -> Work:
    fe.tune_process()
    optimizer = fe.optim.lazy_adam(1e-3)
    table = fe.init.normal()(jax.random.key(0), (rows, TABLE_WIDTH))
    state, batches = (table, optimizer.init(table)), jax.device_put(list(_ids(rows, size)))

    @partial(jax.jit, donate_argnums=0)
    def step(state: Any, ids: jax.Array) -> Any:
        table, moments = state
        gradient = jax.grad(lambda x: jnp.square(x - 1).sum())(fe.optim.lookup_rows(table, ids))
        return optimizer.update(ids, gradient, moments, table)

    def work() -> None:
        nonlocal state
        for ids in batches:
            state = step(state, ids)
        jax.block_until_ready(state)

    return work


def _sparse_adam(rows: int, size: int) -> Work:
    import torch

    from bench.torch_training import DEVICE, repeated

    table = torch.nn.Embedding(rows, TABLE_WIDTH, sparse=True, device=DEVICE)
    optimizer = torch.optim.SparseAdam(table.parameters(), 1e-3)
    batches = itertools.cycle(torch.tensor(_ids(rows, size), device=DEVICE).long())

    def step() -> None:
        (table(next(batches)) - 1).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return repeated(step, IDS_IN_ALL // size, "float32")


def lazy_adam(args: argparse.Namespace) -> None:
    for rows, size in TABLE_SIZES:
        sides = {
            OURS: partial(_lazy_adam, rows, size),
            "torch.optim.SparseAdam": partial(_sparse_adam, rows, size),
        }
        title = f"Lookup, gradient and update: {rows:,} × {TABLE_WIDTH}, {size:,} ids a step"
        compare(title, sides, args.rounds, tokens=IDS_IN_ALL, prepare_together=True)
