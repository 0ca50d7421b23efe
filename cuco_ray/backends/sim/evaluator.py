"""Judges kernels on the simulator."""

import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim.compiler import unsupported
from cuco_ray.backends.sim.machine import ARCH, Machine
from cuco_ray.backends.sim.schedule import LONG_RUN_SMS, Schedule, long_run, quick, thorough
from cuco_ray.backends.sim.trial import MAX_BYTES_PER_RANK, Result, Trial
from cuco_ray.errors import BaselineError, InputError
from cuco_ray.judge.finding import Finding
from cuco_ray.judge.statistics import combined
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Depth, ShapeTime, Verdict
from cuco_ray.wording import count

Check = tuple[str, Machine, Schedule]  # the first is a shape


class SimEvaluator:
    """It runs the `sim` shape, and any other that is about as small. Its times are modelled."""

    def __init__(self, job: Job) -> None:
        workload = job.workload
        self._job = job
        self._machine = Machine.of(job, job.ranks)
        self._hardware = self._machine.hardware(job.sim)
        size = workload.bytes_per_rank("sim", job.ranks) if "sim" in workload.shapes else None
        if size is None or size > MAX_BYTES_PER_RANK:
            raise InputError(
                f"{workload.name}: the simulator needs a shape `sim` in workload.yaml with at most "
                f"{MAX_BYTES_PER_RANK >> 20} MiB of tensors on a rank. Under 1 MiB is best."
            )
        self._small = [name for name in workload.shapes if workload.bytes_per_rank(name, job.ranks) <= 2 * size]
        self._timed = tuple(dict.fromkeys(name if name in self._small else "sim" for name in job.shapes))
        self._trials: dict[Check, Trial] = {}
        self._baseline_us: dict[str, float] = {}
        self._baseline: Build

    def arch(self) -> str:
        return ARCH

    def start(self, baseline: Build) -> Hardware:
        self._baseline = baseline
        for shape in self._timed:
            result = self._run(baseline, shape, self._machine, quick)
            if result.finding:
                message = _verdict(result.finding).message
                raise BaselineError(f"The baseline of {self._job.workload.name} fails on the simulator. {message}")
            self._baseline_us[shape] = result.microseconds
        return self._hardware

    def judge(self, build: Build, depth: Depth = "quick", to_beat: float | None = None) -> Verdict:
        start = time.monotonic()
        verdict = self._judge(build, depth)
        if depth == "quick" and to_beat is not None and (verdict.speedup or 0) > to_beat:
            depth, verdict = "full", self._judge(build, "full")
        facts = {
            "source_hash": build.source_hash,
            "depth": depth,
            "timing": self._hardware.timing,
            "topology": self._hardware.topology,
            "seconds": build.seconds | {"evaluate": time.monotonic() - start},
        }
        return verdict.model_copy(update=facts)

    def close(self) -> None:
        """No process outlives a call."""

    def _judge(self, build: Build, depth: Depth) -> Verdict:
        steps, microseconds = Counter[tuple[str, int]](), dict[str, float]()
        forgiven = []
        for (shape, machine, schedule), result in self._results(build, depth):
            if result.finding and result.may_need_more_sms and schedule is quick and machine.sms < self._machine.sms:
                forgiven.append(f"not counted: a failure with only {machine.sms} SMs ({result.finding.cause})")
                continue
            if result.finding:
                return _verdict(result.finding)
            steps[shape, machine.ranks] += result.steps
            microseconds.setdefault(shape, result.microseconds)

        checks = [
            f"{n} simulated steps at shape {shape} on {count(ranks, 'rank')}" for (shape, ranks), n in steps.items()
        ]
        checks += forgiven
        if replaced := [name for name in self._job.shapes if name not in self._small]:
            checks.append(f"shape sim is timed in place of {', '.join(replaced)}")
        if unrun := [name for name in self._job.workload.shapes if name not in self._small]:
            checks.append(f"left out: {', '.join(unrun)}; the simulator runs shapes of up to twice the bytes of sim")
        times = combined([self._time(shape, microseconds[shape]) for shape in self._timed])
        return Verdict(status="ok", stage="time", checks=tuple(checks), covered=tuple(steps), **times)

    def _results(self, build: Build, depth: Depth) -> Iterator[tuple[Check, Result]]:
        """The timed checks first. The long run takes more time than the rest together, so it goes on beside them."""
        for shape in self._timed:
            yield (shape, self._machine, quick), self._run(build, shape, self._machine, quick)
        if depth == "quick":
            return
        with ThreadPoolExecutor(1) as pool:
            others = pool.submit(lambda: [(check, self._run(build, *check)) for check in self._other_checks()])
            # Fewer threads make room for more steps, if the kernel works with so few.
            shape, machine = self._timed[0], replace(self._machine, sms=min(self._machine.sms, LONG_RUN_SMS))
            probe = self._run(build, shape, machine, quick)
            results: list[tuple[Check, Result]] = [((shape, machine, quick), probe)] if probe.finding else []
            if not probe.in_one_block:
                machine = self._machine if probe.finding else machine
                results.append(((shape, machine, long_run), self._run(build, shape, machine, long_run)))
        yield from (*others.result(), *results)

    def _other_checks(self) -> Iterator[Check]:
        job, machine, first = self._job, self._machine, self._timed[0]
        timed = [job.workload.shapes[name] for name in self._timed]
        yield from ((name, machine, quick) for name in self._small if job.workload.shapes[name] not in timed)
        for ranks in job.workload.ranks:
            if ranks != job.ranks and not Machine.refusal(job, ranks):
                yield first, Machine.of(job, ranks), quick
        yield first, machine, thorough

    def _run(self, build: Build, shape: str, machine: Machine, schedule: Schedule) -> Result:
        key = (shape, machine, schedule)
        if key not in self._trials:
            self._trials[key] = Trial(self._job, machine, shape, schedule, self._job.sim.seconds)
        if self._trials[key].needs_baseline:
            self._trials[key].learn_from(self._baseline, Machine.of(self._job, machine.ranks))
        return self._trials[key].run(build)

    def _time(self, shape: str, microseconds: float) -> ShapeTime:
        # The model has no noise, so the interval is a point. It says nothing of the model's error.
        baseline, own = round(self._baseline_us[shape], 3), max(round(microseconds, 3), 0.001)
        speedup = baseline / own
        return ShapeTime(
            shape=shape, speedup=speedup, ci=(speedup, speedup), baseline_us=baseline, candidate_us=own, samples=1
        )


def _verdict(finding: Finding) -> Verdict:
    if finding.cause == "unsupported":
        return Verdict.error("check", "unsupported", unsupported(finding.message))
    if finding.cause in ("budget", "machine"):
        message = f"The simulator gave up: {finding.message}\nMake the `sim` shape smaller, or raise sim.seconds."
        return Verdict.error("check", finding.cause, message, retry=finding.cause == "machine")
    return finding.verdict("check")
