"""Word-vector files: GloVe, word2vec text and binary, and fastText's `.vec`."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from flax_embed._base.errors import InputError
from flax_embed._base.files import open_bytes, suffix
from flax_embed._base.overwriting import check_replaceable, holds_npy_vectors
from flax_embed._base.storage import PathLike, local_path, replacing, write_text
from flax_embed.text.result_files import spreadsheet_text

_BLOCK_BYTES = 1 << 24
_HEADER = re.compile(rb"\s*(\d+)[ \t]+(\d+)\s*")
_NUMBER = re.compile(rb"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_FASTTEXT_MODEL = (793712314).to_bytes(4, "little")

Block = tuple[list[bytes], np.ndarray]


def read_word_vectors(path: PathLike) -> tuple[list[str], np.ndarray]:
    """Reads GloVe, word2vec or fastText `.vec` vectors, for `init.from_vectors`.

    Of a repeated word the first vector is kept. Words are UTF-8; since word2vec cuts long words in
    mid-character, a broken character reads as U+FFFD.

    Args:
      path: A file, which may be compressed. A name ending in `.bin` is word2vec's binary format;
        any other is text, with or without a first line of counts.

    Returns:
      The words, and their float32 vectors with shape `(words, features)`.

    Raises:
      InputError: If the file is incomplete, or an entry is not a word and finite numbers.

    Example:
      >>> import tempfile
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     _ = Path(folder, "glove.txt").write_text("cat 1 0\\ndog 0.5 2")
      ...     words, vectors = read_word_vectors(Path(folder, "glove.txt"))
      >>> words, vectors.tolist()
      (['cat', 'dog'], [[1.0, 0.0], [0.5, 2.0]])
    """
    path = Path(path)
    with open_bytes(path) as file:
        top = file.readline().removeprefix(codecs.BOM_UTF8)
        while top.isspace() and (line := file.readline()):
            top += line
        lines = top.splitlines()  # `readline` does not stop at a lone carriage return.
        filled = ((n, line) for n, line in enumerate(lines, 1) if line.strip())
        number, first = next(filled, (0, b""))
        if first.startswith(_FASTTEXT_MODEL):
            raise InputError(f"{path} is a whole fastText model. Use its `.vec` file.")
        if b"\0" in first:
            raise InputError(f"{path} is neither UTF-8 text nor in word2vec's binary format.")
        header = _HEADER.fullmatch(first)
        promised, width = map(int, header.groups()) if header else (None, _width(first))
        if suffix(path) == ".bin" and promised is not None:
            blocks = [_binary(file.read(), path, promised, width)]
        else:
            skipped = number if header else 0
            blocks = list(_text(file, lines[skipped:], path, width, skipped + 1))
    words = [word.decode(errors="replace") for block, _ in blocks for word in block]
    if promised not in (None, len(words)):
        raise InputError(f"{path} promises {promised:,} words but ends after entry {len(words):,}.")
    if not words:
        raise InputError(f"{path} holds no vectors.")
    table = np.concatenate([vectors for _, vectors in blocks])
    firsts = dict(zip(reversed(words), range(len(words) - 1, -1, -1), strict=True))
    if len(firsts) == len(words):
        return words, table
    kept = sorted(firsts.values())
    return [words[index] for index in kept], table[kept]


def _width(line: bytes) -> int:
    """Counts the numbers that end a line, since its word may have spaces inside."""
    cells = line.split()[1:]
    return len(list(itertools.takewhile(_NUMBER.fullmatch, reversed(cells)))) or len(cells)


def _text(
    file: io.BufferedIOBase, lines: list[bytes], path: Path, width: int, number: int
) -> Iterator[Block]:
    while lines := lines + b"".join(file.readlines(_BLOCK_BYTES)).splitlines():
        yield _parse_quickly(lines, width) or _parse_carefully(lines, path, width, number)
        number += len(lines)
        lines = []


def _parse_quickly(lines: list[bytes], width: int) -> Block | None:
    """Parses on all cores with Arrow, if each line is a word and `width` finite numbers."""
    import pyarrow
    import pyarrow.csv

    names = [str(column) for column in range(width + 1)]
    types = dict.fromkeys(names, pyarrow.float32()) | {"0": pyarrow.binary()}
    try:
        table = pyarrow.csv.read_csv(
            # The empty line keeps Arrow from taking a first word's U+FEFF for a byte-order mark.
            pyarrow.py_buffer(b"\n".join([b"", *map(bytes.rstrip, lines), b""])),
            pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 21),
            pyarrow.csv.ParseOptions(delimiter=" ", quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[]),
        )
    except pyarrow.ArrowInvalid:
        return None
    if not (width > 0 and len(table)):
        return None
    numbers = table.drop_columns("0").to_batches()
    vectors = np.concatenate([batch.to_tensor().to_numpy() for batch in numbers if len(batch)])
    return (table["0"].to_pylist(), vectors) if np.isfinite(vectors).all() else None


def _parse_carefully(lines: list[bytes], path: Path, width: int, start: int) -> Block:
    """Takes tabs, and words with spaces inside as GloVe 840B has, or says which line is wrong."""
    words = []
    vectors = []
    for number, line in enumerate(lines, start):
        if not line.strip():
            continue
        word, *cells = line.rsplit(None, max(width, 1))
        try:
            vector = np.array(cells, np.float32)
        except ValueError:
            vector = np.empty(0, np.float32)
        surplus = re.search(rb"\s[-+]?\d*[.,]?\d+(e[-+]?\d+)?$", word, re.IGNORECASE)
        if len(vector) != width or not width or surplus or not np.isfinite(vector).all():
            raise InputError(
                f"{path}, line {number}, is not a word and {width} finite numbers: "
                f"{line[:60].decode(errors='replace').strip()!r}."
            )
        words.append(word)
        vectors.append(vector)
    return words, np.array(vectors, np.float32).reshape(len(vectors), max(width, 0))


def _binary(data: bytes, path: Path, count: int, width: int) -> Block:
    words = []
    vectors = []
    start = 0
    view = memoryview(data)
    for entry in range(1, count + 1):
        space = data.find(b" ", start)
        end = space + 1 + 4 * width
        if space < 0 or end > len(data):
            raise InputError(f"{path} ends inside entry {entry:,} of {count:,}.")
        words.append(data[start:space].lstrip(b"\n"))
        vectors.append(view[space + 1 : end])
        start = end
    if data[start:].strip():
        raise InputError(f"{path} goes on after its {count:,} entries. If it is text, rename it.")
    table = np.frombuffer(b"".join(vectors), "<f4").reshape(count, width)
    if (bad := np.flatnonzero(~np.isfinite(table).all(1))).size:
        raise InputError(f"{path}, entry {bad[0] + 1:,}, holds a number that is not finite.")
    return words, table


def write_word_vectors(path: Path, words: Sequence[str], table: np.ndarray) -> list[Path]:
    """Writes `.npy`, word2vec text (`.txt`, `.vec`) or the projector's two `.tsv` files.

    A file that exists is replaced only if it is of the same kind.
    """
    kind = local_path(path).suffix.lower()
    if kind not in _HOLDS_VECTORS:
        raise InputError(f"{path} must end in .npy, .txt, .vec or .tsv.")
    check_replaceable(path, "a vector file", _HOLDS_VECTORS[kind])
    # White space would end a word or a line, so it is escaped.
    words = [re.sub(r"\s", lambda match: f"\\u{ord(match[0]):04x}", word) for word in words]
    written = [path]
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch, scratch.open("wb") as file:
        if kind == ".npy":
            np.save(file, table)
        elif kind == ".tsv":
            np.savetxt(file, table, fmt="%.9g", delimiter="\t")
            written.append(_write_labels(path, words))
        else:
            file.write(b"%d %d\n" % table.shape)
            numbers = b" %.9g" * table.shape[1] + b"\n"
            for word, vector in zip(words, table, strict=True):
                file.write(word.encode() + numbers % tuple(vector.tolist()))
    return written


def _write_labels(vectors: Path, words: Sequence[str]) -> Path:
    """Writes the projector's labels, before the file of `vectors` is replaced."""
    path = vectors.with_suffix(".metadata.tsv")
    # A leading quote keeps a spreadsheet from running a token such as "=1+1".
    text = "".join(spreadsheet_text(word) + "\n" for word in words)

    def holds_labels(path: Path) -> bool:
        old = path.read_text(encoding="utf-8")
        count = vectors.read_bytes().count(b"\n") if vectors.exists() else None
        return old == text or (old.count("\n") == count and not re.search(r"[ \t]", old))

    check_replaceable(path, f"the list of tokens for {vectors.name}", holds_labels)
    write_text(path, text)
    return path


def _holds_text_vectors(path: Path) -> bool:
    """Word counts, and sentences with scores, can be read as vectors too, but are none."""
    words, table = read_word_vectors(path)
    phrases = sum(len(word.split()) > 1 for word in words)
    return table.shape[1] > 1 and phrases <= len(words) / 2


def _holds_tsv_vectors(path: Path) -> bool:
    return np.loadtxt(path, np.float32, comments=None, delimiter="\t", ndmin=2).shape[1] > 1


_HOLDS_VECTORS = {
    ".npy": holds_npy_vectors,
    ".txt": _holds_text_vectors,
    ".vec": _holds_text_vectors,
    ".tsv": _holds_tsv_vectors,
}
