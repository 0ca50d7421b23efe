"""The way of one source file: contract, build and simulation on a CPU, then an evaluator's check and timing."""

import dataclasses
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Any, Self

from cuco_ray import backends
from cuco_ray.backends.interface import Build, Evaluator
from cuco_ray.errors import BaselineError, SetupError
from cuco_ray.judge import JUDGE_VERSION
from cuco_ray.model.candidate import source_hash
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.profile import Profile
from cuco_ray.model.source import MAX_SOURCE_BYTES
from cuco_ray.model.trace import Trace
from cuco_ray.model.verdict import Depth, Verdict


def open_evaluator(job: Job, hosts: Sequence[Any] | None = None) -> Evaluator:
    return backends.of(job).evaluator(hosts)


def precompile(job: Job, arch: str, source: str, tuning: bool = True) -> None:
    """Fill the compile cache before the hardware is known: for a search, or without `tuning` for a Cascade."""
    from cuco_ray.backends.sim.compiler import compile_kernel

    backend = backends.of(job)
    backend.precompile(arch, source, tuning=tuning)
    if backend.wants_simulator:  # only now: the first build of the simulator takes every core
        compile_kernel(job, source, arch)


def build_baseline(job: Job, arch: str) -> Build:
    built = backends.of(job).compile_baseline(arch)
    if isinstance(built, Verdict):
        if built.retry:
            raise SetupError(built.message)
        raise BaselineError(f"The baseline of {job.workload.name} does not build:\n{built.message}")
    return built


def build(job: Job, hardware: Hardware, source: str, screened: bool = True, tuning: bool = False) -> Build | Verdict:
    """All that needs no GPU. A verdict means that the source goes no further.

    One that is not `screened` meets the simulator only in the full check. `tuning` is as in Backend.compile.
    """
    backend, seconds = backends.of(job), dict[str, float]()

    def stop(verdict: Verdict) -> Verdict:
        facts = {"source_hash": source_hash(source), "seconds": seconds, "judge_version": JUDGE_VERSION}
        return verdict.model_copy(update=facts)

    if (size := len(source.encode(errors="replace"))) > MAX_SOURCE_BYTES:
        message = f"The source has {size} bytes; the limit is {MAX_SOURCE_BYTES}."
        return stop(Verdict.rejected("contract", "too large", message))
    if refusal := backend.refusal(hardware, source):
        return stop(refusal)

    with ThreadPoolExecutor() as beside:
        screens = screened and backend.wants_simulator
        screen = beside.submit(_simulate, job, hardware, source, "quick", seconds) if screens else None
        start = time.monotonic()
        built = backend.compile(hardware.arch, source, native_gin=hardware.gin == "native", tuning=tuning)
        seconds["build"] = time.monotonic() - start
    if isinstance(built, Verdict):
        return stop(built)

    if screen:
        found = screen.result()
        if found.status == "rejected" or found.cause == "unsupported":  # it could never win
            return stop(found)
    return dataclasses.replace(built, seconds=seconds)


def evaluate(evaluator: Evaluator, built: Build, depth: Depth, to_beat: float | None = None) -> Verdict:
    """A would-be champion, whose quick speed-up is above `to_beat`, goes on to the full check."""
    verdict = evaluate_at(evaluator, built, depth, to_beat)
    if depth == "quick" and to_beat is not None and (verdict.speedup or 0) > to_beat:
        return evaluate_at(evaluator, dataclasses.replace(built, seconds=verdict.seconds), "full", to_beat)
    return verdict


def evaluate_at(evaluator: Evaluator, built: Build, depth: Depth, to_beat: float | None) -> Verdict:
    """At this depth and no deeper."""
    start = time.monotonic()
    verdict = evaluator.judge(built, depth, to_beat)
    seconds = built.seconds | {"evaluate": built.seconds.get("evaluate", 0) + time.monotonic() - start}
    facts = {"source_hash": built.source_hash, "depth": depth, "seconds": seconds, "judge_version": JUDGE_VERSION}
    return verdict.model_copy(update=facts)


def needs_confirming(job: Job, verdict: Verdict) -> bool:
    return verdict.ok and verdict.depth != "quick" and backends.of(job).wants_simulator


def confirm(job: Job, hardware: Hardware, source: str, verdict: Verdict) -> Verdict:
    """The simulator's part of a GPU's full check. It comes last, since only the GPU can tell a would-be champion."""
    seconds = dict(verdict.seconds)
    found = _simulate(job, hardware, source, verdict.depth, seconds)
    if not found.ok:
        facts = verdict.model_dump(include={"source_hash", "depth", "topology", "judge_version"})
        return found.model_copy(update=facts | {"seconds": seconds})
    facts = {"checks": verdict.checks + found.checks, "seconds": seconds, "verified": found.verified}
    profile = verdict.profile and _with_traffic(job, hardware, source, verdict.profile)
    return verdict.model_copy(update={**facts, "profile": profile})


def _with_traffic(job: Job, hardware: Hardware, source: str | None, profile: Profile) -> Profile:
    from cuco_ray.backends.sim.counting import completed

    return completed(profile, job, hardware, source) if backends.of(job).wants_simulator else profile


def _simulate(job: Job, hardware: Hardware, source: str, depth: Depth, seconds: dict[str, float]) -> Verdict:
    from cuco_ray.backends.sim.evaluator import race_check

    start = time.monotonic()
    found = race_check(job, hardware, source, depth)
    seconds["simulate"] = seconds.get("simulate", 0) + time.monotonic() - start
    if found.cause == "setup":
        raise SetupError(f"{found.message} To go on without a race check, set judge.simulate: false.")
    return found


class Cascade:
    """The whole cascade in this process, with no Ray."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.evaluator = open_evaluator(job)
        try:
            with ThreadPoolExecutor() as beside:
                baseline = beside.submit(build_baseline, job, self.evaluator.arch())
                self.evaluator.prepare()
            self.hardware = self.evaluator.start(baseline.result())
        except BaseException:
            self.evaluator.close()
            raise

    def judge(self, source: str, depth: Depth = "final") -> Verdict:
        built = build(self.job, self.hardware, source)
        verdict = built if isinstance(built, Verdict) else evaluate(self.evaluator, built, depth)
        return confirm(self.job, self.hardware, source, verdict) if needs_confirming(self.job, verdict) else verdict

    def profile(self, source: str | None) -> tuple[Profile, Trace] | Verdict:
        """Of the baseline, or of a kernel. A verdict means that it has not passed the quick check."""
        built = None if source is None else build(self.job, self.hardware, source)
        if isinstance(built, Verdict):
            return built
        verdict = evaluate(self.evaluator, built, "quick") if built else None
        if verdict and not verdict.ok:
            return verdict
        profile, trace = self.evaluator.profile(built, verdict)
        return _with_traffic(self.job, self.hardware, source, profile), trace

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.evaluator.close()
