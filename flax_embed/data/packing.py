"""Packs documents into full rows, splitting a document where that fills a row."""

import numpy as np
from numpy.typing import ArrayLike

from flax_embed._base.errors import InputError
from flax_embed.data.batch import Rows
from flax_embed.data.tokenized import TokenizedText
from flax_embed.text.tokenizers.tokenizer import Tokenizer


class PackedText:
    """Any row of a corpus, computed from its number.

    Picture all documents on one tape, with two free slots between neighbours. A row is the next
    `length - 2` slots of that tape, with one more at each end. The slot before each run of text
    becomes [CLS], the slot after it [SEP], and any other is padding. So every token is in exactly
    one row, and no index of rows is needed.
    """

    def __init__(self, text: TokenizedText, tokenizer: Tokenizer, length: int) -> None:
        if length < 3:
            raise InputError(f"`max_length={length}` leaves no room between [CLS] and [SEP].")
        self.text, self.tokenizer, self.length = text, tokenizer, length
        self._tape_starts = np.r_[0, np.cumsum(text.ends - text.starts + 2)]
        self._num_rows = -(-int(self._tape_starts[-1]) // (length - 2))

    def __len__(self) -> int:
        return self._num_rows

    def rows(self, numbers: np.ndarray, shifts: ArrayLike = 0) -> tuple[Rows, np.ndarray]:
        """Returns rows, and for each token the column at which its word starts.

        In a text that was cached without its words, each token counts as one. `shifts` turn the
        tape, so that documents split in other places.
        """
        text, width = self.text, self.length - 2
        slots = ((numbers * width + shifts)[:, None] + np.arange(width)) % (len(self) * width)
        document = np.searchsorted(self._tape_starts[:-1], slots, side="right") - 1
        source = text.starts[document] + slots - self._tape_starts[document]
        inner = source < text.ends[document]
        source = source[inner]

        is_text = np.pad(inner, ((0, 0), (1, 1)))
        is_cls = ~is_text & np.roll(is_text, -1, axis=1)
        is_sep = ~is_text & np.roll(is_text, 1, axis=1)
        real, columns = is_text | is_cls | is_sep, np.arange(self.length, dtype=np.int32)

        ids = np.full(is_text.shape, self.tokenizer.pad_id, np.int32)
        ids[is_text], ids[is_cls] = text.ids[source], self.tokenizer.cls_id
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
