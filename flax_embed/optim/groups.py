"""Parameter groups, each with its own rule, rate, weight decay and clipping."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from flax_embed._base.compute import Compute
from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.options import Optimizer
from flax_embed._base.trees import map_named, named_leaves, squared_norm
from flax_embed.optim import schedules
from flax_embed.optim.matching import LAYER_MATRICES, TOKEN_TABLE, Match, select
from flax_embed.optim.muon import scale_by_muon

_ADAM = optax.scale_by_adam(b1=0.9, b2=0.98, eps=1e-8)


@dataclasses.dataclass(frozen=True)
class Group:
    """Some parameters, and how they are updated.

    Attributes:
      name: The group's key in the optimiser's state.
      match: Picks the parameters. None takes whatever earlier groups left, if anything.
      rate: A factor on the shared learning rate, or a schedule of such factors.
      weight_decay: Decoupled, as in AdamW. It never touches vectors, biases or norm scales.
      clip_norm: A limit on this group's own gradient norm, applied before the shared limit.
      rule: Turns gradients into a direction. `optax.identity()` gives SGD.
      frozen: The parameters never change, keep no state, and count towards no norm.
    """

    name: str
    match: Match | None = None
    _: dataclasses.KW_ONLY
    rate: optax.ScalarOrSchedule = 1.0
    weight_decay: float = 0.0
    clip_norm: float | None = None
    rule: optax.GradientTransformation = _ADAM
    frozen: bool = False


class GroupedTransformation(optax.GradientTransformationExtraArgs):
    """An ordinary Optax transformation that can also list its groups."""

    groups: Sequence[Group]

    def describe(self, params: PyTree) -> str:
        """Returns a listing of which parameter is in which group."""
        owners, leaves = _owners(self.groups, params), named_leaves(params)
        lines = []
        for group in self.groups:
            members = {path: leaves[path] for path in leaves if owners[path] == group.name}
            size = sum(math.prod(leaf.shape) for leaf in members.values())
            rate = "scheduled" if callable(group.rate) else f"× {group.rate:g}"
            rules = "frozen" if group.frozen else f"rate {rate}, clip {group.clip_norm}"
            lines.append(f"{group.name}: {size:,} parameters, {rules}")
            for path, leaf in members.items():
                decays = group.weight_decay and not group.frozen and _decays(path, leaf)
                decay = f", decay {group.weight_decay:g}" if decays else ""
                lines.append(f"  {path} {leaf.shape}{decay}")
        return "\n".join(lines)


def _owners(groups: Sequence[Group], params: PyTree) -> dict[str, str]:
    """Returns each path's group: the first that matches it."""
    paths = named_leaves(params).keys()
    owners: dict[str, str] = {}
    for group in groups:
        chosen = paths if group.match is None else select(group.match, params)
        owners = dict.fromkeys(chosen, group.name) | owners
    if left := sorted(paths - owners.keys()):
        raise InputError(f"No group matches {', '.join(left)}. End with `Group('rest')`.")
    return owners


def _decays(path: str, leaf: Array) -> bool:
    """Rank decides, whatever the spelling; the names catch biases that are stored by head."""
    return jnp.ndim(leaf) >= 2 and path.rpartition("/")[2] not in ("bias", "scale")


def _clip(groups: Sequence[Group], limit: float | None) -> optax.GradientTransformation:
    """Clips each group and then all together, from one pass over the gradients."""

    def shrink(square: Array, limit: float | None) -> Array:
        return jnp.float32(1) if limit is None else jnp.minimum(limit * jax.lax.rsqrt(square), 1)

    def clip(gradients: PyTree, params: PyTree) -> PyTree:
        del params
        owners = _owners(groups, gradients)
        leaves = named_leaves(gradients)
        squares = {
            group.name: squared_norm(
                [leaves[path] for path in leaves if owners[path] == group.name]
            )
            for group in groups
            if not group.frozen
        }
        own = {g.name: shrink(squares[g.name], g.clip_norm) for g in groups if not g.frozen}
        shared = shrink(
            sum((squares[name] * own[name] ** 2 for name in own), jnp.float32(0)), limit
        )
        return map_named(
            lambda path, g: g * (own.get(owners[path], 0) * shared).astype(g.dtype), gradients
        )

    return optax.stateless(clip)


