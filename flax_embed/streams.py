"""Helpers for long streams of work."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def chunked(items: Iterable[T], size: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    """Groups `items` into lists, closing each when its sizes add up to `budget`.

    >>> list(chunked(["ab", "c", "defg", "h"], len, 3))
    [['ab', 'c'], ['defg'], ['h']]
    """
    chunk, total = [], 0
    for item in items:
        chunk.append(item)
        total += size(item)
        if total >= budget:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def prefetched(function: Callable[[T], U], items: Iterable[T], *, ahead: int = 2) -> Iterator[U]:
    """Like `map`, but threads work up to `ahead` items in advance."""
    with ThreadPoolExecutor(ahead) as pool:
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
