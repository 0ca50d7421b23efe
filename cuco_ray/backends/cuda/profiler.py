"""Profiles from steps that a GPU's runners trace. A step that fails to be traced costs only its timeline."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from cuco_ray.backends.cuda import compiler
from cuco_ray.backends.cuda.trouble import Trouble
from cuco_ray.backends.interface import Build
from cuco_ray.judge.profile import summary
from cuco_ray.judge.profile.bound import Rates, bound_of
from cuco_ray.judge.profile.diagnoses import diagnose
from cuco_ray.judge.profile.evidence import Evidence
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.profile import Profile
from cuco_ray.model.trace import Event, Task, Trace
from cuco_ray.model.verdict import Verdict

PROBES = Path(__file__).with_name("profiling.cuh")
TRACED_STEPS = 15  # the one whose length is nearest to the judged time is shown

Steps = Sequence[Sequence[dict[str, Any]]]  # by step, then rank: what runner/steps.cpp replies

_KINDS = {"nccl": "collective", "cudaMem": "copy", "cublas": "library"}


class Profiler:
    """At the job's first shape. `run` traces some steps of a build, or with None of the baseline."""

    def __init__(
        self, job: Job, hardware: Hardware, run: Callable[[Build | None], Steps], baseline_us: float, excess_us: float
    ) -> None:
        """`excess_us` of the baseline's time does not count, since PyTorch's own compute is so much faster."""
        self._baseline_us, self._excess_us = baseline_us - excess_us, excess_us
        self._job, self._hardware, self._run = job, hardware, run
        self._rates, self._shape = Rates.of_gpu(hardware), job.shapes[0]
        self._baseline: Trace | None = None
        self._failure = ""  # it is not tried again, since each costs new runners

    def baseline(self, total_us: float | None = None) -> tuple[Profile, Trace]:
        total_us = total_us or self._baseline_us
        self._baseline = trace = self._baseline or self._trace(None, total_us)
        dims = self._job.workload.largest_dims(self._shape, trace.ranks)
        bound = bound_of(self._job.workload, dims, trace, (), self._rates)
        bound = bound.model_copy(update={"arithmetic_us": max(bound.arithmetic_us - self._excess_us, 0)})
        profile = summary.of_baseline(self._hardware, self._shape, trace, bound, total_us, self._excess_us)
        return profile.model_copy(update={"notes": (self._failure,) * (not trace.tasks)}), trace

    def of(self, build: Build, verdict: Verdict, *, probed: bool) -> tuple[Profile, Trace]:
        """A `probed` trace takes a build of its own, and sees inside the kernels."""
        time, notes = verdict.shapes[0], []
        baseline, baseline_trace = self.baseline(time.baseline_us)
        if probed:
            source, gin = PROBES.read_text(encoding="utf-8") + build.source, self._hardware.gin == "native"
            built = compiler.compile_kernel(self._job, self._hardware.arch, source, native_gin=gin)
            build = built if isinstance(built, Build) else build
            notes += ["It does not build with probes, so the timeline has no waits or puts."] * (build is not built)
        trace = self._trace(build, time.candidate_us)
        if not trace.tasks:
            notes.append(self._failure)
        elif abs(trace.total_us / time.candidate_us - 1) > 0.1:
            notes.append(
                f"The traced step took {trace.total_us:.1f} µs, and the judged one {time.candidate_us:.1f} µs."
            )
        evidence = Evidence(trace, baseline_trace, self._rates, roles=bool(self._job.workload.roles))
        diagnoses = tuple(diagnose(evidence)) if trace.tasks else ()
        fields: dict[str, Any] = {"total_us": time.candidate_us, "speedup": time.speedup}
        fields |= {"first_baseline_us": self._baseline_us}
        fields |= {"diagnoses": diagnoses, "notes": tuple(filter(None, notes))}
        return summary.of_kernel(baseline, trace, **fields), trace

    def _trace(self, build: Build | None, judged_us: float) -> Trace:
        if not self._failure:
            try:
                return read(min(self._run(build), key=lambda step: abs(_length(step) - judged_us)), self._hardware.sms)
            except (Trouble, LookupError, TypeError, ValueError) as trouble:  # the last three: a garbled reply
                self._failure = f"The GPU gave no timeline. {trouble}"
        return Trace(self._hardware.ranks, self._hardware.sms, judged_us, ())


def read(ranks: Sequence[dict[str, Any]], sms: int) -> Trace:
    tasks = [task for rank, reply in enumerate(ranks) for task in _tasks(rank, reply["marks"])]
    events = [event for rank, reply in enumerate(ranks) for event in _events(rank, reply, tasks)]
    return Trace(len(ranks), sms, _length(ranks), tasks, events)


def _length(ranks: Sequence[dict[str, Any]]) -> float:
    return float(max(0.001, *(reply["marks"][-1][1] for reply in ranks)))


def _tasks(rank: int, marks: list[list[Any]]) -> Iterator[Task]:
    for number, (stream, start, name, blocks, threads) in enumerate(marks):
        if name:
            end = next((mark[1] for mark in marks[number + 1 :] if mark[0] == stream), marks[-1][1])
            kind = (
                "launch" if blocks else next((k for prefix, k in _KINDS.items() if name.startswith(prefix)), "library")
            )
            lane = f"side stream {stream}" if stream else "ctx.stream"
            yield Task(kind, name, rank, lane, 0, start, end, blocks, threads)


def _events(rank: int, reply: dict[str, Any], tasks: Sequence[Task]) -> Iterator[Event]:
    """Probes read the GPU's clock, as do two kernels just outside the step's events."""
    early_us = (reply["stamps_ns"] / 1000 - reply["marks"][-1][1]) / 2
    kernels = [(number, task) for number, task in enumerate(tasks) if task.rank == rank and task.blocks]
    for start_ns, end_ns, block, peer, size, what in reply["probes"]:
        start, end = start_ns / 1000 - early_us, end_ns / 1000 - early_us
        overlaps = [
            (min(end, task.end) - max(start, task.start), n, task) for n, task in kernels if block < task.blocks
        ]
        if overlaps and start_ns <= end_ns <= reply["stamps_ns"]:  # two probes that shared a slot may have mixed
            _, number, task = max(overlaps, key=lambda overlap: overlap[:2])
            start, end = (min(max(time, task.start), task.end) for time in (start, end))
            if what or peer != rank:
                yield Event(
                    "wait" if what else "send", rank, number, block, peer, 0, start, end, bytes=size, label=what
                )
