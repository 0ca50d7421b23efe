"""The steps of a check: which inputs each one gets, and who is delayed in it."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from cuco_ray.judge.cases import Case, CaseMaker
from cuco_ray.model.job import Job

LONG_RUN_SMS = 2
_REST_EVERY = 20  # steps of the long run; at a rest the runtime drops its history


@dataclass(frozen=True)
class Step:
    """runtime/plan.h has the same fields, in this order."""

    case: Case
    instance: int = 0
    aligned: bool = False
    timed: bool = False
    optional: bool = False
    prepare: bool = False
    keep_outputs: bool = False
    jitter: bool = False
    late: int = -1
    slow: int = -1
    lagging: int = -1

    @property
    def circumstance(self) -> str:
        facts = {
            f"rank {self.late} starting late": self.late >= 0,
            f"rank {self.slow} slowed": self.slow >= 0,
            f"rank {self.lagging} slow to take its outputs": self.lagging >= 0,
            "blocks delayed at random": self.jitter,
            "the last step's inputs and outputs": self.keep_outputs,
            "a second instance of the kernel": self.instance > 0,
        }
        return ", ".join(fact for fact, holds in facts.items() if holds)


Schedule = Callable[[CaseMaker, int, Job], list[Step]]  # the number is of ranks


def _opening(maker: CaseMaker) -> list[Step]:
    """At the largest sizes. The timed step also tells the runtime how long a delay must be."""
    first = maker.make(edge=2)
    return [Step(first, prepare=True), Step(maker.make(constants_of=first, edge=2), timed=True)]


def quick(maker: CaseMaker, ranks: int, _job: Job) -> list[Step]:
    steps = _opening(maker)
    steps += [Step(maker.make(constants_of=steps[0].case), late=rank) for rank in range(ranks)]
    return [*steps, Step(steps[-1].case, jitter=True)]


def thorough(maker: CaseMaker, ranks: int, _job: Job) -> list[Step]:
    """What the quick one leaves out."""
    steps = _opening(maker)
    updated = maker.make(edge=1)
    steps.append(Step(updated, prepare=True))
    cases = [maker.make(constants_of=updated, edge=edge) for edge in (2, 0, 0, 0)]
    for rank in range(ranks):
        steps += [Step(cases[2 * rank % 4], slow=rank), Step(cases[(2 * rank + 1) % 4], lagging=rank)]
    steps.append(Step(steps[-1].case, keep_outputs=True, late=0))
    return [*steps, Step(cases[0], instance=1, prepare=True), Step(cases[2], instance=1, jitter=True), Step(cases[1])]


def long_run(maker: CaseMaker, ranks: int, job: Job) -> list[Step]:
    steps, choose = _opening(maker), random.Random(job.sim.seed)
    cases = [steps[0].case, *(maker.make(constants_of=steps[0].case, edge=edge) for edge in (1, 0, 0, 0, 0))]
    for number in range(job.judge.long_run_steps):
        case = choose.choice([case for case in cases if case is not steps[-1].case])
        step, rank = Step(case, optional=True, aligned=number % _REST_EVERY == 0), choose.randrange(ranks)
        upsets = [
            replace(step, jitter=True),
            replace(step, late=rank),
            replace(step, slow=rank),
            replace(step, lagging=rank),
        ]
        steps.append(choose.choice(upsets) if number % 4 == 3 else step)
    return steps
