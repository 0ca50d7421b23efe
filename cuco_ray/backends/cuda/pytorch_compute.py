"""Times the compute of a PyTorch step's baseline beside PyTorch's own: a speed-up over slower code would be false."""

import importlib.metadata
import os
import sys
from pathlib import Path

from cuco_ray.backends import building, cache, headers, process
from cuco_ray.backends.cuda import toolchain
from cuco_ray.backends.cuda.devices import Gpu
from cuco_ray.errors import SetupError
from cuco_ray.model.base import Record
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Verdict
from cuco_ray.model.workload import Workload

_HOST = Path(__file__).with_name("alone.cu")
_SECONDS = 900  # most of it is torch.compile's


class Request(Record):
    workload: Workload
    dims: dict[str, int]
    gpu: str  # the UUID of device 0


class ComputeTimes(Record):
    """One rank's step with no communication, replayed as a CUDA graph on a whole GPU."""

    baseline_us: float
    eager_us: float | None = None  # None where it cannot run so
    compiled_us: float | None = None
    sms: int
    problem: str = ""  # why one of them is missing

    @property
    def pytorch_us(self) -> float | None:
        return min((time for time in (self.eager_us, self.compiled_us) if time is not None), default=None)

    def excess_us(self, step_us: float, sms: int) -> float:
        """What to take off a baseline's `step_us`, which it took on `sms` SMs, for PyTorch's faster compute."""
        if self.pytorch_us is None or self.pytorch_us >= self.baseline_us:
            return 0.0
        compute_us = min(self.baseline_us * max(self.sms / sms, 1), step_us)
        return compute_us * min(1 - self.pytorch_us / self.baseline_us, 0.99)

    def __str__(self) -> str:
        theirs = {"eager PyTorch": self.eager_us, "torch.compile": self.compiled_us}
        times = ", ".join(f"{name} {'failed' if us is None else f'{us:.1f} µs'}" for name, us in theirs.items())
        slower = self.pytorch_us is not None and self.pytorch_us < self.baseline_us
        outcome = "; the difference is taken off the baseline's time" if slower else ""
        outcome += f". {self.problem}" if self.problem and None in theirs.values() else ""
        return f"the baseline's compute takes {self.baseline_us:.1f} µs on one rank ({times}){outcome}"

    def describe(self, excess_us: float) -> list[str]:
        """What a reader of the speed-up must know."""
        if self.pytorch_us is None:
            return ["PyTorch's own compute could not be timed, so the speed-up is over baseline.cu alone."]
        taken = f"PyTorch computes faster than baseline.cu, so the baseline counts as {excess_us:.1f} µs faster."
        return [taken] if excess_us >= 0.05 else []


def build_alone(job: Job, arch: str) -> bytes:
    """The baseline as a library that needs no peers. Raises SetupError."""
    tools = toolchain.find()
    files = {"alone.cu": _HOST.read_text(encoding="utf-8"), "baseline.cu": job.workload.baseline}
    command: list[str | Path] = [
        tools.nvcc,
        "alone.cu",
        "-o",
        building.PRODUCT,
        "-I.",
        *tools.compile_flags(arch),
        "-shared",
    ]
    command += ["-DNVTX_DISABLE", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--as-needed"]
    compiled = building.compile_cached(
        job,
        "nvcc",
        [tools.identity, arch, "alone"],
        files=headers.included("\n".join(files.values()), job) | files,
        commands=[[*command, *tools.link_flags("cublas", "cublasLt")]],
        read=tools.folders,
    )
    if isinstance(compiled, Verdict) or compiled.binary is None:
        problem = compiled.message if isinstance(compiled, Verdict) else compiled.log[-1000:]
        raise SetupError(f"The baseline of {job.workload.name} does not build for timing beside PyTorch:\n{problem}")
    return compiled.binary


def compute_times(job: Job, shape: str, gpu: Gpu) -> ComputeTimes:
    """Measured once for each model of `gpu`, in a process that takes its own turn on it. Raises SetupError."""
    library = build_alone(job, gpu.arch)
    request = Request(workload=job.workload, dims=job.workload.largest_dims(shape, job.ranks), gpu=gpu.uuid)

    def fill(folder: Path) -> None:
        (folder / "request.json").write_text(request.model_dump_json(), encoding="utf-8")
        (folder / "alone.so").write_bytes(library)
        environment = os.environ | {"PYTHONPATH": process.python_path()} | toolchain.find().environment()
        command = [sys.executable, "-m", "cuco_ray.backends.cuda.pytorch_timer"]
        done = process.run(command, seconds=_SECONDS, cwd=folder, env=environment)
        if not (folder / "times.json").exists():
            raise SetupError(
                f"The baseline of {job.workload.name} could not be timed beside PyTorch, so no speed-up over it can be "
                f"trusted. That needs a build of PyTorch for this GPU, and a baseline that runs with its NCCL calls "
                f"left out.\n{done.output[-1500:]}"
            )
        (folder / "alone.so").unlink()

    key = cache.digest(
        [request.model_dump_json(exclude={"gpu"}), library, gpu.name, importlib.metadata.version("torch")]
    )
    folder = cache.entry("pytorch", key, fill)
    return ComputeTimes.model_validate_json((folder / "times.json").read_bytes())
