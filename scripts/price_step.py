"""Prices a step that XLA compiled for an H100, on paper.

    python scripts/price_step.py step.hlo 512 [--kernels 20]

A kernel costs the longer of its operands and results at 3.0 TB/s and its matrix work at 790
TFLOP/s, and at least 2 microseconds. cuDNN's attention is charged its two products forward and
five backward. A loop counts its known trips. Caches, gaps between kernels and the links between
devices are not priced: this ranks designs, and is no measurement.
"""

import argparse
import collections
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

BYTES_A_SECOND, OPERATIONS_A_SECOND, LEAST_SECONDS = 3.0e12, 790e12, 2e-6
BYTES = {"pred": 1, "u8": 1, "s8": 1, "bf16": 2, "f16": 2, "f32": 4, "s32": 4, "u32": 4}
BYTES |= {"s64": 8, "u64": 8}
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
MASK_RATE = 0.3


class Instruction(NamedTuple):
    result: str
    opcode: str
    operands: list[str]
    attributes: str


class Kernel(NamedTuple):
    name: str
    arrays: list[tuple[str, list[int]]]
    """The type and shape of each result, and then of each operand."""
    operations: int

    @property
    def bytes(self) -> int:
        return sum(BYTES[kind] * math.prod(shape) for kind, shape in self.arrays)

    @property
    def seconds(self) -> float:
        return max(
            self.bytes / BYTES_A_SECOND, self.operations / OPERATIONS_A_SECOND, LEAST_SECONDS
        )


Computation = dict[str, Instruction]


def parse(text: str) -> dict[str, Computation]:
    """Returns a module's computations by name; the outermost is "ENTRY"."""
    module: dict[str, Computation] = {}
    for line in text.splitlines():
        if head := re.match(r"(ENTRY )?%([\w.\-]+) \(", line):
            current = module.setdefault("ENTRY" if head[1] else head[2], {})
        elif found := re.match(
            r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(.*)", line
        ):
            operands = re.findall(r"%([\w.\-]+)", found[4])
            current[found[1]] = Instruction(found[2], found[3], operands, found[5])
    return module


def arrays_in(text: str) -> list[tuple[str, list[int]]]:
    pairs = re.findall(r"(\w+)\[([\d,]*)\]", text)
    return [(kind, [int(n) for n in dims.split(",") if n]) for kind, dims in pairs if kind in BYTES]


def operations(module: dict[str, Computation], computation: Computation, name: str) -> int:
    result, opcode, operands, attributes = computation[name]

    def operand_shape(index: int) -> list[int]:
        return arrays_in(computation[operands[index]].result)[0][1]

    if "__cudnn$fmha" in attributes:
        products = 5 if "Backward" in attributes else 2
        return 2 * products * math.prod(operand_shape(0)) * operand_shape(1)[1]
    if opcode == "dot" or "cublas" in attributes:
        (axes,) = re.findall(r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d,"]+)', attributes)
        inner = math.prod(operand_shape(0)[int(axis)] for axis in re.findall(r"\d+", axes))
        return 2 * math.prod(arrays_in(result)[0][1]) * inner
    if opcode == "fusion":
        inside = module[re.findall(r"calls=%([\w.\-]+)", attributes)[0]]
        return sum(operations(module, inside, each) for each in inside)
    return 0


def kernels(module: dict[str, Computation], name: str = "ENTRY") -> Iterator[Kernel]:
    """Yields each kernel as often as it runs. Raises where the host would wait for the device."""
    computation = module[name]
    for each, (result, opcode, operands, attributes) in computation.items():
        trips = re.search(r'known_trip_count":\{"n":"(\d+)', attributes)
        if opcode == "while" and trips:
            body = re.findall(r"body=%([\w.\-]+)", attributes)[0]
            yield from list(kernels(module, body)) * int(trips[1])
        elif opcode in ("while", "conditional"):
            raise ValueError(f"The host has to wait for the condition of {each}.")
        elif opcode not in FREE:
            result = result.split("}")[0] if "cublas" in attributes else result  # Less workspace.
            arrays = arrays_in(" ".join([result, *(computation[x].result for x in operands)]))
            yield Kernel(each, arrays, operations(module, computation, each))


def kind_of(kernel: Kernel, length: int, vocab_size: int) -> str:
    shapes = [shape for _, shape in kernel.arrays]
    scores = ([length, length], [math.ceil(MASK_RATE * (length - 2)), length])
    if "attention" in kernel.name or any(len(s) > 2 and s[-2:] in scores for s in shapes):
        return "attention scores"
    if any(vocab_size <= size < vocab_size + 192 for shape in shapes for size in shape):
        return "vocabulary"
    return "other products" if kernel.operations else "elementwise"


def show(title: str, group: list[Kernel]) -> None:
    print(
        f"{len(group):5} kernels {sum(k.bytes for k in group) / 1e9:6.1f} GB "
        f"{sum(k.operations for k in group) / 1e12:6.2f} TFLOP "
        f"{sum(k.seconds for k in group) * 1e3:6.1f} ms  {title}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("hlo", type=Path, help="from compile_for_gpu.py")
    parser.add_argument("length", type=int, help="the sequence length")
    parser.add_argument("--vocab-size", type=int, default=30522)
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the dearest")
    args = parser.parse_args()

    every = list(kernels(parse(args.hlo.read_text())))
    by_kind, alike = collections.defaultdict(list), collections.defaultdict(list)
    for kernel in every:
        by_kind[kind_of(kernel, args.length, args.vocab_size)].append(kernel)
        arrays = " ".join(f"{kind}{shape}".replace(" ", "") for kind, shape in kernel.arrays[:4])
        alike[re.sub(r"[._]\d+", "", kernel.name) + " " + arrays].append(kernel)
    for groups, count in ((alike, args.kernels), (by_kind, len(by_kind))):
        for title in sorted(groups, key=lambda t: -sum(k.seconds for k in groups[t]))[:count]:
            show(title, groups[title])
    show("total", every)


if __name__ == "__main__":
    main()
