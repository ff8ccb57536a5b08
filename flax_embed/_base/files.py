"""The one place where a user's file becomes lines of text."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import webencodings

from flax_embed._base.errors import InputError
from flax_embed._base.storage import local_path

_BLOCK_BYTES = 1 << 20
_LONGEST_LINE = 1 << 30  # Bytes. A line is held in memory whole.
_LINE_END = re.compile(r"\r?\r\n")  # Python's `csv` writes "\r\r\n" on Windows.
_NOT_TEXT = {
    "a spreadsheet. Save it as CSV": (".xlsx", ".xlsm", ".xls", ".ods", ".numbers"),
    "a formatted document. Save it as plain text": (".pdf", ".docx", ".doc", ".odt", ".epub"),
    "an archive. Unpack it": (".zip", ".tar", ".tgz", ".7z", ".rar"),
    "a pickle, which can run code. Save it as CSV or Parquet": (".pkl", ".pickle"),
    "in Arrow's format. Save it as Parquet": (".arrow", ".feather"),
}


def _open_zstandard(path: Path) -> io.BufferedIOBase:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))


_COMPRESSIONS: dict[str, tuple[str, Callable[[Path], Any]]] = {
    ".gz": ("gzip", gzip.open),
    ".bz2": ("bzip2", bz2.open),
    ".xz": ("xz", lzma.open),
    ".zst": ("Zstandard", _open_zstandard),
}


def suffix(path: Path) -> str:
    """Returns the file's extension in lower case, looking through that of its compression.

    >>> suffix(Path("Notes.JSONL.gz"))
    '.jsonl'
    """
    compressed = path.suffix.lower() in _COMPRESSIONS
    return Path(path.stem if compressed else path.name).suffix.lower()


def check_file(path: Path) -> None:
    """Raises unless `path` is a file that can be read more than once."""
    if not local_path(path).is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}.")


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """Opens a file, and decompresses it if its name says so."""
    check_file(path)
    for cause, suffixes in _NOT_TEXT.items():
        if suffix(path) in suffixes:
            raise InputError(f"{path} is {cause}.")
    if path.suffix.lower() not in _COMPRESSIONS:
        with path.open("rb") as file:
            yield file
        return
    compression, opener = _COMPRESSIONS[path.suffix.lower()]
    try:
        with opener(path) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # The machine's fault, not the file's.
            raise
        raise InputError(f"{path} is not a whole {compression} file: {error}") from None


def codec(encoding: str) -> webencodings.Encoding:
    """Returns the encoding that the web or Python knows by this name."""
    try:
        found = webencodings.lookup(encoding)
        name = (found.codec_info if found else codecs.lookup(encoding)).name
        "".encode(name)  # Refuses Python's codecs that are not for text.
    except (LookupError, ValueError):
        raise InputError(
            f"`encoding={encoding!r}` is unknown. Try gbk, big5 or windows-1252."
        ) from None
    if name in ("gbk", "gb2312"):  # Files called that often use their superset.
        return webencodings.lookup("gb18030")
    return found or webencodings.Encoding(name, codecs.lookup(name))


def _blocks(file: io.BufferedIOBase, encoding: str) -> Iterator[str]:
    """Yields a file's text in blocks, with "\\n" for every line end."""
    raw = iter(lambda: file.read(_BLOCK_BYTES), b"")
    held = ""  # Carriage returns at the end of a block, which a line feed may follow.
    for block in webencodings.iter_decode(raw, codec(encoding), errors="strict")[0]:
        text = held + block
        held = text[-2:][len(text[-2:].rstrip("\r")) :]
        text = text.removesuffix(held)
        if "\r" in text:
            text = _LINE_END.sub("\n", text).replace("\r", "\n")
        yield text
    yield "\n" * len(held)


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """Yields the lines of a file without their ends. A byte-order mark overrides `encoding`."""
    number = 1
    unfinished: list[str] = []
    with open_bytes(path) as file:
        try:
            for text in _blocks(file, encoding):
                if "\0" in text:
                    raise _nul_error(path, number + text.partition("\0")[0].count("\n"))
                *lines, rest = text.split("\n")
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
                "Name the file's encoding with `encoding`, such as gbk or windows-1252."
            ) from None
    last = "".join(unfinished)
    unfinished.clear()
    if last:
        yield last


def _nul_error(path: Path, line: int) -> InputError:
    remedy = "Delete it"
    if line <= 2:  # UTF-16 has one by the first line's end.
        remedy += " or, if the file is UTF-16, pass `encoding='utf-16le'`"
    return InputError(f"{path}, line {line}, holds a NUL byte, which is not text. {remedy}.")


def numbered_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yields each line with its number, less the byte-order marks that joining files leaves."""
    return enumerate((line.removeprefix("\ufeff") for line in read_lines(path, encoding)), 1)


def read_json_lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """Yields the line number and the value of each record in a JSON Lines file."""
    lines = numbered_lines(path, encoding)
    return ((number, _parse_json(path, number, line)) for number, line in lines if line.strip())


def read_json_array(path: Path, encoding: str) -> list[Any] | None:
    """Returns the records of a file that is one JSON array, or None if it starts otherwise."""
    if not next(filter(None, map(str.strip, read_lines(path, encoding))), "").startswith("["):
        return None
    return _parse_json(path, 1, "\n".join(line for _, line in numbered_lines(path, encoding)))


def _parse_json(path: Path, first_line: int, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}, is not a whole JSON record: "
            f"{error.msg}. The file needs a record on each line, or one array of records."
        ) from None
    except RecursionError:
        raise InputError(f"{path}, line {first_line}, is nested too deeply to read.") from None


def read_json(path: Path) -> Any:
    """Returns the contents of a JSON file."""
    check_file(path)
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def well_formed(text: str) -> str:
    """Replaces lone surrogates, which JSON and Python can spell but which are not characters."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)
