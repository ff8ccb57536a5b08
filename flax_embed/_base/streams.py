"""Helpers for long streams of work."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def chunked(items: Iterable[T], size: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    """Groups `items` into lists, closing each when its sizes add up to `budget`.

    >>> list(chunked(["ab", "c", "defg", "h"], len, 3))
    [['ab', 'c'], ['defg'], ['h']]
    """
    chunk = []
    total = 0
    for item in items:
        chunk.append(item)
        total += size(item)
        if total >= budget:
            yield chunk
            chunk = []
            total = 0
    if chunk:
        yield chunk


def prefetched(function: Callable[[T], U], items: Iterable[T], *, ahead: int = 2) -> Iterator[U]:
    """Like `map`, but threads work up to `ahead` items in advance. One item starts no thread."""
    remaining = iter(items)
    first = [function(item) for item in itertools.islice(remaining, 1)]
    with ThreadPoolExecutor(ahead) as pool:
        pending = deque(pool.submit(function, item) for item in itertools.islice(remaining, ahead))
        yield from first
        first.clear()
        for item in remaining:
            pending.append(pool.submit(function, item))
            yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
