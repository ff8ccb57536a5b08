"""The peers' side of the whole-process rows: `python peers.py JOB ARGUMENT...`."""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from flax_embed._base.downloads import limit_timeouts
from flax_embed._base.files import read_lines
from flax_embed.text.columns import Columns
from flax_embed.text.entities import Scheme, entity_f1
from flax_embed.text.labelled import TaggedSentences, read_labelled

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


def _features(tokenizer: Any, data: Any, names: list[str]) -> list[dict[str, Any]]:
    if not isinstance(data, TaggedSentences):
        encoded = tokenizer(data.texts, truncation=True, max_length=512)["input_ids"]
        return [
            {"input_ids": ids, "labels": names.index(y)}
            for ids, y in zip(encoded, data.labels, strict=True)
        ]
    encoded, rows = tokenizer(data.words, is_split_into_words=True), []
    for index, tags in enumerate(data.tags):
        words = encoded.word_ids(index)
        firsts = [w if w is not None and w != words[i - 1] else None for i, w in enumerate(words)]
        labels = [-100 if w is None else names.index(tags[w]) for w in firsts]
        rows.append({"input_ids": encoded["input_ids"][index], "labels": labels})
    return rows


def finetune(name: str, train: str, valid: str, rate: str) -> None:
    """Passes, examples a step and evaluations as ours; padded to the longest in each batch."""
    from flax_embed._base.allocator import keep_freed_memory
    from flax_embed._base.hardware import fastest_precision

    keep_freed_memory()
    import torch
    import transformers

    torch.manual_seed(0)
    data: Any = [
        read_labelled(Path(path), Columns({"text": None, "label": None})) for path in (train, valid)
    ]
    tagging = isinstance(data[0], TaggedSentences)
    names = sorted(
        {tag for tags in data[0].tags for tag in tags} if tagging else set(data[0].labels)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    kind = (
        transformers.AutoModelForTokenClassification
        if tagging
        else transformers.AutoModelForSequenceClassification
    )
    model = kind.from_pretrained(name, num_labels=len(names))
    pad = (
        transformers.DataCollatorForTokenClassification
        if tagging
        else transformers.DataCollatorWithPadding
    )(tokenizer)
    training, held_out = (
        torch.utils.data.DataLoader(
            _features(tokenizer, part, names), BATCH, shuffle=part is data[0], collate_fn=pad
        )
        for part in data
    )
    steps = max(3 * len(training), min(1000, 10 * len(training)))
    optimizer = torch.optim.AdamW(model.parameters(), float(rate), fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 20, steps)

    def score() -> float:
        with torch.no_grad():
            outputs = [
                (model.eval()(**batch).logits.argmax(-1), batch["labels"]) for batch in held_out
            ]
        pairs = [pair for guesses, labels in outputs for pair in zip(guesses, labels, strict=True)]
        if not tagging:
            return float(np.mean([guess == label for guess, label in pairs]))
        entities = Scheme(data[0].classes() | data[1].classes()).entities
        guesses = ([names[i] for i in guess[labels >= 0]] for guess, labels in pairs)
        return entity_f1(map(entities, guesses), map(entities, data[1].tags))

    scores, bfloat16 = [], fastest_precision() == "bfloat16"
    batches = (batch for _ in range(steps) for batch in training)
    for step, batch in zip(range(1, steps + 1), batches, strict=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            loss = model.train()(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % math.ceil(steps / 6) == 0 or step == steps:
            scores.append(score())
    print(f"{max(scores):.4f}")


if __name__ == "__main__":
    jobs: dict[str, Callable[..., None]] = {
        job.__name__: job for job in (encode, onnx, fill, finetune)
    }
    limit_timeouts()
    jobs[sys.argv[1]](*sys.argv[2:])
