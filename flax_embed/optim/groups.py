"""Parameter groups, each with its own update rule, learning rate, weight decay and clipping."""

import dataclasses
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PyTree

from flax_embed._base.compute import Compute
from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.options import Optimizer
from flax_embed._base.sharding import outside_any_trace
from flax_embed._base.trees import map_named, named_leaves, squared_norm
from flax_embed.optim import schedules
from flax_embed.optim.matching import TOKEN_TABLE, Match, layer_matrices, select
from flax_embed.optim.muon import scale_by_muon

_ADAM = optax.scale_by_adam(b1=0.9, b2=0.98, eps=1e-8)
_TRIAL_STEPS = 10_000
_VECTOR = re.compile(
    r"(?i)(^|[/_])(bias|scale|gamma|beta|gain)$"
    r"|(norm|(^|[/_])ln)(_?\d+|_f)?([/_](weight|w|g|b|offset|shift))?$"
)


@dataclasses.dataclass(frozen=True)
class Group:
    """Some parameters, and how they are updated.

    Args:
      name: The group's key in the optimiser's state.
      match: Picks the parameters. None takes whatever earlier groups left, if anything.
      rate: A factor on the shared learning rate, or a schedule of such factors.
      weight_decay: Decoupled, as in AdamW. It never touches vectors, biases or norm scales.
      clip_norm: A limit on this group's own gradient norm, applied before the shared limit.
      rule: Turns gradients into a direction, as Optax's `scale_by_*` do; `optax.identity()` gives
        SGD. A whole optimiser, such as `optax.adam`, is refused.
      frozen: The parameters never change, keep no state, and count towards no norm.

    Example::

      Group("tokens", "embedding$", rate=0.1, clip_norm=5)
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
        """Lists which parameter is in which group.

        Args:
          params: The parameter tree.

        Returns:
          A line for each group, followed by one for each of its parameters.

        Raises:
          InputError: If a pattern matches nothing, or a parameter is in no group.

        Example:
          >>> tx = grouped([Group("all", weight_decay=0.1)], 1e-3)
          >>> print(tx.describe({"bias": jnp.ones(3), "kernel": jnp.ones((2, 3))}))
          all: 9 parameters, rate × 1, clip None
            bias (3,)
            kernel (2, 3), decay 0.1
        """
        owners = _owners(self.groups, params)
        leaves = named_leaves(params)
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
    """Vectors never do. Only its name tells one that is stored by head, or stacked by layer."""
    return jnp.ndim(leaf) >= 2 and not _VECTOR.search(path)


def _check_direction(group: Group, params: PyTree, labels: PyTree) -> None:
    """Tries a rule on a steady gradient, for long enough to outlast a warm-up from zero."""

    @jax.jit
    def trial(ones: PyTree) -> Array:
        def step(state: optax.OptState, _: None) -> tuple[optax.OptState, Array]:
            direction, state = group.rule.update(ones, state, ones)
            return state, optax.tree.sum(direction)

        return jax.lax.scan(step, group.rule.init(ones), length=_TRIAL_STEPS)[1].sum()

    def small(x: Array, label: str) -> Any:
        if label != group.name:
            return optax.MaskedNode()
        return np.ones((2,) * jnp.ndim(x), np.float32)

    # A rule that needs the real shapes, or extra arguments, cannot be tried.
    total = 0.0
    with suppress(TypeError, ValueError):
        total = outside_any_trace(lambda: float(trial(jax.tree.map(small, params, labels))))
    if total < 0:
        raise InputError(
            f"The `rule` of group {group.name!r} is a whole optimiser, whose step the group would "
            "turn uphill. Give its direction alone, such as `optax.scale_by_adam()` for "
            "`optax.adam`, and its learning rate as the group's `rate`."
        )


def _clip(groups: Sequence[Group], limit: float | None) -> optax.GradientTransformation:
    """Clips each group and then all together, from one pass over the gradients."""

    def shrink(square: Array, limit: float | None) -> Array:
        return jnp.float32(1) if limit is None else jnp.minimum(limit * jax.lax.rsqrt(square), 1)

    def clip(gradients: PyTree, params: PyTree) -> PyTree:
        del params
        owners = _owners(groups, gradients)
        leaves = named_leaves(gradients)
        factors = {}
        total = jnp.float32(0)
        for group in groups:
            if not group.frozen:
                square = squared_norm([leaves[p] for p in leaves if owners[p] == group.name])
                factors[group.name] = shrink(square, group.clip_norm)
                total += square * factors[group.name] ** 2
        shared = shrink(total, limit)
        return map_named(
            lambda path, g: g * (factors.get(owners[path], 0) * shared).astype(g.dtype), gradients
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

    Args:
      groups: The parameter groups, in order of precedence.
      learning_rate: A number or a schedule, which each group's `rate` multiplies.
      clip_norm: A limit on the norm of all gradients, applied after each group's own.

    Returns:
      An Optax transformation that also has `describe(params)`.

    Raises:
      InputError: If two groups share a name; and from `init`, if a pattern matches nothing, a
        parameter is in no group, or a `rule` descends by itself.

    Example::

      groups = [Group("positions", "position_table", frozen=True), Group("rest")]
      optimizer = nnx.Optimizer(model, grouped(groups, 1e-3, clip_norm=1), wrt=nnx.Param)
    """
    tried = [group for group in groups if group.rule is not _ADAM and not group.frozen]
    return _grouped(groups, learning_rate, clip_norm, tried)


