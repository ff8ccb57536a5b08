"""Whole texts as model inputs: windows over long ones, and several short ones in a sequence."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from flax_embed._base.errors import InputError
from flax_embed.data.batch import Batch, Rows
from flax_embed.text.tokenizers.tokenizer import Tokenizer

_FIRST = np.broadcast_to(0, 1)  # Read-only, and shared by all examples.


class Example(NamedTuple):
    """One input, special tokens included, and the indices at which an output is wanted."""

    ids: np.ndarray
    segments: np.ndarray
    targets: np.ndarray
    labels: np.ndarray


class Window(NamedTuple):
    """Tokens `start:end` of a text. Its outputs count for `first:last`, which has most context."""

    start: int
    end: int
    first: int
    last: int


def windows(tokens: int, max_length: int, *, truncate: bool = False) -> list[Window]:
    """Covers a text with full windows that overlap by a quarter or more, or cuts it to one.

    >>> windows(12, 10)
    [Window(start=0, end=8, first=0, last=6), Window(start=4, end=12, first=6, last=12)]
    """
    width = max_length - 2
    if width < 1:
        raise InputError(f"`max_length={max_length}` leaves no room between [CLS] and [SEP].")
    if tokens <= width or truncate:
        return [Window(0, min(tokens, width), 0, min(tokens, width))]
    gaps = -(-(tokens - width) // (width - width // 4))
    starts = [(tokens - width) * index // gaps for index in range(gaps + 1)]
    cuts = [0, *((a + b + width) // 2 for a, b in itertools.pairwise(starts)), tokens]
    return [Window(start, start + width, *cuts[i : i + 2]) for i, start in enumerate(starts)]


def cut_pair(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns how many tokens each text of a pair keeps, the longer being cut first.

    >>> cut_pair(3, 20, 10), cut_pair(20, 9, 11)
    ((3, 7), (6, 5))
    """
    if first > second:
        return cut_pair(second, first, room)[::-1]
    kept = min(first, room // 2)
    return kept, min(second, room - kept)


def text_example(
    tokenizer: Tokenizer, ids: Sequence[int], pair: Sequence[int] | None = None, label: float = 0
) -> Example:
    """Returns a text or a pair, whose one output is at its [CLS]."""
    wrapped, segments = tokenizer.wrap(ids, pair)
    labels = np.array([label])
    return Example(np.array(wrapped, np.int32), np.array(segments, np.int8), _FIRST, labels)


def token_examples(
    tokenizer: Tokenizer,
    ids: ArrayLike,
    covering: Sequence[Window],
    positions: ArrayLike,
    labels: ArrayLike = 0,
) -> list[Example]:
    """Returns the windows over a text whose outputs count for any of `positions`, in order."""
    ids = np.asarray(ids, int)
    positions = np.asarray(positions, int)
    labels = np.broadcast_to(labels, positions.shape)
    examples = []
    for start, end, first, last in covering:
        own = slice(*np.searchsorted(positions, [first, last]))
        if own.stop > own.start:
            shown = np.concatenate([[tokenizer.cls_id], ids[start:end], [tokenizer.sep_id]])
            targets = positions[own] - start + 1
            examples.append(Example(shown, np.zeros_like(shown), targets, labels[own]))
    return examples


def pack_examples(examples: Sequence[Example], length: int, slots: int) -> list[list[int]]:
    """Packs examples into sequences of `length` tokens and `slots` outputs: best-fit decreasing."""
    sequences: list[list[int]] = []
    spare: list[tuple[int, int, int]] = []  # A sequence's free tokens, negated index, free slots.
    for index in sorted(range(len(examples)), key=lambda i: -len(examples[i].ids)):
        tokens = len(examples[index].ids)
        outputs = len(examples[index].targets)
        best = bisect.bisect_left(spare, (tokens, -len(sequences)))
        if best < len(spare) and spare[best][2] >= outputs:
            room, number, free_slots = spare.pop(best)
        else:
            room, number, free_slots = length, -len(sequences), slots
            sequences.append([])
        sequences[-number].append(index)
        if free_slots > outputs and room > tokens:
            bisect.insort(spare, (room - tokens, number, free_slots - outputs))
    return sequences


def collate(groups: Sequence[Sequence[Example]], length: int, slots: int, *, pad_id: int) -> Batch:
    """Makes a sequence of each group of examples, whose outputs follow each other from slot 0."""
    rows = Rows(*np.zeros((4, len(groups), length), np.int32))
    rows.ids[:] = pad_id
    firsts = [example.labels for group in groups for example in group[:1]]
    continuous = any(labels.dtype.kind == "f" for labels in firsts)
    each = (
        firsts[0].shape[1:] if firsts else ()
    )  # Several labels at once are a vector of 0s and 1s.
    targets = np.zeros((len(groups), slots), np.int32)
    labels = np.zeros((*targets.shape, *each), np.float32 if continuous else np.int32)
    weights = np.zeros(targets.shape, np.float32)
    for index, group in enumerate(groups):
        start = slot = 0
        for document, example in enumerate(group, 1):
            tokens = np.s_[index, start : start + len(example.ids)]
            rows.ids[tokens] = example.ids
            rows.positions[tokens] = np.arange(len(example.ids))
            rows.segments[tokens] = example.segments
            rows.documents[tokens] = document
            outputs = np.s_[index, slot : slot + len(example.targets)]
            targets[outputs] = example.targets + start
            labels[outputs] = example.labels
            weights[outputs] = 1
            start += len(example.ids)
            slot += len(example.targets)
    return Batch(rows, targets, labels, weights)


def drop_tokens(batch: Batch, dropped: np.ndarray, *, pad_id: int) -> Batch:
    """Takes tokens out, but never a target. The others close up, and keep their positions."""
    dropped = dropped.copy()
    np.put_along_axis(dropped, batch.targets, False, axis=1)
    order = np.argsort(dropped, axis=1, stable=True)
    padding = Rows(pad_id, 0, 0, 0)
    blanked = (np.where(dropped, blank, x) for x, blank in zip(batch.rows, padding, strict=True))
    rows = Rows(*(np.take_along_axis(x, order, axis=1) for x in blanked))
    moved = np.take_along_axis(dropped.cumsum(1, dtype=np.int32), batch.targets, axis=1)
    return batch._replace(rows=rows, targets=batch.targets - moved)
