"""Batches of steps: which kernel runs on which inputs, and what is done to which rank meanwhile."""

import random
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal

from cuco_ray.judge.cases import POISONS

Side = Literal["kernel", "baseline"]

_chance = random.SystemRandom()  # nothing that a kernel could predict


class Form(IntEnum):
    """The ways to run a baseline. Candidates get the first."""

    SYMMETRIC = 0
    PLAIN = 1
    COPY_ENGINES = 2

    def __str__(self) -> str:
        return ("symmetric windows", "plain buffers", "symmetric windows and NCCL's copy-engine policy")[self]


class Disturbance(IntEnum):
    NONE = 0
    LATE_START = 1
    SLOWED = 2
    PARTLY_SLOWED = 3
    LATE_END = 4


_DISTURBED = {
    Disturbance.LATE_START: "starting late",
    Disturbance.SLOWED: "slowed down",
    Disturbance.PARTLY_SLOWED: "slowed down on half of its SMs",
    Disturbance.LATE_END: "still using its outputs afterwards",
}


@dataclass(frozen=True)
class Step:
    case: int  # which of the batch's cases
    side: Side = "kernel"
    disturbance: Disturbance = Disturbance.NONE
    victim: int = -1
    timed: bool = False
    checked: bool = True
    poison: int | None = field(default_factory=lambda: _chance.choice(POISONS))  # None leaves the last outputs
    place: int = field(default_factory=lambda: _chance.randrange(2))  # of ordinary tensors
    turn: int = field(default_factory=lambda: _chance.randrange(2))  # whose, when two objects coexist

    def describe(self) -> str:
        if self.disturbance:
            return f" with rank {self.victim} {_DISTURBED[self.disturbance]}"
        return ", a timed one" if self.timed else ""


@dataclass(frozen=True)
class Setting:
    """How a kernel is loaded."""

    shape: str
    step_us: float  # about how long the baseline's step takes; delays and time-outs grow with it
    form: Form = Form.SYMMETRIC
    baseline_form: Form = Form.SYMMETRIC
    objects: int = 1  # of its Kernel class, from one copy of its code


@dataclass(frozen=True)
class Batch:
    """Steps that run back to back."""

    steps: tuple[Step, ...]
    edges: tuple[int, ...] | None  # makes a new case for each, and new weights; None keeps the last batch's


def _disturbed_steps(ranks: int) -> list[Step]:
    """In twos that belong in one batch: a late end only matters if peers can run on into the next step."""
    kinds = [Disturbance.LATE_START, Disturbance.SLOWED, Disturbance.LATE_END, Disturbance.NONE]
    kinds += [Disturbance.PARTLY_SLOWED, Disturbance.SLOWED]
    return [Step(0, disturbance=kind, victim=victim) for victim in range(ranks) for kind in kinds]


def check(ranks: int, room: int, *, at_least: int = 0) -> list[Batch]:
    """`room`, an even number, is how many cases and snapshots fit in a batch."""
    cases = min(room, 4)
    # The same inputs twice: first over poison, then over the results themselves.
    first = Step(0)
    steps = [first, Step(0, place=first.place), Step(1), Step(0)]
    steps += [replace(first, poison=None, place=steps[-1].place), Step(1)]
    while True:
        steps += [replace(step, case=index % cases) for index, step in enumerate(_disturbed_steps(ranks))]
        if len(steps) >= at_least:
            break
    batches = []
    for number, start in enumerate(range(0, len(steps), room)):
        edges = tuple((number // 4 * 3 + i) % 7 for i in range(cases)) if number % 4 == 0 else None
        batches.append(Batch(tuple(steps[start : start + room]), edges))
    return batches


def timing(pairs: int, checks: int) -> Batch:
    """Each pair gets inputs of its own, so that nothing is gained by remembering. Any of them may be checked."""
    checked = _chance.sample(range(pairs), min(checks, pairs))
    # These warm up, and take the call of prepare(), which must not see a timed step's inputs.
    steps = [Step(pairs, "kernel", checked=False), Step(pairs, "baseline", checked=False)]
    # cuBLAS plans for each size that is new to it. Where sizes follow the data, a long job has met them all.
    steps += [Step(case, "baseline", checked=False) for case in range(pairs)]
    lead = _chance.randrange(2)
    for case in range(pairs):
        pair = [Step(case, timed=True, checked=case in checked), Step(case, "baseline", timed=True, checked=False)]
        steps += pair if case % 2 == lead else reversed(pair)
    return Batch(tuple(steps), (0,) * (pairs + 1))
