"""Whole texts as model inputs: windows over long ones, and several short ones to a row."""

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
    """One input, special tokens included, and the columns at which an output is wanted."""

    ids: np.ndarray
    segments: np.ndarray
    targets: np.ndarray
    labels: np.ndarray


class Window(NamedTuple):
    """Tokens `start:end` of a text. It answers for `first:last`, where it has the most context."""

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
    """Returns a text or a pair, with one target: its [CLS]."""
    wrapped, segments = tokenizer.wrap(ids, pair)
    return Example(
        np.array(wrapped, np.int32),
        np.array(segments, np.int8),
        _FIRST,
        np.array([label]),
    )


def token_examples(
    tokenizer: Tokenizer,
    ids: ArrayLike,
    covering: Sequence[Window],
    places: ArrayLike,
    labels: ArrayLike = 0,
) -> list[Example]:
    """Returns the windows over a text that answer for any of the tokens at `places`, in order."""
    ids, places = np.asarray(ids, int), np.asarray(places, int)
    labels, examples = np.broadcast_to(labels, places.shape), []
    for start, end, first, last in covering:
        mine = slice(*np.searchsorted(places, [first, last]))
        if mine.stop > mine.start:
            shown = np.concatenate([[tokenizer.cls_id], ids[start:end], [tokenizer.sep_id]])
            examples.append(
                Example(shown, np.zeros_like(shown), places[mine] - start + 1, labels[mine])
            )
    return examples


def pack_examples(examples: Sequence[Example], length: int, slots: int) -> list[list[int]]:
    """Groups examples into rows of `length` tokens and `slots` targets: best fit, longest first."""
    rows: list[list[int]] = []
    spare: list[
        tuple[int, int, int]
    ] = []  # Each open row's free tokens, negated number, free slots.
    for index in sorted(range(len(examples)), key=lambda i: -len(examples[i].ids)):
        tokens, targets = len(examples[index].ids), len(examples[index].targets)
        place = bisect.bisect_left(spare, (tokens, -len(rows)))
        if place < len(spare) and spare[place][2] >= targets:
            room, number, free_slots = spare.pop(place)
        else:
            room, number, free_slots = length, -len(rows), slots
            rows.append([])
        rows[-number].append(index)
        if free_slots > targets and room > tokens:
            bisect.insort(spare, (room - tokens, number, free_slots - targets))
    return rows


def collate(rows: Sequence[Sequence[Example]], length: int, slots: int, *, pad_id: int) -> Batch:
    """Lays examples out in a batch. Within a row, their targets follow each other from slot 0."""
    packed = Rows(*np.zeros((4, len(rows), length), np.int32))
    packed.ids[:] = pad_id
    fractional = any(example.labels.dtype.kind == "f" for row in rows for example in row[:1])
    batch = Batch(
        packed,
        targets=np.zeros((len(rows), slots), np.int32),
        labels=np.zeros((len(rows), slots), np.float32 if fractional else np.int32),
        weights=np.zeros((len(rows), slots), np.float32),
    )
    for row, members in enumerate(rows):
        column = slot = 0
        for number, example in enumerate(members, 1):
            here = row, slice(column, column + len(example.ids))
            packed.ids[here], packed.segments[here] = example.ids, example.segments
            packed.positions[here], packed.documents[here] = np.arange(len(example.ids)), number
            here = row, slice(slot, slot + len(example.targets))
            batch.targets[here], batch.labels[here] = example.targets + column, example.labels
            batch.weights[here] = 1
            column, slot = column + len(example.ids), slot + len(example.targets)
    return batch
