"""Checks the package against its reference on this machine, and times it beside what it replaces."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from . import fallback, rivals, trials
from .engines import Options
from .package import Package
from .rivals import Contender
from .spec import Dims, Numbers, Sample, Shape, Spec

_SEEDS = 3
_BATCHES = 15
_GRAPH_STEPS = 10


def main(package: Package) -> int:
    """0 if all is right, 1 for a wrong value, and 2 if there are GPUs but the kernel never ran."""
    spec, arguments = package.spec, _parse(package.spec)
    package.configure(Options(sms=arguments.sms, allow_unverified=arguments.allow_unverified))
    device = _start(arguments.backend)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    places = _from_all(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else rank)
    machine = f"{ranks} ranks on {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'the CPU'}"
    machine += ", taking turns on a shared GPU: the times mean nothing" * (len(set(places)) < ranks)

    def tell(text: str) -> None:
        if rank == 0 and not arguments.json:
            print(text, flush=True)

    tell(f"{spec.name}: {machine}; PyTorch {torch.__version__} over {dist.get_backend()}")
    rows = []
    with torch.no_grad():
        for shape, dims, sample in _points(spec, arguments.shape, ranks):
            row = _Point(package, dims, sample, device).examine(arguments.seconds)
            rows.append({"shape": shape.name, "dims": spec.named(dims)} | row)
            tell(_describe(spec, dims, rows[-1]))
    wrong, ran = any(row["wrong"] for row in rows), any(row["ran"] == "kernel" for row in rows)
    counts = sorted({shape.ranks for shape in spec.shapes})
    tell("WRONG VALUES" if wrong else "The kernel is right here." if ran else "The kernel did not run.")
    if ranks not in counts:
        tell(f"It was judged with {' or '.join(map(str, counts))} ranks: start that many.")
    if rank == 0 and arguments.json:
        print(json.dumps({"machine": machine, "right": not wrong, "kernel_ran": ran, "sizes": rows}, indent=2))
    package.close()
    dist.destroy_process_group()
    return 1 if wrong else 0 if ran or (rows and device.type == "cpu") else 2


def _parse(spec: Spec) -> argparse.Namespace:
    start = f"torchrun --nproc-per-node {spec.shapes[0].ranks} -m {spec.name}.verify"
    parser = argparse.ArgumentParser(prog=start, description=__doc__)
    names = list(dict.fromkeys(shape.name for shape in spec.shapes))
    parser.add_argument("--shape", action="append", choices=[*names, "all"], help="default: those that were timed")
    parser.add_argument("--seconds", type=float, default=1, help="how long each contender is timed (default: 1)")
    parser.add_argument("--backend", choices=["nccl", "gloo"], help="default: nccl, if each rank has a GPU")
    parser.add_argument("--sms", type=int, default=0, help="how many SMs the kernel plans for")
    parser.add_argument("--allow-unverified", action="store_true", help="run the kernel where it was not verified")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun, as shown above")
    return arguments


def _start(backend: str | None) -> torch.device:
    gpus, device = torch.cuda.device_count(), torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus))
    dist.init_process_group(backend or ("nccl" if gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "gloo"))
    return device


def _from_all(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _points(spec: Spec, names: list[str] | None, ranks: int) -> list[tuple[Shape, Dims, Sample | None]]:
    """Both ends of each shape. A PyTorch step can make inputs for any rank count, and for a size in between."""
    shapes = [shape for shape in spec.shapes if shape.ranks == ranks] or [*spec.shapes[: bool(spec.function)]]
    if names is None:
        shapes = [shape for shape in shapes if shape.speedup is not None] or shapes[:1]
    elif "all" not in names:
        shapes = [shape for shape in shapes if shape.name in names]
    points: dict[Dims, tuple[Shape, Dims, Sample | None]] = {}
    for shape in shapes:
        samples: dict[Dims, Sample | None] = {sample.dims: sample for sample in shape.samples}
        if spec.function:
            samples.setdefault(tuple(sizes[len(sizes) // 3] for sizes in shape.sizes), None)
        points |= {dims: (shape, dims, samples[dims]) for dims in sorted(samples)}
    return list(points.values())


class _Point:
    """The step at one size."""

    def __init__(self, package: Package, dims: Dims, sample: Sample | None, device: torch.device) -> None:
        self.package, self.spec, self.dims, self.device = package, package.spec, dims, device
        self.sets = [trials.make_inputs(self.spec, dims, sample, seed, device) for seed in range(_SEEDS)]
        self.numbers: Numbers = self.sets[0][1]
        self.usual: Contender | None  # what the user has today
        if self.spec.function:
            self.usual = partial(fallback.run_function, self.spec, numbers=self.numbers, group=None)
        else:
            self.usual = package.team(None).baseline(dims, device)

    def export(self, inputs: Any) -> Any:
        outputs = self.package.eager_call(tuple(inputs), self.numbers, None)
        return fallback.run_function(self.spec, inputs, self.numbers, None) if outputs is None else outputs

    def examine(self, seconds: float) -> dict[str, Any]:
        before = self.package.counts["kernel"]
        wrong = next(filter(None, [self._wrong(self.export, inputs) for inputs, _ in self.sets]), "")
        ran = "kernel" if self.package.counts["kernel"] > before else "fall-back"
        row: dict[str, Any] = {"ran": ran, "wrong": wrong, "us": {}, "graph_us": {}, "left_out": {}}
        if wrong or not self.usual:
            return row
        contenders = {self.spec.name: self.export, "eager PyTorch" if self.spec.function else "baseline": self.usual}
        inputs = self._copies(self.sets[0][0])
        if self.device.type == "cuda":
            for name, rival in rivals.guesses(self.spec, inputs, self.numbers, self.usual(inputs)):
                if (problem := self._try(rival)) is None:
                    contenders[name] = rival
                elif problem:
                    row["left_out"][name] = problem
        calls: dict[str, Callable[[], Any]] = {name: partial(each, inputs) for name, each in contenders.items()}
        if self.spec.function:  # the user's own call, with nothing of ours around it
            calls["eager PyTorch"] = partial(self.spec.function.call, inputs, self.numbers, None)
        row["us"] = self._time(calls, seconds)
        if self.spec.graph and self.device.type == "cuda" and (dist.get_backend() == "nccl" or not self.spec.function):
            graphs = {name: _captured(call) for name, call in list(calls.items())[:2]}
            row["graph_us"] = {name: us / _GRAPH_STEPS for name, us in self._time(graphs, seconds).items()}
        return row

    def _copies(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor.clone() for tensor in inputs]

    def _outputs(self, contender: Contender, inputs: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        copies = self._copies(inputs)
        return trials.outputs_by_name(self.spec, copies, contender(copies))

    def _wrong(self, contender: Contender, inputs: list[torch.Tensor]) -> str:
        """The first rank's finding, on all ranks."""
        got = self._outputs(contender, inputs)
        found = trials.difference_from_reference(self.spec, self.dims, inputs, got) if self.spec.reference else ""
        if self.usual and not self.spec.has_reference:
            wanted = self._outputs(self.usual, inputs)
            found = found or trials.difference(self.spec, got, wanted)
        return next((f"on rank {rank}, {text}" for rank, text in enumerate(_from_all(found)) if text), "")

    def _try(self, rival: Contender) -> str | None:
        """None if it computes this step. Otherwise why it cannot run here, or nothing if it is another step."""
        problem = None
        try:
            rival(self._copies(self.sets[0][0]))
        except rivals.NotApplicableError:
            problem = ""
        except (RuntimeError, ValueError, AttributeError) as error:
            problem = str(error).partition("\n")[0]
        if problems := [text for text in _from_all(problem) if text is not None]:
            return problems[0]
        return "" if self._wrong(rival, self.sets[0][0]) else None

    def _time(self, calls: dict[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
        """Microseconds for each of many calls back to back, on the slowest rank. The contenders take turns."""

        def batch(call: Callable[[], Any], count: int) -> float:
            self._wait()
            _from_all(None)
            start = time.perf_counter()
            for _ in range(count):
                call()
            self._wait()
            return max(_from_all(time.perf_counter() - start)) / count

        counts = {
            name: max(1, int(seconds / _BATCHES / min(batch(call, 2), batch(call, 4)))) for name, call in calls.items()
        }
        rounds = [{name: batch(call, counts[name]) for name, call in calls.items()} for _ in range(_BATCHES)]
        return {name: 1e6 * statistics.median(times[name] for times in rounds) for name in calls}

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def _captured(call: Callable[[], Any]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(_GRAPH_STEPS):
            call()
    return graph.replay


def _describe(spec: Spec, dims: Dims, row: dict[str, Any]) -> str:
    lines = [
        f"{row['shape']} ({spec.describe(dims)}): the {row['ran']} ran, and {row['wrong'] or 'its values are right'}"
    ]
    for key, how in (("us", ""), ("graph_us", " in a CUDA graph")):
        for name, us in row[key].items():
            ratio = "" if name == spec.name else f"  {spec.name} is {us / row[key][spec.name]:.2f}× as fast"
            lines.append(f"  {name + how:<44}{us:>12,.1f} µs{ratio}")
    return "\n".join([*lines, *(f"  {name} cannot run here: {why}" for name, why in row["left_out"].items())])
