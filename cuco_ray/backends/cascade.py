"""The way of one source file: contract, build and simulation on a CPU, then an evaluator's check and timing."""

import dataclasses
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import TYPE_CHECKING, Self

from cuco_ray.backends.interface import Build, Evaluator
from cuco_ray.errors import BaselineError
from cuco_ray.judge import contract
from cuco_ray.model.candidate import source_hash
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Depth, Verdict

if TYPE_CHECKING:
    from cuco_ray.backends.cuda.host import Host


def open_evaluator(job: Job, hosts: "Sequence[Host] | None" = None) -> Evaluator:
    """`hosts` has one entry for each node of a GPU group; the default is this machine."""
    if job.workload.kind == "mpi":
        from cuco_ray.backends.mpi import MpiEvaluator

        return MpiEvaluator(job)
    if job.backend == "sim":
        from cuco_ray.backends.sim import SimEvaluator

        return SimEvaluator(job)
    from cuco_ray.backends.cuda.evaluator import CudaEvaluator

    return CudaEvaluator(job, hosts)


def _compile(job: Job, arch: str, source: str, *, native_gin: bool) -> Build | Verdict:
    if job.workload.kind == "mpi":
        from cuco_ray.backends.mpi import compile_program

        return compile_program(job, arch, source)
    if job.backend == "sim":
        from cuco_ray.backends import sim

        return sim.compile_kernel(job, source)
    from cuco_ray.backends.cuda.compiler import compile_kernel

    return compile_kernel(job, arch, source, native_gin=native_gin)


def precompile(job: Job, arch: str, source: str) -> None:
    """Fill the compile cache before the hardware is known."""
    _compile(job, arch, source, native_gin=False)


def build_baseline(job: Job, arch: str) -> Build:
    with ThreadPoolExecutor() as pool:
        if job.backend == "cuda" and job.workload.kind == "kernel":
            from cuco_ray.backends.cuda.compiler import build_runner

            pool.submit(build_runner, arch)  # only a head start: the evaluator reports any failure
        built = _compile(job, arch, job.workload.baseline, native_gin=True)
    if isinstance(built, Verdict):
        raise BaselineError(f"The baseline of {job.workload.name} does not build:\n{built.message}")
    return built


def _simulates_too(job: Job) -> bool:
    return job.backend == "cuda" and job.workload.kind == "kernel" and job.judge.simulate


def build(job: Job, hardware: Hardware, source: str) -> Build | Verdict:
    """All that needs no GPU. A verdict means that the source goes no further."""
    seconds: dict[str, float] = {}

    def stop(verdict: Verdict) -> Verdict:
        return verdict.model_copy(update={"source_hash": source_hash(source), "seconds": seconds})

    if refusal := contract.check_source(source, job, hardware):
        return stop(refusal)

    start = time.monotonic()
    built = _compile(job, hardware.arch, source, native_gin=hardware.gin == "native")
    seconds["build"] = time.monotonic() - start
    if isinstance(built, Verdict):
        return stop(built)

    if _simulates_too(job):
        from cuco_ray.backends import sim

        start = time.monotonic()
        finding = sim.screen(job, hardware, source)
        seconds["simulate"] = time.monotonic() - start
        if finding:
            return stop(finding)
    return dataclasses.replace(built, seconds=seconds)


def needs_confirming(job: Job, verdict: Verdict) -> bool:
    return verdict.ok and verdict.depth != "quick" and _simulates_too(job)


def confirm(job: Job, hardware: Hardware, source: str, verdict: Verdict) -> Verdict:
    """The simulator's part of a GPU's full check. It comes last, since only the GPU can tell a would-be champion."""
    from cuco_ray.backends import sim

    start = time.monotonic()
    result = sim.screen_in_depth(job, hardware, source)
    seconds = verdict.seconds | {"simulate": verdict.seconds.get("simulate", 0) + time.monotonic() - start}
    if result.finding:
        facts = verdict.model_dump(include={"source_hash", "depth", "topology"})
        return result.finding.verdict("simulate").model_copy(update=facts | {"seconds": seconds})
    check = f"{result.steps} steps on the simulator" if result.steps else "left out: the simulator, which cannot run it"
    return verdict.model_copy(update={"checks": (*verdict.checks, check), "seconds": seconds})


class Cascade:
    """The whole cascade in this process, with no Ray."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.evaluator = open_evaluator(job)
        try:
            self.hardware = self.evaluator.start(build_baseline(job, self.evaluator.arch()))
        except BaseException:
            self.evaluator.close()
            raise

    def judge(self, source: str, depth: Depth = "final") -> Verdict:
        built = build(self.job, self.hardware, source)
        verdict = built if isinstance(built, Verdict) else self.evaluator.judge(built, depth)
        return confirm(self.job, self.hardware, source, verdict) if needs_confirming(self.job, verdict) else verdict

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.evaluator.close()
