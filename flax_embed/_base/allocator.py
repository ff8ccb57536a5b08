"""A setting of the C library's allocator. It needs no JAX, so a benchmark's peer can share it."""

import ctypes
import platform

# Parameter numbers from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4
_THREAD_HEAP_BYTES = 64 << 20


def keep_freed_memory() -> None:
    """Stops glibc from unmapping large buffers, whose pages each CPU step would fault in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        # Threads keep their heaps. One arena for all would too, but halves a tokenizer's speed.
        mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)
