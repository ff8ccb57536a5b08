"""Compiles the step that `flax-embed train` would run on H100s, on a machine that has none.

    make compile-for-gpu ARGS="--arch modern --size base --hlo step.hlo"

It writes the optimised HLO, which `price_step.py` reads, and prints the step's memory. It needs
`jax[cuda13]`. Nothing is run or autotuned, and a fused kernel is taken on trust.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from tokenizers import normalizers

import flax_embed as fe
from flax_embed._base.hardware import Hardware, fastest_precision
from flax_embed.data.tokenized import TokenizedText
from flax_embed.runner import recipe
from flax_embed.runner.opening import Run
from flax_embed.runner.overrides import read_overrides
from flax_embed.runner.preparation.pretraining import from_scratch
from flax_embed.runner.run_folder import RunFolder
from flax_embed.runner.setup import Setup
from flax_embed.runner.tasks.masked_lm import MaskedLM
from flax_embed.text.tokenizers.tokenizer import BERT_SPECIAL_TOKENS, wordpiece_backend

TARGET = Path(__file__).with_name("h100.txtpb")
MEMORY = int(0.75 * 84_942_979_072)  # What JAX takes of the card.
CORPUS_TOKENS = 10**10  # Enough for the largest default batch.


def h100s(count: int) -> Hardware:
    """Returns devices that XLA can compile for, but not run on."""
    devices = topologies.get_topology_desc(
        platform="cuda", target_config=TARGET.read_text(), topology=f"1x1x{count}"
    ).devices
    return Hardware(devices, "gpu", fastest_precision(devices[0]), MEMORY)


def stand_in_text(vocab_size: int) -> tuple[fe.Tokenizer, TokenizedText]:
    """Returns a vocabulary of that size, and a text that claims to be a large corpus."""
    first = len(BERT_SPECIAL_TOKENS)
    if vocab_size <= first:
        raise fe.InputError(f"`--vocab-size` must be above the {first} special tokens.")
    words = [*BERT_SPECIAL_TOKENS, *map(str, range(first, vocab_size))]
    tokenizer = fe.Tokenizer(wordpiece_backend(words, normalizers.BertNormalizer()))
    ids = np.random.default_rng(0).integers(first, vocab_size, 1 << 18)
    counts = np.full(vocab_size, CORPUS_TOKENS // vocab_size)
    return tokenizer, TokenizedText(ids, np.array([0]), np.array([len(ids)]), counts)


def planned_step(hardware: Hardware, vocab_size: int, **settings: Any) -> Setup[MaskedLM]:
    """Returns what `train` would set up on this hardware, for a large corpus."""
    tokenizer, text = stand_in_text(vocab_size)
    asked = read_overrides("train", **settings)
    packed = fe.PackedText(text, tokenizer, recipe.sequence_length(asked, hardware).max_length)
    task = MaskedLM(packed, text, recipe.masking(asked, hardware), seed=0)
    with tempfile.TemporaryDirectory() as folder:
        return from_scratch(Run(RunFolder(Path(folder), asked), hardware), task)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--hlo", type=Path, required=True, help="the file to write")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--vocab-size", type=int, default=30522)
    shared = parser.add_argument_group("as in `flax-embed train`, and with its defaults")
    for name in ("arch", "size", "mesh", "precision", "attention", "config"):
        shared.add_argument(f"--{name}")
    shared.add_argument("--length", dest="max_length", type=int)
    shared.add_argument("--batch-size", type=int, help="sequences, over all devices")
    asked = vars(parser.parse_args())
    hlo, devices = asked.pop("hlo"), asked.pop("devices")
    if devices < 1 or not hlo.parent.is_dir():
        parser.error("--devices must be at least 1, and the folder of --hlo must exist")

    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    try:
        setup = planned_step(h100s(devices), **asked)
    except fe.InputError as error:
        parser.error(str(error))
    print(", ".join(f"{name} {value}" for name, value in setup.plan.settings().items()))
    trainer, batch = setup.trainer(), setup.batch(0)
    hlo.write_text(trainer.trace(batch).lower().compile().as_text() or "")
    for name, size in trainer.memory(batch).items():
        print(f"{name:26}{size / 1e9:7.2f} GB on each device")


if __name__ == "__main__":
    main()
