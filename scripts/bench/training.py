"""Tokens a second in masked-LM training: the same model, optimiser, dropout and mask rate.

Nothing here needs the network: the tokenizer is learned from the corpus, and the table padded.
"""

import argparse
import dataclasses
import itertools
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import OURS, Side, Work, compare
from flax_embed.data.batch import Batch, Rows
from flax_embed.data.examples import collate, pack_examples, text_example
from flax_embed.data.masking import mask, training_batch
from flax_embed.data.packing import PackedText
from flax_embed.data.tokenized import tokenize
from flax_embed.encoder.config import EncoderConfig
from flax_embed.text.corpus import Corpus
from flax_embed.text.tokenizers.wordpiece import corpus_tokenizer

MASK_RATE = 0.15
STEPS = {"tiny": 10, "mini": 4, "small": 3, "base": 1, "large": 1}


@dataclasses.dataclass(frozen=True)
class Job:
    """A model, and the batches of one timed round."""

    config: EncoderConfig
    batches: list[Batch]

    @property
    def tokens(self) -> int:
        return sum(int(np.count_nonzero(batch.rows.documents)) for batch in self.batches)


def _ours(
    job: Job, *, tuned: bool = True, monitors: bool = False, profile: Path | None = None, **how: Any
) -> Work:
    import jax
    from flax import nnx

    import flax_embed as fe
    from flax_embed.encoder.probe import probe

    if tuned:
        fe.tune_process()
    encoder = fe.Encoder(job.config, rngs=nnx.Rngs(0)).in_precision(fe.fastest_precision(), **how)
    optimizer = fe.optim.embedding_groups(1e-4)
    trainer = fe.Trainer(
        encoder, optimizer, fe.task_loss, probe=probe if monitors else None, donate=True
    )
    steps = itertools.count()

    def work() -> str:
        seen = [trainer.step(b, monitor=monitors and next(steps) % 10 == 0) for b in job.batches]
        jax.device_get(seen[-1] if monitors else seen[-1].loss_sum)
        return f"{encoder.compute.attention} attention"

    if profile is not None:
        work()
        with jax.profiler.trace(profile, create_perfetto_trace=True):
            work()
    return work


def _peer(job: Job, settings: dict[str, Any], *, bfloat16: bool, tuned: bool, padded: bool) -> Work:
    from flax_embed._base.allocator import keep_freed_memory

    if tuned:
        keep_freed_memory()
    import transformers

    from bench import torch_training

    config = transformers.AutoConfig.for_model(**settings)
    _, step = torch_training.trainer(config, bfloat16=bfloat16)
    inputs = [torch_training.inputs(batch, padded=padded) for batch in job.batches]
    return lambda: [step(batch, 1e-4).detach() for batch in inputs][-1].item()


def _peers(job: Job, *, padded: bool = False) -> dict[str, Side]:
    from flax_embed._base.hardware import fastest_precision
    from flax_embed.hub.config_file import to_json

    bfloat16 = fastest_precision() == "bfloat16"
    ends = dict.fromkeys(("cls_token_id", "bos_token_id", "sep_token_id", "eos_token_id"), 2)
    side = partial(_peer, job, to_json(job.config) | ends, bfloat16=bfloat16, padded=padded)
    sides: dict[str, Side] = {"transformers": partial(side, tuned=False)}
    if not _on_gpu():
        sides["transformers, our allocator settings"] = partial(side, tuned=True)
    return sides


def _on_gpu() -> bool:
    import jax

    return jax.default_backend() == "gpu"


