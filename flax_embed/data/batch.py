"""The one form in which text reaches a model."""

from typing import Any, NamedTuple

Array = Any  # NumPy on the host, JAX on the device.


class Rows(NamedTuple):
    """Token sequences, each of which may hold several packed documents.

    Every field has shape `(batch, length)`.

    Attributes:
      ids: Token ids.
      positions: Count from 0 in each document. A model adds its own offset, if it has one.
      segments: Token type ids: 1 in the second text of a pair, if the model marks that, or else 0.
      documents: Numbers a sequence's documents from 1; padding is 0. Attention stays within a
        document.

    Example:
      Two documents and one padding token:

      >>> import numpy as np
      >>> Rows(
      ...     ids=np.array([[2, 7, 3, 2, 8, 3, 0]]),
      ...     positions=np.array([[0, 1, 2, 0, 1, 2, 0]]),
      ...     segments=np.zeros((1, 7), int),
      ...     documents=np.array([[1, 1, 1, 2, 2, 2, 0]]),
      ... ).ids.shape
      (1, 7)
    """

    ids: Array
    positions: Array
    segments: Array
    documents: Array


class Batch(NamedTuple):
    """Sequences, and what to predict in them.

    The last three fields have shape `(batch, predictions)`.

    Attributes:
      rows: The sequences.
      targets: The indices in each sequence at which the model predicts: the masked positions, a
        text's [CLS], or the first subword of each tagged word.
      labels: The right token id, class or number at each of `targets`.
      weights: 1 for a real prediction, and 0 for padding that only keeps the shape fixed.

    Example:
      Token 7 is behind the [MASK], whose id is 4:

      >>> import numpy as np
      >>> rows = Rows(*np.array([[[2, 4, 3]], [[0, 1, 2]], [[0, 0, 0]], [[1, 1, 1]]]))
      >>> batch = Batch(rows, np.array([[1]]), labels=np.array([[7]]), weights=np.ones((1, 1)))
      >>> np.take_along_axis(batch.rows.ids, batch.targets, axis=1)
      array([[4]])
    """

    rows: Rows
    targets: Array
    labels: Array
    weights: Array
