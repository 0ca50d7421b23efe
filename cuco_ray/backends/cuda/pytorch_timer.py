"""The process behind pytorch_compute.py: request.json and alone.so in, times.json out."""

import contextlib
import ctypes
import inspect
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch._inductor

from cuco_ray.backends.cuda.pytorch_compute import ComputeTimes, Request
from cuco_ray.backends.cuda.turns import turn_on
from cuco_ray.judge.pytorch.alone import Alone
from cuco_ray.judge.pytorch.devices import CPU
from cuco_ray.judge.pytorch.drawing import draw
from cuco_ray.judge.pytorch.nested import leaves, mapped
from cuco_ray.judge.pytorch.script import script_of
from cuco_ray.model.workload import Dims, Workload

_ROUNDS, _REPLAYS = 15, 4
_HOLD_CYCLES = 400_000  # the host enqueues the replays meanwhile
_LONG_HOLD_CYCLES = 40_000_000  # or a whole eager step


class Timer:
    """Holds the sides of a comparison as CUDA graphs."""

    def __init__(self, request: Request, library: Path) -> None:
        workload, dims = request.workload, request.dims
        assert workload.function
        torch.cuda.set_device(device := torch.device("cuda", 0))
        self._device, self._stream = device, torch.cuda.Stream()
        self._sms = torch.cuda.get_device_properties(device).multi_processor_count
        self._graphs: dict[str, Any] = {}
        self._uncaptured: dict[str, float] = {}
        rank, script = _busiest(workload, dims), script_of(workload.function, dims["ranks"])
        drawn = draw(script, rank, dims, 0, CPU)  # where example_inputs is sure to run

        def moved(x: torch.Tensor) -> torch.Tensor:
            return x.detach().to(device).contiguous().requires_grad_(x.requires_grad)

        own, *theirs = (inspect.BoundArguments(drawn.signature, mapped(moved, drawn.arguments)) for _ in range(3))
        self._alone = [Alone(script, arguments, rank, dims["ranks"]) for arguments in theirs]

        forms = workload.function.arguments({**dims, "rank": rank}).leaves()
        given = zip(forms, leaves(own.arguments), strict=True)
        self._tensors = {form.text: x.detach() for form, (_, x) in given if form.kind == "tensor"}
        for name, spec in workload.tensors.items():
            self._tensors.setdefault(name, torch.zeros(spec.bytes(dims), dtype=torch.uint8, device=device))
        baseline = ctypes.CDLL(str(library.absolute()))
        for name, x in self._tensors.items():
            baseline.alone_tensor(name.encode(), ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(x.nbytes))
        roles = {f"role {role}": workload.has_role(role, rank, dims["ranks"]) for role in workload.roles}
        for name, value in (dims | roles).items():
            baseline.alone_value(name.encode(), ctypes.c_int64(value))
        baseline.alone_start(rank, dims["ranks"], self._sms, ctypes.c_void_p(self._stream.cuda_stream))
        self._baseline_step = baseline.alone_step

    def compile_ahead(self) -> None:
        """Fills torch.compile's caches and runs nothing. That is most of the work, and needs no turn on the GPU."""

        def stop_after(graph: torch.fx.GraphModule, inputs: list[Any]) -> NoReturn:
            torch._inductor.compile(graph, inputs)
            raise NotImplementedError

        with contextlib.suppress(Exception):  # a real failure comes again in add_compiled
            self._alone[1].compiled(backend=stop_after)()

    def add_baseline(self) -> None:
        self._graphs["baseline_us"] = self._captured(self._baseline_step)

    def add_uncaptured(self) -> None:
        """For a step that waits for the GPU on the host, as `.item()` does, and so cannot be a graph."""

        def median(step: Callable[[], object]) -> float:
            return statistics.median(_time(step, _LONG_HOLD_CYCLES, 1) for _ in range(5))

        self._uncaptured["eager_us"] = self._alone[0].eager(median)

    def add_eager(self) -> None:
        self._graphs["eager_us"] = self._captured(lambda: self._alone[0].eager(lambda step: step()))

    def add_compiled(self) -> None:
        self._compiled = self._alone[1].compiled()
        self._graphs["compiled_us"] = self._captured(self._compiled)

    def _captured(self, step: Callable[[], object]) -> Any:
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            for _ in range(2):
                step()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=self._stream):
                step()
        return graph

    def times(self) -> ComputeTimes:
        """The sides take turns, so that they share any drift of the clocks."""
        samples: dict[str, list[float]] = {name: [] for name in self._graphs}
        for _ in range(_ROUNDS):
            for name, graph in self._graphs.items():
                samples[name].append(_time(graph.replay, _HOLD_CYCLES, _REPLAYS))
        medians = {name: statistics.median(each) for name, each in samples.items()}
        return ComputeTimes(sms=self._sms, **self._uncaptured | medians)


def _time(step: Callable[[], object], hold_cycles: int, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(hold_cycles)
    if repeats > 1:
        step()  # so that each timed one follows another
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000 / repeats


def _busiest(workload: Workload, dims: Dims) -> int:
    graph = workload.step_graph
    return max(range(dims["ranks"]), key=lambda rank: len(graph.variant({**dims, "rank": rank}).nodes) if graph else 0)


def _record(timer: Timer) -> None:
    timer.add_baseline()
    # A failure may leave CUDA unusable, so the file always has what is known so far, and the likeliest comes last.
    times, problems = timer.times(), []
    Path("times.json").write_text(times.model_dump_json(), encoding="utf-8")
    for add in (timer.add_uncaptured, timer.add_compiled, timer.add_eager):
        try:
            add()
            times = timer.times()
        except Exception as error:  # noqa: BLE001 - it is the user's code, and a compiler may be missing
            problems.append(str(error).strip().partition("\n")[0][:200] or type(error).__name__)
        times = times.model_copy(update={"problem": next(iter(problems), "")})
        Path("times.json").write_text(times.model_dump_json(), encoding="utf-8")


def main() -> None:
    request = Request.model_validate_json(Path("request.json").read_bytes())
    timer = Timer(request, Path("alone.so"))
    timer.compile_ahead()
    with turn_on([request.gpu]):
        _record(timer)


if __name__ == "__main__":
    main()
