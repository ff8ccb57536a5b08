"""`encode`: a vector for each text of a file."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from flax_embed._base.errors import InputError
from flax_embed._base.options import LongText, Pooling
from flax_embed._base.overwriting import check_replaceable, holds_npy_vectors
from flax_embed._base.storage import local_path, replacing
from flax_embed.inference.model import Model
from flax_embed.text.columns import Columns
from flax_embed.text.unlabelled import Texts


def encode_file(
    model: Model,
    file: Path,
    out: Path,
    *,
    pooling: Pooling | None = None,
    normalize: bool | None = None,
    long: LongText | None = None,
    text_column: str | None = None,
    encoding: str = "utf-8",
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """Streams a vector for each line or record of `file` into the `.npy` file `out`."""
    if local_path(out).suffix.lower() != ".npy":
        raise InputError(f"{out} must end in .npy.")
    texts = Texts(file, Columns.for_model(model.inputs.columns, text=text_column), encoding)
    check_replaceable(out, "a vector file", holds_npy_vectors)
    # The header needs the count, and counting finds a damaged file before any work is done.
    total = sum(1 for _ in texts)
    if not total:
        raise InputError(f"{file} holds no text.")
    reader, started, done = model.sentence_reader(long), time.perf_counter(), 0
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as scratch, scratch.open("wb") as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": (total, model.vector_features)}
        np.lib.format.write_array_header_1_0(stream, header)
        for vectors in model.encode_chunks(texts, reader, pooling=pooling, normalize=normalize):
            stream.write(vectors.astype("<f4").tobytes())
            done += len(vectors)
            if progress is not None:
                progress(done, total)
        if done != total:
            raise InputError(f"{file} changed while it was being read.")
    return {
        "out": str(out),
        "texts": total,
        "features": model.vector_features,
        "texts_cut": reader.texts_cut,
        "tokens_per_second": reader.tokens / (time.perf_counter() - started),
    }
