"""Carries out the check plan on the simulator: as a back end of its own, and as the race check of a GPU run."""

import random
from dataclasses import replace

from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim import age, branches, pauses
from cuco_ray.backends.sim.compiler import compile_kernel, unsupported
from cuco_ray.backends.sim.inspection import MAX_BYTES_PER_RANK, Failed, Inspection, Setup
from cuco_ray.backends.sim.ladder import with_sim_shape
from cuco_ray.backends.sim.machine import ARCH, GPU_SMS, Machine, simulated_ranks
from cuco_ray.backends.sim.profiler import Profiler
from cuco_ray.backends.sim.simulation import UNCHECKED, Cued
from cuco_ray.errors import BaselineError, CucoError, InputError, SetupError
from cuco_ray.judge import plan
from cuco_ray.judge.finding import Finding
from cuco_ray.judge.statistics import combined
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.profile import Profile
from cuco_ray.model.trace import Trace
from cuco_ray.model.verdict import Depth, ShapeTime, Stage, Verdict
from cuco_ray.wording import count

_REST_EVERY = 20  # steps of the long run; at a rest the runtime drops its history, and may stop
_FEWEST_SIZES, _MOST_SIZES = 24, 128
_CHEAP_STEP = 0.005  # seconds of work
_DEAR_SHARE = 0.25  # below it, the further rank counts and most of the SMs wait for the final check
# Beside a GPU, these show a limit of the simulator at least as often as a fault of the kernel.
_DOUBTFUL = ("crash", "contract", "compile error")


class SimEvaluator:
    """It runs the `sim` shape, and any other that is about as small. Its times are modelled."""

    def __init__(self, job: Job) -> None:
        self._job, self._machine = job, Machine.of(job)
        self._hardware = self._machine.hardware(job.sim)
        if refusal := _refusal(job, self._machine):
            raise InputError(refusal)
        self._baseline_us: dict[str, float] = {}
        self._setup: Setup

    def arch(self) -> str:
        return ARCH

    def start(self, baseline: Build) -> Hardware:
        self._setup = Setup(self._job, self._machine, baseline)
        try:
            self._baseline = inspection = Inspection(self._setup, baseline, self._job.sim.seconds)
            steps = plan.quick(self._machine.ranks)
            self._profiler = Profiler(inspection, self._hardware, _timed(self._setup)[0], steps)
            self._baseline_us = self._times(inspection)
        except Failed as failed:
            message = _verdict(failed.finding, "check").message
            if failed.finding.cause in ("machine", "setup"):
                raise SetupError(message) from None
            raise BaselineError(
                f"The baseline of {self._job.workload.name} fails on the simulator. {message}"
            ) from None
        return self._hardware

    def judge(self, build: Build, depth: Depth = "quick", to_beat: float | None = None) -> Verdict:
        facts = {"timing": self._hardware.timing, "topology": self._hardware.topology}
        try:
            verdict = self._judge(build, depth)
        except Failed as failed:
            verdict = _verdict(failed.finding, "check")
        return verdict.model_copy(update=facts)

    def profile(self, build: Build | None, verdict: Verdict | None) -> tuple[Profile, Trace]:
        """A single step is cheap, so it runs at the shape that was asked for if the simulator can hold that."""

        def by(profiler: Profiler) -> tuple[Profile, Trace]:
            if build is None:
                return profiler.baseline, profiler.trace
            return profiler.of(Inspection(self._setup, build, self._job.sim.seconds))

        shape = self._job.shapes[0]
        if shape in self._setup.small:
            return by(self._profiler)
        if self._job.workload.bytes_per_rank(shape, self._machine.ranks) <= MAX_BYTES_PER_RANK:
            try:
                return by(Profiler(self._baseline, self._hardware, shape, plan.opening()))
            except Failed as failed:
                if failed.finding.cause not in UNCHECKED:
                    raise InputError(f"It fails at shape {shape}. {failed.finding.message}") from None
        profile, trace = by(self._profiler)
        note = f"Shape sim stands in for {shape}, which is too large for the simulator."
        return profile.model_copy(update={"notes": (note,)}), trace

    def close(self) -> None:
        """No process outlives a call."""

    def _judge(self, build: Build, depth: Depth) -> Verdict:
        setup = self._setup
        inspection = Inspection(setup, build, self._job.sim.seconds)
        profile = self._profiler.of(inspection)[0]
        microseconds = self._times(inspection)
        carry_out(inspection, depth, ARCH)
        if replaced := [name for name in self._job.shapes if name not in setup.small]:
            inspection.note(f"shape sim is timed in place of {', '.join(replaced)}")
        if unrun := [name for name in setup.listed if name not in setup.small]:
            inspection.note(f"left out: {', '.join(unrun)}; the simulator runs shapes of up to twice the bytes of sim")
        return Verdict(
            status="ok",
            stage="time",
            verified=depth != "quick",
            checks=_checks(inspection),
            profile=profile if depth != "quick" else profile.model_copy(update={"timeline": ()}),
            covered=tuple(key for key in inspection.steps if key[0] in setup.small),
            **combined([self._time(shape, own) for shape, own in microseconds.items()]),
        )

    def _times(self, inspection: Inspection) -> dict[str, float]:
        ranks, sms = self._machine.ranks, self._machine.sms
        return {
            shape: inspection.require(inspection.attempt(shape, ranks, plan.quick(ranks), sms)).report.microseconds
            for shape in _timed(self._setup)
        }

    def _time(self, shape: str, microseconds: float) -> ShapeTime:
        # The model has no noise, so the interval is a point. It says nothing of the model's error.
        baseline, own = round(self._baseline_us[shape], 3), max(round(microseconds, 3), 0.001)
        speedup = baseline / own
        return ShapeTime(
            shape=shape, speedup=speedup, ci=(speedup, speedup), baseline_us=baseline, candidate_us=own, samples=1
        )


