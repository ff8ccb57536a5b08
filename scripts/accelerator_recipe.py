"""Trains on a CPU with the recipe and the arithmetic that one H100 gets, to show that they learn.

    python scripts/accelerator_recipe.py corpus.txt run --steps 60

Size, batch, optimiser, softmax and bfloat16 activations are the GPU's. Only cuDNN is left out.
"""

import argparse
from unittest import mock

import jax

import flax_embed as fe
from flax_embed._base.hardware import Hardware, device_memory
from flax_embed.training.metrics import Record


def report(record: Record, steps: int) -> None:
    line = f"step {record['step']:.0f} of {steps}: loss {record['loss']:.3f}"
    if "valid_sample_loss" in record:
        line += f", held out {record['valid_sample_loss']:.3f}"
        line += f", unigram {record['valid_sample_unigram_loss']:.3f}"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("out")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--config", help="a TOML file of other settings")
    args = parser.parse_args()
    fe.tune_process()

    pretended = Hardware(jax.devices(), "gpu", "bfloat16", device_memory())
    settings = {"steps": args.steps, "attention": "plain", "log_every": 1, "report": False}
    with mock.patch("flax_embed.runner.devices.start_devices", return_value=pretended):
        result = fe.train(args.corpus, args.out, config=args.config, progress=report, **settings)
    print(f"held-out loss {result.valid_loss:.3f}, unigram loss {result.unigram_loss:.3f}")


if __name__ == "__main__":
    main()
