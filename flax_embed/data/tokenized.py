"""A corpus as token ids on disk, keyed by its content and its tokenizer."""

import dataclasses
import itertools
import json
from pathlib import Path
from typing import Self

import numpy as np

from flax_embed._base.caches import cache_entry
from flax_embed._base.errors import InputError
from flax_embed._base.streams import chunked, prefetched
from flax_embed.data.splits import held_out_tokens
from flax_embed.text.corpus import Corpus
from flax_embed.text.tokenizers.tokenizer import Tokenizer

_LAYOUT = 2  # Part of the cache key: raise it when the files below, or the readers, change.
_CHUNK_CHARACTERS = 1 << 18
_STRETCH = 1 << 16


@dataclasses.dataclass(frozen=True, eq=False)
class TokenizedText:
    """Documents as spans `ids[starts[i]:ends[i]]` of one memory-mapped array. See `tokenize`.

    Attributes:
      ids: The whole corpus's token ids, without special tokens.
      starts: Where each document starts in `ids`.
      ends: Where each ends.
      counts: How often each id of the vocabulary occurs in these documents.
      opens_word: Whether each of `ids` is the first subword of its word, for whole-word masking.
      units: What was taken as a document: "line", "block", "file" or "record".

    Example:
      >>> ids = np.array([5, 6, 5])
      >>> text = TokenizedText(ids, np.array([0, 2]), np.array([2, 3]), np.bincount(ids))
      >>> text.num_tokens, text.ids[text.starts[0] : text.ends[0]].tolist()
      (3, [5, 6])
    """

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    counts: np.ndarray
    opens_word: np.ndarray | None = None
    units: tuple[str, ...] = ()

    @property
    def num_tokens(self) -> int:
        """The number of tokens in all documents."""
        return int(self.counts.sum())

    def unknown_rate(self, tokenizer: Tokenizer) -> float:
        """Returns the fraction of the tokens that `tokenizer` did not know."""
        if tokenizer.unk_id is None:
            return 0.0
        return int(self.counts[tokenizer.unk_id]) / self.num_tokens

    def length_percentiles(self) -> dict[str, int]:
        """Returns the documents' lengths with their special tokens: p50, p90, p99 and max."""
        lengths = np.percentile(self.ends - self.starts + 2, [50, 90, 99, 100], method="higher")
        return dict(zip(("p50", "p90", "p99", "max"), lengths.tolist(), strict=True))

    def sample(self, tokens: int = 12_000_000) -> np.ndarray:
        """Returns the documents' ids end to end, or an even sample of them.

        Args:
          tokens: Roughly the most to return. A larger corpus gives evenly spaced spans.

        Returns:
          A flat array of ids, as `from_contexts` takes.

        Example:
          >>> ids = np.array([5, 6, 7, 8])
          >>> TokenizedText(ids, np.array([0, 3]), np.array([2, 4]), np.bincount(ids)).sample()
          array([5, 6, 8])
        """
        stride = max(len(self.ids) * _STRETCH // tokens, _STRETCH)
        spans = []
        for low in range(0, len(self.ids), stride):
            ids = self.ids[low : low + _STRETCH]
            near = slice(*np.searchsorted(self.ends, [low, low + len(ids)]) + np.array([0, 1]))
            opened, closed = (
                np.bincount((edges[near] - low).clip(0, len(ids)), minlength=len(ids) + 1)
                for edges in (self.starts, self.ends)
            )
            spans.append(ids[np.cumsum(opened - closed)[:-1] > 0])
        return np.concatenate(spans)

    def hold_out(self, share: float = 0.05) -> tuple[Self, Self]:
        """Splits the text into a training part and a held-out part.

        Whole documents are held out, or spans of them where they are few or long. The choice is
        the same in every run, so that losses compare across seeds.

        Args:
          share: The fraction of the tokens to hold out, up to 100,000 tokens.

        Returns:
          The training text and the held-out text, which share one array of ids.

        Raises:
          InputError: If the text is a single token.

        Example:
          >>> ids, edges = np.full(2000, 5), np.arange(0, 2001, 10)  # 200 documents.
          >>> text = TokenizedText(ids, edges[:-1], edges[1:], np.bincount(ids))
          >>> [len(part.starts) for part in text.hold_out()]
          [190, 10]
        """
        return self.split_at(self.held_out_bounds(share))

    def held_out_bounds(self, share: float = 0.05) -> np.ndarray:
        """Returns the start and the end of each span that `hold_out` takes, in order."""
        return held_out_tokens(self.starts, self.ends, share)

    def split_at(self, bounds: np.ndarray) -> tuple[Self, Self]:
        """Returns the text outside and the text inside the spans of `held_out_bounds`."""
        starts, ends = bounds.reshape(-1, 2).T
        ids = np.concatenate([self.ids[a:b] for a, b in zip(starts, ends, strict=True)])
        counts = np.bincount(ids, minlength=len(self.counts))
        # What is left begins where a document or a gap begins, and ends likewise.
        edges = np.sort([np.r_[self.starts, ends], np.r_[self.ends, starts]])
        first, last = edges.compress(edges[0] < edges[1], axis=1)
        return (
            dataclasses.replace(self, starts=first, ends=last, counts=self.counts - counts),
            dataclasses.replace(self, starts=starts, ends=ends, counts=counts),
        )


def tokenize(
    corpus: Corpus, tokenizer: Tokenizer, *, words: bool = False, allow_unknown: bool = False
) -> TokenizedText:
    """Tokenizes a corpus on all cores, or finds its ids in the cache.

    The cache is keyed by the files' contents and the tokenizer's rules, not by their names.

    Args:
      corpus: The text.
      tokenizer: Its tokenizer.
      words: Also records where words start, so that `training_batch` masks whole words.
      allow_unknown: Accepts a corpus of nothing but unknown tokens.

    Returns:
      The memory-mapped ids, with the documents' `starts` and `ends` and each id's `counts`.

    Raises:
      InputError: If the tokenizer knows none of the text, or a file cannot be read or changes
        meanwhile.

    Example::

      corpus = fe.Corpus("books/")
      text, held_out = fe.tokenize(corpus, fe.corpus_tokenizer(corpus)).hold_out()
    """
    key = f"{_LAYOUT} {corpus.cache_key} {tokenizer.digest} {words}"
    dtype = np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")

    def build(folder: Path) -> str:
        _write(folder, corpus, tokenizer, dtype, words)
        corpus.check_unchanged()
        return json.dumps(sorted(set(corpus.units)))

    folder = cache_entry("tokens", key, "units.json", build)
    counts = np.fromfile(folder / "counts", "<i8")
    if not (counts if allow_unknown else counts[tokenizer.ordinary_ids]).any():
        raise InputError(f"{corpus.name} holds no text that the tokenizer knows.")
    ids = np.asarray(np.memmap(folder / "ids", dtype, "r"))
    bounds = np.r_[np.fromfile(folder / "starts", "<i8"), len(ids)]
    bounds = bounds[np.diff(bounds, prepend=-1) > 0]  # Drops the empty documents.
    return TokenizedText(
        ids,
        bounds[:-1],
        bounds[1:],
        counts,
        np.asarray(np.memmap(folder / "words", bool, "r")) if words else None,
        tuple(json.loads((folder / "units.json").read_text())),
    )


def _write(
    folder: Path, corpus: Corpus, tokenizer: Tokenizer, dtype: np.dtype, words: bool
) -> None:
    def encode(chunk: list[tuple[str, bool]]) -> tuple[np.ndarray, np.ndarray, bytes]:
        """Returns the ids, the offsets in them where documents start, and the words' flags."""
        texts, opens = zip(*chunk, strict=True)
        encodings = tokenizer.encode_with_offsets(texts) if words else []
        ids = [encoding.ids for encoding in encodings] if words else tokenizer.encode(texts)
        flags = b"".join((np.diff(e.word_ids, prepend=-1) != 0).tobytes() for e in encodings)
        starts = np.cumsum([0, *map(len, ids[:-1])], dtype="<i8")[np.array(opens)]
        return np.fromiter(itertools.chain.from_iterable(ids), dtype), starts, flags

    counts = np.zeros(tokenizer.size, "<i8")
    chunks = chunked(corpus.passages(), lambda passage: len(passage[0]), _CHUNK_CHARACTERS)
    with (
        (folder / "ids").open("wb") as id_file,
        (folder / "starts").open("wb") as start_file,
        (folder / "words").open("wb") as word_file,
    ):
        for ids, starts, flags in prefetched(encode, chunks):
            id_file.write(ids.tobytes())
            start_file.write((starts + counts.sum()).tobytes())
            word_file.write(flags)
            counts += np.bincount(ids, minlength=len(counts))
    (folder / "counts").write_bytes(counts.tobytes())
