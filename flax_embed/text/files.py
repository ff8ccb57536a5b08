"""The one place where a user's file becomes lines of text."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import webencodings

from flax_embed.errors import InputError
from flax_embed.storage import local_path

_BLOCK_BYTES = 1 << 20
_LONGEST_LINE = 1 << 30  # Bytes. A line is held in memory whole.


def suffix(path: Path) -> str:
    """Returns the file's extension in lower case, looking through `.gz`.

    >>> suffix(Path("Notes.JSONL.gz"))
    '.jsonl'
    """
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_file(path: Path) -> None:
    """Raises unless `path` is a file that can be read more than once."""
    if not local_path(path).is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}.")


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """Opens a file, through gzip if its name ends in `.gz`."""
    check_file(path)
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from None


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """Yields the lines of a file without their ends. A byte-order mark overrides `encoding`."""
    if webencodings.lookup(encoding) is None:
        raise InputError(f"`encoding={encoding!r}` is unknown. Try gbk, big5 or windows-1252.")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number = 1
    unfinished: list[str] = []
    with open_bytes(path) as file:
        blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
        try:
            for text in webencodings.iter_decode(blocks, encoding, errors="strict")[0]:
                if "\0" in text:
                    raise InputError(
                        f"{path} holds NUL bytes, so it is not text. "
                        "If it is UTF-16, pass `--encoding utf-16le`."
                    )
                *lines, rest = newlines.decode(text).split("\n")
                if lines:
                    lines[0] = "".join([*unfinished, lines[0]])
                    unfinished.clear()
                unfinished.append(rest)
                if len(unfinished) * _BLOCK_BYTES > _LONGEST_LINE:
                    raise InputError(
                        f"{path}, line {number}, is longer than the limit of "
                        f"{_LONGEST_LINE / 2**30:g} GiB. Add line breaks."
                    )
                number += len(lines)
                yield from lines
        except UnicodeDecodeError as error:
            number += error.object[: error.start].count(b"\n")
            raise InputError(
                f"{path}, line {number}, is not valid {error.encoding}. "
                "Name the file's encoding with `--encoding`, such as gbk or windows-1252."
            ) from None
    if last := "".join(unfinished):
        yield last


def read_records(path: Path, encoding: str = "utf-8") -> Iterator[tuple[int, Any]]:
    """Yields the line number and the value of each record in a JSON Lines file."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                message = f"{path}, line {number}, is not one whole JSON record: {error.msg}."
                raise InputError(message) from None


def read_json(path: Path, *, optional: bool = False) -> Any:
    """Returns the contents of a JSON file, or `{}` for an optional one that is absent."""
    if optional and not path.exists():
        return {}
    check_file(path)
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def well_formed(text: str) -> str:
    """Replaces lone surrogates, which JSON and Python can spell but which are not characters."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)
