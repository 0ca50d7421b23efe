"""The fusion rules' kernels, untuned, beside their baselines and plain lowerings, on ranks that share a GPU.

python benchmarks/fusion.py [--ranks N] [STEP.py...]
"""

import argparse
import math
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
FLOPS_PER_SM, BYTES_PER_US = 989.4e6 / 132, 3.35e6  # of an H100, in a microsecond
TARGET = 1.5
MOST_ERROR = 0.02


def sources(workload: Workload, ranks: int) -> dict[str, str]:
    """By label. The baseline comes first, since the others are compared with it."""
    designs = fusion.plan(workload, "lsa", ranks).designs
    fused = {"+".join(design.rules) + "'" * number: design.source for number, design in enumerate(designs)}
    return {"baseline": workload.baseline, "plain": lower_by_rules(workload, "lsa")} | fused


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


def bound_us(workload: Workload, ranks: int) -> float:
    """Modelled: the products at the tensor cores' peak, or all ranks' tensors passing through the one memory."""
    assert workload.step_graph
    names, flops = workload.largest_dims("default", ranks) | {"rank": 0}, 0
    for node in workload.step_graph.variant(names).nodes:
        if isinstance(node, graph.Product | graph.Attention):
            first, second = ([expression.evaluate(size, names) for size in view.shape] for view in node.inputs[:2])
            flops += math.prod(first) * second[2] * (2 if isinstance(node, graph.Product) or node.causal else 4)
    moved = sum(spec.bytes(names) for spec in (*workload.inputs.values(), *workload.outputs.values()))
    return max(flops / FLOPS_PER_SM / SMS[ranks], ranks * moved / BYTES_PER_US)


def report(bounds: dict[str, float], points: dict[str, Point]) -> bool:
    print("| step | rules | baseline µs | bound µs | plain | fused |\n|---|---|---|---|---|---|")
    gains = []
    for name, bound in bounds.items():
        own = {label.partition(":")[2]: point for label, point in points.items() if label.startswith(f"{name}:")}
        baseline, plain = own.pop("baseline").us, own.pop("plain").us
        right = {label: point.us for label, point in own.items() if point.error <= MOST_ERROR}
        label = min(right, key=right.__getitem__, default="none")
        gains.append(baseline / right.get(label, plain))
        rules = label.rstrip("'").replace("+", ", ")
        print(f"| `{name}` | {rules} | {baseline:.0f} | {bound:.0f} | {baseline / plain:.2f} | {gains[-1]:.2f} |")
    print(f"Geometric mean: {statistics.geometric_mean(gains):.2f}")
    return statistics.geometric_mean(gains) >= TARGET and min(gains) >= 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", type=Path, default=STEPS)
    parser.add_argument("--ranks", type=int, default=4)
    options = parser.parse_args()
    sweep, bounds = Sweep(options.ranks), {}
    with tempfile.TemporaryDirectory() as folder:
        for workload in (workloads.load(step, options.ranks) for step in options.steps):
            bounds[workload.name], runs = bound_us(workload, options.ranks), []
            for label, source in sources(workload, options.ranks).items():
                (path := Path(folder, f"{workload.name}.{len(runs)}.cu")).write_text(source)
                runs.append((label, Kernel(path), dict[str, int]()))
            add(sweep, workload, scales(workload, options.ranks), runs)
        gpu, points = measure([sweep])
    print(f"{options.ranks} ranks sharing one {gpu}")
    return int(not report(bounds, points))


if __name__ == "__main__":
    raise SystemExit(main())