def _jobs(args: argparse.Namespace, lengths: list[int] | None = None) -> Iterator[tuple[str, Job]]:
    corpus = Corpus(args.corpus)
    tokenizer = corpus_tokenizer(corpus, 8192)
    for arch, size, length in itertools.product(args.arch, args.size, lengths or args.length):
        rate = {"bert": 0.1, "modern": 0.0}[arch] if args.dropout is None else args.dropout
        config = EncoderConfig.preset(
            arch,
            size,
            vocab_size=args.vocabulary,
            max_length=length,
            dropout=rate,
            embedding_dropout=rate,
            attention_dropout=rate,
        )
        packed = PackedText(tokenize(corpus, tokenizer), tokenizer, length)
        make = partial(
            training_batch, packed, batch_size=max(args.tokens // length, 1), rate=MASK_RATE
        )
        steps = 10 if _on_gpu() else STEPS[size]
        yield f"{arch} {size}, length {length}", Job(config, list(map(make, range(steps))))


def main(args: argparse.Namespace) -> None:
    from bench.limit import training_seconds

    for name, job in _jobs(args):
        sides: dict[str, Side] = {OURS: partial(_ours, job, profile=args.profile)}
        if _on_gpu():
            sides[f"{OURS}, plain attention"] = partial(_ours, job, attention="plain")
        else:
            sides[f"{OURS} without tune_process"] = partial(_ours, job, tuned=False)
        compare(
            f"Training {name}",
            sides | _peers(job),
            args.rounds,
            tokens=job.tokens,
            seconds_at_limit=training_seconds(job.config, job.tokens, MASK_RATE),
            prepare_together=_on_gpu(),
        )


def monitors(args: argparse.Namespace) -> None:
    for name, job in _jobs(args):
        job = Job(job.config, (job.batches * 10)[:10])
        sides = {
            "no monitors": partial(_ours, job),
            "monitors at every tenth step": partial(_ours, job, monitors=True),
        }
        compare(f"Training {name}", sides, 6 * args.rounds, tokens=job.tokens)


def short(args: argparse.Namespace) -> None:
    """The same sentences in each step: packed for us, and padded to the longest for the peer."""
    corpus = Corpus(args.corpus)
    tokenizer = corpus_tokenizer(corpus, 8192)
    passages = itertools.islice(corpus.passages(), 2000)
    sentences = [s for text, _ in passages for s in re.findall(r"[^.!?。！？]+.", text)]
    examples = [text_example(tokenizer, ids[:126]) for ids in tokenizer.encode(sentences)]
    examples = [examples[i] for i in np.random.default_rng(0).permutation(len(examples))]

    def masked(rows: list[list[Any]], length: int) -> Batch:
        filled = collate(rows, length, length, pad_id=tokenizer.pad_id).rows
        words = np.broadcast_to(np.arange(length), filled.ids.shape)
        return mask(filled, words, np.arange(len(rows)), tokenizer, rate=MASK_RATE)

    height = args.tokens // 128
    pool = examples[: 50 * height]
    rows = [[pool[i] for i in row] for row in pack_examples(pool, 128, 128)]
    rows = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))]
    for name, job in _jobs(args, [128]):
        steps = [rows[i * height : (i + 1) * height] for i in range(len(job.batches))]
        texts = [list(itertools.chain(*step)) for step in steps]
        packed = Job(job.config, [masked(step, 128) for step in steps])
        padded = [masked([[e] for e in step], max(len(e.ids) for e in step)) for step in texts]
        sides = {OURS: partial(_ours, packed)} | _peers(Job(job.config, padded), padded=True)
        compare(f"Training {name} on sentences", sides, args.rounds, tokens=packed.tokens)


def attention(args: argparse.Namespace) -> None:
    """One sequence of 8,192 tokens, to show that the cost follows the documents and the window."""
    length = 8192

    def job(document: int, **changes: Any) -> Job:
        config = EncoderConfig.preset(
            "modern", "mini", vocab_size=8192, max_length=length, **changes
        )
        columns = np.arange(length, dtype=np.int32)[None]
        rows = Rows(columns, columns % document, 0 * columns, 1 + columns // document)
        targets = columns[:, ::7]
        return Job(config, [Batch(rows, targets, targets, np.ones(targets.shape, np.float32))])

    sides = {f"documents of {n:,}": partial(_ours, job(n)) for n in (128, 512, 2048, length)}
    sides["one document, windows of ±64"] = partial(_ours, job(length, local_layers=(0, 1, 2, 3)))
    compare("Training modern mini on a row of 8,192", sides, args.rounds, tokens=length)
