"""A Llama-style decoder from the library's parts, which trains and then generates from a cache.

python scripts/decoder.py run

It learns to write a string of digits backwards. The same command resumes an interrupted run.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flax_embed as fe

DIGITS, SEPARATOR, VOCABULARY, FEATURES, STEPS = 4, 10, 11, 64, 400


class Block(nnx.Module):
    def __init__(self, *, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(FEATURES, rngs=rngs)
        self.attention = fe.Attention(
            4, FEATURES, num_kv_heads=2, positions="rope", causal=True, rngs=rngs
        )
        self.mlp = nnx.Sequential(
            nnx.RMSNorm(FEATURES, rngs=rngs),
            nnx.Linear(FEATURES, 2 * FEATURES, rngs=rngs),
            nnx.silu,
            nnx.Linear(2 * FEATURES, FEATURES, rngs=rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x))
        return x + self.mlp(x)

    def decode(self, x: jax.Array, cache: fe.KVCache) -> tuple[jax.Array, fe.KVCache]:
        attended, cache = self.attention.decode(self.attention_norm(x), cache)
        x += attended
        return x + self.mlp(x), cache


class Decoder(nnx.Module):
    def __init__(self, *, rngs: nnx.Rngs) -> None:
        self.embed = fe.TransformerEmbedding(
            VOCABULARY, FEATURES, positions="rope", segments="off", norm="rms", rngs=rngs
        )
        self.blocks = nnx.List(Block(rngs=rngs) for _ in range(2))
        self.norm = nnx.RMSNorm(FEATURES, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def next_token(
        self, ids: jax.Array, caches: list[fe.KVCache]
    ) -> tuple[jax.Array, list[fe.KVCache]]:
        x, grown = self.embed(ids), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block.decode(x, cache)
            grown.append(cache)
        return self.embed.attend(self.norm(x[:, -1:])).argmax(-1), grown


@partial(jax.jit, static_argnames="count")
def generate(model: Decoder, prompts: jax.Array, count: int) -> jax.Array:
    """Continues each prompt by its `count` likeliest tokens, in one compiled loop."""

    def step(carry: tuple[jax.Array, list[fe.KVCache]], _: None) -> tuple[tuple, jax.Array]:
        token, caches = model.next_token(*carry)
        return (token, caches), token

    batch_size, length = prompts.shape
    caches = [block.attention.init_cache(batch_size, length + count) for block in model.blocks]
    first, caches = model.next_token(prompts, caches)
    _, rest = jax.lax.scan(step, (first, caches), length=count - 1)
    return jnp.hstack([first, *rest])


def objective(model: Decoder, ids: jax.Array, rngs: nnx.Rngs) -> tuple[jax.Array, jax.Array]:
    """Each token from the separator on predicts the next. A label of -100 is ignored."""
    labels = ids[:, 1:].at[:, :DIGITS].set(-100)
    table = model.embed.tied_table()
    total = fe.ops.cross_entropy(model(ids[:, :-1]), table, None, labels, reduction="sum")
    return total, jnp.sum(labels >= 0)


def batch_at(step: int) -> np.ndarray:
    digits = np.random.default_rng(step).integers(0, 10, (32, DIGITS))
    return np.hstack([digits, np.full((32, 1), SEPARATOR), digits[:, ::-1]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="a folder for checkpoints and metrics")
    args = parser.parse_args()

    trainer = fe.Trainer(Decoder(rngs=nnx.Rngs(0)), fe.optim.embedding_groups(5e-3), objective)
    fe.fit(
        trainer,
        batch_at,
        args.out,
        steps=STEPS,
        warmup_steps=10,
        decay_steps=200,
        log_every=100,
        progress=lambda record, _: print(f"step {record['step']}: loss {record['loss']:.3f}"),
    )

    prompts, answers = np.hsplit(batch_at(STEPS), [DIGITS + 1])  # No step has seen these.
    generated = generate(trainer.whole_model(), prompts, DIGITS)
    print(prompts[0, :DIGITS], "becomes", generated[0])
    print(f"strings reversed without a mistake: {(generated == answers).all(1).mean():.0%}")


if __name__ == "__main__":
    main()
