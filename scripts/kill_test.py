"""Kills a training run at random moments, and compares its result with an undisturbed run's.

    python scripts/kill_test.py --kills 50

Some kills fall during start-up, some between saves, some during a checkpoint, and the last two
while the model is being written.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from importlib import resources
from pathlib import Path

SAVE_EVERY = 5


def launch(args: argparse.Namespace, out: Path) -> "subprocess.Popen[bytes]":
    settings = f"--steps {args.steps} --save-every {SAVE_EVERY} --log-every 1 --no-report"
    settings += " --dropout 0.1 --max-length 32 --batch-size 8 --eval-every 100000"
    command = [sys.executable, "-m", "flax_embed", "train", args.corpus, "--out", out]
    return subprocess.Popen([*command, *settings.split()], stdout=subprocess.DEVNULL)


def losses(out: Path) -> list[float]:
    log = out / "metrics.jsonl"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [json.loads(line)["loss"] for line in lines]


def saving(out: Path) -> bool:
    steps = out.glob("checkpoints/*[0-9]")
    return any(not (step / "checksums.json").exists() for step in steps)


def exporting(out: Path) -> bool:
    return any(out.glob(".incoming*"))


def kill_once(args: argparse.Namespace, out: Path, number: int, rng: random.Random) -> str:
    """Starts the run, kills it, and says what it was doing."""
    process, before = launch(args, out), set(out.glob("tensorboard/*"))

    def wait_for(condition: Callable[[], object]) -> None:
        while process.poll() is None and not condition():
            time.sleep(0.0005)

    left = args.kills - number
    early = left > 2 and rng.random() < 0.15
    if early:
        time.sleep(rng.uniform(0, 4))
    else:
        wait_for(lambda: set(out.glob("tensorboard/*")) - before)  # The loop has begun.
        if left <= min(2, args.kills // 3):
            wait_for(lambda: exporting(out))
        else:
            done = len(losses(out))
            step = done + 1 + rng.randrange(max((args.steps - done) // left, 1))
            wait_for(lambda: len(losses(out)) >= step)
            if number % 2:
                wait_for(lambda: saving(out))
            time.sleep(rng.uniform(0, 0.03))
    process.kill()
    if process.wait() == 0:
        return "too late"
    if process.returncode > 0:
        sys.exit("The run failed by itself.")
    if early:
        return "starting"
    return "writing the model" if exporting(out) else "saving" if saving(out) else "training"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    shipped = resources.files("flax_embed") / "corpora/chinese-classics.txt.gz"
    parser.add_argument("--corpus", default=str(shipped))
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        alone, killed, rng = Path(folder, "alone"), Path(folder, "killed"), random.Random(args.seed)
        if launch(args, alone).wait():
            sys.exit("The undisturbed run failed.")
        moments = Counter(kill_once(args, killed, number, rng) for number in range(args.kills))
        if launch(args, killed).wait():
            sys.exit("The last attempt failed.")
        print(", ".join(f"{moment}: {count}" for moment, count in moments.most_common()))
        results = [
            ((out / "model.safetensors").read_bytes(), losses(out)) for out in (alone, killed)
        ]
        if results[0] != results[1]:
            sys.exit("The weights or the losses differ.")
        if leftovers := [*killed.rglob("*-tmp*"), *killed.glob(".*.*")]:
            sys.exit(f"Files were left behind: {leftovers}")
        print("The weights and every step's loss are identical")


if __name__ == "__main__":
    main()
