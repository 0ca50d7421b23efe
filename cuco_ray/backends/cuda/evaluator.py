"""The GPU judge: check, time, and for a would-be champion check much harder."""

import time
from collections.abc import Sequence
from functools import cached_property

from cuco_ray.backends.cuda import feedback
from cuco_ray.backends.cuda.bench import Bench
from cuco_ray.backends.cuda.full_check import Passed, full_check
from cuco_ray.backends.cuda.group import Group
from cuco_ray.backends.cuda.host import Host
from cuco_ray.backends.cuda.machine import Machine
from cuco_ray.backends.cuda.trouble import Trouble
from cuco_ray.backends.interface import Build
from cuco_ray.errors import BaselineError, SetupError
from cuco_ray.judge import statistics
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.source import uses_gin
from cuco_ray.model.verdict import Depth, Verdict


class CudaEvaluator:
    _bench: Bench

    def __init__(self, job: Job, hosts: Sequence[Host] | None = None) -> None:
        self._job, self._group = job, Group(hosts or [Host(job)])
        self._fully_checked: dict[str, Passed] = {}  # by source hash

    def arch(self) -> str:
        return self._machine.gpu.arch

    def start(self, baseline: Build) -> Hardware:
        try:
            self._bench = Bench(self._job, self._group, self._machine, baseline)
        except Trouble as trouble:
            if trouble.of_machine:
                raise SetupError(str(trouble)) from None
            raise BaselineError(f"The baseline of {self._job.workload.name} fails its own check. {trouble}") from None
        return self._bench.hardware

    def judge(self, build: Build, depth: Depth = "quick", to_beat: float | None = None) -> Verdict:
        start = time.monotonic()
        try:
            verdict = self._accept(build, depth, to_beat)
        except Trouble as trouble:
            verdict = self._bench.blame(trouble).verdict()
        if uses_gin(build.source):  # GIN's connections and signals outlive the kernel
            for team in [team for team in self._group.running if team == self._bench.team_for(build, team)]:
                self._group.close(team)
        return self._stamp(verdict, build, start)

    def time(self, build: Build, depth: Depth = "quick") -> Verdict:
        """Times with no check of outputs, for the parts of a step such as its compute alone. Never for a candidate."""
        start, times = time.monotonic(), []
        try:
            for shape in self._job.shapes:
                with self._bench.trial(build, self._machine.main, shape) as trial:
                    times.append(trial.measure(checked=False) if depth == "final" else trial.race(0, checked=False))
            figures = statistics.combined(times)
            verdict = Verdict(status="ok", stage="time", timing="measured", checks=("not checked",), **figures)
        except Trouble as trouble:
            verdict = trouble.verdict()
        return self._stamp(verdict, build, start)

    def close(self) -> None:
        self._group.close()

    def _accept(self, build: Build, depth: Depth, to_beat: float | None) -> Verdict:
        """The verdict of a correct kernel. Raises Trouble for any other."""
        bench, group = self._bench, self._group
        team = bench.team_for(build, self._machine.main)
        untimed = self._machine.why_untimed(team)
        if depth == "final" and team in group.running and group.running[team].timed:
            group.close(team)  # so that the figure owes nothing to the luck that got it chosen

        # With several shapes, one shape's ratio does not settle the mean, so none stops early.
        bar = 0 if len(self._job.shapes) > 1 else max(to_beat or 1, 1)
        checks, trials, times = [], [], []
        for shape in self._job.shapes:
            with bench.trial(build, team, shape) as trial:
                checks.append(f"{trial.check()} steps at {shape}, each rank in turn delayed and slowed")
                trials.append(trial)
                if not untimed:
                    group.running[team].timed = True
                    times.append(trial.measure() if depth == "final" else trial.race(bar))
        figures = statistics.combined(times) if times else {}

        if depth == "quick" and to_beat is not None and figures.get("speedup", 0) > to_beat:
            depth = "full"
        if depth != "quick" and build.source_hash not in self._fully_checked:
            self._fully_checked[build.source_hash] = full_check(bench, build, team)
        passed = Passed() if depth == "quick" else self._fully_checked[build.source_hash]

        message = feedback.describe(build, trials, times, bench.hardware.sms)
        return Verdict(
            status="ok",
            stage="check" if untimed else "time",
            depth=depth,
            message=f"Correct, but not timed: {untimed}.\n{message}".strip() if untimed else message,
            checks=(*checks, *passed.checks),
            covered=tuple(dict.fromkeys(passed.covered)),
            timing=None if untimed else "measured",
            **figures,
        )

    @cached_property
    def _machine(self) -> Machine:
        return Machine(self._job, self._group.each(lambda host: host.inventory()))

    def _stamp(self, verdict: Verdict, build: Build, start: float) -> Verdict:
        seconds = build.seconds | {"evaluate": time.monotonic() - start}
        topology = self._bench.hardware.topology
        return verdict.model_copy(update={"source_hash": build.source_hash, "topology": topology, "seconds": seconds})
