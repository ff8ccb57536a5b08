"""The one form in which text reaches a model."""

from typing import Any, NamedTuple

Array = Any  # NumPy on the host, JAX on the device.


class Rows(NamedTuple):
    """Packed rows of tokens. Every field has shape `(rows, length)`."""

    ids: Array
    positions: Array
    """Count from 0 in each document. A model adds its own offset, if it has one."""
    segments: Array
    documents: Array
    """Numbers the documents of a row from 1; padding is 0. Attention stays within a number."""


class Batch(NamedTuple):
    """Rows and what to predict in them. The last three fields have shape `(rows, targets)`."""

    rows: Rows
    targets: Array
    """The columns at which a prediction is made."""
    labels: Array
    weights: Array
    """1 for a real target, and 0 for a slot that only keeps the shape fixed."""
