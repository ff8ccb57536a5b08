"""Held-out loss against seconds: `flax-embed train` as it comes, and the peer's ModernBERT.

Both use one tokenizer, and `flax-embed evaluate` scores both. The peer has five times as long.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

import flax_embed as fe
from bench.harness import COMMAND, output_of
from flax_embed._base.allocator import keep_freed_memory
from flax_embed.data.splits import held_out_characters

Point = tuple[float, float]
PEER_FACTOR, PEER_SAVES = 5, 10


def _train_peer(
    folder: Path, corpus: Path, size: str, shape: tuple[int, int], rate: float, seconds: float
) -> list[tuple[float, Path]]:
    """Trains by the clock, which runs only during steps. Returns the models saved on the way."""
    keep_freed_memory()
    import transformers

    from bench import torch_training

    tokenizer = fe.Tokenizer.load(folder / "tokenizer")
    ours = fe.EncoderConfig.preset("modern", size, vocab_size=tokenizer.size)  # type: ignore[arg-type]
    config = transformers.ModernBertConfig(
        vocab_size=ours.vocab_size,
        hidden_size=ours.features,
        intermediate_size=ours.mlp_features,
        num_hidden_layers=ours.num_layers,
        num_attention_heads=ours.num_heads,
        max_position_embeddings=shape[1],
        pad_token_id=tokenizer.pad_id,
        **dict.fromkeys(("cls_token_id", "bos_token_id"), tokenizer.cls_id),
        **dict.fromkeys(("sep_token_id", "eos_token_id"), tokenizer.sep_id),
    )
    model, step = torch_training.trainer(config, bfloat16=fe.fastest_precision() == "bfloat16")
    packed = fe.PackedText(fe.tokenize(fe.Corpus(corpus), tokenizer), tokenizer, shape[1])
    batch = partial(fe.training_batch, packed, batch_size=shape[0], rate=0.15)
    step(torch_training.inputs(batch(0)), 0)  # Compiles, on a GPU.
    saved: list[tuple[float, Path]] = []
    spent, count = 0.0, 0
    while spent < seconds:
        inputs, started, done = (
            torch_training.inputs(batch(count)),
            time.perf_counter(),
            spent / seconds,
        )
        step(inputs, rate * min(done / 0.05, 1, (1 - done) / 0.4)).item()
        spent, count = spent + time.perf_counter() - started, count + 1
        if spent >= seconds * (len(saved) + 1) / PEER_SAVES:
            model.save_pretrained(out := folder / f"peer-{rate}-{count}")
            tokenizer.save(out)
            saved.append((spent, out))
    print(f"  transformers, rate {rate:g}: {count * shape[0] * shape[1] / spent:,.0f} tokens/s")
    return saved


def _ours(folder: Path, args: argparse.Namespace, valid: Path, seconds: float) -> Point:
    out, started = folder / f"ours-{seconds}", time.perf_counter()
    flags = ["--size", args.size[0], "--tokenizer", folder / "tokenizer", "--minutes", seconds / 60]
    job = ("train", args.corpus, "--valid", valid, "--out", out, "--json")
    result = json.loads(output_of(*COMMAND, *job, *flags))
    spent = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["seconds"]
    print(
        f"  flax_embed: loss {result['valid_loss']:.3f} (unigram {result['unigram_loss']:.2f}) in "
        f"{spent:.0f} s, at {result['tokens_per_second']:,.0f} tokens/s; "
        f"the whole command took {time.perf_counter() - started:.0f} s",
        flush=True,
    )
    return spent, result["valid_loss"]


def _split(corpus: Path, folder: Path) -> tuple[Path, Path]:
    paths = folder / "train.txt", folder / "valid.txt"
    whole = fe.Corpus(corpus)
    for path, part in zip(paths, whole.split_at(held_out_characters(whole)), strict=True):
        path.write_text("".join("\n\n" * opens + text for text, opens in part.passages()), "utf-8")
    return paths


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, args = Path(name), argparse.Namespace(**vars(args))
        if args.valid is None:
            args.corpus, args.valid = _split(args.corpus, folder)
        fe.corpus_tokenizer(fe.Corpus(args.corpus), 8192).save(folder / "tokenizer")
        print(f"\nHeld-out loss on {args.valid.name}, {args.size[0]}")
        shares = (1 / 8, 1 / 4, 1 / 2, 1)
        curves = {
            "flax_embed, a whole run at each point": [
                _ours(folder, args, args.valid, args.seconds * share) for share in shares
            ]
        }
        settings = fe.dry_run(args.corpus, tokenizer=folder / "tokenizer")["settings"]
        shape = settings["batch_size"], settings["max_length"]
        for rate in args.peer_rates or (1e-3, 2e-3, 4e-3):
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                job = (folder, args.corpus, args.size[0], shape, rate, PEER_FACTOR * args.seconds)
                saved = pool.submit(_train_peer, *job).result()
            curve = [(spent, fe.evaluate(out, args.valid)["loss"]) for spent, out in saved]
            print("    " + ", ".join(f"{loss:.3f} at {spent:.0f} s" for spent, loss in curve))
            curves[f"transformers, one run at rate {rate:g}"] = curve
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds of training", ylabel="held-out loss")
    for label, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), "o-", label=label)
    axes.set_xlim(0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.plot)
