"""The GPU judge: it carries out the check plan on the nodes of a group, and times a kernel against the baseline."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from cuco_ray.backends.cuda import batches, links, reach
from cuco_ray.backends.cuda.bench import Bench, Passed
from cuco_ray.backends.cuda.machine import Machine, Seating
from cuco_ray.backends.cuda.messages import Form
from cuco_ray.backends.cuda.node import Node, Ranks
from cuco_ray.backends.cuda.nodes import Nodes
from cuco_ray.backends.cuda.profiler import TRACED_STEPS, Profiler, Steps
from cuco_ray.backends.cuda.pytorch_compute import ComputeTimes, compute_times
from cuco_ray.backends.cuda.timing import describe_kernels
from cuco_ray.backends.cuda.trouble import BASELINE, Trouble
from cuco_ray.backends.interface import Build, Evaluator
from cuco_ray.errors import BaselineError, CucoError, InputError, SetupError
from cuco_ray.judge import plan, statistics
from cuco_ray.model import legality
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.profile import Profile
from cuco_ray.model.source import uses_gin
from cuco_ray.model.trace import Trace
from cuco_ray.model.verdict import Depth, Verdict
from cuco_ray.wording import count

KEPT_QUICK = 64  # kernels whose quick check and times a later full check need not repeat

_UNFAIR = "NCCL gives the baseline's sends only two SMs on a shared GPU, and it does not run with direct sends"


class CudaEvaluator(Evaluator):
    def __init__(self, job: Job, nodes: Sequence[Node] | None = None) -> None:
        self._job, self._nodes = job, Nodes(job, nodes or [Node(job)])
        self._pytorch: dict[str, ComputeTimes] = {}
        self._quick: dict[str, Passed] = {}  # by identity of the build, as is the next; the latest come last
        self._full: dict[str, Passed] = {}

    @property
    def _machine(self) -> Machine:
        return self._nodes.machine

    def arch(self) -> str:
        return self._machine.gpu.arch

    def prepare(self) -> None:
        with contextlib.suppress(Trouble, CucoError), ThreadPoolExecutor() as beside:
            main = self._machine.main
            beside.submit(self._time_pytorch)
            self._nodes.do(main, Ranks.import_libraries)
            with self._nodes.turn(), ThreadPoolExecutor() as meanwhile:
                meanwhile.submit(self._nodes.open, main)
                self._nodes.do(main, Ranks.rehearse)

    def start(self, baseline: Build) -> Hardware:
        self._bench, main = Bench(self._job, self._nodes, baseline), self._machine.main
        try:
            self._time_pytorch()
            with self._nodes.turn():
                self._hardware = self._nodes.open(main)
                left_out, figures = self._left_out(), {}
                try:
                    figures = self._links(1 if main.shared_gpu else links.MOST_TURNS)
                except Trouble as trouble:  # the workload may not need that pair, and its baseline will tell
                    left_out["measuring the links"] = str(trouble)
                for check in reach.checks(self._job, baseline.source, "quick"):
                    self._bench.patiently(partial(self._bench.find_fastest_form, check), of_baseline=True)
        except Trouble as trouble:
            if trouble.of_machine:
                raise SetupError(str(trouble)) from None
            raise BaselineError(f"The baseline of {self._job.workload.name} fails its own check. {trouble}") from None
        forms = " or ".join(dict.fromkeys(map(str, self._bench.forms.values())))
        forms += "".join(f"; it does not run with {form}" for form in sorted(self._bench.failed_forms))
        hardware = self._hardware.model_copy(update={**figures, "baseline_form": forms, "left_out": left_out})
        step_us, theirs = self._bench.baseline_us.get(shape := self._job.shapes[0], 0), self._pytorch.get(shape)
        excess_us = theirs.excess_us(step_us, hardware.sms) if theirs else 0
        self._profiler = Profiler(self._job, hardware, self._trace, step_us, excess_us)
        return hardware

    def judge(self, build: Build, depth: Depth = "quick", to_beat: float | None = None) -> Verdict:
        try:
            with self._nodes.turn():
                verdict = self._bench.patiently(partial(self._accept, build, depth, to_beat))
        except Trouble as trouble:
            verdict = trouble.verdict()
        self._after(build)
        facts = {"topology": self._hardware.topology, "source_hash": build.source_hash}
        profile = self._profiler.of(build, verdict, probed=False)[0] if verdict.speedup and depth != "quick" else None
        return verdict.model_copy(update={**facts, "profile": profile})

    def profile(self, build: Build | None, verdict: Verdict | None) -> tuple[Profile, Trace]:
        if untimed := _UNFAIR if self._bench.unfair else self._machine.why_untimed(self._machine.main):
            raise InputError(f"There are no times to profile: {untimed}. Try --backend sim.")
        if verdict and not verdict.speedup:
            raise InputError(f"{verdict.message.splitlines()[0]} Profile it with --backend sim.")
        return self._profiler.of(build, verdict, probed=True) if build and verdict else self._profiler.baseline()

    def time(self, build: Build, depth: Depth = "quick") -> Verdict:
        """Times with no check of outputs, for the parts of a step such as its compute alone. Never for a candidate."""
        main, times = self._machine.main, []
        try:
            for shape in self._job.shapes:
                with self._nodes.turn(), self._bench.loaded(build, main, shape):
                    times.append(self._bench.time(main, shape, depth, bar=0, checked=False).time)
        except Trouble as trouble:
            return trouble.verdict()
        facts = {"topology": self._hardware.topology, "source_hash": build.source_hash, **statistics.combined(times)}
        return Verdict(status="ok", stage="time", timing="measured", checks=("not checked",), **facts)

    def measure_links(self) -> Hardware:
        """With every pair's figures, also on a shared GPU. Raises SetupError."""
        try:
            with self._nodes.turn():
                return self._hardware.model_copy(update=self._links(links.MOST_TURNS))
        except Trouble as trouble:
            raise SetupError(str(trouble)) from None

    def remember(self, outcomes: Mapping[str, str | None]) -> None:
        """Tell later runs on these nodes why a path does not work, or with None that it does."""
        self._nodes.each(lambda node: node.remember(self._machine.scope(), outcomes))

    def close(self) -> None:
        self._nodes.end()

    def _left_out(self) -> dict[str, str]:
        nodes = self._nodes.each(lambda node: node.recall(self._machine.scope()))
        return {path: reason for node in nodes for path, reason in node.items()}

    def _links(self, turns: int) -> dict[str, Any]:
        main = self._machine.main
        try:
            self._nodes.open(main)
            return links.measure(main, turns, partial(self._nodes.do, main, Ranks.measure_links))
        except Trouble:
            self._nodes.close(main)
            raise

    def _after(self, build: Build) -> None:
        if uses_gin(build.source):  # GIN's connections and signals outlive the kernel
            for seating in [seating for seating in self._nodes.running if seating == self._seat(build, seating)]:
                self._nodes.close(seating)

    def _trace(self, build: Build | None) -> Steps:
        main, shape, batch = self._machine.main, self._job.shapes[0], batches.for_tracing()
        form = Form.SYMMETRIC if build else self._bench.forms.get(shape, Form.SYMMETRIC)
        with (
            self._nodes.turn(),
            self._bench.loaded(build := build or self._bench.baseline, main, shape, form=form, traced=True),
        ):
            self._nodes.do(main, Ranks.stock, batch)
            steps = [[*itertools.chain(*self._nodes.do(main, Ranks.trace, batch))] for _ in range(TRACED_STEPS)]
        self._after(build)
        return steps

    # A verdict.

    def _accept(self, build: Build, depth: Depth, to_beat: float | None) -> Verdict:
        """The verdict of a correct kernel. Raises Trouble for any other."""
        seating = self._seat(build, self._machine.main)
        untimed = _UNFAIR if self._bench.unfair else self._machine.why_untimed(seating)
        if depth == "final" and seating in self._nodes.have_timed:
            self._nodes.close(seating)  # so that the figure owes nothing to the luck that got it chosen
        quick = self._quick.pop(key := build.identity, None)
        if depth != "full" or not quick:
            # With several shapes, one shape's ratio does not settle the mean, so none stops early.
            bar = 0 if len(self._job.shapes) > 1 else max(to_beat or 1, 1)
            quick = self._check_and_time(build, seating, None if untimed else depth, bar)
        self._quick = dict([*self._quick.items(), (key, quick)][-KEPT_QUICK:])
        if depth != "quick" and key not in self._full:
            self._full[key] = self._check_in_full(build, seating)
        full = Passed() if depth == "quick" else self._full[key]

        times = [samples.time for samples in quick.samples]
        lines = [f"Correct, but not timed: {untimed}."] if untimed else []
        if len(times) > 1:
            worst = min(times, key=lambda time: time.speedup)
            lines.append(f"Its worst shape is {worst.shape}, at {worst.speedup:.3f}×.")
        for samples in quick.samples:
            if theirs := self._pytorch.get(samples.shape):
                lines += theirs.describe(samples.excess_us)
        lines += [*describe_kernels(quick.kernels, self._hardware.sms), *build.notes]
        return Verdict(
            status="ok",
            stage="check" if untimed else "time",
            depth=depth,
            message="\n".join(lines + (quick.samples[0].describe() if times else [])),
            checks=tuple(dict.fromkeys([*quick.checks, *full.checks])),
            covered=tuple(dict.fromkeys([*quick.covered, *full.covered])) if depth != "quick" else (),
            timing=None if untimed else "measured",
            **(statistics.combined(times) if times else {}),
        )

    def _check_and_time(self, build: Build, seating: Seating, depth: Depth | None, bar: float) -> Passed:
        passed = Passed()
        for check in reach.checks(self._job, build.source, "quick"):
            with self._bench.loaded(build, seating, check.shape):
                kernels = self._bench.check(seating, check, passed).kernels
                passed.kernels = passed.kernels or kernels
                if depth:
                    self._nodes.have_timed.add(seating)
                    excess = 0.0
                    if theirs := self._pytorch.get(check.shape):
                        excess = theirs.excess_us(self._bench.baseline_us[check.shape], self._hardware.sms)
                        passed.checks.append(str(theirs))
                    passed.samples.append(self._bench.time(seating, check.shape, depth, bar=bar, excess_us=excess))
        return passed

    def _check_in_full(self, build: Build, main: Seating) -> Passed:
        workload, passed = self._job.workload, Passed()
        others = {ranks: self._machine.seat(ranks) for ranks in workload.ranks if ranks != main.ranks}
        seatings = {main.ranks: main} | {ranks: self._seat(build, each) for ranks, each in others.items() if each}
        work = [
            (seatings[check.ranks], check)
            for check in reach.checks(self._job, build.source, "full")
            if check.ranks in seatings
        ]
        if main.threads and not main.loopback:
            shape, steps = (
                reach.shape_within(self._job, reach.OTHER_RANKS_BYTES, main.ranks),
                tuple(plan.quick(main.ranks)),
            )
            alone = Seating(main.ranks, shared_gpu=True)
            work.append((alone, plan.Check("with a process per rank", "full", shape, main.ranks, steps)))
        left_out = [f"with {count(ranks, 'rank')}" for ranks in others if ranks not in seatings]
        left_out += ["with a process per rank"] if main.loopback else []
        passed.checks += [f"not checked {how}, which this hardware does not allow" for how in left_out]

        with ThreadPoolExecutor() as pool:  # the other seatings' runners start while the main one works
            starts = {seating: pool.submit(self._nodes.open, seating) for seating in {seating for seating, _ in work}}
            for seating, check in sorted(work, key=lambda item: item[0] != main):
                # Ranks that must share a GPU lack what the real GPUs have, such as multimem.
                if legality.missing_feature(build.source, hardware := starts[seating].result()):
                    passed.checks.append(f"not checked on {hardware.topology}, which lack a feature that it needs")
                    continue
                objects = 1 + max(step.instance for step in check.steps)
                try:
                    with self._bench.loaded(build, seating, check.shape, objects=objects, long=check.long):
                        self._bench.check(seating, check, passed)
                except Trouble as trouble:
                    if trouble.finding.cause != BASELINE:
                        raise
                    passed.checks.append(f"not checked {check.purpose}, where the baseline fails. {trouble}")
        large = [name for name in workload.shapes if reach.size(self._job, name, main.ranks) > reach.OTHER_SHAPE_BYTES]
        timed = [workload.shapes[name] for name in self._job.shapes]
        for shape in (name for name in large if workload.shapes[name] not in timed):
            passed.checks.append(f"not checked at {shape}, which is large: name it with --shape")
        return passed

    def _time_pytorch(self) -> None:
        if self._job.workload.function and not self._pytorch and not self._machine.why_untimed(self._machine.main):
            self._pytorch = {name: compute_times(self._job, name, self._machine.gpu) for name in self._job.shapes}

    def _seat(self, build: Build, seating: Seating) -> Seating:
        needs_loopback = uses_gin(build.source) and seating.threads and self._hardware.gin != "native"
        return replace(seating, loopback=True) if needs_loopback else seating
