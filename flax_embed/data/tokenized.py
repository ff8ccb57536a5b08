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
from flax_embed.data.randomness import random_bits
from flax_embed.text.corpus import Corpus
from flax_embed.text.tokenizers.tokenizer import Tokenizer

_LAYOUT = 2  # Part of the cache key: raise it when the files below, or the readers, change.
_CHUNK_CHARACTERS = 1 << 18
_MOST_HELD_OUT = 100_000
_MANY_DOCUMENTS = 100
_STRETCH = 1 << 16


@dataclasses.dataclass(frozen=True, eq=False)
class TokenizedText:
    """Documents as stretches `ids[starts[i]:ends[i]]` of one memory-mapped array."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    counts: np.ndarray
    """How often each id occurs in these documents."""
    opens_word: np.ndarray | None = None
    """Whether each of `ids` is the first piece of its word; kept for whole-word masking."""
    units: tuple[str, ...] = ()
    """What was taken as a document."""

    @property
    def num_tokens(self) -> int:
        """The number of tokens in all documents."""
        return int(self.counts.sum())

    def unknown_rate(self, tokenizer: Tokenizer) -> float:
        """Returns the share of the tokens that `tokenizer` did not know."""
        unknown = 0 if tokenizer.unk_id is None else int(self.counts[tokenizer.unk_id])
        return unknown / self.num_tokens

    def length_percentiles(self) -> dict[str, int]:
        """Returns the documents' lengths with their special tokens: p50, p90, p99 and max."""
        lengths = np.percentile(self.ends - self.starts + 2, [50, 90, 99, 100], method="higher")
        return dict(zip(("p50", "p90", "p99", "max"), lengths.tolist(), strict=True))

    def sample(self, tokens: int = 12_000_000) -> np.ndarray:
        """Returns the documents' ids end to end: all, or stretches of about `tokens` in all."""
        stride = max(len(self.ids) * _STRETCH // tokens, _STRETCH)
        stretches = []
        for low in range(0, len(self.ids), stride):
            ids = self.ids[low : low + _STRETCH]
            near = slice(*np.searchsorted(self.ends, [low, low + len(ids)]) + np.array([0, 1]))
            opened, closed = (
                np.bincount((edges[near] - low).clip(0, len(ids)), minlength=len(ids) + 1)
                for edges in (self.starts, self.ends)
            )
            stretches.append(ids[np.cumsum(opened - closed)[:-1] > 0])
        return np.concatenate(stretches)

    def hold_out(self, share: float = 0.05) -> tuple[Self, Self]:
        """Splits into training text and a held-out `share`, of at most 100,000 tokens.

        Whole documents are held out, or stretches of them where there are few. The choice is the
        same in every run, so that losses compare across seeds.
        """
        return self.split_at(self.held_out_bounds(share))

    def held_out_bounds(self, share: float = 0.05) -> np.ndarray:
        """Returns the start and the end of each stretch that `hold_out` takes, in order."""
        if self.num_tokens < 2:
            raise InputError("The corpus has one token: too little to train on and to hold out.")
        budget = max(min(round(share * self.num_tokens), _MOST_HELD_OUT), 1)
        starts, ends = self.starts, self.ends
        small = (ends - starts)[ends - starts <= budget // 4]
        if len(starts) < _MANY_DOCUMENTS or small.sum() < self.num_tokens / 2:
            stretch = max(budget // 16, min(budget, 128))
            cuts = [np.arange(start, end, stretch) for start, end in zip(starts, ends, strict=True)]
            starts = np.concatenate(cuts)
            ends = np.minimum(starts + stretch, np.repeat(ends, list(map(len, cuts))))
        order = np.argsort(random_bits(np.arange(len(starts))))
        order = order[(ends - starts)[order] <= budget]
        chosen = np.sort(order[np.cumsum((ends - starts)[order]) <= budget])
        return np.stack([starts[chosen], ends[chosen]], axis=1).ravel()

    def split_at(self, bounds: np.ndarray) -> tuple[Self, Self]:
        """Returns the text outside and the text inside the stretches of `held_out_bounds`."""
        starts, ends = bounds[::2], bounds[1::2]
        ids = np.concatenate([self.ids[a:b] for a, b in zip(starts, ends, strict=True)])
        counts = np.bincount(ids, minlength=len(self.counts))
        # What is left begins where a document or a gap begins, and ends likewise.
        first, last = np.sort(np.r_[self.starts, ends]), np.sort(np.r_[self.ends, starts])
        first, last = first[first < last], last[first < last]
        return (
            dataclasses.replace(self, starts=first, ends=last, counts=self.counts - counts),
            dataclasses.replace(self, starts=starts, ends=ends, counts=counts),
        )


def tokenize(
    corpus: Corpus, tokenizer: Tokenizer, *, words: bool = False, allow_unknown: bool = False
) -> TokenizedText:
    """Returns the corpus's ids, from the cache if it has them. `words` also records word starts.

    A corpus of nothing but unknown tokens is refused, unless `allow_unknown`.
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
        """Returns the ids, the places in them where documents start, and the words' flags."""
        texts, opens = zip(*chunk, strict=True)
        encodings = tokenizer.encode_with_offsets(texts) if words else []
        pieces = [encoding.ids for encoding in encodings] if words else tokenizer.encode(texts)
        flags = b"".join((np.diff(e.word_ids, prepend=-1) != 0).tobytes() for e in encodings)
        starts = np.cumsum([0, *map(len, pieces[:-1])], dtype="<i8")[np.array(opens)]
        return np.fromiter(itertools.chain.from_iterable(pieces), dtype), starts, flags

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
