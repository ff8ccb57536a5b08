"""Initialisers with Flax's signature, `(key, shape, dtype) -> array`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PRNGKeyArray

from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.options import Layout
from flax_embed.positions import frequencies, join_pairs

Initializer = Callable[..., Array]
FrequencyRule = Literal["relative", "inverse_sqrt"]

NEIGHBOUR_SHARE = 0.375  # 12 of the 32 rotary pairs of a head that is 64 wide.
# The spread of a unit normal that is cut at ±2.
_CUT_SPREAD = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2)))


def normal(stddev: float = 0.02) -> Initializer:
    """A normal distribution, by default with BERT's spread."""
    return jax.nn.initializers.normal(stddev)


def truncated_normal(stddev: float = 0.02) -> Initializer:
    """A normal cut at two deviations, with spread `stddev` after the cut. JAX's has 12% less."""
    return jax.nn.initializers.truncated_normal(stddev / _CUT_SPREAD)


def xavier_uniform() -> Initializer:
    """Uniform within `±sqrt(6 / (rows + features))`."""
    return jax.nn.initializers.xavier_uniform()


DEFAULT = normal()


def _check_rows(name: str, rows: int, shape: Sequence[int]) -> None:
    if len(shape) != 2 or shape[0] != rows:
        raise InputError(f"`{name}` has {rows} entries, but the table has shape {tuple(shape)}.")


def frequency_weighted(
    counts: ArrayLike | Sequence[int],
    stddev: float = 0.02,
    *,
    rule: FrequencyRule = "relative",
    special_ids: Sequence[int] = (),
    limits: tuple[float, float] = (0.1, 2.5),
) -> Initializer:
    """A truncated normal that is wider for rare tokens.

    With `f` a token's count, its spread is `stddev` times `sqrt(mean(f + 1) / (f + 1))` under
    "relative", or `1 / sqrt(f)` under "inverse_sqrt". That factor is clipped to `limits`, and is 1
    for special and unseen ids, whose counts say nothing about them.
    """
    check_choice("rule", rule, FrequencyRule)
    seen = np.asarray(counts, np.float64)
    if seen.ndim != 1 or not np.all(np.isfinite(seen) & (seen >= 0)):
        raise InputError("`counts` must hold one finite, non-negative count for each row.")
    if rule == "relative":
        factors = np.sqrt((seen + 1).mean() / (seen + 1))
    else:
        factors = np.where(seen > 0, seen, 1) ** -0.5
    exempt = (seen == 0) | np.isin(np.arange(len(seen)), special_ids)
    factors = np.where(exempt, 1, factors.clip(*limits)).astype(np.float32)

    def init(key: PRNGKeyArray, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
        _check_rows("counts", len(factors), shape)
        return (truncated_normal(stddev)(key, shape, jnp.float32) * factors[:, None]).astype(dtype)

    return init


@dataclasses.dataclass(frozen=True, eq=False)
class VectorInitializer:
    """What `from_vectors` returns: an initialiser that knows which rows it covers."""

    found: np.ndarray
    vectors: np.ndarray
    project: bool
    stddev: float | None
    fallback: Initializer

    @property
    def coverage(self) -> float:
        """The share of the vocabulary that got a vector."""
        return float(self.found.mean())

    def __call__(
        self, key: PRNGKeyArray, shape: Sequence[int], dtype: DTypeLike = jnp.float32
    ) -> Array:
        _check_rows("vocabulary", len(self.found), shape)
        rows, width = jnp.asarray(self.vectors), self.vectors.shape[1]
        if width != shape[1]:
            if not self.project:
                raise InputError(
                    f"The vectors are {width} wide and the table {shape[1]}. "
                    "Pass `project=True` to map them to its width."
                )
            axes = jax.nn.initializers.orthogonal()(jax.random.fold_in(key, 1), (width, shape[1]))
            rows = jnp.matmul(rows, axes, precision="highest")
        if self.stddev is not None:
            rows *= self.stddev / jnp.maximum(rows.std(), 1e-30)
        return (
            self.fallback(key, shape, dtype).at[np.flatnonzero(self.found)].set(rows.astype(dtype))
        )


def from_vectors(
    vocabulary: Sequence[str | None],
    words: Sequence[str],
    vectors: ArrayLike,
    *,
    project: bool = False,
    stddev: float | None = 0.02,
    fallback: Initializer = DEFAULT,
) -> VectorInitializer:
    """Starts each row from the word vector of its word, and the others from `fallback`.

    Args:
      vocabulary: The word that each row stands for, or None; `Tokenizer.words()` gives this.
      words: The word of each vector. An exact match beats one that differs in case, and among
        equals the first wins, since vector files list common words first.
      vectors: One vector for each of `words`.
      project: Allows another width, through a random orthogonal map. Widening keeps all angles.
      stddev: The spread that the vectors are rescaled to. None keeps their own.
      fallback: The initialiser for rows without a vector.
    """
    table = np.asarray(vectors, np.float32)
    _check_rows("words", len(words), table.shape)
    backwards = range(len(words) - 1, -1, -1)
    exact = {words[index]: index for index in backwards}
    folded = {words[index].casefold(): index for index in backwards}
    source = np.array(
        [exact.get(word, folded.get(word.casefold(), -1)) if word else -1 for word in vocabulary]
    )
    found = source >= 0
    if not found.any():
        raise InputError(
            f"None of the {len(words):,} words with a vector, such as {list(words[:3])}, "
            "is in the vocabulary."
        )
    return VectorInitializer(found, table[source[found]], project, stddev, fallback)


def neighbour(
    role: Literal["query", "key"],
    num_heads: int,
    *,
    layer: int = 0,
    offsets: Sequence[int] = (-1, 1, -2, 2),
    gain: float = 3.0,
    share: float = NEIGHBOUR_SHARE,
    base: float = 10_000.0,
    layout: Layout = "halves",
    scale: float = 1.0,
) -> Initializer:
    """Query and key biases that, under RoPE, start each head looking at one nearby token.

    A masked LM sits at the unigram loss until attention finds the neighbours; this removes that
    plateau. On the fastest `share` of the rotary pairs, with frequencies θ, the key bias is
    `(g, 0)` and the query bias `g (cos δθ, sin δθ)`. They add `g² Σ cos((m - n + δ) θ)` to the
    product of query `m` and key `n`, which peaks at `n = m + δ`. The `offsets` δ are dealt round
    the heads, layer after layer. `base`, `layout` and `scale` must be those given to `rope`.

    The bias may have shape `(num_heads, head_features)` or be flat.
    """
    check_choice("role", role, Literal["query", "key"])
    dealt = np.take(offsets, layer * num_heads + np.arange(num_heads), mode="wrap")
    shifts = dealt if role == "query" else np.zeros(num_heads)

    def init(key: PRNGKeyArray, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
        del key
        if math.prod(shape) % num_heads:
            raise InputError(f"A bias of shape {shape} does not split into {num_heads} heads.")
        steps = frequencies(math.prod(shape) // num_heads, base) / scale
        gains = gain * (np.arange(len(steps)) < math.ceil(share * len(steps)))
        angles = np.outer(shifts, steps)
        cos, sin = (jnp.asarray(gains * wave(angles), dtype) for wave in (np.cos, np.sin))
        return join_pairs(cos, sin, layout).reshape(shape)

    return init
