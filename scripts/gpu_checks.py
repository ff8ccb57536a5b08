"""Everything that only a GPU can tell, with no network and the text that ships with the package.

    python scripts/gpu_checks.py --out results [PART ...]

Precision, kernels and compiler options are those that users get. Each part has eight minutes, and
writes its log as it goes; summary.json is rewritten after each. One that fails does not stop the
others. `--rehearse` runs the same commands at a size that a CPU can take.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
AUSTEN = ROOT / "flax_embed/corpora/austen.txt.gz"
PART_SECONDS = 470


def commands(out: Path, *, rehearse: bool) -> dict[str, list[object]]:
    """Returns each part's arguments to Python. None has more than one peer to compile."""

    def sized(full: str, small: str) -> list[str]:
        return (small if rehearse else full).split()

    def step(arch: str, length: int) -> list[object]:
        """The step of `base`, with and without cuDNN, at `train`'s own dropout of 0."""
        size = sized("--size base --tokens 16384", "--size tiny --tokens 512 --rounds 1")
        return [*benchmark, "training", *size, "--arch", arch, "--length", length, "--dropout", 0]

    benchmark, command = ["scripts/benchmark.py"], ["-m", "flax_embed"]
    tests = ["-m", "pytest", "--verbose", "--cache-clear", "-m", "not devices"]
    return {
        "attention": [
            *tests,
            "tests/attention",
        ],
        "precision": [*tests, "tests/encoder/test_compute.py", "tests/ops/test_matmul.py"],
        "step": [
            *tests,
            "tests/encoder/test_encoder.py",
            "tests/ops/test_functions.py",
            "tests/ops/test_vocabulary_loss.py",
            "tests/optim/test_sparse.py",
            "tests/training/test_step.py",
        ],
        "demo": [*command, "demo", "--out", out / "demo", *sized("", "--minutes 0.05")],
        "train": [*command, "train", AUSTEN, "--out", out / "train", *sized("", "--steps 20")],
        "modern": [*step("modern", 512), "--profile", out / "modern"],
        "bert": step("bert", 512),
        "short": step("modern", 128),
        "long": step("modern", 4096),
        "parts": [*benchmark, "heads", "cross_entropy", "lazy_adam", *sized("", "--rounds 1")],
        "encode": [
            *benchmark,
            *sized("encode --texts 30000 --rounds 3", "encode --texts 100 --rounds 1"),
            "--offline",
        ],
        "loss": [
            *benchmark,
            *sized("loss --size small --seconds 12", "loss --size tiny --seconds 1"),
            *("--peer-rates", 1e-3, "--plot", out / "time-to-loss.svg"),
        ],
    }


def run(arguments: list[object], log: Path) -> str:
    """Runs Python with its output in `log`, and returns how that ended."""
    offline = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | offline | {"FLAX_EMBED_TEST_DEFAULTS": "1"},
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return "failed" if process.wait(PART_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:  # A benchmark's sides are processes too, and would keep the GPU.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = ", ".join(commands(Path(), rehearse=False))
    parser.add_argument("parts", nargs="*", help=f"{names}; by default all")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    known = commands(args.out.absolute(), rehearse=args.rehearse)
    if unknown := set(args.parts).difference(known):
        parser.error(f"no such part: {', '.join(unknown)}")
    gpu = [sys.executable, "-c", "import jax; jax.devices('gpu')"]
    if not args.rehearse and subprocess.run(gpu, capture_output=True, check=False).returncode:
        parser.error("JAX finds no GPU. Install the `cuda` extra, or pass --rehearse.")
    parts = args.parts or list(known)
    if done := [part for part in ("demo", "train") if part in parts and (args.out / part).exists()]:
        parser.error(f"{args.out / done[0]} exists, so that run would only resume. Move it away.")

    args.out.mkdir(parents=True, exist_ok=True)
    file = args.out / "summary.json"
    summary = json.loads(file.read_text()) if file.exists() else {}
    for part in parts:
        log, started = args.out / f"{part}.log", time.monotonic()
        result = run(known[part], log)
        summary[part] = {"result": result, "seconds": round(time.monotonic() - started)}
        file.write_text(json.dumps(summary, indent=2) + "\n")
        print(f"== {part}: {result}", *log.read_text().splitlines()[-12:], sep="\n", flush=True)
    failed = [part for part in parts if summary[part]["result"] != "passed"]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
