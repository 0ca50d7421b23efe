"""Kernels on the CPU, with a race check and modelled times."""

from collections.abc import Sequence
from typing import Any

from cuco_ray.backends.interface import Backend, Build, Evaluator
from cuco_ray.backends.sim.compiler import compile_kernel
from cuco_ray.backends.sim.evaluator import SimEvaluator
from cuco_ray.model.verdict import Verdict


class Simulator(Backend):
    def compile(self, arch: str, source: str, *, native_gin: bool = False, tuning: bool = False) -> Build | Verdict:
        return compile_kernel(self.job, source)

    def evaluator(self, hosts: Sequence[Any] | None = None) -> Evaluator:
        return SimEvaluator(self.job)
