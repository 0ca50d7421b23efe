"""Carries out the check plan on the simulator: as a back end of its own, and as the race check of a GPU run."""

from dataclasses import replace

from cuco_ray.backends.interface import Build, Evaluator
from cuco_ray.backends.sim.checks import carry_out, timed_shapes
from cuco_ray.backends.sim.compiler import compile_kernel, unsupported
from cuco_ray.backends.sim.inspection import MAX_BYTES_PER_RANK, Failed, Inspection, Setup
from cuco_ray.backends.sim.ladder import with_sim_shape
from cuco_ray.backends.sim.machine import ARCH, Machine
from cuco_ray.backends.sim.profiler import Profiler, in_depth
from cuco_ray.backends.sim.simulation import UNCHECKED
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

# Beside a GPU, these show a limit of the simulator at least as often as a fault of the kernel.
_DOUBTFUL = ("crash", "contract", "compile error")


class SimEvaluator(Evaluator):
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
            inspection = Inspection(self._setup, baseline, self._job.sim.seconds)
            steps = plan.quick(self._machine.ranks)
            self._profiler = Profiler(inspection, self._hardware, timed_shapes(self._setup)[0], steps)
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
        return in_depth(self._profiler, build)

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
            for shape in timed_shapes(self._setup)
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
