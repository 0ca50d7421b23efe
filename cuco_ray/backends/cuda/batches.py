"""Turns the plan's steps into batches, which a runner enqueues back to back."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from cuco_ray.judge.cases import POISONS
from cuco_ray.judge.plan import LARGEST, Disturbance, Draw, Step

Side = Literal["kernel", "baseline"]

chance = random.SystemRandom()  # nothing that a kernel could predict


@dataclass(frozen=True)
class Turn:
    """A step, by one side."""

    step: Step
    side: Side = "kernel"
    checked: bool = True
    poison: int = field(default_factory=lambda: chance.choice(POISONS))
    place: int = field(default_factory=lambda: chance.randrange(2))  # of ordinary tensors


def for_check(steps: Sequence[Step], room: int) -> Iterator[list[Turn]]:
    """`room` is how many cases and snapshots fit in a batch. There is room for one set of weights."""
    batch: list[Turn] = []
    for step in steps:
        turn = Turn(replace(step, timed=False))
        if batch and batch[-1].step.draw == step.draw:  # as a kernel that remembers its last result would need
            turn = replace(turn, place=batch[-1].place)
        # A late end matters only if the peers can run on into the next step.
        needs = 2 if step.disturbance is Disturbance.LATE_END else 1
        if batch and (len(batch) + needs > room or batch[-1].step.draw.weights != step.draw.weights):
            yield batch
            batch = []
        batch.append(turn)
    yield batch


def for_tracing() -> list[Turn]:
    draw = Draw(0, LARGEST)
    return [Turn(Step(draw), checked=False), Turn(Step(draw, timed=True), checked=False)]


def for_timing(done: int, pairs: int, checks: int, edge: int) -> list[Turn]:
    """Each pair gets inputs of its own, so that nothing is gained by remembering. Any of them may be checked."""
    warm, *draws = (Draw(-2 * done - 1 - number, edge, weights=-1) for number in range(pairs + 1))
    checked = chance.sample(draws, min(checks, pairs))
    # These warm up, and take the call of prepare(), which must not see a timed step's inputs.
    turns = [Turn(Step(warm), "kernel", checked=False)]
    # cuBLAS plans for each size that is new to it. Where sizes follow the data, a long job has met them all.
    turns += [Turn(Step(draw), "baseline", checked=False) for draw in (warm, *draws)]
    lead = chance.randrange(2)
    for number, draw in enumerate(draws):
        step = Step(draw, timed=True)
        pair = [Turn(step, checked=draw in checked), Turn(step, "baseline", checked=False)]
        turns += pair if number % 2 == lead else reversed(pair)
    return turns
