"""Where a step's time goes, and what to do about it."""

from typing import Literal

from cuco_ray.model.base import Record
from cuco_ray.model.hardware import Timing

Matrix = tuple[tuple[int, ...], ...]  # row i, column j: from rank i's memory to rank j's, in one step


class Traffic(Record):
    link_bytes: Matrix = ()  # of data; empty where it could not be counted
    link_messages: Matrix = ()  # puts, copies, and what a block loads or stores between two fences or signals
    link_signals: Matrix = ()


class BaselineTimes(Traffic):
    total_us: float
    compute_us: float | None  # in which some rank computes. None: the GPU gave no timeline
    comm_us: float | None  # the rest


class Bound(Record):
    """A perfect kernel overlaps the first three, and pays the last once."""

    arithmetic_us: float
    memory_us: float
    link_us: float
    latency_us: float

    @property
    def us(self) -> float:
        return max(self.arithmetic_us, self.memory_us, self.link_us) + self.latency_us


class Diagnosis(Record):
    flaw: str  # a word or two to group by, such as "late rank"
    finding: str
    evidence: str
    suggestion: str
    cost_us: float  # roughly what it adds to the step


class Span(Record):
    rank: int
    lane: str
    kind: Literal["kernel", "collective", "copy", "work", "transfer", "wait"]
    name: str
    start_us: float
    end_us: float


class Projection(Record):
    """What a kernel's traffic allows on a link that it was not timed on. It is modelled."""

    link: str
    speedup: float  # the lower of the timed one and the next
    allowed: float
    traffic: float | None  # its busiest rank's bytes over the baseline's


class Profile(Traffic):
    """Of the baseline, or with `total_us` of a kernel beside it, whose timeline and traffic it then has."""

    timing: Timing
    topology: str
    shape: str
    baseline: BaselineTimes
    bound: Bound
    bound_us: float = 0
    worth_searching: bool = True
    advice: str = ""
    total_us: float | None = None
    speedup: float | None = None
    share_of_bound: float | None = None  # None for a kernel that beats `bound`, whose time is then bound_us
    diagnoses: tuple[Diagnosis, ...] = ()  # the dearest first
    projection: Projection | None = None
    first_baseline_us: float | None = None  # as measured at the start: projections differ by traffic, not by noise
    timeline: tuple[Span, ...] = ()
    notes: tuple[str, ...] = ()
