"""The input layer, RoPE and the optimiser groups inside a model of your own.

python scripts/own_model.py

The model learns to name each token's left neighbour, which it cannot do without positions.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import flax_embed as fe

VOCABULARY, FEATURES, HEADS, LENGTH, STEPS = 50, 64, 2, 16, 150


class NeighbourNamer(nnx.Module):
    def __init__(self, *, rngs: nnx.Rngs) -> None:
        self.embed = fe.TransformerEmbedding(
            VOCABULARY, FEATURES, positions="rope", segments="off", padding_id=0, rngs=rngs
        )
        self.attention = nnx.MultiHeadAttention(
            HEADS,
            FEATURES,
            attention_fn=fe.positions.with_rope(nnx.dot_product_attention),
            decode=False,
            rngs=rngs,
        )

    def __call__(self, ids: jax.Array) -> jax.Array:
        return self.embed.attend(self.attention(self.embed(ids)))


def loss_fn(model: NeighbourNamer, ids: jax.Array) -> jax.Array:
    logits = model(ids)[:, 1:]
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, :-1]).mean()


def make_optimizer() -> optax.GradientTransformation:
    return fe.optim.embedding_groups(fe.optim.warmup_stable_decay(1e-2, STEPS))


def random_ids(step: int, *batch: int) -> jax.Array:
    return jax.random.randint(jax.random.key(step), (*batch, LENGTH), 1, VOCABULARY, jnp.int32)


@nnx.jit
def train_step(model: NeighbourNamer, optimizer: nnx.Optimizer, ids: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(loss_fn)(model, ids)
    optimizer.update(model, gradients)
    return loss


def main() -> None:
    model = NeighbourNamer(rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, make_optimizer(), wrt=nnx.Param)
    for step in range(STEPS):
        loss = train_step(model, optimizer, random_ids(step, 32))
    fe.testing.assert_positions_have_effect(model, random_ids(0, 1))
    fe.testing.assert_padding_row_untouched(model.embed.embedding[...], padding_id=0)
    print(f"final loss {loss:.4f}")


if __name__ == "__main__":
    main()
