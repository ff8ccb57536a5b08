"""Fine-tunes with transformers: `python peer_finetuning.py MODEL DATA.json LEARNING_RATE SEED`.

Five epochs of 32 examples, padded to the longest in each batch. The file holds the `task`, its
`labels`, and `train` and `test` examples. It prints the test score and the seconds of training.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from flax_embed._base.allocator import keep_freed_memory
from flax_embed._base.downloads import limit_timeouts
from flax_embed._base.hardware import fastest_precision
from flax_embed.text.entities import Scheme, entity_f1

BATCH = 32
EPOCHS = 5
IGNORED = -100


def _features(tokenizer: Any, task: str, names: list[str], examples: Any) -> list[dict[str, Any]]:
    texts = [text for text, _ in examples]
    encoded = tokenizer(
        texts, truncation=True, max_length=512, is_split_into_words=task == "tagging"
    )
    features = []
    for index, (_, label) in enumerate(examples):
        if task == "tagging":
            words = encoded.word_ids(index)
            firsts = [None if word == words[i - 1] else word for i, word in enumerate(words)]
            target: Any = [IGNORED if word is None else names.index(label[word]) for word in firsts]
        elif task == "multi_label":
            target = [float(name in label) for name in names]
        else:
            target = names.index(label)
        features.append({key: encoded[key][index] for key in encoded} | {"labels": target})
    return features


def _score(task: str, names: list[str], outputs: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """Returns the entities' F1, the micro-F1 or the accuracy, of each example's logits."""
    from sklearn.metrics import f1_score

    if task == "tagging":
        entities = Scheme(names).entities
        guesses = ([names[i] for i in x.argmax(-1)[y != IGNORED]] for x, y in outputs)
        gold = ([names[i] for i in y[y != IGNORED]] for _, y in outputs)
        return entity_f1(map(entities, guesses), map(entities, gold))
    logits, labels = map(np.array, zip(*outputs, strict=True))
    if task == "multi_label":
        return float(f1_score(labels > 0, logits > 0, average="micro"))
    return float(np.mean(logits.argmax(-1) == labels))


def finetune(name: str, file: str, learning_rate: str, seed: str) -> None:
    import torch
    import transformers

    torch.manual_seed(int(seed))
    data = json.loads(Path(file).read_text())
    task, names = data["task"], data["labels"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    kind: Any = transformers.AutoModelForSequenceClassification
    pad: Any = transformers.DataCollatorWithPadding(tokenizer)
    if task == "tagging":
        kind = transformers.AutoModelForTokenClassification
        pad = transformers.DataCollatorForTokenClassification(tokenizer)
    model = kind.from_pretrained(name, num_labels=len(names))
    training, test = (
        torch.utils.data.DataLoader(
            _features(tokenizer, task, names, data[part]),
            BATCH,
            shuffle=part == "train",
            collate_fn=pad,
        )
        for part in ("train", "test")
    )
    steps = EPOCHS * len(training)
    optimizer = torch.optim.AdamW(model.parameters(), float(learning_rate), fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    bfloat16 = fastest_precision() == "bfloat16"
    started = time.perf_counter()
    for batch in (batch for _ in range(EPOCHS) for batch in training):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            loss = model.train()(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - started
    outputs: list[tuple[np.ndarray, np.ndarray]] = []
    with torch.no_grad():
        for batch in test:
            outputs += zip(
                model.eval()(**batch).logits.numpy(), batch["labels"].numpy(), strict=True
            )
    print(json.dumps({"score": _score(task, names, outputs), "seconds": seconds}))


if __name__ == "__main__":
    keep_freed_memory()
    limit_timeouts()
    finetune(*sys.argv[1:])
