"""The input layer against a hand-written one, and reading word vectors against gensim."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flax_embed as fe
from bench.harness import OURS, Work, compare

FEATURES, LENGTH, CALLS = 768, 128, 5


class HandWritten(nnx.Module):
    def __init__(self, rows: int, *, rngs: nnx.Rngs) -> None:
        self.token = nnx.Embed(rows, FEATURES, rngs=rngs)
        self.segment = nnx.Embed(2, FEATURES, rngs=rngs)
        self.position = nnx.Embed(512, FEATURES, rngs=rngs)
        self.norm = nnx.LayerNorm(FEATURES, rngs=rngs)

    def __call__(self, ids: jax.Array, *, segments: jax.Array) -> jax.Array:
        return self.norm(
            self.token(ids) + self.segment(segments) + self.position(jnp.arange(LENGTH))
        )


def _layer(rows: int, *, ours: bool) -> Work:
    fe.tune_process()
    rngs = nnx.Rngs(0)
    layer = (
        fe.TransformerEmbedding(rows, FEATURES, rngs=rngs) if ours else HandWritten(rows, rngs=rngs)
    )
    graphdef, params = nnx.split(layer)
    ids = rngs.randint((16, LENGTH), 0, rows)
    inputs = (params, ids, ids % 2, rngs.normal((16, LENGTH, FEATURES)))

    @jax.jit
    def both_passes(
        params: nnx.State, ids: jax.Array, segments: jax.Array, gradient: jax.Array
    ) -> object:
        y, backward = jax.vjp(lambda p: nnx.merge(graphdef, p)(ids, segments=segments), params)
        return y, backward(gradient)

    def work() -> None:
        for _ in range(CALLS):
            jax.block_until_ready(both_passes(*inputs))

    return work


def layer(args: argparse.Namespace) -> None:
    for rows in (30_000, 250_000):
        sides = {
            OURS: partial(_layer, rows, ours=True),
            "nnx.Embed and nnx.LayerNorm": partial(_layer, rows, ours=False),
        }
        compare(
            f"Input layer of {rows:,} rows, forward and backward {CALLS} times",
            sides,
            4 * args.rounds,
        )


def _read(path: Path, *, ours: bool) -> Work:
    if ours:
        return partial(fe.read_word_vectors, path)
    from gensim.models import KeyedVectors

    return partial(KeyedVectors.load_word2vec_format, path)


def vectors(args: argparse.Namespace) -> None:
    numbers = np.random.default_rng(0).normal(0, 0.4, (1000, 300))
    lines = [" ".join(f"{x:.5g}" for x in row) for row in numbers]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vectors.txt")
        with path.open("w") as file:
            file.write("400000 300\n")
            file.writelines(f"word{i} {lines[i % 1000]}\n" for i in range(400_000))
        sides = {OURS: partial(_read, path, ours=True), "gensim": partial(_read, path, ours=False)}
        compare("Reading 400,000 × 300 text vectors", sides, args.rounds, warm_up=False)


def repeated(function: Callable[..., object], times: int, *inputs: object) -> Work:
    """Returns work that calls a compiled `function` so many times, and waits for the device."""
    compiled, placed = jax.jit(function), jax.device_put(inputs)

    def work() -> None:
        for _ in range(times):
            result = compiled(*placed)
        jax.block_until_ready(result)

    return work
