"""Initialisers with Flax's signature, `(key, shape, dtype) -> array`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PRNGKeyArray

from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.options import Layout
from flax_embed.positions.sinusoids import join_pairs, pair_frequencies

Initializer = Callable[..., Any]  # It returns an array, which Flax may have put in a box.
FrequencyRule = Literal["relative", "inverse_sqrt"]

NEIGHBOUR_SHARE = 0.375  # 12 of the 32 rotary pairs of a head that is 64 wide.
# The standard deviation of a unit normal that is truncated at ±2.
_TRUNCATED_STDDEV = math.sqrt(
    1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2))
)


def normal(stddev: float = 0.02) -> Initializer:
    """Draws from a normal distribution.

    Args:
      stddev: The standard deviation; by default BERT's.

    Returns:
      An initialiser.

    Example:
      >>> round(float(normal(0.5)(jax.random.key(0), (100, 100)).std()), 1)
      0.5
    """
    return jax.nn.initializers.normal(stddev)


def truncated_normal(stddev: float = 0.02) -> Initializer:
    """Draws from a normal distribution that is truncated at two standard deviations.

    Args:
      stddev: The standard deviation after truncation. JAX's own initialiser gives 12% less.

    Returns:
      An initialiser.

    Example:
      >>> round(float(truncated_normal(1.0)(jax.random.key(0), (100, 100)).std()), 1)
      1.0
    """
    return jax.nn.initializers.truncated_normal(stddev / _TRUNCATED_STDDEV)


def xavier_uniform() -> Initializer:
    """Draws uniformly within `±sqrt(6 / (num_embeddings + features))` (Glorot and Bengio 2010).

    Returns:
      An initialiser.

    Example::

      nnx.Embed(1000, 64, embedding_init=xavier_uniform(), rngs=nnx.Rngs(0))
    """
    return jax.nn.initializers.xavier_uniform()


DEFAULT = normal()
PROJECTION = jax.nn.initializers.lecun_normal()  # Keeps the variance of its input.


def _check_entries(name: str, entries: int, shape: Sequence[int]) -> None:
    if len(shape) != 2 or shape[0] != entries:
        raise InputError(f"`{name}` has {entries} entries, but the table has shape {tuple(shape)}.")


def frequency_weighted(
    counts: ArrayLike | Sequence[int],
    stddev: float = 0.02,
    *,
    rule: FrequencyRule = "relative",
    special_ids: Sequence[int] = (),
    limits: tuple[float, float] = (0.1, 2.5),
) -> Initializer:
    """Draws from a truncated normal distribution that is wider for rare tokens.

    Args:
      counts: How often each token occurs.
      stddev: The standard deviation, before each token's factor.
      rule: With `f` a token's count, the factor is `sqrt(mean(f + 1) / (f + 1))` under "relative",
        and `1 / sqrt(f)` under "inverse_sqrt".
      special_ids: Tokens whose counts say nothing about them. Like unseen ones, they get factor 1.
      limits: The range that the factor is clipped to.

    Returns:
      An initialiser for an embedding table with one embedding for each of `counts`.

    Raises:
      InputError: If `rule` is unknown, or a count is negative or not finite.

    Example::

      init = frequency_weighted([1, 4], 0.02, rule="inverse_sqrt")  # 0.02, and then 0.01.
    """
    check_choice("rule", rule, FrequencyRule)
    seen = np.asarray(counts, np.float64)
    if seen.ndim != 1 or not np.all(np.isfinite(seen) & (seen >= 0)):
        raise InputError("`counts` must hold one finite, non-negative count for each token.")
    if rule == "relative":
        factors = np.sqrt((seen + 1).mean() / (seen + 1))
    else:
        factors = np.where(seen > 0, seen, 1) ** -0.5
    exempt = (seen == 0) | np.isin(np.arange(len(seen)), special_ids)
    factors = np.where(exempt, 1, factors.clip(*limits)).astype(np.float32)

    def init(key: PRNGKeyArray, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
        _check_entries("counts", len(factors), shape)
        return (truncated_normal(stddev)(key, shape, jnp.float32) * factors[:, None]).astype(dtype)

    return init


@dataclasses.dataclass(frozen=True, eq=False)
class VectorInitializer:
    """What `from_vectors` returns: an initialiser that knows which tokens it covers.

    Attributes:
      found: For each token, whether it has a word vector.
      vectors: Those tokens' vectors.
      project: As in `from_vectors`, like `stddev` and `fallback`.
    """

    found: np.ndarray
    vectors: np.ndarray
    project: bool
    stddev: float | None
    fallback: Initializer

    @property
    def coverage(self) -> float:
        """The fraction of the vocabulary that got a vector."""
        return float(self.found.mean())

    def __call__(
        self, key: PRNGKeyArray, shape: Sequence[int], dtype: DTypeLike = jnp.float32
    ) -> Array:
        _check_entries("vocabulary", len(self.found), shape)
        vectors = jnp.asarray(self.vectors)
        width = vectors.shape[1]
        if width != shape[1]:
            if not self.project:
                raise InputError(
                    f"The vectors are {width} wide and the table {shape[1]}. "
                    "Pass `project=True` to map them to its width."
                )
            axes = jax.nn.initializers.orthogonal()(jax.random.fold_in(key, 1), (width, shape[1]))
            vectors = jnp.matmul(vectors, axes, precision="highest")
        if self.stddev is not None:
            vectors *= self.stddev / jnp.maximum(vectors.std(), 1e-30)
        table = self.fallback(key, shape, dtype)
        return table.at[np.flatnonzero(self.found)].set(vectors.astype(dtype))


def from_vectors(
    vocabulary: Sequence[str | None],
    words: Sequence[str],
    vectors: ArrayLike,
    *,
    project: bool = False,
    stddev: float | None = 0.02,
    fallback: Initializer = DEFAULT,
) -> VectorInitializer:
    """Initialises token embeddings from pretrained word vectors, such as GloVe's.

    Args:
      vocabulary: The word that each token stands for, or None; `Tokenizer.words()` gives this.
      words: The word of each vector. An exact match beats one that differs in case, and among
        equals the first wins, since vector files list common words first.
      vectors: One vector for each of `words`.
      project: Allows another width, through a random orthogonal map. Widening keeps all angles.
      stddev: The standard deviation that the vectors are rescaled to. None keeps their own.
      fallback: The initialiser for tokens without a vector.

    Returns:
      An initialiser with the attributes `coverage` and `found`.

    Raises:
      InputError: If no word is in the vocabulary, or `words` and `vectors` differ in number.

    Example:
      >>> init = from_vectors([None, "cat", "dog", "owl"], ["Cat"], [[1.0, 2.0]])
      >>> init.found.tolist(), init.coverage
      ([False, True, False, False], 0.25)
    """
    table = np.asarray(vectors, np.float32)
    _check_entries("words", len(words), table.shape)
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
    """Initialises query or key biases so that, under RoPE, each head attends to one nearby token.

    A masked LM sits at the unigram loss until attention finds the neighbours; this removes that
    plateau. On the fastest rotary pairs, with frequencies θ, the key bias is `(g, 0)` and the query
    bias `g (cos δθ, sin δθ)`. They add `g² Σ cos((m - n + δ) θ)` to the product of query `m` and
    key `n`, which peaks at `n = m + δ`.

    Args:
      role: Which of the two biases to initialise.
      num_heads: The number of attention heads.
      layer: The layer's index.
      offsets: The values of δ, which the heads take in turn, layer after layer.
      gain: g.
      share: The fraction of the rotary pairs to use.
      base: As given to `rope`.
      layout: As given to `rope`.
      scale: As given to `rope`.

    Returns:
      An initialiser for a bias of shape `(num_heads, head_features)`, or a flat one.

    Raises:
      InputError: If `role` is neither "query" nor "key".

    Example:
      >>> neighbour("key", num_heads=1, share=0.5)(jax.random.key(0), (4,)).tolist()
      [3.0, 0.0, 0.0, 0.0]
    """
    check_choice("role", role, Literal["query", "key"])
    head_offsets = np.take(offsets, layer * num_heads + np.arange(num_heads), mode="wrap")
    shifts = head_offsets if role == "query" else np.zeros(num_heads)

    def init(key: PRNGKeyArray, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
        del key
        if math.prod(shape) % num_heads:
            raise InputError(f"A bias of shape {shape} does not split into {num_heads} heads.")
        steps = pair_frequencies(math.prod(shape) // num_heads, base) / scale
        gains = gain * (np.arange(len(steps)) < math.ceil(share * len(steps)))
        angles = np.outer(shifts, steps)
        cos, sin = (jnp.asarray(gains * sinusoid(angles), dtype) for sinusoid in (np.cos, np.sin))
        return join_pairs(cos, sin, layout).reshape(shape)

    return init
