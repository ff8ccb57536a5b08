"""The optimiser that a plan describes."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from flax_embed import optim
from flax_embed._base.compute import Compute
from flax_embed._base.trees import map_named
from flax_embed.optim.matching import LAYER_MATRICES
from flax_embed.runner.recipe import Optimization

_TOKEN_EMBEDDINGS = "embed/embedding"
_HEAD_MATRIX = "^head/dense/kernel$"


def make_optimizer(spec: Optimization, compute: Compute) -> optax.GradientTransformation:
    """Returns the optimiser at its peak learning rate: the step applies the schedule."""
    optimizer: optax.GradientTransformation = optim.embedding_groups(
        spec.learning_rate,
        optimizer=spec.optimizer,
        weight_decay=spec.weight_decay,
        clip_norm=spec.clip_norm or None,
        embedding_rate=spec.embedding_rate,
        embedding_warmup_steps=spec.embedding_warmup,
        embedding_warmup_factor=spec.embedding_warmup_factor,
        embedding_clip_norm=spec.embedding_clip_norm or None,
        muon_dtype=compute,
        matrices=f"{LAYER_MATRICES}|{_HEAD_MATRIX}" if spec.muon_head else LAYER_MATRICES,
        frozen=spec.freeze or None,
    )
    if spec.layer_decay != 1:
        optimizer = optim.layerwise_decay(optimizer, spec.layer_decay)
    if spec.head_rate != 1:
        faster = optax.masked(optax.scale(spec.head_rate), partial(map_named, _is_output_layer))
        optimizer = optax.chain(optimizer, faster)
    return optimizer


def _is_output_layer(path: str, _: Array) -> bool:
    return path in ("head/table", "head/bias")


def new_tokens_first(
    spec: Optimization, compute: Compute, first_new: dict[str, int], steps: int
) -> optax.GradientTransformation:
    """`make_optimizer`, but for `steps` steps only the new tokens' weights are trained.

    The embedding warm-up begins after that, and spares the new tokens. `first_new` gives the first
    new token's id, under the path of each weight that has an entry for every token.
    """
    warmup = optim.embedding_warmup(steps + spec.embedding_warmup, spec.embedding_warmup_factor)
    full_rate = dataclasses.replace(
        spec, embedding_warmup=0, embedding_rate=spec.embedding_rate or 1.0
    )
    rates = dict.fromkeys(first_new, spec.new_rows_rate)

    def slow_old_tokens(
        updates: PyTree, state: optax.ScaleByScheduleState, params: PyTree = None
    ) -> tuple[PyTree, optax.ScaleByScheduleState]:
        def slowed(path: str, x: Array) -> Array:
            if path != _TOKEN_EMBEDDINGS:
                return x
            factor = warmup(state.count) if spec.embedding_rate else 0
            is_old = jax.lax.broadcasted_iota(jnp.int32, x.shape, 0) < first_new[path]
            return jnp.where(is_old, x * jnp.asarray(factor, x.dtype), x)

        return map_named(slowed, updates), optax.ScaleByScheduleState(state.count + 1)

    return optax.chain(
        optim.new_rows_first(make_optimizer(full_rate, compute), first_new, steps, rates=rates),
        optax.GradientTransformation(optax.scale_by_schedule(warmup).init, slow_old_tokens),
    )
