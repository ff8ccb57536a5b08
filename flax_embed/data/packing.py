"""Packs documents into full sequences, splitting a document where that fills one."""

import numpy as np
from numpy.typing import ArrayLike

from flax_embed._base.errors import InputError
from flax_embed.data.batch import Rows
from flax_embed.data.tokenized import TokenizedText
from flax_embed.text.tokenizers.tokenizer import Tokenizer


class PackedText:
    """A corpus as packed sequences of one length, each computed from its index.

    Lay all documents end to end in one stream, with two free slots between neighbours. A sequence
    is the next `length - 2` slots of that stream, with one more at each end. The slot before each
    run of text becomes [CLS], the slot after it [SEP], and any other is padding. So every token is
    in exactly one sequence, and nothing is stored for a sequence. `len` gives their number.

    Args:
      text: A result of `tokenize`.
      tokenizer: Gives the special tokens' ids.
      length: The sequence length, special tokens included.

    Raises:
      InputError: If `length` is below 3.

    Example:
      >>> from flax_embed.text.tokenizers.tokenizer import BERT_SPECIAL_TOKENS, wordpiece_backend
      >>> tokenizer = Tokenizer(wordpiece_backend([*BERT_SPECIAL_TOKENS, "a", "b"]))
      >>> ids = np.array([5, 6, 5])  # Two documents: "a b" and "a".
      >>> text = TokenizedText(ids, np.array([0, 2]), np.array([2, 3]), np.bincount(ids))
      >>> rows, _ = PackedText(text, tokenizer, 9).rows(np.array([0]))
      >>> tokenizer.decode(rows.ids[0])
      '[CLS] a b [SEP] [CLS] a [SEP] [PAD] [PAD]'
    """

    def __init__(self, text: TokenizedText, tokenizer: Tokenizer, length: int) -> None:
        if length < 3:
            raise InputError(f"`max_length={length}` leaves no room between [CLS] and [SEP].")
        self.text = text
        self.tokenizer = tokenizer
        self.length = length
        self._stream_starts = np.r_[0, np.cumsum(text.ends - text.starts + 2)]

    def __len__(self) -> int:
        return -(-int(self._stream_starts[-1]) // (self.length - 2))

    def rows(self, indices: np.ndarray, shifts: ArrayLike = 0) -> tuple[Rows, np.ndarray]:
        """Returns some sequences, and for each token the index at which its word starts.

        In a text that was cached without its words, each token counts as one. `shifts` rotate the
        stream, so that documents are split elsewhere.
        """
        text = self.text
        width = self.length - 2
        slots = ((indices * width + shifts)[:, None] + np.arange(width)) % (len(self) * width)
        document = np.searchsorted(self._stream_starts[:-1], slots, side="right") - 1
        source = text.starts[document] + slots - self._stream_starts[document]
        inner = source < text.ends[document]
        source = source[inner]

        is_text = np.pad(inner, ((0, 0), (1, 1)))
        is_cls = ~is_text & np.roll(is_text, -1, axis=1)
        is_sep = ~is_text & np.roll(is_text, 1, axis=1)
        real = is_text | is_cls | is_sep
        columns = np.arange(self.length, dtype=np.int32)

        ids = np.full(is_text.shape, self.tokenizer.pad_id, np.int32)
        ids[is_text] = text.ids[source]
        ids[is_cls] = self.tokenizer.cls_id
        ids[is_sep] = self.tokenizer.sep_id
        opens_word = np.ones(is_text.shape, bool)
        if text.opens_word is not None:
            opens_word[is_text] = text.opens_word[source]
        rows = Rows(
            ids=ids,
            positions=(columns - np.maximum.accumulate(columns * is_cls, axis=1)) * real,
            segments=np.zeros_like(ids),
            documents=np.cumsum(is_cls, axis=1, dtype=np.int32) * real,
        )
        return rows, np.maximum.accumulate(columns * opens_word, axis=1)
