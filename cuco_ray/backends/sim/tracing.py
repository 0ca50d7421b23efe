"""The simulator's record of a timed step, with names for its kernels and lines."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cuco_ray.backends import headers
from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim import wire
from cuco_ray.backends.sim.inspection import Inspection
from cuco_ray.backends.sim.lines import Line, files_of, inlined_at, label, text_of
from cuco_ray.backends.sim.machine import Machine
from cuco_ray.backends.sim.session import simulate
from cuco_ray.judge import plan
from cuco_ray.judge.cases import Case
from cuco_ray.judge.profile.bound import Rates
from cuco_ray.model.job import Job
from cuco_ray.model.source import read_directive
from cuco_ray.model.trace import Task, Trace

SCOUTED_BYTES = 900 << 20
_LAUNCH = re.compile(r"(\w+)\s*(?:<[^<>]*>)?\s*<<<")
_KERNEL = re.compile(r"__global__\s+void\s+(?:__\w+\([^{;]*?\)\s+)*(\w+)\s*\(")


def rates_of(job: Job, machine: Machine) -> Rates:
    rates = machine.rates(job.sim)
    return Rates(
        memory=rates["memory_bandwidth"] * machine.sms,
        link=rates["lsa_bandwidth"],
        link_latency_us=rates["lsa_latency" if machine.team_size == machine.ranks else "gin_latency"],
        launch_us=rates["host_launch"] + rates["launch_gap"] + rates["memory_latency"],
        team_size=machine.team_size,
        network=rates["gin_bandwidth"],
        tensor_flops=rates["tensor_flops"] * machine.sms,
        instructions=rates["lanes"] * rates["clock"] * machine.sms,
    )


def run_traced(inspection: Inspection, shape: str, steps: Sequence[plan.Step], sms: int) -> Trace:
    """Raises Failed."""
    ranks = inspection.setup.home.ranks
    result = inspection.attempt(shape, ranks, steps, sms, replace(inspection.mode(), tracing=True))
    machine = inspection.setup.machine(ranks, sms)
    return explained(inspection.job, inspection.build, machine, inspection.require(result).report)


def bare(machine: Machine, report: wire.Report) -> Trace:
    """With no names, which take a process to find."""
    return Trace(
        machine.ranks,
        machine.sms,
        max(report.microseconds, 0.001),
        report.tasks,
        report.events,
        report.path,
        report.flows,
    )


def explained(job: Job, build: Build, machine: Machine, report: wire.Report) -> Trace:
    sites = {one.site for records in (report.tasks, report.events, report.path, report.flows) for one in records}
    chains, own = (
        inlined_at(job, build, sorted((sites | {task.entry for task in report.tasks}) - {0})),
        files_of(job, build),
    )
    texts = {Path(name).name: text for name, text in headers.included(build.source, job).items()} | own

    def name(task: Task) -> str:
        """A kernel's head, or its launch, may begin a few lines before the one that it is reported at."""
        for pattern, lines in ((_KERNEL, chains.get(task.entry, [])[-1:]), (_LAUNCH, chains.get(task.site, []))):
            for file, number in lines:
                if found := pattern.findall("\n".join(texts.get(file, "").split("\n")[max(number - 4, 0) : number])):
                    return str(found[-1])
        return f"the kernel of {places[task.site]}" if task.site in places else "a kernel"

    def place(chain: list[Line]) -> str:
        lines = [line for line in chain if line[0] in own and "CUCO_KERNEL" not in text_of(own, line)]
        return label(next((line for line in lines if line[0] == "kernel.cu"), (lines or chain)[0]))

    places = {site: place(chain) for site, chain in chains.items() if chain}
    tasks = [replace(task, name=name(task)) if task.kind == "launch" else task for task in report.tasks]
    narrow = any(0 < task.blocks * min(task.threads, 128) <= 64 * machine.sms for task in tasks)
    return replace(
        bare(machine, report),
        tasks=tasks,
        places=places,
        widest_grids=_widest_grids(job, build, machine) if narrow else {},
        chunks=_chunks(build.source, chains),
    )


def _widest_grids(job: Job, build: Build, machine: Machine) -> dict[int, tuple[int, int]]:
    sizes = {name: job.workload.bytes_per_rank(name, machine.ranks) for name in job.workload.shapes}
    shape = max((name for name in sizes if sizes[name] <= SCOUTED_BYTES), key=sizes.__getitem__)
    grids = sorted(launches_at(job, build, machine, shape), key=lambda grid: grid.blocks)
    return {grid.site: (grid.blocks, grid.threads) for grid in grids}


def launches_at(job: Job, build: Build, machine: Machine, shape: str) -> Sequence[wire.Launched]:
    """Only the host's code runs."""
    case = Case(1, shape, job.workload.largest_dims(shape, machine.ranks), [{}] * machine.ranks, plan.Draw(0))
    how = wire.Mode(1e9, scouting=True, skipped_launches=1 << 30)
    return simulate(job, machine, shape, [case], [wire.Cue(0, 0, prepare=True)], build, how).report.grids


def _chunks(source: str, chains: dict[int, list[Line]]) -> dict[int, int]:
    """A block or a warp that issues a put moves one chunk at a time, however small."""
    with contextlib.suppress(ValueError):
        if (directive := read_directive(source)) and directive.issuer != "thread":
            puts = [site for site, chain in chains.items() if any(file == "channel_link.cuh" for file, _ in chain)]
            return dict.fromkeys(puts, directive.granularity)
    return {}
