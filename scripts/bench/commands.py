"""Whole processes, start-up included: one for each command; and preparing a corpus."""

import argparse
import itertools
import os
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import flax_embed as fe
from bench.harness import BERT_BASE, COMMAND, OURS, PEERS, Work, compare, process
from flax_embed._base.files import read_lines
from flax_embed._base.streams import chunked

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _random_minilm(corpus: Path, folder: Path) -> Path:
    """Saves a model that costs what MiniLM does, for a machine with no network."""
    from flax import nnx

    from flax_embed.hub.sentence import SentenceRules

    tokenizer = fe.corpus_tokenizer(fe.Corpus(corpus))
    shape = {"features": 384, "num_layers": 6, "num_heads": 12, "max_length": 512, "task": "none"}
    config = fe.EncoderConfig.preset("bert", "mini", vocab_size=30522, **shape)
    rules = SentenceRules("mean", True, 256)
    fe.Model(fe.Encoder(config, rngs=nnx.Rngs(0)), tokenizer, rules).save(folder)
    return folder


def encode(args: argparse.Namespace) -> None:
    lines = [line for line in read_lines(args.corpus) if line.strip()]
    spread = itertools.cycle(lines[:: max(len(lines) // args.texts, 1)])
    with tempfile.TemporaryDirectory() as folder:
        texts, out = Path(folder, "texts.txt"), Path(folder, "out.npy")
        texts.write_text("\n".join(itertools.islice(spread, args.texts)), encoding="utf-8")
        model = _random_minilm(args.corpus, Path(folder, "model")) if args.offline else MINILM
        precision = args.precision or fe.fastest_precision()
        job = ("encode", model, texts)
        sides = {OURS: partial(process, *COMMAND, *job, "--out", out, "--precision", precision)}
        if not args.offline or find_spec("sentence_transformers"):
            sides["sentence-transformers"] = partial(process, PEERS, *job, out, precision)
        if not args.offline:
            onnx = ("onnx", "Xenova/all-MiniLM-L6-v2", texts, out)
            sides["ONNX Runtime, float32"] = partial(process, PEERS, *onnx)
        name = "random weights of MiniLM's shape" if args.offline else "MiniLM"
        compare(f"Encoding {args.texts:,} texts with {name} in {precision}", sides, args.rounds)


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
