"""Times collectives.cuh beside host NCCL's fastest form, from 4 KiB to 256 MiB. Needs a Hopper GPU.

    python benchmarks/collectives.py --plot docs/collectives.svg

A size is that of the larger of a rank's two buffers, in bfloat16. Each is timed on symmetric windows and on ordinary
memory. On windows, NCCL's time is the better of its two. Its copy-engine form does not run on a shared GPU.
"""

import argparse
import itertools
import sys
from pathlib import Path

from sweep import KERNELS, Kernel, Point, Sweep, compile_all, measure

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all")  # as the kernels number them
MEMORIES = ("symmetric", "ordinary")
RANKS = (2, 4)
SIZES = [4096 << 2 * step for step in range(9)]
TOLERANCE = 0.012  # NCCL's ring rounds at each hop

Curves = dict[tuple[str, str, int], list[float]]  # by collective, memory and ranks; NCCL's time over ours at each size


def sweep_of(ranks: int) -> Sweep:
    sweep, nccl = Sweep(ranks), Kernel(KERNELS / "collective_nccl.cu")
    for memory, (number, name), size in itertools.product(MEMORIES, enumerate(COLLECTIVES), reversed(SIZES)):
        count, ordinary, label = size // 2, memory == "ordinary", f"{name}/{memory}/{ranks}/{size}"
        samples = 7 if size > 16 << 20 else 21
        sweep.case(count=count, collective=number)
        sweep.input("x", "bfloat16", count // (ranks if name == "all-gather" else 1), ordinary=ordinary)
        sweep.output("y", "bfloat16", count // (ranks if name == "reduce-scatter" else 1), ordinary=ordinary)
        sweep.run(f"{label}/nccl", nccl, reference=True, samples=samples)
        sweep.run(f"{label}/ours", Kernel(KERNELS / "collective.cu"), samples=samples)
    return sweep


def speedup(points: dict[str, Point], name: str, memory: str, ranks: int, size: int) -> float:
    """NaN where ours failed."""
    ours = points.get(f"{name}/{memory}/{ranks}/{size}/ours")
    if not ours or ours.error > TOLERANCE:
        return float("nan")
    return min(points[f"{name}/{form}/{ranks}/{size}/nccl"].us for form in (memory, "ordinary")) / ours.us


def size_name(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"


def plot(curves: Curves, gpu: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5.5), layout="constrained")
    panels = dict(zip(COLLECTIVES, figure.subplots(2, 2, sharex=True, sharey=True).flat, strict=True))
    for (name, memory, ranks), values in curves.items():
        style = f"C{RANKS.index(ranks)}" + ("o-" if memory == "symmetric" else "s--")
        panels[name].loglog(SIZES, values, style, base=2, ms=3, label=f"{ranks} ranks, {memory}")
    for name, panel in panels.items():
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_title(name, loc="left", fontsize=10)
        panel.set_xticks(SIZES[::2], map(size_name, SIZES[::2]), fontsize=8)
        panel.yaxis.set_major_formatter("{x:g}×")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    figure.suptitle(f"Speed-up over host NCCL's fastest form. Measured: ranks sharing one {gpu}", fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cuco-ray"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plot", type=Path, help="an .svg or .png file to write; needs matplotlib")
    parser.add_argument("--compile-only", action="store_true", help="fill the compile cache; needs no GPU")
    options = parser.parse_args()
    sweeps = [sweep_of(ranks) for ranks in RANKS]
    if options.compile_only:
        return int(not compile_all(sweeps))
    gpu, points = measure(sweeps)
    curves = {
        (name, memory, ranks): [speedup(points, name, memory, ranks, size) for size in SIZES]
        for name, memory, ranks in itertools.product(COLLECTIVES, MEMORIES, RANKS)
    }
    print(f"NCCL's time over ours, measured on ranks that share an {gpu}.\n")
    print(f"| collective | memory | ranks | {' | '.join(map(size_name, SIZES))} |\n" + "|---" * (3 + len(SIZES)) + "|")
    for key, values in curves.items():
        print(f"| {' | '.join([*map(str, key), *(f'{value:.2f}' for value in values)])} |")
    if options.plot:
        plot(curves, gpu, options.plot)
    return int(not all(value > 0 for values in curves.values() for value in values))


if __name__ == "__main__":
    sys.exit(main())
