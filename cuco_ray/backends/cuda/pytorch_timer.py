"""The process behind pytorch_compute.py: request.json and alone.so in, times.json out."""

import contextlib
import ctypes
import statistics
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from cuco_ray.backends.cuda.pytorch_compute import ComputeTimes, Request
from cuco_ray.judge.pytorch.alone import Alone
from cuco_ray.judge.pytorch.drawing import draw
from cuco_ray.judge.pytorch.script import leaves, script_of
from cuco_ray.model.workload import Dims, Workload

_ROUNDS, _REPLAYS = 15, 4
_HOLD_CYCLES = 400_000  # the host enqueues the replays meanwhile


class Timer:
    """Holds the sides of a comparison as CUDA graphs."""

    def __init__(self, request: Request, library: Path) -> None:
        workload, dims = request.workload, request.dims
        assert workload.function
        torch.cuda.set_device(device := torch.device("cuda", request.device))
        self._device, self._stream = device, torch.cuda.Stream()
        self._sms = torch.cuda.get_device_properties(device).multi_processor_count
        self._graphs: dict[str, Any] = {}
        rank, script = _busiest(workload, dims), script_of(workload.function)
        self._alone = [Alone(script, draw(script, rank, dims, 0, device), rank, dims["ranks"]) for _ in range(2)]

        forms = workload.function.arguments({**dims, "rank": rank}).leaves()
        given = zip(forms, leaves(draw(script, rank, dims, 0, device).arguments), strict=True)
        self._tensors = {form.text: x.detach().contiguous() for form, (_, x) in given if form.kind == "tensor"}
        for name, spec in workload.tensors.items():
            self._tensors.setdefault(name, torch.zeros(spec.bytes(dims), dtype=torch.uint8, device=device))
        baseline = ctypes.CDLL(str(library.absolute()))
        for name, x in self._tensors.items():
            baseline.alone_tensor(name.encode(), ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(x.nbytes))
        roles = {f"role {role}": workload.has_role(role, rank, dims["ranks"]) for role in workload.roles}
        for name, value in (dims | roles).items():
            baseline.alone_value(name.encode(), ctypes.c_int64(value))
        baseline.alone_start(rank, dims["ranks"], self._sms, ctypes.c_void_p(self._stream.cuda_stream))
        self._graphs["baseline_us"] = self._captured(baseline.alone_step)

    def add_eager(self) -> None:
        self._graphs["eager_us"] = self._alone[0].eager(self._captured)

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
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                torch.cuda._sleep(_HOLD_CYCLES)
                graph.replay()
                start.record()
                for _ in range(_REPLAYS):
                    graph.replay()
                end.record()
                end.synchronize()
                samples[name].append(start.elapsed_time(end) * 1000 / _REPLAYS)
        return ComputeTimes(sms=self._sms, **{name: statistics.median(each) for name, each in samples.items()})


def _busiest(workload: Workload, dims: Dims) -> int:
    graph = workload.step_graph
    return max(range(dims["ranks"]), key=lambda rank: len(graph.variant({**dims, "rank": rank}).nodes) if graph else 0)


@contextlib.contextmanager
def _may_fail() -> Iterator[None]:
    try:
        yield
    except Exception:  # noqa: BLE001 - a step that reads values on the host has no graph, and a compiler may be missing
        traceback.print_exc()


def main() -> None:
    timer = Timer(Request.model_validate_json(Path("request.json").read_bytes()), Path("alone.so"))
    # A failure may leave CUDA unusable, so the file always has what is known so far.
    Path("times.json").write_text(timer.times().model_dump_json(), encoding="utf-8")
    for add in (timer.add_eager, timer.add_compiled):
        with _may_fail():
            add()
            Path("times.json").write_text(timer.times().model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    main()
