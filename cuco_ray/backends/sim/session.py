"""One run of the simulator's process: the plan that goes in, and the report that comes out."""

import dataclasses
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cuco_ray.backends import process
from cuco_ray.backends.interface import Build
from cuco_ray.backends.sandbox import Sandbox
from cuco_ray.backends.sim import toolchain, wire
from cuco_ray.backends.sim.machine import Machine
from cuco_ray.judge.arrays import Array
from cuco_ray.judge.cases import POISONS, Case
from cuco_ray.model.job import Job

# The limit on work decides, since it is the same on every machine. These only end a process that is stuck.
_CPU_SLACK, _CLOCK_SLACK, _IDLE_SECONDS = 5, 20, 2
# By the limit that stopped it. The clock is never the kernel's fault.
_CAUSES = {"idle": "hang", "output": "hang", "memory": "crash", "tasks": "crash", "cpu": "budget"}


@dataclass(frozen=True)
class Outcome:
    report: wire.Report
    saved: Array  # the bytes that the report's outputs point into


def poison_of(case: Case) -> int:
    return POISONS[(case.number - 1) % len(POISONS)]


def simulate(
    job: Job,
    machine: Machine,
    shape: str,
    cases: Sequence[Case],
    cues: Sequence[wire.Cue],
    build: Build,
    how: wire.Mode,
) -> Outcome:
    workload, ranks = job.workload, machine.ranks
    largest = workload.largest_dims(shape, ranks)

    def members(role: str | None) -> int:
        return sum(workload.has_role(role, rank, ranks) << rank for rank in range(ranks))

    tensors = [
        wire.TensorLayout(
            name=name,
            capacity=spec.bytes(largest),
            ordinary=spec.ordinary,
            constant=name in workload.inputs and workload.inputs[name].constant,
            input_on=members(workload.inputs[name].role) if name in workload.inputs else 0,
            output_on=members(workload.outputs[name].role) if name in workload.outputs else 0,
        )
        for name, spec in workload.tensors.items()
    ]
    facts: dict[str, Any] = {**dataclasses.asdict(machine), **machine.rates(job.sim)}
    model = wire.MachineModel(
        **facts,
        graph=workload.graph,
        seed=job.sim.seed,
        scratch_bytes=job.judge.scratch_gib * 2**30,
    )
    roles = {role: members(role) for role in workload.roles}
    try:
        with tempfile.TemporaryDirectory(prefix="cuco-sim-") as name:
            folder = Path(name)
            feeds = _write_inputs(folder / "inputs.bin", job, cases)
            (folder / "plan.txt").write_text(
                wire.encode(wire.Plan(model, how, tensors, roles, largest, feeds, [*cues]))
            )
            for rank in range(ranks):
                (folder / f"rank{rank}.so").write_bytes(build.binary)
            if not (failure := _run(job, folder)):
                report = wire.decode((folder / "report.json").read_text(errors="replace"))
                return Outcome(report, np.fromfile(folder / "outputs.bin", np.uint8))
    except OSError as error:
        failure = wire.Report("machine", f"it cannot use {tempfile.gettempdir()}: {error}. Make room, or set TMPDIR.")
    return Outcome(failure, np.empty(0, np.uint8))


def _write_inputs(path: Path, job: Job, cases: Sequence[Case]) -> list[wire.Feed]:
    """Weights that cases share are written once."""
    written: dict[int, int] = {}
    with path.open("wb") as file:
        for raw in (raw for case in cases for inputs in case.inputs for raw in inputs.values()):
            if id(raw) not in written:
                written[id(raw)] = file.tell()
                file.write(raw.data)
    tensors = job.workload.tensors
    return [
        wire.Feed(
            poison=poison_of(case),
            dims=dict(case.dims),
            bytes=[spec.bytes(case.dims) for spec in tensors.values()],
            offsets=[written.get(id(inputs.get(name)), 0) for inputs in case.inputs for name in tensors],
        )
        for case in cases
    ]


def _run(job: Job, folder: Path) -> wire.Report | None:
    """A report in place of the process's own, if it wrote none."""
    cpu_seconds = max(job.sim.seconds, 2) * _CPU_SLACK
    done = process.run(
        [toolchain.runtime()],
        seconds=cpu_seconds * _CLOCK_SLACK,
        cwd=folder,
        box=Sandbox(job.sandbox),
        cpu_seconds=cpu_seconds,
        idle_seconds=_IDLE_SECONDS,
    )
    if done.problem:
        return wire.Report(_CAUSES.get(done.limit, "machine"), f"its process {done.problem}.")
    if done.code or not (folder / "report.json").exists():
        cause = "machine" if done.code == os.EX_IOERR else "crash"
        return wire.Report(cause, f"its process ended early, with status {done.code}. {done.output[-300:]}")
    return None
