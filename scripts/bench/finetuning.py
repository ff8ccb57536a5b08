"""Default fine-tuning beside transformers' best learning rate, and beside TF-IDF."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import flax_embed as fe
from bench.harness import COMMAND, output_of
from flax_embed.runner.tasks import supervised_task
from flax_embed.text.columns import Columns
from flax_embed.text.labelled_reading import read_labelled
from flax_embed.training.metrics import read_metrics

PEER = Path(__file__).with_name("peer_finetuning.py")
_COLUMNS = Columns(dict.fromkeys(("text", "pair", "label")))
_SCORES = {"classification": "accuracy", "multi_label": "micro_f1", "tagging": "f1"}


def _timed(*arguments: object) -> tuple[dict[str, Any], float]:
    """Returns what a process printed, and how long it took."""
    started = time.perf_counter()
    return json.loads(output_of(*arguments)), time.perf_counter() - started


def _spread(scores: Sequence[float]) -> str:
    return f"{statistics.mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})"


def _write_for_peer(train: Path, test: Path, file: Path) -> str:
    """Gives the peer the nine tenths that we train on. Returns the name of the task's score."""
    data: Any = read_labelled(train, _COLUMNS)
    held_out = set(supervised_task(data.task).hold_out(data).tolist())
    parts = {
        "train": data.subset([index for index in range(len(data)) if index not in held_out]),
        "test": read_labelled(test, _COLUMNS, task=data.task),
    }
    examples = {name: list(zip(*part.content, strict=True)) for name, part in parts.items()}
    file.write_text(json.dumps({"task": data.task, "labels": sorted(data.classes()), **examples}))
    return _SCORES[data.task]


def main(args: argparse.Namespace) -> None:
    if not args.labelled:
        raise SystemExit("The finetune row needs --labelled TRAIN TEST.")
    train, test = args.labelled
    print(f"\nFine-tuning {args.model} on {train.name}: test score, training, whole process")
    with tempfile.TemporaryDirectory() as folder:
        key = _write_for_peer(train, test, file := Path(folder, "data.json"))

        def show(name: str, score: float, training: float, whole: float) -> None:
            print(f"  {name:40}{key} {score:.4f}{training:8.1f} s{whole:8.1f} s", flush=True)

        scores = []
        for seed in range(args.seeds):
            out = Path(folder, str(seed))
            job = ("finetune", args.model, train, "--out", out, "--seed", seed, "--json")
            _, whole = _timed(*COMMAND, *job)
            result, _ = _timed(*COMMAND, "evaluate", out, test, "--json")
            scores.append(result[key])
            show(f"flax_embed, seed {seed}", result[key], read_metrics(out)[-1]["seconds"], whole)
        print(f"  flax_embed {_spread(scores)}; TF-IDF {result['baseline']['tfidf'][key]:.3f}")
        for rate in (1e-4, 3e-4, 1e-3) if args.peer_rates is None else args.peer_rates:
            result, whole = _timed(PEER, args.model, file, rate, 0)
            show(f"transformers, learning rate {rate:g}", result["score"], result["seconds"], whole)


def rare(args: argparse.Namespace) -> None:
    """Tells 30 examples of one class from 1,500 of the others, for ten classes."""
    if not args.labelled:
        raise SystemExit("The rare row needs --labelled TRAIN TEST.")
    fe.tune_process()
    train, test = (read_labelled(path, _COLUMNS).content for path in args.labelled)
    model, rng = fe.load(args.model), np.random.default_rng(0)
    scores = []
    for name in rng.choice(sorted(set(train[1])), 10, replace=False):
        examples, tests = (
            [
                (text, "rare" if label == name else "other")
                for text, label in zip(*part, strict=True)
            ]
            for part in (train, test)
        )
        shuffled = [examples[index] for index in rng.permutation(len(examples))]
        few, many = ([e for e in shuffled if e[1] == label] for label in ("rare", "other"))
        with tempfile.TemporaryDirectory() as out:
            fe.finetune(model, few[:30] + many[:1500], out, report=False)
            found = fe.evaluate(out, tests)["per_class"]["rare"]
        scores.append((found["f1"], found["tfidf_f1"]))
        print(f"  {name:50}F1 {found['f1']:.3f}; TF-IDF {found['tfidf_f1']:.3f}", flush=True)
    ours, simple = map(_spread, zip(*scores, strict=True))
    print(f"A rare class's F1: flax_embed {ours}; TF-IDF {simple}")
