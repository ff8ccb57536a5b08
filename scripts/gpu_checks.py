"""Everything that only a GPU can tell, with no network and the text that ships with the package.

    python scripts/gpu_checks.py --out results

Each part writes its own log, and one that fails does not stop the others. `--rehearse` runs the
same commands at a size that a CPU can take, without cuDNN.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
TESTS = ["tests/model", "tests/test_matmul.py", "tests/test_ops.py", "tests/training/test_step.py"]


def commands(out: Path, *, rehearse: bool) -> dict[str, list[str]]:
    speed = (
        "--size tiny --tokens 512 --rounds 1" if rehearse else "--size base --tokens 16384 --cudnn"
    )
    loss = "--size tiny --seconds 1" if rehearse else "--size small --seconds 12"

    def benchmark(flags: str, *more: object) -> list[str]:
        return ["scripts/benchmark.py", *flags.split(), *map(str, more)]

    return {
        "tests": ["-m", "pytest", "-q", "-m", "not devices", *TESTS],
        "bert": benchmark(f"training {speed} --arch bert --length 512"),
        "modern": benchmark(
            f"training {speed} --arch modern --length 512 --profile", out / "trace"
        ),
        "lengths": benchmark(f"training {speed} --arch modern --length 128 4096"),
        "loss": benchmark(f"loss {loss} --peer-rates 1e-3 --plot", out / "time-to-loss.svg"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help="tests, bert, modern, lengths, loss; by default all"
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    known = commands(args.out.absolute(), rehearse=args.rehearse)
    if unknown := set(args.parts).difference(known):
        parser.error(f"no such part: {', '.join(unknown)}")
    gpu = [sys.executable, "-c", "import jax; jax.devices('gpu')"]
    if not args.rehearse and subprocess.run(gpu, capture_output=True, check=False).returncode:
        parser.error("JAX finds no GPU. Install the `cuda` extra, or pass --rehearse.")

    args.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for part in args.parts or known:
        # The tests' tolerances are float32's, which a GPU keeps to only when told.
        exact = {"JAX_DEFAULT_MATMUL_PRECISION": "highest"} if part == "tests" else {}
        with (log := args.out / f"{part}.log").open("w") as file:
            status = subprocess.call(
                [sys.executable, "-u", *known[part]],
                cwd=ROOT,
                env=os.environ | exact | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)},
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        print(f"== {part}", *log.read_text().splitlines()[-20:], sep="\n", flush=True)
        failed += [part] * bool(status)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
