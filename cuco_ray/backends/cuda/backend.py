"""Kernels on real GPUs, with real NCCL."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuco_ray.backends.cuda import compiler
from cuco_ray.backends.interface import Backend, Build, Evaluator
from cuco_ray.model.verdict import Verdict


class Cuda(Backend):
    uses_gpus = True

    def compile(self, arch: str, source: str, *, native_gin: bool = False, tuning: bool = False) -> Build | Verdict:
        return compiler.compile_kernel(self.job, arch, source, native_gin=native_gin, tuning=tuning)

    def compile_baseline(self, arch: str) -> Build | Verdict:
        with ThreadPoolExecutor() as pool:
            pool.submit(compiler.build_runner, arch)  # only a head start: the evaluator reports any failure
            return compiler.compile_kernel(self.job, arch, self.job.workload.baseline, native_gin=True, urgent=True)

    def precompile(self, arch: str, source: str, *, tuning: bool) -> None:
        compiler.compile_kernel(self.job, arch, source, tuning=tuning, urgent=True)

    def evaluator(self, nodes: Sequence[Any] | None = None) -> Evaluator:
        from cuco_ray.backends.cuda.evaluator import CudaEvaluator

        return CudaEvaluator(self.job, nodes)

    @property
    def wants_simulator(self) -> bool:
        return self.job.judge.simulate
