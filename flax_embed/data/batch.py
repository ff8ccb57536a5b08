"""The one form in which text reaches a model."""

from typing import Any, NamedTuple, Self

import numpy as np

from flax_embed._base.errors import InputError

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

    @classmethod
    def from_padded(
        cls, input_ids: Array, attention_mask: Array = None, token_type_ids: Array = None
    ) -> Self:
        """Takes a Hugging Face tokenizer's output, with one text or pair in each sequence.

        Args:
          input_ids: Of shape `(batch, length)`: lists, or any library's arrays, traced ones too.
          attention_mask: 1 for a token and 0 for padding, on either side. By default all 1.
          token_type_ids: By default all 0.

        Returns:
          Sequences that an `Encoder` reads as it would read each text alone.

        Raises:
          InputError: If the shapes differ or are not of two axes, or the mask is not 0s and 1s.

        Example:
          >>> rows = Rows.from_padded([[2, 7, 3], [0, 2, 3]], [[1, 1, 1], [0, 1, 1]])
          >>> rows.positions.tolist(), rows.documents.tolist()
          ([[0, 1, 2], [0, 0, 1]], [[1, 1, 1], [0, 1, 1]])
        """
        ids = _as_batch("input_ids", input_ids)
        zeros = 0 * ids
        mask = zeros + 1 if attention_mask is None else _as_batch("attention_mask", attention_mask)
        segments = zeros if token_type_ids is None else _as_batch("token_type_ids", token_type_ids)
        if not ids.shape == mask.shape == segments.shape:
            raise InputError(f"The shapes differ: {ids.shape}, {mask.shape} and {segments.shape}.")
        if isinstance(mask, np.ndarray) and not np.isin(mask, (0, 1)).all():
            raise InputError("`attention_mask` must hold 1 for a token and 0 for padding.")
        documents = mask.astype(np.int32)
        positions = (documents.cumsum(1, dtype=np.int32) - 1) * documents
        return cls(ids, positions, segments, documents)


def _as_batch(name: str, values: Any) -> Array:
    try:
        array = values if hasattr(values, "__array_namespace__") else np.asarray(values)
    except ValueError:
        raise InputError(f"`{name}` differ in length. Tokenize with `padding=True`.") from None
    if array.ndim != 2:
        raise InputError(f"`{name}` has shape {array.shape}, not (batch, length).")
    return array


class Batch(NamedTuple):
    """Sequences, and what to predict in them.

    The last three fields have shape `(batch, predictions)`.

    Attributes:
      rows: The sequences.
      targets: The indices in each sequence at which the model predicts: the masked positions, a
        text's [CLS], or the first subword of each tagged word.
      labels: The right token id, class or number at each of `targets`. A multi-label head takes a
        further axis, with 1 for each label that applies.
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
