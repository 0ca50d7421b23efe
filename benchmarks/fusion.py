"""The fusion rules' kernels, untuned, beside their baselines and plain lowerings, on ranks that share a GPU.

python benchmarks/fusion.py [--ranks N] [STEP.py | BUILT_IN...]

A built-in workload's hand-written seeds are timed too.
"""

import argparse
import math
import re
import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from sweep import SMS, Kernel, Point, Sweep, measure

from cuco_ray import workloads
from cuco_ray.judge.pytorch.reference import FunctionReference
from cuco_ray.model import expression, graph
from cuco_ray.model.dtypes import is_float
from cuco_ray.model.workload import Workload
from cuco_ray.search.fast_path import fusion
from cuco_ray.search.fast_path.rules import lower_by_rules

HERE = Path(__file__).parent
STEPS = sorted([*(HERE / "steps").glob("*.py"), *(HERE.parent / "examples" / "torch").glob("*.py")])
SEEDED = ("gemm_allgather", "gemm_reduce_scatter", "allgather_gemm")
FLOPS_PER_SM, BYTES_PER_US = 989.4e6 / 132, {"H100": 3.35e6, "H200": 4.8e6}  # in a microsecond
TARGET, MOST_LAG = 1.5, 1.05  # over the baselines, and behind the seeds
MOST_ERROR = 0.02


def sources(workload: Workload, ranks: int) -> dict[str, str]:
    """By label. The baseline comes first, since the others are compared with it."""
    designs = fusion.plan(workload, "lsa", ranks).designs
    fused = {"+".join(design.rules) + "'" * number: design.source for number, design in enumerate(designs)}
    seeds = {f"seed_{name}": source for name, source in workload.seeds.items() if name.endswith("lsa.cu")}
    return {"baseline": workload.baseline, "plain": lower_by_rules(workload, "lsa")} | fused | seeds


def runs_of(workload: Workload, ranks: int, folder: Path) -> list[tuple[str, Kernel, dict[str, int]]]:
    """A baseline with sends also runs in the form that the judge gives it on a shared GPU."""
    runs = []
    for number, (label, source) in enumerate(sources(workload, ranks).items()):
        (path := folder / f"{workload.name}.{number}.cu").write_text(source)
        runs.append((label, Kernel(path), {"direct_sends": 0}))
    if re.search(r"nccl(Send|AlltoAll|Gather|Scatter)", workload.baseline):
        runs.append(("direct", runs[0][1], {"direct_sends": 1}))
    return runs


def scales(workload: Workload, ranks: int) -> dict[str, float]:
    """For the sweep's random inputs, so that they are like the step's own."""
    if not workload.function:
        return dict.fromkeys(workload.inputs, 1)
    dims = workload.largest_dims("default", ranks)
    made = FunctionReference(workload).make_inputs(np, np.random.default_rng(0), 0, dims)
    samples = {name: np.asarray(values).ravel()[:4096].astype(float) for name, values in made.items()}
    return {
        name: (float(np.sqrt(np.mean(values**2))) or 1) * (1 if values.min() < 0 else -1)
        if is_float(workload.inputs[name].dtype)
        else int(values.max()) + 1
        for name, values in samples.items()
    }


def add(
    sweep: Sweep, workload: Workload, sizes: dict[str, float], runs: Iterable[tuple[str, Kernel, dict[str, int]]]
) -> None:
    """Each run starts from the same inputs, and may set knobs that its kernel reads as dimensions."""
    dims = workload.largest_dims("default", sweep.ranks)
    sweep.case(**dims)
    updated = workload.inputs.keys() & workload.outputs.keys()

    def start_afresh() -> None:
        for name, spec in workload.tensors.items():
            count, scale = math.prod(spec.dimensions(dims)), sizes.get(name, 0)
            sweep.input(name, spec.dtype, count, scale, ordinary=spec.ordinary, updated=name in updated)
        sweep.restart()

    for label, kernel, knobs in runs:
        if label == "baseline":
            start_afresh()
            sweep.set(**knobs)
            sweep.warm(kernel)
        start_afresh()
        sweep.run(f"{workload.name}:{label}", kernel, reference=label == "baseline", samples=9, **knobs)


def bound_us(workload: Workload, ranks: int, gpu: str) -> float:
    """Modelled: the products at the tensor cores' peak, or all ranks' tensors passing through the one memory."""
    assert workload.step_graph
    names, flops = workload.largest_dims("default", ranks) | {"rank": 0}, 0
    for node in workload.step_graph.variant(names).nodes:
        if isinstance(node, graph.Product | graph.Attention):
            first, second = ([expression.evaluate(size, names) for size in view.shape] for view in node.inputs[:2])
            flops += math.prod(first) * second[2] * (2 if isinstance(node, graph.Product) or node.causal else 4)
    moved = sum(spec.bytes(names) for spec in (*workload.inputs.values(), *workload.outputs.values()))
    return max(flops / FLOPS_PER_SM / SMS[ranks], ranks * moved / BYTES_PER_US["H200" if "H200" in gpu else "H100"])


def times_of(workload: Workload, points: dict[str, Point]) -> dict[str, float]:
    """By label, of the kernels whose outputs were right. The baseline counts in its faster form."""
    right = ((*label.split(":"), point.us) for label, point in points.items() if point.error <= MOST_ERROR)
    times = {label: us for name, label, us in right if name == workload.name}
    times["baseline"] = min(times["baseline"], times.pop("direct", math.inf))
    return times


def report_steps(steps: list[Workload], points: dict[str, Point], ranks: int, gpu: str) -> bool:
    print("| step | rules | baseline µs | bound µs | plain | fused |\n|---|---|---|---|---|---|")
    gains = []
    for step in steps:
        own = times_of(step, points)
        baseline, plain = own.pop("baseline"), own.pop("plain")
        label = min(own, key=own.__getitem__, default="none")
        gains.append(baseline / own.get(label, plain))
        rules, bound = label.rstrip("'").replace("+", ", "), bound_us(step, ranks, gpu)
        print(f"| `{step.name}` | {rules} | {baseline:.0f} | {bound:.0f} | {baseline / plain:.2f} | {gains[-1]:.2f} |")
    print(f"Geometric mean: {statistics.geometric_mean(gains):.2f}")
    return statistics.geometric_mean(gains) >= TARGET and min(gains) >= 1


def report_seeds(workload: Workload, points: dict[str, Point]) -> bool:
    own = times_of(workload, points)
    seed = min(us for label, us in own.items() if label.startswith("seed"))
    fused = min(us for label, us in own.items() if not label.startswith(("baseline", "plain", "seed")))
    print(f"{workload.name}: baseline {own['baseline']:.0f} µs, best seed {seed:.0f} µs, fused {fused:.0f} µs")
    return fused <= MOST_LAG * seed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", default=[*STEPS, *SEEDED])
    parser.add_argument("--ranks", type=int, default=4)
    options = parser.parse_args()
    sweep, loaded = Sweep(options.ranks), [workloads.load(step, options.ranks) for step in options.steps]
    with tempfile.TemporaryDirectory() as folder:
        for workload in loaded:
            add(sweep, workload, scales(workload, options.ranks), runs_of(workload, options.ranks, Path(folder)))
        gpu, points = measure([sweep])
    print(f"{options.ranks} ranks sharing one {gpu}")
    steps = [workload for workload in loaded if workload.step_graph]
    met = [not steps or report_steps(steps, points, options.ranks, gpu)]
    met += [report_seeds(workload, points) for workload in loaded if workload.seeds]
    return int(not all(met))


if __name__ == "__main__":
    raise SystemExit(main())