def race_check(job: Job, hardware: Hardware, source: str, depth: Depth) -> Verdict:
    """The simulator's part of a GPU run. An error means that it could not check the kernel, and says what to do."""
    try:
        machine = Machine.like(job, hardware)
        if derived := "sim" not in job.workload.shapes:
            job = with_sim_shape(job, machine.ranks)
        if refusal := _refusal(job, machine):
            return Verdict.error("simulate", "setup", refusal)
        verdict = _race_check(job, machine, hardware.arch, source, depth)
        shared = verdict.cause == "unsupported" and _is_the_baselines(verdict.message, job, source)
        if shared and _race_check(job, machine, hardware.arch, job.workload.baseline, "quick").cause == "unsupported":
            check = "left out: the simulator, which cannot run code that the kernel shares with the baseline"
            return Verdict(status="ok", stage="simulate", checks=(check,))
    except CucoError as error:
        return Verdict.error("simulate", "setup", str(error))
    if derived and verdict.status == "rejected" and verdict.cause != "race":
        cure = "Those sizes are a guess, which the kernel need not serve: list a small shape `sim` in workload.yaml."
        return Verdict.error("simulate", "unchecked", f"{verdict.message}\n{cure}")
    if verdict.status == "rejected" and verdict.cause in _DOUBTFUL:
        return Verdict.error("simulate", "unchecked", f"The simulator cannot check this kernel. {verdict.message}")
    return verdict.model_copy(update={"stage": "simulate"})


def _race_check(job: Job, machine: Machine, arch: str, source: str, depth: Depth) -> Verdict:
    build = compile_kernel(job, source, arch)
    if isinstance(build, Verdict):
        return build
    baseline = compile_kernel(job, job.workload.baseline, arch)
    setup = Setup(job, machine, baseline if isinstance(baseline, Build) else None)
    inspection = Inspection(setup, build, job.sim.screen_seconds if depth == "quick" else job.sim.seconds)
    try:
        carry_out(inspection, depth, arch)
    except Failed as failed:
        return _verdict(failed.finding, "simulate")
    return Verdict(status="ok", stage="simulate", verified=depth != "quick", checks=_checks(inspection))


def _is_the_baselines(message: str, job: Job, source: str) -> bool:
    """Whether the first line that the message quotes stands in the workload's own files."""

    def lines(*texts: str) -> set[str]:
        return {line for text in texts for line in map(str.strip, text.splitlines()) if len(line) > 8}

    theirs = lines(job.workload.baseline, *job.workload.headers.values())
    quoted = [line for line in theirs | lines(source) if line[:100] in message]
    return bool(quoted) and min(quoted, key=lambda line: (message.index(line[:100]), -len(line))) in theirs


