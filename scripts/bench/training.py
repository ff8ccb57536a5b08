"""Tokens a second in masked-LM training: the same model, optimiser, dropout and mask rate."""

import argparse
import itertools
import tempfile
from functools import partial
from typing import Any

import numpy as np

import flax_embed as fe
from bench.harness import BERT_BASE, OURS, Work, compare
from flax_embed.hardware import keep_freed_memory

ROWS, LENGTH, MASK_RATE = 16, 128, 0.15
STEPS = {"tiny": 8, "mini": 4, "small": 3, "base": 1, "large": 1}


def _batches(corpus: str) -> Any:
    tokenizer = fe.Tokenizer.load(BERT_BASE)
    rows = fe.PackedText(fe.tokenize(fe.Corpus(corpus), tokenizer), tokenizer, LENGTH)
    return map(partial(fe.training_batch, rows, batch_size=ROWS, rate=MASK_RATE), itertools.count())


def _ours(folder: str, corpus: str, steps: int) -> Work:
    keep_freed_memory()
    encoder = fe.load(folder).encoder.in_precision(fe.fastest_precision())
    trainer, batches = (
        fe.Trainer(encoder, fe.optim.embedding_groups(1e-4), fe.task_loss),
        _batches(corpus),
    )

    def work() -> None:
        for batch in itertools.islice(batches, steps):
            metrics = trainer.step(batch)
        metrics.loss_sum.block_until_ready()

    return work


def _peer(folder: str, corpus: str, steps: int, *, bfloat16: bool, allocator: bool) -> Work:
    """The peer gets full rows with no document mask, and its batches ready-made."""
    if allocator:
        keep_freed_memory()
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.AutoConfig.from_pretrained(folder)
    config.sparse_prediction = True
    model = transformers.AutoModelForMaskedLM.from_pretrained(
        folder, config=config, attn_implementation="sdpa"
    )
    model = model.to(device).train()
    forward = torch.compile(model) if device == "cuda" else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    inputs = []
    for batch in itertools.islice(_batches(corpus), steps):
        labels = np.full(batch.rows.ids.shape, -100)
        np.put_along_axis(labels, batch.targets, np.where(batch.weights, batch.labels, -100), 1)
        inputs.append([torch.tensor(x, device=device).long() for x in (batch.rows.ids, labels)])

    def work() -> None:
        for ids, labels in inputs:
            with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
                loss = forward(ids, labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    return work


def main(args: argparse.Namespace) -> None:
    from flax import nnx

    tokenizer, bfloat16 = fe.Tokenizer.load(BERT_BASE), fe.fastest_precision() == "bfloat16"
    for arch, size in itertools.product(args.arch, args.size):
        rate = 0.1 if arch == "bert" else 0.0  # Each family's own default.
        dropout = dict.fromkeys(("dropout", "attention_dropout", "embedding_dropout"), rate)
        config = fe.EncoderConfig.preset(arch, size, vocab_size=tokenizer.size, **dropout)
        with tempfile.TemporaryDirectory() as folder:
            fe.Model(fe.Encoder(config, rngs=nnx.Rngs(0)), tokenizer).save(folder)
            job = (folder, str(args.corpus), STEPS[size])
            sides = {
                OURS: partial(_ours, *job),
                "transformers": partial(_peer, *job, bfloat16=bfloat16, allocator=False),
                "transformers, our allocator settings": partial(
                    _peer, *job, bfloat16=bfloat16, allocator=True
                ),
            }
            compare(
                f"Training {arch} {size}", sides, args.rounds, tokens=STEPS[size] * ROWS * LENGTH
            )
