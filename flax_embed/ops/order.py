"""Finds out, from outside, whether a model could tell the order of tokens without positions."""

import functools
from collections.abc import Callable

import numpy as np

_PROBED_POSITIONS = 16
_ROUNDING = 1e-5  # Of the outputs' standard deviation.


def only_positions_tell_order(model: Callable[[np.ndarray], np.ndarray], ids: np.ndarray) -> bool:
    """Returns False for a model that pools, or that has a mask to which order matters.

    >>> ids = np.array([1, 2, 3])
    >>> [only_positions_tell_order(lambda x: f(x)[:, None], ids) for f in (np.square, np.cumsum)]
    [True, False]
    """
    outputs, length = model(ids), ids.shape[-1]
    if outputs.ndim <= ids.ndim or outputs.shape[: ids.ndim] != ids.shape:
        return False
    by_token = ids.size // length, length, -1

    @functools.cache
    def affected_by(index: int) -> np.ndarray:
        here = np.arange(length) == index
        changes = [model(np.where(here, token, ids)) != outputs for token in (ids.min(), ids.max())]
        return np.any(changes, axis=0).reshape(by_token).any(-1)

    def can_swap(index: int) -> bool:
        """Whether, in some sequence, two unlike neighbours merely take their outputs with them."""
        order = np.r_[:index, index + 1, index, index + 2 : length]
        change = model(ids[..., order]).reshape(by_token)[:, order] - outputs.reshape(by_token)
        unlike = np.ravel(ids[..., index] != ids[..., index + 1])
        return bool((abs(change[unlike]).max((1, 2)) <= _ROUNDING * outputs.std()).any())

    probed = np.linspace(0, length - 1, _PROBED_POSITIONS).astype(int).tolist()
    if {int(count) for index in probed for count in affected_by(index).sum(1)} in ({1}, {length}):
        return True
    # Some tokens do not affect some others. That may be a mask, or attention trained to be sharp.
    if any(map(_is_causal_or_windowed, np.stack(list(map(affected_by, range(length))), axis=1))):
        return False
    return not any(map(can_swap, range(length - 1)))  # As two tokens of one document could.


def _is_causal_or_windowed(affects: np.ndarray) -> bool:
    """`affects[i, j]` says whether token i affects output j."""
    if not (np.tril(affects, -1).any() and np.triu(affects, 1).any()):
        return True
    real = affects.sum(1) > 1
    links = affects[real][:, real]
    # In a window, two tokens that both see a third need not see each other.
    return bool((links == links.T).all() and (links @ links != links).any())
