"""The peers' side of the whole-process rows: `python peers.py JOB ARGUMENT...`."""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from flax_embed._base.downloads import limit_timeouts
from flax_embed._base.files import read_lines

BATCH = 32


def encode(name: str, texts: str, out: str, precision: str) -> None:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, model_kwargs={"dtype": precision})
    np.save(out, model.encode(list(read_lines(Path(texts))), batch_size=BATCH))


def onnx(name: str, texts: str, out: str) -> None:
    import onnxruntime
    import tokenizers
    from huggingface_hub import hf_hub_download

    session = onnxruntime.InferenceSession(hf_hub_download(name, "onnx/model.onnx"))
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()
    lines, vectors = sorted(read_lines(Path(texts)), key=len), []
    for start in range(0, len(lines), BATCH):
        batch = tokenizer.encode_batch_fast(lines[start : start + BATCH])
        ids, real = np.array([e.ids for e in batch]), np.array([e.attention_mask for e in batch])
        hidden = session.run(
            None, {"input_ids": ids, "attention_mask": real, "token_type_ids": 0 * ids}
        )[0]
        vectors.append(hidden.mean(1, where=real[..., None] > 0))
    np.save(out, np.concatenate(vectors))


def fill(name: str, text: str) -> None:
    import transformers

    print(transformers.pipeline("fill-mask", name)(text)[0]["token_str"])


if __name__ == "__main__":
    jobs: dict[str, Callable[..., None]] = {job.__name__: job for job in (encode, onnx, fill)}
    limit_timeouts()
    jobs[sys.argv[1]](*sys.argv[2:])
