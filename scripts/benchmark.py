"""Times flax_embed beside its peers, interleaved, on real text.

    python scripts/benchmark.py training --arch bert --size mini

The last column of figures says how many times as fast as that peer flax_embed is.
"""

import argparse
import os
import platform
from importlib import import_module, metadata
from pathlib import Path

from bench.harness import AUSTEN

ROWS = {  # Imported late, so that each side's process loads only what it needs.
    "training": "training.main",
    "layer": "library.layer",
    "vectors": "library.vectors",
    "corpus": "commands.corpus",
    "encode": "commands.encode",
    "fill": "commands.fill",
    "finetune": "commands.finetune",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["training"], help=", ".join(ROWS))
    parser.add_argument("--corpus", type=Path, default=AUSTEN)
    parser.add_argument("--arch", nargs="+", default=["bert", "modern"])
    parser.add_argument("--size", nargs="+", default=["tiny", "mini"])
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="for encode")
    parser.add_argument("--labelled", type=Path, nargs=2, metavar=("TRAIN", "VALID"))
    parser.add_argument("--peer-rates", type=float, nargs="+", default=[1e-4, 3e-4, 1e-3])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.rows).difference(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")

    versions = [
        f"{name} {metadata.version(name)}" for name in ("jax", "flax", "torch", "transformers")
    ]
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, "
        f"Python {platform.python_version()}, {', '.join(versions)}"
    )
    for row in args.rows:
        module, function = ROWS[row].split(".")
        getattr(import_module(f"bench.{module}"), function)(args)


if __name__ == "__main__":
    main()