def _grouped(
    groups: Sequence[Group],
    learning_rate: optax.ScalarOrSchedule,
    clip_norm: float | None,
    tried: Sequence[Group] = (),
) -> GroupedTransformation:
    names = [group.name for group in groups]
    if len(set(names)) < len(names):
        raise InputError(f"Group names must differ, got {names}.")

    def labels(params: PyTree) -> PyTree:
        owners = _owners(groups, params)
        return map_named(lambda path, _: owners[path], params)

    updates = {group.name: _update(group, learning_rate) for group in groups}
    chain = optax.chain(_clip(groups, clip_norm), optax.partition(updates, labels))

    def init(params: PyTree) -> optax.OptState:
        for group in tried:
            _check_direction(group, params, labels(params))
        return chain.init(params)

    transformation = GroupedTransformation(init, chain.update)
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
    matrices: Match = layer_matrices,
    frozen: Match | None = None,
) -> GroupedTransformation:
    """Builds AdamW with the token embeddings in a group of their own, and optionally Muon.

    Args:
      learning_rate: A number or a schedule.
      optimizer: Under "muon", `matrices` use Muon. Embeddings, heads and vectors always use Adam.
      weight_decay: For all but vectors, biases and norm scales.
      clip_norm: Limit on the norm of all gradients together.
      embedding_rate: The token embeddings' factor on the learning rate.
      embedding_warmup_steps: For this many steps their learning rate is further multiplied by
        `embedding_warmup_factor`. Use 100 when starting from a pretrained model.
      embedding_warmup_factor: See above.
      embedding_clip_norm: Limit on the norm of their gradient alone.
      muon_rate: Muon's factor on the learning rate.
      muon_dtype: The precision of Muon's matrix multiplications, or a whole `Compute`.
      embeddings: Picks the token embeddings; by default every parameter named `embedding`.
      matrices: Picks Muon's parameters; by default each `kernel` inside a numbered or scanned
        layer or block.
      frozen: Picks parameters that must not change.

    Returns:
      What `grouped` returns.

    Raises:
      InputError: If `optimizer` is unknown; and from `init`, if a pattern matches nothing.

    Example:
      >>> [group.name for group in embedding_groups(1e-3, optimizer="muon").groups]
      ['embedding', 'muon', 'rest']
    """
    check_choice("optimizer", optimizer, Optimizer)
    warmup = schedules.embedding_warmup(embedding_warmup_steps, embedding_warmup_factor)
    groups = [] if frozen is None else [Group("frozen", frozen, frozen=True)]
    decayed = partial(Group, weight_decay=weight_decay)

    def rate(count: ArrayLike) -> ArrayLike:
        return embedding_rate * warmup(count)

    groups.append(decayed("embedding", embeddings, rate=rate, clip_norm=embedding_clip_norm))
    if optimizer == "muon":
        muon = scale_by_muon(dtype=muon_dtype)
        groups.append(decayed("muon", matrices, rate=muon_rate, rule=muon))
    return _grouped([*groups, decayed("rest")], learning_rate, clip_norm)
