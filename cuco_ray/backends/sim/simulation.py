"""A check's steps on the simulator: their inputs and cues, and the comparison of what comes out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim import wire
from cuco_ray.backends.sim.machine import Machine
from cuco_ray.backends.sim.session import Outcome, poison_of, simulate
from cuco_ray.judge.cases import Case, CaseMaker, Tensors
from cuco_ray.judge.finding import Finding
from cuco_ray.judge.oracle import Checksums, Observed, Oracle, Outputs, compare_bits
from cuco_ray.judge.plan import Disturbance, Draw, Step, Values
from cuco_ray.judge.reference import Reference
from cuco_ray.model.job import Job
from cuco_ray.model.workload import Range
from cuco_ray.wording import count

# These say that the simulator did not get through, and nothing about the kernel.
UNCHECKED = ("unsupported", "budget", "machine", "setup")

_PAUSE_MEMORY = 5  # steps
_PAUSE_CURE = (
    "A peer that runs ahead, into its next step too, must not overwrite, reset or count past anything that a paused "
    "rank has yet to read: rotate through more buffers, or wait for the reader. Volatile or relaxed data that another "
    "flag announces needs a fence before that flag, as plain data does."
)
_VICTIM_FIELDS = {
    Disturbance.LATE_START: "late",
    Disturbance.SLOWED: "slow",
    Disturbance.LATE_END: "lagging",
    Disturbance.PAUSED: "paused",
}


@dataclass(frozen=True)
class Cued(Step):
    """A step with orders that only the simulator takes. wire.Cue explains them."""

    aligned: bool = False
    optional: bool = False
    pause_site: int = 0
    pause_block: int = -1
    ageing: bool = False

    def describe(self) -> str:
        if not self.pause_site:
            return super().describe()
        who = ("", "the first block of ", "the last block of ")[self.pause_block + 1]
        return f"{who}rank {self.victim} paused at @{self.pause_site:x}@"


@dataclass(frozen=True)
class Result:
    report: wire.Report
    finding: Finding | None  # its sites are not yet named
    cases: Sequence[Case]  # by feed
    notes: Sequence[str] = ()

    @property
    def steps(self) -> int:
        return len({output.step for output in self.report.outputs})

    @property
    def may_need_more_sms(self) -> bool:
        """With too few SMs, a kernel that gives its blocks roles can fail in any way but a race within a block."""
        return self.finding is not None and self.finding.cause not in UNCHECKED and not self.report.in_one_block


class Simulation:
    """The inputs of some draws at one shape, for any number of runs."""

    def __init__(self, job: Job, shape: str, ranks: int, draws: Sequence[Draw], *, precise: bool) -> None:
        """Unless it is `precise`, the baseline does not run just to compare rounding errors."""
        self._job, self._shape, self._precise = job, shape, precise
        maker = CaseMaker(job.workload, shape, ranks, np, job.sim.seed)
        self._cases = [maker.case(draw) for draw in draws]
        self._feeds = {draw: feed for feed, draw in enumerate(draws)}
        self._baseline: dict[Case, Outputs] = {}
        self.baseline_failure: Finding | None = None

    @cached_property
    def _wanted(self) -> list[Case]:
        workload = self._job.workload
        if not self._precise and Reference(workload).has("reference"):
            return [case for case in self._cases if case.draw.values is not Values.PLAIN]
        return list(filter(Oracle(workload, np).wants_baseline, self._cases))

    @property
    def lacks_baseline(self) -> bool:
        return bool(self._wanted) and not self._baseline

    def learn_from(self, baseline: Build, machine: Machine, seconds: float) -> None:
        steps = [Step(case.draw) for case in self._wanted]
        outcome = self.simulate(baseline, machine, steps, wire.Mode(seconds * 1e9))
        report = outcome.report
        if report.cause or report.opaque:
            finding = Finding(report.cause or "unsupported", report.message or report.opaque)
            self.baseline_failure = self._placed(finding, machine, steps, report, report.failed_step)
        else:
            outputs = self._outputs(outcome)
            self._baseline = {case: outputs[number] for number, case in enumerate(self._wanted)}

    def result(self, machine: Machine, steps: Sequence[Step], outcome: Outcome, ignored: Sequence[str] = ()) -> Result:
        """Values are compared where there is something to compare with. Findings with an `ignored` cause pass."""
        report, oracle = outcome.report, Oracle(self._job.workload, np)
        finding, number = None, report.failed_step
        if report.cause:
            finding = Finding(report.cause, report.message)
        elif not report.opaque and not self.lacks_baseline:
            finding, number = self._compare(oracle, steps, outcome, ignored)
        placed = finding and self._placed(finding, machine, steps, report, number)
        return Result(report, placed, self._cases, oracle.notes)

    def simulate(self, build: Build, machine: Machine, steps: Sequence[Step], how: wire.Mode) -> Outcome:
        cues, weights = [], dict[int, int]()  # by instance
        for number, step in enumerate(steps):
            orders: dict[str, Any] = {name: value for name, value in vars(step).items() if hasattr(wire.Cue, name)}
            if field := _VICTIM_FIELDS.get(step.disturbance):
                orders[field] = step.victim
            orders["jitter"] = step.disturbance is Disturbance.PARTLY_SLOWED
            orders["new_weights"] = not number or steps[number - 1].draw.weights != step.draw.weights
            orders["prepare"] = weights.get(step.instance) != step.draw.weights
            weights[step.instance] = step.draw.weights
            cues.append(wire.Cue(number, self._feeds[step.draw], **orders))
        return simulate(self._job, machine, self._shape, self._cases, cues, build, how)

    def _outputs(self, outcome: Outcome) -> dict[int, dict[int, Tensors]]:
        """By step, then rank."""
        names, outputs = list(self._job.workload.tensors), defaultdict[int, dict[int, Tensors]](dict)
        for one in sorted(outcome.report.outputs, key=lambda one: (one.step, one.rank)):
            outputs[one.step].setdefault(one.rank, {})[names[one.tensor]] = outcome.saved[one.offset :]
        return outputs

    def _compare(
        self, oracle: Oracle, steps: Sequence[Step], outcome: Outcome, ignored: Sequence[str]
    ) -> tuple[Finding | None, int]:
        # The runtime saves equal outputs once, so equal offsets mean a step that has been judged.
        offsets, judged = defaultdict[int, set[int]](set), set()
        for one in outcome.report.outputs:
            offsets[one.step].add(one.offset)
        checksums = defaultdict[Case, list[tuple[int, Checksums]]](list)
        for number, outputs in self._outputs(outcome).items():
            case, previous = (self._cases[self._feeds[steps[at].draw]] for at in (number, max(number - 1, 0)))
            if (version := (case, frozenset(offsets[number]))) in judged:
                continue
            judged.add(version)
            baseline = self._baseline.get(case)
            observed = Observed(case, outputs, poison_of(case), baseline, None if previous is case else previous)
            if not (finding := oracle.compare(observed)):
                checksums[case].append((case.number, oracle.checksums(observed)))
                finding = compare_bits(self._job.workload, checksums[case])
            if finding and finding.cause not in ignored:
                return finding, number
        return None, -1

    def _placed(
        self, finding: Finding, machine: Machine, steps: Sequence[Step], report: wire.Report, number: int
    ) -> Finding:
        if finding.cause in UNCHECKED:
            return finding
        where = f"At shape {self._shape} on {count(machine.ranks, 'simulated rank')} of {count(machine.sms, 'SM')}"
        if number < 0:
            return finding.during(where)
        step, ranged = steps[number], self._job.workload.shapes[self._shape]
        dims = self._cases[self._feeds[step.draw]].dims
        facts = [*(f"{name} = {dims[name]}" for name in ranged if isinstance(ranged[name], Range)), step.describe()]
        skipped = [0, *(jump.skipped for jump in report.jumps if jump.step <= number)][-1]
        # What a pause does may show a step or two later, and a lost flag may be missed only when the steps run out.
        first = max(number - (_PAUSE_MEMORY if finding.cause == "hang" else 2), 0)
        paused = [at for at in range(first, number + 1) if steps[at].disturbance is Disturbance.PAUSED]
        if paused and not report.jumps:
            facts += [f"in step {at + 1}, {steps[at].describe()}" for at in paused if at < number][-1:]
            finding = (
                finding if finding.cause == "race" else Finding(finding.cause, f"{finding.message}\n{_PAUSE_CURE}")
            )
        details = "; ".join(filter(None, facts))
        return finding.during(f"{where}, in step {number + 1 + skipped}" + (f" ({details})" if details else ""))
