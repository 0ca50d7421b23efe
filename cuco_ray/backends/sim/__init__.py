"""The CPU simulator: it runs a kernel's own source, finds its races and models its time. It needs only g++."""

from cuco_ray.backends.sim.compiler import compile_kernel
from cuco_ray.backends.sim.evaluator import SimEvaluator, race_check

__all__ = ["SimEvaluator", "compile_kernel", "race_check"]