def carry_out(inspection: Inspection, depth: Depth, arch: str) -> None:
    setup, job = inspection.setup, inspection.job
    ranks, timed = setup.home.ranks, _timed(setup)
    if depth == "quick" and not setup.beside_gpu:
        return  # the timed runs were the quick check
    first = inspection.require(inspection.run(timed[0], ranks, plan.quick(ranks)))
    inspection.timed.update(timed)
    # A search has many champions and few finalists. Where steps are dear, a champion gets fewer of the optional ones.
    share = 1 if depth == "final" else min(_CHEAP_STEP * 1e9 * first.steps / max(first.report.work, 1), 1)
    inspection.probe_seconds *= share
    affordable = int(inspection.probe_seconds * 1e9 * first.steps / max(first.report.work, 1))
    shapes = setup.listed
    others = {repr(shapes[name]): name for name in setup.small if all(shapes[name] != shapes[t] for t in timed)}
    other_ranks = _other_ranks(setup) if share > _DEAR_SHARE else sorted(_other_ranks(setup))[:1]
    reach = plan.Reach(
        ranks,
        timed,
        tuple(others.values()),
        small="sim",
        other_ranks=dict.fromkeys(other_ranks, "sim"),
        sweep=dict.fromkeys(setup.small, min(max(affordable, _FEWEST_SIZES), _MOST_SIZES)),
    )
    checks = list(plan.checks(job, inspection.build.source, reach, random.Random(job.sim.seed)))
    for check in checks:
        if not check.long and (check.depth == "quick" or depth != "quick"):
            inspection.require(inspection.run(check.shape, check.ranks, check.steps))
    if depth == "quick":
        return

    real_sms = setup.home.sms if setup.beside_gpu or job.sms else GPU_SMS
    fewest_ranks = min([ranks, *(count for count in other_ranks if count > 1)])
    _with_real_sms(inspection, fewest_ranks, real_sms if share > _DEAR_SHARE else min(real_sms, GPU_SMS // 4))
    branches.check(inspection, other_ranks, real_sms)
    pauses.check(inspection)
    for check in (check for check in checks if (last := check.steps[-1].draw).sizes and not last.values.value):
        pauses.between_sizes(inspection, check)
    age.check(inspection)
    for check in (check for check in checks if check.long):
        steps = [
            Cued(**vars(step), optional=number >= 2, aligned=number % _REST_EVERY == 2)
            for number, step in enumerate(check.steps)
        ]
        how = inspection.mode(job.sim.long_run_seconds * max(share, _DEAR_SHARE))
        inspection.require(inspection.run(check.shape, ranks, steps, how, inspection.fewest_sms(ranks)))
    if depth == "final":
        _check_locals(inspection, arch)


def _check_locals(passed: Inspection, arch: str) -> None:
    """An index beyond a thread's own array shows only in a second build, which is too dear for every champion."""
    setup = passed.setup
    build = compile_kernel(setup.job, passed.build.source, arch, guard_locals=True)
    if isinstance(build, Verdict):
        raise Failed(Finding("machine" if build.retry else "unchecked", build.message))
    inspection = Inspection(setup, build, setup.job.sim.seconds)
    for shape, ranks in (
        key for key, work in passed.step_work.items() if key[0] == "sim" or work < passed.probe_seconds / 4
    ):
        result = inspection.attempt(shape, ranks, plan.opening(), passed.usual_sms(ranks))
        if result.finding and result.finding.cause == "out of bounds":
            inspection.require(result)


def _with_real_sms(inspection: Inspection, ranks: int, sms: int) -> None:
    """If the GPU's threads are too many for the simulator, half of them still show much."""
    for some in (sms, sms // 2, sms // 4):
        if some <= inspection.usual_sms(ranks):
            return
        result = inspection.attempt("sim", ranks, plan.opening()[:1], some)
        if not result.finding or result.finding.cause != "budget":
            inspection.require(result, f"It passes with {inspection.usual_sms(ranks)} SMs. Size everything by ctx.sms.")
            return inspection.note(f"a step with {some} SMs a rank")
        inspection.note(f"not run with {some} SMs, whose threads are too many for the simulator")


def _timed(setup: Setup) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name if name in setup.small else "sim" for name in setup.job.shapes))


def _other_ranks(setup: Setup) -> list[int]:
    """Those that the nodes divide."""
    home, workload = setup.home, setup.job.workload
    counts = dict.fromkeys(simulated_ranks(workload, ranks) for ranks in workload.ranks)
    return [ranks for ranks in counts if ranks != home.ranks and ranks % (home.ranks // home.team_size) == 0]


def _checks(inspection: Inspection) -> tuple[str, ...]:
    setup = inspection.setup
    listed = [(*key, steps) for key, steps in inspection.steps.items() if key[0] in setup.listed]
    checks = [f"{n} simulated steps at shape {shape} on {count(ranks, 'rank')}" for shape, ranks, n in listed]
    if setup.job.ranks != setup.home.ranks:
        checks.append(f"{setup.home.ranks} simulated ranks stand in for {setup.job.ranks}")
    return (*checks, *inspection.notes)


def _refusal(job: Job, machine: Machine) -> str | None:
    workload = job.workload
    if "sim" in workload.shapes and workload.bytes_per_rank("sim", machine.ranks) <= MAX_BYTES_PER_RANK:
        return None
    return (
        f"{workload.name}: the simulator needs a shape `sim` in workload.yaml with at most "
        f"{MAX_BYTES_PER_RANK >> 20} MiB of tensors on a rank. Under 1 MiB is best."
    )


def _verdict(finding: Finding, stage: Stage) -> Verdict:
    if finding.cause == "unsupported":
        finding = replace(finding, message=unsupported(finding.message))
    elif finding.cause in UNCHECKED:
        finding = replace(finding, message=f"The simulator gave up: {finding.message}")
    elif finding.cause != "unchecked":
        return finding.verdict(stage)
    return Verdict.error(stage, finding.cause, finding.message, retry=finding.cause == "machine")
