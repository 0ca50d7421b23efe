"""Standalone MPI programs, which check and time themselves. They always run for real: nothing here is simulated."""

from collections.abc import Sequence
from typing import Any

from cuco_ray.backends.interface import Backend, Build, Evaluator
from cuco_ray.backends.mpi.compiler import compile_program
from cuco_ray.backends.mpi.evaluator import MpiEvaluator
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Verdict


class Mpi(Backend):
    spans_nodes = False
    exports = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.uses_gpus = job.backend == "cuda"

    def refusal(self, hardware: Hardware, source: str) -> None:
        """A program is not bound by the kernel contract."""

    def compile(self, arch: str, source: str, *, native_gin: bool = False, tuning: bool = False) -> Build | Verdict:
        return compile_program(self.job, arch, source)

    def evaluator(self, hosts: Sequence[Any] | None = None) -> Evaluator:
        return MpiEvaluator(self.job)
