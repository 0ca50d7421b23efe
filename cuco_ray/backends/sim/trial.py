"""A check at one shape on one machine: the same steps and inputs for every kernel."""

from dataclasses import dataclass

import numpy as np

from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim.machine import Machine
from cuco_ray.backends.sim.schedule import Schedule, Step
from cuco_ray.backends.sim.session import Outcome, poison_of, simulate
from cuco_ray.errors import BaselineError
from cuco_ray.judge.cases import Case, CaseMaker
from cuco_ray.judge.finding import Finding
from cuco_ray.judge.oracle import Observed, Oracle, Outputs, compare_bits
from cuco_ray.model.job import Job
from cuco_ray.model.workload import Range
from cuco_ray.wording import count

MAX_BYTES_PER_RANK = 32 << 20


@dataclass(frozen=True)
class Result:
    finding: Finding | None = None
    microseconds: float = 0
    steps: int = 0
    in_one_block: bool = False

    @property
    def may_need_more_sms(self) -> bool:
        """With too few SMs, a kernel that gives its blocks roles can fail in any way but a race within a block."""
        return self.finding is not None and not self.in_one_block


class Trial:
    def __init__(self, job: Job, machine: Machine, shape: str, schedule: Schedule, seconds: float) -> None:
        self._job, self._machine, self._shape, self._seconds = job, machine, shape, seconds
        self._oracle = Oracle(job.workload, np)
        self._baseline_outputs: dict[Case, Outputs] = {}
        self._steps = schedule(CaseMaker(job.workload, shape, machine.ranks, np, job.sim.seed), machine.ranks, job)

    @property
    def needs_baseline(self) -> bool:
        return self._oracle.needs_baseline and not self._baseline_outputs

    def learn_from(self, baseline: Build, machine: Machine) -> None:
        cases = list(dict.fromkeys(step.case for step in self._steps))
        steps = [Step(case, prepare=True) for case in cases]
        outcome = simulate(self._job, machine, self._shape, steps, baseline, self._seconds)
        if outcome.finding:
            raise BaselineError(
                f"The baseline of {self._job.workload.name} fails on the simulator: {outcome.finding.message}"
            )
        self._baseline_outputs = {case: outcome.outputs.get(number, {}) for number, case in enumerate(cases)}

    def run(self, build: Build) -> Result:
        outcome = simulate(self._job, self._machine, self._shape, self._steps, build, self._seconds)
        if outcome.finding:
            return Result(self._in_step(outcome.finding, outcome.failed_step), in_one_block=outcome.in_one_block)
        return Result(self._compare(outcome), outcome.microseconds, len(outcome.outputs))

    def _compare(self, outcome: Outcome) -> Finding | None:
        judged, checksums = set(), []
        for number, outputs in sorted(outcome.outputs.items()):
            if outcome.versions[number] in judged:
                continue
            judged.add(outcome.versions[number])
            case = self._steps[number].case
            previous = self._steps[number - 1].case if number else case
            observed = Observed(
                case,
                dict(sorted(outputs.items())),
                poison_of(case),
                self._baseline_outputs.get(case),
                previous=None if previous is case else previous,
            )
            if finding := self._oracle.compare(observed):
                return self._in_step(finding, number)
            checksums.append((case.number, self._oracle.checksums(observed)))
        return compare_bits(self._job.workload, checksums)

    def _in_step(self, finding: Finding, number: int) -> Finding:
        if finding.cause in ("unsupported", "budget", "machine"):
            return finding
        ranks, sms = count(self._machine.ranks, "simulated rank"), count(self._machine.sms, "SM")
        where = f"At shape {self._shape} on {ranks} of {sms}"
        if number < 0:
            return finding.during(where)
        step, sizes = self._steps[number], self._job.workload.shapes[self._shape]
        varying = [f"{name} = {step.case.dims[name]}" for name, size in sizes.items() if isinstance(size, Range)]
        details = ", ".join(filter(None, [*varying, step.circumstance]))
        return finding.during(f"{where}, in step {number + 1}" + (f" ({details})" if details else ""))
