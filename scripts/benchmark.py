"""Times flax_embed beside its peers, interleaved, on real text.

    python scripts/benchmark.py training --arch bert --size mini

Each line has a side's figure, how many times as fast the first side is, and its peak host memory.
"""

import argparse
import multiprocessing.forkserver
import os
import platform
from importlib import import_module, metadata
from pathlib import Path

from bench.harness import AUSTEN

ROWS = {  # Imported late, so that each side's process loads only what it needs.
    "training": "training.main",
    "short": "training.short",
    "monitors": "training.monitors",
    "attention": "training.attention",
    "loss": "time_to_loss.main",
    "startup": "commands.startup",
    "doctor": "commands.doctor",
    "layer": "library.layer",
    "heads": "attention_layer.main",
    "cross_entropy": "large_tables.cross_entropy",
    "lazy_adam": "large_tables.lazy_adam",
    "vectors": "library.vectors",
    "corpus": "commands.corpus",
    "encode": "commands.encode",
    "fill": "commands.fill",
    "finetune": "finetuning.main",
    "rare": "finetuning.rare",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["training"], help=", ".join([*ROWS, "all"]))
    parser.add_argument("--corpus", type=Path, default=AUSTEN)
    parser.add_argument("--arch", nargs="+", default=["bert", "modern"])
    parser.add_argument("--size", nargs="+", default=["tiny", "mini", "base"])
    parser.add_argument("--length", type=int, nargs="+", default=[128])
    parser.add_argument("--tokens", type=int, default=2048, help="in a training step")
    parser.add_argument("--vocabulary", type=int, default=30522, help="size of the vocabulary")
    parser.add_argument("--dropout", type=float, help="for both sides; else each family's own")
    parser.add_argument("--offline", action="store_true", help="encode with random weights")
    parser.add_argument("--texts", type=int, default=3000, help="to encode")
    parser.add_argument("--profile", type=Path, help="a folder for a trace of our training step")
    parser.add_argument("--valid", type=Path, help="held-out text, for loss")
    parser.add_argument("--seconds", type=float, default=120, help="ours in loss; the peer has 5×")
    parser.add_argument("--plot", type=Path, default=Path("time-to-loss.svg"))
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="for encode")
    parser.add_argument("--labelled", type=Path, nargs=2, metavar=("TRAIN", "TEST"))
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="to fine-tune")
    parser.add_argument("--seeds", type=int, default=3, help="ours, in finetune")
    parser.add_argument("--peer-rates", type=float, nargs="*", help="to sweep")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.rows == ["all"]:
        args.rows = [row for row in ROWS if row not in ("finetune", "rare")]
        args.rows += ["finetune"] if args.labelled else []
    if unknown := set(args.rows).difference(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peer shares the GPU.
    multiprocessing.forkserver.ensure_running()  # While this process is still small.
    versions = [
        f"{name} {metadata.version(name)}" for name in ("jax", "flax", "torch", "transformers")
    ]
    print(import_module("bench.limit").describe_machine())
    print(f"Python {platform.python_version()}, {', '.join(versions)}")
    for row in args.rows:
        module, function = ROWS[row].split(".")
        getattr(import_module(f"bench.{module}"), function)(args)


if __name__ == "__main__":
    main()
