"""Everything that builders and evaluators need to know about a run."""

from typing import Self

from pydantic import Field

from cuco_ray.model.base import Record
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.model.settings.sandbox import SandboxSettings
from cuco_ray.model.settings.sim import SimSettings
from cuco_ray.model.workload import Workload


class Job(Record):
    workload: Workload
    backend: str  # a key of backends.BACKENDS
    shapes: tuple[str, ...]  # the shapes that are timed
    ranks: int
    sms: int | None = None  # a budget per rank
    judge: JudgeSettings = JudgeSettings()
    sim: SimSettings = SimSettings()
    sandbox: SandboxSettings = SandboxSettings()
    nccl_env: dict[str, str] = {}  # such as NCCL_IB_HCA
    # The headers that the run judges with and an export ships: "cuco_ray/gemm.cuh" to text. Format 1 kept none.
    parts: dict[str, str] = Field({}, repr=False)

    def without_model(self) -> Self:
        """For work in which no code comes from a model, and which may therefore run where there is no sandbox."""
        return self.model_copy(update={"sandbox": self.sandbox.model_copy(update={"required": False})})
