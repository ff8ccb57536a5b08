"""What needs no training to tell: spreads, NaN in float16, bytes, and the speed of odd widths?"""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import flax_embed as fe
from experiments import models, runner
from experiments.results import Figures

_VOCABULARY, _ROWS, _LENGTH = 1024, 16, 128
_HEAD_WIDTHS = 64, 63, 65


def _speeds(size: str, steps: int, seed: int) -> dict[int, float]:
    """Times steps of one BERT layer with heads of each width. The widths take turns."""
    ids = np.random.default_rng(seed).integers(1, _VOCABULARY, (_ROWS, _LENGTH), np.int32)
    columns = np.indices(ids.shape, np.int32)[1]
    batch = fe.Batch(fe.Rows(ids, columns, 0 * ids, 0 * ids + 1), columns, ids, 0.0 * ids + 1)
    heads = models.width(size) // 64
    trainers = {}
    for width in _HEAD_WIDTHS:
        shape: Any = {"features": width * heads, "num_heads": heads, "num_layers": 1}
        config = fe.EncoderConfig.preset("bert", vocab_size=_VOCABULARY, **shape)
        encoder = fe.Encoder(config, dtype=fe.fastest_precision(), rngs=nnx.Rngs(seed))
        trainers[width] = fe.Trainer(encoder, optax.adam(1e-4), fe.task_loss)
    seconds: dict[int, list[float]] = {width: [] for width in trainers}
    for _ in range(steps + 1):
        for width, trainer in trainers.items():
            start = time.perf_counter()
            jax.block_until_ready(trainer.step(batch))
            seconds[width].append(time.perf_counter() - start)
    return {width: ids.size / float(np.median(times[1:])) for width, times in seconds.items()}


def question(lab: runner.Lab, size: str = "base", steps: int = 8) -> None:
    """Needs no corpus. Run it on an idle machine, since it times --steps."""
    width = models.width(size)
    ids = jax.random.randint(jax.random.key(0), (_ROWS, _LENGTH), 1, _VOCABULARY)

    def spreads(training: bool, **options: Any) -> Figures:
        layer = fe.TransformerEmbedding(_VOCABULARY, width, rngs=nnx.Rngs(0), **options)
        x = layer(ids, deterministic=not training)
        return {
            "output_spread": float(x.std()),
            "variance_swing": float(jnp.abs(x.var(-1) - 1).max()),
            "megabytes": x.nbytes / 1e6,
        }

    layers: runner.Variants = {
        "no dropout": {"training": False},
        "0.1 after the norm": {"training": True, "dropout_rate": 0.1},
        "0.1 before the norm": {"training": True, "dropout_rate": 0.1, "dropout_order": "before"},
    }
    lab.once("a new layer's output", spreads, layers)

    def padding_row(epsilon: float, ours: bool) -> Figures:
        x = jnp.zeros(width, jnp.float16)
        naive = (x - x.mean()) / jnp.sqrt(x.var() + epsilon)
        return {
            "nans": float(
                jnp.isnan(fe.ops.layer_norm(x, epsilon=epsilon) if ours else naive).mean()
            )
        }

    norms = {
        f"{epsilon}, statistics in float{32 if ours else 16}": {
            "epsilon": float(epsilon),
            "ours": ours,
        }
        for ours in (False, True)
        for epsilon in ("1e-12", "1e-5")
    }
    lab.once("a zero row in float16", padding_row, norms)

    speeds = functools.cache(functools.partial(_speeds, size, steps))
    lab.repeat(
        "head widths",
        lambda seed, head: {"tokens_per_second": speeds(seed)[head]},
        {str(head): {"head": head} for head in _HEAD_WIDTHS},
    )


if __name__ == "__main__":
    runner.main(question)
