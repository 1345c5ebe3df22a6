"""Prints what the benchmark workloads' default kernels take of AMD's GPUs. They are compiled, with no GPU present.

The exit status is 1 if any spills, loads narrowly, lacks its matrix instructions or leaves a SIMD one wave.

These choices of the launch plans follow from that:

- MFMA instructions are 16 x 16. With larger ones, waves hold the same sums, and wide groups' weight gradient spills.
- A convolution's pipeline has two stages at most, as another buffer of LDS leaves one wave a SIMD.
- With 64 lanes, the widest groups' weight gradient is not pipelined, and large depthwise filters take shorter strips,
  to stay within 256 registers. A matrix product's tile has half as many waves, or small tiles would load 8 bytes at a
  time.
- On a Radeon, grouped convolutions take fewer columns, large max pools one window a lane, and some gradients more
  waves, or they spill.
- RDNA 3's matrix units hold each operand twice, so groups wider than 16 channels have no sliding window there.

Loads under 16 bytes remain where rows are unaligned, and where a lane holds few channels to save registers.
"""

import argparse
import re
import sys
from typing import Any

from tests.amd import resources
from tests.amd.processes import on
from tests.ops.gpus import AMD, FACTS

HEAD = "kernel", "target", "VGPRs", "AGPRs", "SGPRs", "waves", "LDS", "load", "spill", "matrix"
ROW = "  {:<28}{:<8}{:>6}{:>6}{:>6}{:>6}{:>7}{:>5}{:>6}  {}"
LEGEND = "Waves are those that a SIMD holds. LDS is a program's bytes; the widest load and any spill are a lane's."


def row(kernel: dict[str, Any], target: str) -> str:
    registers = kernel["vector"], kernel["accumulators"], kernel["scalar"]
    sizes = kernel["shared"], kernel["widest_load"], kernel["spilled"]
    matrix = " ".join(kernel["multiplies"])
    return ROW.format(kernel["kernel"], target, *registers, f"{kernel['waves']:g}", *sizes, matrix).rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the workloads whose names match")
    parser.add_argument("--target", action="append", choices=AMD, help="may be repeated; by default all")
    arguments = parser.parse_args()
    workloads = [name for name in resources.workloads() if re.search(arguments.pattern, name)]
    if not workloads:
        parser.error(f"no workload matches {arguments.pattern!r}")

    print(LEGEND)
    faults = []
    for workload in workloads:
        print(f"\n{workload}\n{ROW.format(*HEAD)}")
        for target in arguments.target or AMD:
            for kernel in on(target, resources.build, workload):
                print(row(kernel, target), flush=True)
                faults += [f"{target}, {workload}: {fault}" for fault in resources.faults(kernel, FACTS[target])]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
