"""Times gemm.cuh's tile loop beside cuBLASLt on the same SMs, with no transfer. Needs a Hopper GPU.

    python benchmarks/gemm.py

cuBLASLt's time is the best of its heuristic's first three choices; for fp8 with fast accumulation, as gemm.cuh has.
"""

import argparse
import sys

from sweep import KERNELS, SMS, Kernel, Sweep, compile_all, measure

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp8": "float8_e4m3fn", "float": "float32"}
LAYOUTS = ("nt", "nn", "tn")
SCALES = ("", "scaled by tensor", "scaled by row")
FORMATS = [  # operands, layout, result, scales
    *((dtype, layout, dtype, 0) for dtype in ("bf16", "fp16") for layout in LAYOUTS),
    ("bf16", "tn", "float", 0),
    ("fp8", "nt", "bf16", 1),
    ("fp8", "nt", "bf16", 2),
]
RANKS = (2, 4)
CHOICES = 3
TOLERANCE = 0.01


def sizes(operands: str, layout: str) -> dict[str, tuple[int, int, int]]:
    """The ragged size is gemm_allgather's, moved to the nearest that both libraries take."""
    ragged = (2000, 2032, 2064) if operands == "fp8" else (2000 if layout == "tn" else 1999, 2040, 2056)
    return {"4096³": (4096, 4096, 4096), "ragged": ragged}


def sweep_of(ranks: int) -> Sweep:
    sweep = Sweep(ranks)
    sweep.output("c", "float32", 4096 * 4096)
    for index, (operands, layout, result, scales) in enumerate(FORMATS):
        ours = Kernel(
            KERNELS / "product.cu", (f"IN={operands}", f"LAYOUT={layout}", f"OUT={result}", f"SCALES={scales}")
        )
        for size, (m, n, k) in sizes(operands, layout).items():
            types = {"operands": list(DTYPES).index(operands), "result": list(DTYPES).index(result)}
            sweep.case(m=m, n=n, k=k, layout=LAYOUTS.index(layout), scales=scales, **types)
            for name, count in {"a": m * k, "b": n * k}.items():
                sweep.input(name, DTYPES[operands], count)
            for name, count in {"a_scales": m, "b_scales": n}.items():
                sweep.input(name, "float32", count)
            sweep.output("c", DTYPES[result], m * n)
            label = f"{ranks}/{index}/{size}"
            for choice in range(CHOICES):
                sweep.run(
                    f"{label}/{choice}", Kernel(KERNELS / "product_cublas.cu"), reference=not choice, choice=choice
                )
            sweep.run(f"{label}/ours", ours)
    return sweep


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--compile-only", action="store_true", help="fill the compile cache; needs no GPU")
    sweeps = [sweep_of(ranks) for ranks in RANKS]
    if parser.parse_args().compile_only:
        return int(not compile_all(sweeps))
    gpu, points = measure(sweeps)

    def cell(label: str) -> str:
        ours = points.get(f"{label}/ours")
        if not ours or ours.error > TOLERANCE:
            return "failed"
        return f"{min(points[f'{label}/{choice}'].us for choice in range(CHOICES)) / ours.us:.0%} ({ours.us:.0f} µs)"

    columns = [(ranks, size) for size in sizes("bf16", "nt") for ranks in RANKS]
    lines = [["operands", "layout", "result", *(f"{size}, {ranks} × {SMS[ranks]} SMs" for ranks, size in columns)]]
    lines.append(["---"] * len(lines[0]))
    for index, (operands, layout, result, scales) in enumerate(FORMATS):
        cells = [cell(f"{ranks}/{index}/{size}") for ranks, size in columns]
        lines.append([f"{operands} {SCALES[scales]}".strip(), layout, result, *cells])
    print(f"Of cuBLASLt's speed, measured on ranks that share an {gpu}.\n")
    print("\n".join(f"| {' | '.join(line)} |" for line in lines))
    return int(any("failed" in line for line in lines))


if __name__ == "__main__":
    sys.exit(main())
