"""One run of the simulator's process: the plan that goes in, and the report that comes out."""

import dataclasses
import os
import signal
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cuco_ray.backends import process
from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim import toolchain
from cuco_ray.backends.sim.lines import name_lines
from cuco_ray.backends.sim.machine import Machine
from cuco_ray.backends.sim.schedule import Step
from cuco_ray.judge.cases import POISONS, Case, Tensors
from cuco_ray.judge.finding import Finding
from cuco_ray.model.job import Job

# The limit on work decides, since it is the same on every machine. The clock only ends a process that is stuck.
_CLOCK_SLACK = 20


@dataclass
class Outcome:
    outputs: dict[int, dict[int, Tensors]] = field(default_factory=dict)  # by step, then rank
    versions: dict[int, tuple[int, ...]] = field(default_factory=dict)  # equal for steps with equal case and outputs
    microseconds: float = 0  # of the timed step, on the slowest rank
    finding: Finding | None = None
    failed_step: int = -1
    in_one_block: bool = False  # the finding is a race between threads of one block


def poison_of(case: Case) -> int:
    return POISONS[(case.number - 1) % len(POISONS)]


def simulate(job: Job, machine: Machine, shape: str, steps: Sequence[Step], build: Build, seconds: float) -> Outcome:
    cases = list(dict.fromkeys(step.case for step in steps))
    with tempfile.TemporaryDirectory(prefix="cuco-sim-") as name:
        folder = Path(name)
        offsets = _write_inputs(folder / "inputs.bin", job, cases)
        settings = _settings(job, machine, seconds)
        words = [*(word for item in settings.items() for word in item), *_layout(job, machine.ranks, shape)]
        words += [*_cases(job, cases, offsets), *_steps(steps, cases)]
        (folder / "plan.txt").write_text(" ".join(str(int(word) if isinstance(word, bool) else word) for word in words))
        for rank in range(machine.ranks):
            (folder / f"rank{rank}.so").write_bytes(build.binary)

        done = process.run([toolchain.prepare().runtime], seconds=seconds * _CLOCK_SLACK, cwd=folder)
        if done.code is None:
            return Outcome(finding=Finding("budget", f"it did not end within {seconds * _CLOCK_SLACK:g} s."))
        outcome = _read_report(folder, job, steps) if done.code == 0 else None
        if outcome is None:
            cause = "machine" if done.code in (-signal.SIGKILL, os.EX_IOERR) else "crash"
            return Outcome(
                finding=Finding(cause, f"the process ended early, with status {done.code}. {done.output[-300:]}")
            )
        if outcome.finding:
            files = {**job.workload.headers, "kernel.cu": build.source}
            outcome.finding = Finding(
                outcome.finding.cause, name_lines(outcome.finding.message, folder / "rank0.so", files)
            )
        return outcome


def _settings(job: Job, machine: Machine, seconds: float) -> dict[str, float]:
    return {
        **dataclasses.asdict(machine),
        "graph": job.workload.graph,
        "seed": job.sim.seed,
        "work_limit": seconds * 1e9,
        "long_run_work": job.sim.long_run_seconds * 1e9,
        "scratch_bytes": job.judge.scratch_gib * 2**30,
        **machine.rates(job.sim),
    }


def _table(entries: Mapping[str, int]) -> list[object]:
    return [len(entries), *(word for item in entries.items() for word in item)]


def _layout(job: Job, ranks: int, shape: str) -> Iterable[object]:
    workload, largest = job.workload, job.workload.largest_dims(shape, ranks)

    def members(role: str | None) -> int:
        return sum(workload.has_role(role, rank, ranks) << rank for rank in range(ranks))

    yield len(workload.tensors)
    for name, spec in workload.tensors.items():
        yield from (
            name,
            spec.bytes(largest),
            spec.ordinary,
            name in workload.inputs and workload.inputs[name].constant,
        )
        yield from (members(specs[name].role) if name in specs else 0 for specs in (workload.inputs, workload.outputs))
    yield from _table({role: members(role) for role in workload.roles})
    yield from _table(largest)


def _write_inputs(path: Path, job: Job, cases: Sequence[Case]) -> list[list[int]]:
    """For each case, where each rank's tensors begin. Weights that cases share are written once."""
    written: dict[int, int] = {}
    with path.open("wb") as file:
        for raw in (raw for case in cases for inputs in case.inputs for raw in inputs.values()):
            if id(raw) not in written:
                written[id(raw)] = file.tell()
                file.write(raw.data)
    names = job.workload.tensors
    return [[written.get(id(inputs.get(name)), 0) for inputs in case.inputs for name in names] for case in cases]


def _cases(job: Job, cases: Sequence[Case], offsets: list[list[int]]) -> Iterable[object]:
    yield len(cases)
    for case, starts in zip(cases, offsets, strict=True):
        sizes = [spec.bytes(case.dims) for spec in job.workload.tensors.values()]
        yield from (poison_of(case), *_table(case.dims), len(sizes), *sizes, len(starts), *starts)


def _steps(steps: Sequence[Step], cases: list[Case]) -> Iterable[object]:
    yield len(steps)
    for step in steps:
        case, *rest = vars(step).values()
        yield from (cases.index(case), *rest)


def _read_report(folder: Path, job: Job, steps: Sequence[Step]) -> Outcome | None:
    """None if the report has no end."""
    saved, names = np.fromfile(folder / "outputs.bin", np.uint8), list(job.workload.tensors)
    outcome, offsets = Outcome(), defaultdict(list)
    lines = iter((folder / "report.txt").read_text(errors="replace").splitlines())
    for line in lines:
        match line.split():
            case ["output", number, rank, tensor, offset]:
                tensors = outcome.outputs.setdefault(int(number), {}).setdefault(int(rank), {})
                tensors[names[int(tensor)]] = saved[int(offset) :]
                offsets[int(number)].append(int(offset))
            case ["time", _, microseconds]:
                outcome.microseconds = max(outcome.microseconds, float(microseconds))
            case ["in-one-block"]:
                outcome.in_one_block = True
            case ["finding", number, *cause]:
                finding = Finding(" ".join(cause), "\n".join(lines))
                return Outcome(finding=finding, failed_step=int(number), in_one_block=outcome.in_one_block)
            case ["done", _]:
                outcome.versions = {number: (steps[number].case.number, *sorted(at)) for number, at in offsets.items()}
                return outcome
    return None
