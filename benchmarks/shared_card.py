"""Measures what keeps ranks that share one GPU from hiding all of their communication. Needs a Hopper GPU.

    python benchmarks/shared_card.py

Each row adds one thing to the row above it: first in an empty kernel, then in GEMM + AllGather.
"""

import argparse
import sys

from sweep import KERNELS, Kernel, Sweep, compile_all, measure

RANKS = (2, 4)
SIZES = (2048, 4096)
EMPTY = ("a launch", "`await`", "a store and `close`", "`signal` and `wait`")
GATHER = ("the product alone", "the handshakes", "every store, kept in L2", "their way to memory")


def sweep_of(ranks: int) -> Sweep:
    sweep = Sweep(ranks)
    for stage in range(len(EMPTY)):
        sweep.run(f"{ranks}/empty/{stage}", Kernel(KERNELS / "handshakes.cu"), samples=61, stage=stage)
    for size in reversed(SIZES):
        sweep.case(m=size, n=size, k=size)
        sweep.input("a", "bfloat16", size * size)
        sweep.input("b", "bfloat16", size * size)
        sweep.output("c", "bfloat16", ranks * size * size)
        for stage in range(len(GATHER)):
            sweep.run(f"{ranks}/{size}/{stage}", Kernel(KERNELS / "gather_stages.cu"), samples=21, stage=stage)
    return sweep


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--compile-only", action="store_true", help="fill the compile cache; needs no GPU")
    sweeps = [sweep_of(ranks) for ranks in RANKS]
    if parser.parse_args().compile_only:
        return int(not compile_all(sweeps))
    gpu, points = measure(sweeps)
    print(f"In µs, measured on ranks that share an {gpu}.")
    for stages, kernels in ((EMPTY, ["empty"]), (GATHER, SIZES)):
        columns = [(ranks, kernel) for kernel in kernels for ranks in RANKS]
        print(f"\n| | {' | '.join(f'{kernel}, {ranks} ranks' for ranks, kernel in columns)} |")
        print("|---" * (1 + len(columns)) + "|")
        for stage, name in enumerate(stages):
            times = [points[f"{ranks}/{kernel}/{stage}"].us for ranks, kernel in columns]
            print(f"| {name} | {' | '.join(f'{us:.1f}' for us in times)} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
