"""The CPU simulator: it runs a kernel's own source, finds its races and models its time. It needs only g++."""

from types import SimpleNamespace
from typing import Any

from cuco_ray.backends.sim.compiler import compile_kernel
from cuco_ray.backends.sim.evaluator import SimEvaluator, race_check
from cuco_ray.judge.finding import Finding

__all__ = ["SimEvaluator", "compile_kernel", "race_check"]


def screen(job: Any, hardware: Any, source: str) -> Any:
    """Until cascade.py calls race_check."""
    verdict = race_check(job, hardware, source, "quick")
    return verdict if verdict.status == "rejected" else None


def screen_in_depth(job: Any, hardware: Any, source: str) -> Any:
    """Until cascade.py calls race_check."""
    verdict = race_check(job, hardware, source, "full")
    finding = Finding(verdict.cause, verdict.message) if verdict.status == "rejected" else None
    return SimpleNamespace(finding=finding, steps=int(verdict.checks[0].split()[0]) if verdict.verified else 0)