def _update(group: Group, learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    if group.frozen:
        return optax.set_to_zero()
    return optax.chain(
        group.rule,
        optax.add_decayed_weights(group.weight_decay, lambda tree: map_named(_decays, tree)),
        optax.scale_by_learning_rate(group.rate, flip_sign=False),
        optax.scale_by_learning_rate(learning_rate),
    )


def grouped(
    groups: Sequence[Group],
    learning_rate: optax.ScalarOrSchedule,
    *,
    clip_norm: float | None = None,
) -> GroupedTransformation:
    """Builds an optimiser in which each parameter follows the first group that matches it.

    Gradients are clipped by group, then all together at `clip_norm`. A pattern that matches
    nothing, or a parameter in no group, is an error from `init`.
    """
    names = [group.name for group in groups]
    if len(set(names)) < len(names):
        raise InputError(f"Group names must differ, got {names}.")

    def labels(params: PyTree) -> PyTree:
        owners = _owners(groups, params)
        return map_named(lambda path, _: owners[path], params)

    updates = {group.name: _update(group, learning_rate) for group in groups}
    chain = optax.chain(_clip(groups, clip_norm), optax.partition(updates, labels))
    transformation = GroupedTransformation(chain.init, chain.update)
    transformation.groups = tuple(groups)
    return transformation


def embedding_groups(
    learning_rate: optax.ScalarOrSchedule,
    *,
    optimizer: Optimizer = "adamw",
    weight_decay: float = 0.01,
    clip_norm: float | None = 1.0,
    embedding_rate: float = 1.0,
    embedding_warmup_steps: int = 0,
    embedding_warmup_factor: float = 0.1,
    embedding_clip_norm: float | None = 5.0,
    muon_rate: float = 2.0,
    muon_dtype: DTypeLike | Compute = jnp.float32,
    embeddings: Match = TOKEN_TABLE,
    matrices: Match = LAYER_MATRICES,
    frozen: Match | None = None,
) -> GroupedTransformation:
    """AdamW with the token table in a group of its own, and optionally Muon inside the layers.

    Args:
      learning_rate: A number or a schedule.
      optimizer: Under "muon", `matrices` use Muon. Tables, heads and vectors always use Adam.
      weight_decay: For all but vectors, biases and norm scales.
      clip_norm: Limit on the norm of all gradients together.
      embedding_rate: The table's factor on the learning rate.
      embedding_warmup_steps: For this many steps the table's rate is further multiplied by
        `embedding_warmup_factor`. Use 100 when starting from trained weights.
      embedding_warmup_factor: See above.
      embedding_clip_norm: Limit on the norm of the table's gradient alone.
      muon_rate: Muon's factor on the learning rate.
      muon_dtype: The precision of Muon's matrix products, or a whole `Compute`.
      embeddings: Picks the table; by default every parameter named `embedding`.
      matrices: Picks Muon's share; by default each `kernel` inside a numbered layer or block.
      frozen: Picks parameters that must not change.
    """
    check_choice("optimizer", optimizer, Optimizer)
    warmup = schedules.embedding_warmup(embedding_warmup_steps, embedding_warmup_factor)
    groups = [] if frozen is None else [Group("frozen", frozen, frozen=True)]
    groups.append(
        Group(
            "embedding",
            embeddings,
            rate=lambda count: embedding_rate * warmup(count),
            weight_decay=weight_decay,
            clip_norm=embedding_clip_norm,
        )
    )
    if optimizer == "muon":
        rule = scale_by_muon(dtype=muon_dtype)
        groups.append(Group("muon", matrices, rate=muon_rate, weight_decay=weight_decay, rule=rule))
    groups.append(Group("rest", weight_decay=weight_decay))
    return grouped(groups, learning_rate, clip_norm=clip_norm)
