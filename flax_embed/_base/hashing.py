"""Short names for content. Stored runs and models record them, so their values must not change."""

import hashlib
import zlib
from collections.abc import Iterable


def digest(content: str | bytes, length: int = 32) -> str:
    """Returns the first `length` hex digits of the SHA-256, to tell one input from another.

    >>> digest("abc", 8)
    'ba7816bf'
    """
    data = content.encode() if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:length]


def checksum(blocks: Iterable[bytes | memoryview]) -> str:
    """Returns the CRC-32 of the blocks end to end, which detects damage and is much faster.

    >>> checksum([b"1234", b"56789"])
    'cbf43926'
    """
    crc = 0
    for block in blocks:
        crc = zlib.crc32(block, crc)
    return f"{crc:08x}"
