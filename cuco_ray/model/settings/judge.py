"""The `judge` section: limits and sample sizes."""

from typing import Literal

from pydantic import Field, PositiveFloat

from cuco_ray.model.base import Record


class JudgeSettings(Record):
    simulate: bool = Field(True, description="on a GPU run, look for races on the simulator first")
    compile_seconds: float = Field(180, gt=0, description="longest compilation")
    stall_seconds: float = Field(2, gt=0, description="a step that takes this long, plus 50 baseline steps, hangs")
    scratch_gib: float = Field(8, gt=0, description="most memory that a kernel may allocate per rank")
    long_run_steps: int = Field(600, ge=16, description="steps in the full check's long run")
    max_samples: int = Field(96, ge=16, description="most timed pairs for a contender")
    final_samples: int = Field(200, ge=16, description="timed pairs behind a reported speed-up")
    lsa_team_size: int | None = Field(None, ge=1, description="split the ranks into LSA teams, to check hybrid kernels")
    link: Literal["auto", "none", "nvlink3", "nvlink4", "nvlink5", "pcie4", "pcie5", "roce"] | PositiveFloat = Field(
        "auto", description="no kernel ranks above what its traffic allows on this link, or at so many GB/s"
    )
    finalists: int = Field(
        3, ge=1, le=16, description="most kernels measured afresh: the champion and any that may tie"
    )
    program_seconds: float = Field(120, gt=0, description="longest run of a standalone MPI program")
    program_samples: int = Field(12, ge=8, description="timed pairs of runs behind an MPI program's speed-up")
