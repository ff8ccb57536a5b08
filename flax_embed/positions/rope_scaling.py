"""RoPE's frequencies under the scalings that Hugging Face configurations name."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Real

from flax_embed._base.arrays import AnyArray
from flax_embed._base.errors import InputError, check_choice, check_positive, suggestion
from flax_embed.positions.sinusoids import BASE, pair_frequencies

RopeType = Literal["default", "linear", "dynamic", "yarn", "llama3"]

_TRAINED_LENGTH = "original_max_position_embeddings"
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", _TRAINED_LENGTH)
_YARN_KEYS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
_KEYS: dict[RopeType, tuple[tuple[str, ...], tuple[str, ...]]] = {  # Required, and optional.
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),
    "yarn": ((), ("factor", *_YARN_KEYS)),
    "llama3": (("rope_theta", "factor", "low_freq_factor", "high_freq_factor"), ()),
}


def rope_frequencies(
    features: int,
    parameters: Mapping[str, Any] | None = None,
    *,
    max_length: int | None = None,
    length: Real[ArrayLike, ""] | None = None,
) -> tuple[Float[AnyArray, " pairs"], float]:
    """Computes what `rope` needs to follow a Hugging Face `rope_parameters` dictionary.

    "linear" divides every frequency by `factor`. "yarn" (Peng et al. 2023) and "llama3" divide the
    slow ones, keep the fast ones, and blend those between. "dynamic" raises the base as a sequence
    outgrows `max_length`.

    Args:
      features: The width of an attention head.
      parameters: `rope_type`, `rope_theta` (10,000 by default), `partial_rotary_factor`, and the
        type's own keys. A `rope_scaling` of transformers 4 needs its `rope_theta` added.
      max_length: The configuration's `max_position_embeddings`. "dynamic" needs it. For the others
        it stands in for a missing `original_max_position_embeddings`.
      length: The current sequence length, which only "dynamic" reads. It may be traced.

    Returns:
      The `frequencies`, one for each rotated pair of features, and the `amplitude`.

    Raises:
      InputError: If the type or a key is unknown, or a value is missing or out of range.

    Example:
      >>> frequencies, amplitude = rope_frequencies(4, {"rope_type": "linear", "factor": 2})
      >>> frequencies.tolist(), amplitude  # Half of 1 and of 1 / √10,000.
      ([0.5, 0.005], 1.0)
    """
    given = {key: value for key, value in (parameters or {}).items() if value is not None}
    kind = _checked_type(given)
    rotated = int(features * given.get("partial_rotary_factor", 1))
    unscaled = pair_frequencies(rotated, given.get("rope_theta", BASE))
    if kind in ("default", "linear"):
        return unscaled / given.get("factor", 1), 1.0

    def longest() -> int:
        if max_length is None:
            raise InputError(f"These {kind} parameters need the `max_length` of the model.")
        check_positive(max_length=max_length)
        return max_length

    if kind == "dynamic":
        growth = (0 if length is None else length) / longest()
        return _dynamic(unscaled, given["factor"], growth), 1.0
    trained = given.get(_TRAINED_LENGTH) or longest()
    factor = given.get("factor") or longest() / trained
    if kind == "yarn":
        kept, amplitude = _yarn_shares(rotated, trained, given), _yarn_amplitude(factor, given)
    else:
        kept, amplitude = _llama3_shares(unscaled, trained, given), 1.0
    return unscaled * (kept + (1 - kept) / factor), amplitude


def _checked_type(given: Mapping[str, Any]) -> RopeType:
    if nested := [key for key, value in given.items() if isinstance(value, Mapping)]:
        raise InputError(f"`parameters` are by layer type. Pass one of: {', '.join(nested)}.")
    kind = given.get("rope_type", given.get("type", "default"))
    check_choice("rope_type", kind, RopeType)
    required, optional = _KEYS[kind]
    known = (*_COMMON_KEYS, *required, *optional)
    for key in given:
        if key not in known:
            raise InputError(f"`rope_type={kind!r}` has no `{key}`.{suggestion(key, known)}")
    if missing := [key for key in required if key not in given]:
        raise InputError(f"`rope_type={kind!r}` needs `{'`, `'.join(missing)}`.")
    positive = ("rope_theta", "factor", "partial_rotary_factor", _TRAINED_LENGTH)
    check_positive(**{key: given[key] for key in positive if key in given})
    if (share := given.get("partial_rotary_factor", 1)) > 1:
        raise InputError(f"`partial_rotary_factor={share}` must be at most 1.")
    return kind


def _dynamic(unscaled: np.ndarray, factor: float, growth: Any) -> AnyArray:
    """Raises the base so that the slowest pair takes the whole stretch, and the fastest none."""
    xp: Any = jnp if isinstance(growth, jax.Array) else np
    stretch = 1 + factor * xp.maximum(growth - 1, 0)
    return xp.asarray(unscaled) / stretch ** xp.linspace(0, 1, len(unscaled))


def _yarn_shares(features: int, trained: int, given: Mapping[str, Any]) -> np.ndarray:
    """Returns how much of each frequency is kept, which falls linearly with the pair's index."""
    rotations = np.array([given.get("beta_fast") or 32, given.get("beta_slow") or 1])
    # The indices of the pairs that would rotate so often over the trained length.
    slowing = np.log(trained / (2 * np.pi * rotations)) / math.log(given.get("rope_theta", BASE))
    first, last = slowing * features / 2
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, features - 1)
    return 1 - np.clip((np.arange(features // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_amplitude(factor: float, given: Mapping[str, Any]) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if "attention_factor" in given:
        return float(given["attention_factor"])
    if given.get("mscale") and given.get("mscale_all_dim"):
        return gain(given["mscale"]) / gain(given["mscale_all_dim"])
    return gain(1)


def _llama3_shares(unscaled: np.ndarray, trained: int, given: Mapping[str, Any]) -> np.ndarray:
    """Returns how much of each frequency is kept, which rises linearly with the frequency."""
    low, high = given["low_freq_factor"], given["high_freq_factor"]
    if high < low:
        raise InputError(f"`high_freq_factor={high}` is below `low_freq_factor={low}`.")
    rotations = trained * unscaled / (2 * np.pi)
    return np.clip((rotations - low) / max(high - low, 1e-12), 0, 1)
