"""Whole processes, start-up included: one for each command; and preparing a corpus."""

import argparse
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import flax_embed as fe
from bench.harness import BERT_BASE, COMMAND, OURS, PEERS, Work, compare, process
from flax_embed.streams import chunked
from flax_embed.text.files import read_lines

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"


def encode(args: argparse.Namespace) -> None:
    lines = [line for line in read_lines(args.corpus) if line.strip()]
    with tempfile.TemporaryDirectory() as folder:
        texts, out = Path(folder, "texts.txt"), Path(folder, "out.npy")
        texts.write_text("\n".join(lines[:: max(len(lines) // 3000, 1)][:3000]), encoding="utf-8")
        precision = args.precision or fe.fastest_precision()
        sides = {
            OURS: partial(
                process, *COMMAND, "encode", MINILM, texts, "--out", out, "--precision", precision
            ),
            "sentence-transformers": partial(
                process, PEERS, "encode", MINILM, texts, out, precision
            ),
            "ONNX Runtime, float32": partial(
                process, PEERS, "onnx", "Xenova/all-MiniLM-L6-v2", texts, out
            ),
        }
        compare(f"Encoding 3,000 texts with MiniLM in {precision}", sides, args.rounds)


def fill(args: argparse.Namespace) -> None:
    job = ("fill", BERT_BASE, "The capital of France is [MASK].")
    sides = {
        OURS: partial(process, *COMMAND, *job, "--top", 1),
        "transformers": partial(process, PEERS, *job),
    }
    compare("Filling one gap with bert-base", sides, args.rounds)


def _first_step(corpus: Path, size: str, *, cold: bool) -> Work:
    def work() -> None:
        with tempfile.TemporaryDirectory() as folder:
            if cold:
                os.environ["FLAX_EMBED_CACHE"] = f"{folder}/cache"
            job = ("train", corpus, "--out", f"{folder}/run", "--size", size, "--steps", 1)
            process(*COMMAND, *job)()

    return work


def startup(args: argparse.Namespace) -> None:
    sides = {
        "flax-embed --help": partial(process, *COMMAND, "--help"),
        "python, doing nothing": partial(process, "-c", ""),
    }
    compare("Start-up", sides, args.rounds)
    for size in args.size:
        sides = {
            f"{name} caches": partial(_first_step, args.corpus, size, cold=name == "empty")
            for name in ("warm", "empty")
        }
        compare(f"A whole `train --size {size} --steps 1`, with its score and report", sides, 1)


def doctor(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in (BERT_BASE, "FacebookAI/xlm-roberta-base"):
            sides = {
                OURS: partial(process, *COMMAND, "doctor", name),
                "with --html": partial(
                    process, *COMMAND, "doctor", name, "--html", f"{folder}/a.html"
                ),
            }
            compare(f"doctor {name}", sides, args.rounds, warm_up=False)


def _finetune(train: Path, valid: Path) -> Work:
    def work() -> object:
        with tempfile.TemporaryDirectory() as out:
            process(*COMMAND, "finetune", BERT_TINY, train, "--valid", valid, "--out", out)()
            return _best(Path(out))

    return work


def _best(run: Path) -> str:
    records = [json.loads(line) for line in read_lines(run / "metrics.jsonl")]
    return f"{max(r.get('valid_f1', r.get('valid_accuracy', 0)) for r in records):.4f}"


def finetune(args: argparse.Namespace) -> None:
    if not args.labelled:
        raise SystemExit("The finetune row needs --labelled TRAIN VALID.")
    train, valid = args.labelled
    sides = {OURS: partial(_finetune, train, valid)} | {
        f"transformers, rate {rate:g}": partial(
            process, PEERS, "finetune", BERT_TINY, train, valid, rate
        )
        for rate in args.peer_rates or (1e-4, 3e-4, 1e-3)
    }
    compare(
        f"Fine-tuning BERT-Tiny on {train.name}, and the best held-out score",
        sides,
        args.rounds,
        warm_up=False,
    )


def _tokenize(path: Path, *, ours: bool) -> Work:
    tokenizer = fe.Tokenizer.load(BERT_BASE)
    chunks = list(chunked(read_lines(path), len, 1 << 20))

    def cache() -> None:
        with tempfile.TemporaryDirectory() as os.environ["FLAX_EMBED_CACHE"]:
            fe.tokenize(fe.Corpus(path), tokenizer)

    def bare() -> None:
        for chunk in chunks:
            tokenizer.backend.encode_batch_fast(chunk, add_special_tokens=False)

    return cache if ours else bare


def corpus(args: argparse.Namespace) -> None:
    sides = {
        OURS: partial(_tokenize, args.corpus, ours=True),
        "bare tokenizers, lines in memory": partial(_tokenize, args.corpus, ours=False),
    }
    compare(f"{args.corpus.name} to cached ids", sides, args.rounds, warm_up=False)
