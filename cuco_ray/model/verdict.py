"""What the judge says about one source file."""

from typing import Literal, Self

from pydantic import model_validator

from cuco_ray.model.base import Record
from cuco_ray.model.hardware import Timing
from cuco_ray.model.profile import Profile, Projection

Status = Literal["ok", "rejected", "error"]  # error: it could not be judged, which is not its fault
Stage = Literal["propose", "contract", "build", "simulate", "check", "time"]
Depth = Literal["quick", "full", "final"]  # final: full, then timed in a fresh process with a sample of fixed size


class ShapeTime(Record):
    shape: str
    speedup: float
    ci: tuple[float, float]
    baseline_us: float
    candidate_us: float
    samples: int


class Verdict(Record):
    status: Status
    stage: Stage  # where it ended
    cause: str = ""  # a word or two to group failures by: "hang", "race", "wrong values", "duplicate"
    message: str = ""  # what to do about it; for an accepted kernel, what limits its speed
    source_hash: str = ""  # of what ran
    depth: Depth = "quick"
    judge_version: int = 1  # of the checks behind it; journals of format 1 mean the first
    verified: bool = False  # it passed the full check, with the simulator's race check of the timed code
    retry: bool = False  # an error of the machine, worth another try
    # None for every failure, and for a correct kernel that could not be timed. With several shapes, geometric means.
    speedup: float | None = None
    ci: tuple[float, float] | None = None
    baseline_us: float | None = None
    candidate_us: float | None = None
    shapes: tuple[ShapeTime, ...] = ()
    timing: Timing | None = None
    topology: str = ""
    checks: tuple[str, ...] = ()  # what it passed, and what was left out, in words
    covered: tuple[tuple[str, int], ...] = ()  # each (shape, ranks) that passed; an export refuses any other
    seconds: dict[str, float] = {}  # spent on "build", "simulate" and "evaluate"
    profile: Profile | None = None  # at the first timed shape; it has a timeline only after the full check

    @model_validator(mode="after")
    def _failure_has_no_score(self) -> Self:
        if self.status != "ok" and self.speedup is not None:
            raise ValueError("a failure has no score")
        return self

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def projection(self) -> Projection | None:
        return self.profile.projection if self.profile else None

    @property
    def score(self) -> float | None:
        """What kernels rank by: the speed-up, or what the link allows if that is less."""
        return self.speedup and self.scored(self.speedup)

    def scored(self, speedup: float) -> float:
        """The first shape stands for all. Of two kernels that the link holds to one figure, the faster still leads."""
        if not self.projection or not self.speedup or not self.shapes:
            return speedup
        allowed = self.projection.allowed * self.speedup / self.shapes[0].speedup
        return speedup if speedup <= allowed else allowed * (1 + 1e-3 * (1 - allowed / speedup))

    @property
    def beats_baseline(self) -> bool:
        return self.ci is not None and self.scored(self.ci[0]) > 1

    @classmethod
    def rejected(cls, stage: Stage, cause: str, message: str) -> Self:
        return cls(status="rejected", stage=stage, cause=cause, message=message)

    @classmethod
    def error(cls, stage: Stage, cause: str, message: str, *, retry: bool = False) -> Self:
        return cls(status="error", stage=stage, cause=cause, message=message, retry=retry)
