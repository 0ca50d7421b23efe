"""One node's part in running batches: it makes the inputs, has the runners step, and judges its own ranks' outputs."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from cuco_ray.backends.cuda.bank import Bank, Shelves
from cuco_ray.backends.cuda.crew import Crew
from cuco_ray.backends.cuda.plans import Batch, Setting, Side, Step
from cuco_ray.backends.cuda.team import Team
from cuco_ray.backends.cuda.trouble import Trouble
from cuco_ray.judge.cases import Case, CaseMaker
from cuco_ray.judge.oracle import Checksums, Observed, Oracle, Outputs
from cuco_ray.model.job import Job

STALL_STEPS = 50  # baseline steps, on top of judge.stall_seconds
TIME_SLICED_PATIENCE = 5  # processes on one GPU take turns of milliseconds


@dataclass(frozen=True)
class Results:
    device_us: list[float]  # for each step, of this node's slowest rank
    host_us: list[float]
    checksums: list[tuple[int, Checksums]]  # for each checked step, with its case's number
    kernels: list[dict[str, Any]]  # what the first step's side has launched


class Session:
    def __init__(self, job: Job, team: Team, node: int, arch: str, baseline: bytes) -> None:
        self._job, self._team, self._baseline = job, team, baseline
        self._local_ranks = team.local_ranks(node)
        self.crew = Crew(job, team, node, arch)
        self._devices: list[int] = []
        self._banks: list[Bank] = []
        self._makers: dict[str, CaseMaker] = {}
        self._cases: list[Case] = []
        self._previous: Case | None = None
        self._setting, self._steps_run = Setting("", 0), 0

    def join(self, nccl_id: str) -> dict[str, Any]:
        facts = self.crew.arrange("join", nccl_id)
        self._devices = [rank.pop("device") for rank in facts]
        return dict(facts[0])

    def load(self, binary: bytes, setting: Setting) -> None:
        self._setting, self._steps_run = setting, 0
        self.crew.load("kernel", setting.shape, setting.form, binary, self._patience, setting.objects)

    def unload(self) -> None:
        self._cases, self._previous = [], None
        self.crew.unload("kernel", self._shape, self._patience)

    def stock(self, batch: Batch, cupy: ModuleType) -> None:
        """Make the inputs that `run` then needs."""
        if batch.edges is not None:
            self._stock(batch.edges, self._shelves, cupy)

    def run(self, batch: Batch, cupy: ModuleType, oracle: Oracle) -> Results:
        shelves = self._shelves
        results = self._execute(batch, shelves, cupy)
        checked = [index for index, step in enumerate(batch.steps) if step.checked]
        outputs = [self._snapshot(shelves, number) for number in range(len(checked))]
        baseline: Sequence[Outputs | None] = [None] * len(checked)
        if oracle.needs_baseline and checked:
            # Only now, when the kernel's outputs are safe, do the baseline's come into being.
            outputs = [{rank: {n: raw.copy() for n, raw in own.items()} for rank, own in o.items()} for o in outputs]
            again = tuple(Step(batch.steps[index].case, "baseline") for index in checked)
            self._execute(replace(batch, steps=again), shelves, cupy)
            baseline = [self._snapshot(shelves, number) for number in range(len(checked))]

        cases = [self._previous, *(self._cases[step.case] for step in batch.steps), None]
        checksums = []
        for index, own, theirs in zip(checked, outputs, baseline, strict=True):
            step = batch.steps[index]
            seen = Observed(self._cases[step.case], own, step.poison, theirs, cases[index], cases[index + 2])
            if finding := oracle.compare(seen):
                raise Trouble(finding.during(self._name(batch, index)), fatal=False)
            checksums.append((seen.case.number, oracle.checksums(seen)))
        self._previous = cases[-2]
        self._steps_run += sum(step.side == "kernel" for step in batch.steps)

        times = list(zip(*(rank["times"] for rank in results), strict=True))
        device_us, host_us = ([max(rank[clock] for rank in step) for step in times] for clock in (0, 1))
        kernels = {kernel["name"]: kernel for rank in results for kernel in rank["kernels"]}
        return Results(device_us, host_us, checksums, list(kernels.values()))

    def close(self) -> None:
        self._close_banks()
        self.crew.close()
        self._cases, self._previous = [], None

    @property
    def _shape(self) -> str:
        return self._setting.shape

    @property
    def _shelves(self) -> Shelves:
        return Shelves(self._job.workload, self._shape, self._team.ranks, self._team.bank_bytes)

    @property
    def _patience(self) -> float:
        seconds = self._job.judge.stall_seconds + STALL_STEPS * self._setting.step_us / 1e6
        return seconds * (TIME_SLICED_PATIENCE if self._team.process_per_rank or self._team.nodes > 1 else 1)

    def _name(self, batch: Batch, index: int) -> str:
        step = batch.steps[index]
        number = self._steps_run + sum(earlier.side == "kernel" for earlier in batch.steps[: index + 1])
        sizes = ", ".join(f"{name} = {size}" for name, size in self._cases[step.case].dims.items())
        which = f"Step {number}" if step.side == "kernel" else f"The baseline's step after step {number}"
        return f"{which} ({sizes}){step.describe()}"

    def _close_banks(self) -> None:
        while self._banks:
            with contextlib.suppress(RuntimeError):  # CuPy's errors; the GPU may be gone
                self._banks.pop().close()

    def _stock(self, edges: Sequence[int], shelves: Shelves, cupy: ModuleType) -> None:
        workload, team = self._job.workload, self._team
        if not self._banks or self._banks[0].size < shelves.bytes:
            self._close_banks()
            for handle, device in zip(self.crew.arrange("bank", shelves.bytes), self._devices, strict=True):
                self._banks.append(Bank(cupy, handle, device, shelves.bytes))
        if self._shape not in self._makers:
            self._makers[self._shape] = CaseMaker(
                workload, self._shape, team.ranks, cupy, team.seed + len(self._makers)
            )
        self._cases = []
        if self._previous is not None:
            self._previous.expected = None  # large, and wanted again only to explain a failure
        for slot, edge in enumerate(edges):
            case = self._makers[self._shape].make(constants_of=self._cases[0] if slot else None, edge=edge)
            self._cases.append(case)
            for rank, bank in zip(self._local_ranks, self._banks, strict=True):
                for name, raw in case.inputs[rank].items():
                    if not (slot and workload.inputs[name].constant):
                        bank.write(shelves.input(name, slot), raw)

    def _execute(self, batch: Batch, shelves: Shelves, cupy: ModuleType) -> list[Any]:
        patience, form = self._patience, self._setting.baseline_form
        loaded = self.crew.instances.get(("baseline", self._shape))
        if any(step.side == "baseline" for step in batch.steps) and (not loaded or loaded[1] != form):
            try:
                self.crew.load("baseline", self._shape, form, self._baseline, patience)
            except Trouble as trouble:
                raise Trouble(trouble.finding.during("Loading the baseline")) from None

        words: list[int] = [int(1000 * (400 + 2 * self._setting.step_us)), len(batch.steps)]
        stepped: set[Side] = set()
        snapshots = 0
        for step in batch.steps:
            new_weights = step.side not in stepped and (batch.edges is not None or step.side == "baseline")
            words += self._encode(step, new_weights, shelves, snapshots if step.checked else None)
            stepped.add(step.side)
            snapshots += step.checked
        for device in {0, *self._devices}:
            cupy.cuda.Device(device).synchronize()  # the inputs are there, and the GPU is the runner's alone
        try:
            return self.crew.ask("run", words, patience, rounds=len(batch.steps))
        except Trouble as trouble:
            if trouble.step < 0 or trouble.of_machine:
                raise
            raise Trouble(trouble.finding.during(self._name(batch, trouble.step))) from None

    def _encode(self, step: Step, new_weights: bool, shelves: Shelves, snapshot: int | None) -> list[int]:
        workload, dims = self._job.workload, self._cases[step.case].dims
        words = [self.crew.instances[step.side, self._shape][0], step.timed, new_weights, step.disturbance, step.victim]
        words += [-1 if step.poison is None else step.poison, step.place, step.turn, *dims.values()]
        for name, spec in workload.tensors.items():
            words += [spec.bytes(dims), shelves.input(name, step.case) if name in workload.inputs else 0]
            words.append(shelves.snapshot(name, snapshot) if snapshot is not None and name in workload.outputs else -1)
        return words

    def _snapshot(self, shelves: Shelves, number: int) -> Outputs:
        workload = self._job.workload
        dims = workload.largest_dims(self._shape, self._team.ranks)
        return {
            rank: {
                name: bank.read(shelves.snapshot(name, number), spec.bytes(dims))
                for name, spec in workload.outputs.items()
            }
            for rank, bank in zip(self._local_ranks, self._banks, strict=True)
        }
