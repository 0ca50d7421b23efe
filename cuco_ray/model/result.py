"""What a run reports: while it goes on, and at its end."""

from typing import Any, Literal

from pydantic import Field

from cuco_ray.model.base import Record
from cuco_ray.model.candidate import Candidate, Origin
from cuco_ray.model.directive import Directive
from cuco_ray.model.hardware import Timing
from cuco_ray.model.profile import Projection
from cuco_ray.model.verdict import ShapeTime, Status, Verdict

Phase = Literal["starting", "waiting", "fast path", "explore", "exploit", "final", "done", "stopped"]

Ending = Literal[
    "candidates", "replies", "time", "cost", "tokens",  # that budget ran out
    "stalled",  # nothing has improved for long
    "bound",  # the best kernel is near it
    "exhausted",  # nothing was left to try
    "mailbox",  # replies are awaited
    "submitted",  # there was no search, but a kernel from outside
    "interrupted",
    "failed",
]  # fmt: skip


class Trial(Record):
    """A judged candidate. Candidate 0 is the baseline."""

    candidate: Candidate
    verdict: Verdict  # what the search saw
    final: Verdict | None = None  # the fresh measurement of a finalist
    elapsed: float = 0.0  # seconds into the run, pauses aside


class Transformed(Trial):
    """What the fast path alone has made."""

    rules: tuple[str, ...] = ()  # the fusion rules that wrote it
    not_fused: tuple[str, ...] = ()  # why it is the plain lowering, unless that was asked for


class Recheck(Record):
    """A winner's verdict from a later release's judge, beside the run's own."""

    id: int
    verdict: Verdict
    parts: dict[str, str]  # the headers that it was judged with


class Built(Record):
    """What came of compiling a kernel, and no more."""

    status: Status
    arch: str
    message: str = ""  # the compiler's errors
    resources: tuple[str, ...] = ()  # each CUDA kernel's registers, shared memory and spills
    notes: tuple[str, ...] = ()


class Exchange(Record):
    """A prompt and its reply."""

    candidate: int | None  # None: for the fast path or a summary
    purpose: str
    model: str
    temperature: float | None
    messages: tuple[dict[str, str], ...]
    reply: str
    truncated: bool
    prompt_tokens: int
    reply_tokens: int
    cost: float
    seconds: float


class Usage(Record):
    replies: int = 0
    prompt_tokens: int = 0
    reply_tokens: int = 0
    cost: float = 0.0
    seconds: float = 0.0


class Progress(Record):
    workload: str
    phase: Phase
    backend: str = ""
    timing: Timing | None = None
    topology: str = ""
    candidates: int = 0  # judged so far, the baseline and the starting points included
    budget: int = 0
    accepted: int = 0
    failed: dict[str, int] = Field(default_factory=dict)  # by the stage where they ended
    best_id: int = 0
    best_speedup: float = 1.0  # provisional until the phase is "done"
    best_ci: tuple[float, float] | None = None
    groups: int = 0  # evaluator groups at work
    gpu_busy: float = 0.0  # the share of their time that they spent judging, 0 to 1
    usage: Usage = Usage()
    elapsed: float = 0.0
    seconds_left: float | None = None
    news: tuple[str, ...] = ()  # lines for the user that no earlier Progress has carried


class Best(Record):
    """The winner. Its figures are from a fresh measurement, never from the search."""

    id: int
    speedup: float
    ci: tuple[float, float]
    directive: Directive | None
    origin: Origin
    source: str
    baseline_us: float | None = None
    candidate_us: float | None = None
    shapes: tuple[ShapeTime, ...] = ()
    checks: tuple[str, ...] = ()
    verified: bool = False
    projection: Projection | None = None
    ties: tuple[int, ...] = ()  # finalists whose intervals overlap this one's


class Result(Record):
    workload: str
    backend: str
    timing: Timing | None
    topology: str
    ranks: int
    shapes: tuple[str, ...]
    candidates: int
    accepted: int
    best: Best
    ended: Ending
    notes: tuple[str, ...] = ()  # such as why the baseline won
    usage: Usage = Usage()
    elapsed: float = 0.0
    out: str  # the run's folder or URI
    arguments: tuple[str, ...] = ()  # of `cuco-ray run`, for the same search on other hardware

    def overlay(self, last: Progress) -> Progress:
        """The run's last progress, with what is known now that it has ended."""
        ending: dict[str, Any] = {"phase": "stopped", "groups": 0, "seconds_left": None}
        if self.ended not in ("interrupted", "failed"):
            ending |= {"best_id": self.best.id, "best_speedup": self.best.speedup, "best_ci": self.best.ci}
            ending |= {"timing": self.timing or last.timing}
            ending |= {} if self.ended == "mailbox" else {"phase": "done"}
        return last.model_copy(update=ending)

    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        return self.model_dump(mode="json", exclude={"best": {"source"}})
