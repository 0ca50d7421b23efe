"""One node's part in judging: it makes the inputs, has its runners step, and compares its own ranks' outputs."""

import contextlib
import itertools
import os
import secrets
import tempfile
from collections.abc import Callable, Mapping, Sequence
from ctypes import Structure
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Concatenate, ParamSpec, TypeVar

from cuco_ray.backends import cache as compile_cache
from cuco_ray.backends.cuda import compiler, devices, findings, loopback, messages, nccl_setup, reach, toolchain
from cuco_ray.backends.cuda.bank import Bank, Shelves
from cuco_ray.backends.cuda.batches import Side, Turn
from cuco_ray.backends.cuda.machine import Inventory, Seating
from cuco_ray.backends.cuda.messages import Delay, Form
from cuco_ray.backends.cuda.runner import Runner, gather
from cuco_ray.backends.cuda.trouble import BASELINE, Trouble
from cuco_ray.backends.sandbox import Network, Sandbox
from cuco_ray.errors import SetupError
from cuco_ray.judge.cases import Case, CaseMaker
from cuco_ray.judge.finding import Finding
from cuco_ray.judge.oracle import Checksums, Observed, Oracle, Outputs
from cuco_ray.judge.plan import Disturbance, Draw, Step, Values, opening
from cuco_ray.judge.reference import Reference
from cuco_ray.model.job import Job

P = ParamSpec("P")
T = TypeVar("T")

START_SECONDS = 120
ARRANGE_SECONDS = 30
CONSTRUCTOR_PATIENCE = 5  # times a step's
MAX_KEPT_BYTES = 4 << 30  # of other shapes' tensors, kept for the next kernel
LARGE_BYTES = 256 << 20  # after a shape this large, CuPy hands its memory back

# Only the simulator can hold a rank at one access.
_DELAYS = {kind: Delay.__members__.get(kind.name, Delay.SLOWED) for kind in Disturbance}


@dataclass(frozen=True)
class Setting:
    """How a kernel is loaded."""

    shape: str
    step_us: float  # about how long the baseline's step takes; delays grow with it
    patience: float  # seconds without progress that make a hang
    seed: int  # of the inputs; no runner gets it
    form: Form = Form.SYMMETRIC
    baseline_form: Form = Form.SYMMETRIC
    objects: int = 1  # of its Kernel class, from one copy of its code
    traced: bool = False
    long: bool = False  # few cases come up many times


@dataclass(frozen=True)
class Results:
    """Of one batch."""

    device_us: list[float]  # for each turn, of the slowest rank
    host_us: list[float]
    checksums: list[tuple[int, Checksums]]  # for each checked turn, with its case's number
    kernels: list[dict[str, Any]]  # what the kernel has launched
    sends: bool  # whether it has made NCCL send or receive, as an all-to-all does too
    notes: list[str]


@cache
def cupy() -> ModuleType:
    os.environ.setdefault("CUPY_CACHE_DIR", str(compile_cache.root() / "cupy"))
    try:
        import cupy
    except ImportError as error:
        raise SetupError(f"CuPy does not load ({error}). Install the `cuda` extra: pip install '.[cuda]'.") from None
    return cupy


class Node:
    """Holds this node's `Ranks` for each seating. Arguments and results are picklable, so an actor can stand in."""

    def __init__(self, job: Job) -> None:
        self._job, self._index = job, 0
        self._ranks: dict[Seating, Ranks] = {}

    def enlist(self, index: int) -> Inventory:
        """Take that place in the group."""
        self._index = index
        gpus = devices.visible_gpus()
        if not gpus:
            raise SetupError("No NVIDIA GPU is visible here. Check nvidia-smi, or use --backend sim.")
        return Inventory(gpus, devices.describe_links(gpus), toolchain.find().nccl_version)

    def do(self, seating: Seating, work: "Callable[Concatenate[Ranks, P], T]", *args: P.args, **kwargs: P.kwargs) -> T:
        """Raises Trouble."""
        if seating not in self._ranks:
            self._ranks[seating] = Ranks(self._job, seating, self._index)
        try:
            return work(self._ranks[seating], *args, **kwargs)
        except (MemoryError, OSError, RuntimeError) as error:  # CuPy's and CUDA's errors are of the first and last kind
            raise Trouble.machine(f"{type(error).__name__}: {error}") from None

    def close(self, seating: Seating) -> None:
        if ranks := self._ranks.pop(seating, None):
            ranks.close()

    def recall(self, scope: Mapping[str, str]) -> dict[str, str]:
        return findings.recall(scope)

    def remember(self, scope: Mapping[str, str], outcomes: Mapping[str, str | None]) -> None:
        findings.remember(scope, outcomes)

    def is_busy(self) -> bool:
        """Whether other work competes for its CPUs or GPUs."""
        own = 1 + sum(len(seating.processes(0)) if seating.shared_gpu else 1 for seating in self._ranks)  # on a GPU
        return os.getloadavg()[0] > len(os.sched_getaffinity(0)) or devices.count_processes() > own


class Ranks:
    """One node's ranks of one seating: their runners, with the kernel, the baseline and the tensors that those hold."""

    def __init__(self, job: Job, seating: Seating, node: int) -> None:
        self._job, self._workload, self._seating, self._node = job, job.workload, seating, node
        self._runners: list[Runner] = []
        self._banks: list[Bank] = []
        self._exits = contextlib.ExitStack()
        self._ids = itertools.count()
        self._layouts: dict[tuple[str, Form], int] = {}
        self._instances: dict[tuple[Side, str], tuple[int, Form]] = {}  # (side, shape): (id, form)
        self._cases: dict[Draw, tuple[int, Case]] = {}  # each with its slot in the bank
        self._previous: Case | None = None

    def import_libraries(self) -> None:
        """CuPy and PyTorch take seconds, for which the GPU need not be held."""
        cupy()
        Reference(self._workload)

    def rehearse(self) -> None:
        """CuPy compiles each of its operations at first use, so let it make and compare a few small cases."""
        ranks = self._seating.ranks
        maker = CaseMaker(self._workload, reach.shape_within(self._job, reach.SMALL_BYTES, ranks), ranks, cupy(), 0)
        oracle = Oracle(self._workload, cupy())
        for step in opening():
            oracle.rehearse(maker.case(step.draw))
        self._forget(everything=True)

    def start(self, arch: str) -> str:
        """Node 0 returns the NCCL id that all then `join` with."""
        seating, tools = self._seating, toolchain.find()
        environment, read = tools.environment() | seating.environment(self._job), list(tools.folders)
        if not seating.shared_gpu:
            environment = nccl_setup.environment(environment)
            read += nccl_setup.files(environment)
        if seating.loopback:
            environment |= loopback.environment(arch)
            read.append(Path(environment["NCCL_RMA_PLUGIN"]))
        program, local = compiler.build_runner(arch), seating.local_ranks(self._node)
        # In the cache, since the temporary folder may forbid execution.
        folder = tempfile.TemporaryDirectory(prefix="runner-", dir=compile_cache.root(), ignore_cleanup_errors=True)
        self._scratch = Path(self._exits.enter_context(folder))
        network: Network = "private" if seating.threads and not devices.rdma_nics() else "nccl"
        for ranks in seating.processes(self._node):
            box = Sandbox(self._job.sandbox, tuple(read), gpus=len(ranks), network=network, shares_memory=True)
            self._runners.append(runner := Runner(program, self._scratch, environment, box))
            self._exits.callback(runner.close)
            seats = {"ranks": seating.ranks, "first": ranks.start, "count": len(ranks), "sms": self._job.sms or 0}
            gpus = {"device": ranks.start - local.start, "gpus": len(local), "shared_gpu": seating.shared_gpu}
            runner.send(messages.Start(**seats, **gpus), START_SECONDS)
        try:
            gather(self._runners, START_SECONDS)
            if self._node:
                return ""
            self._runners[0].send(messages.NewId(), START_SECONDS)
            return str(gather(self._runners[:1], START_SECONDS)[0])
        except Trouble as trouble:
            raise Trouble.machine(f"The runner does not start. {trouble}") from None

    def join(self, nccl_id: str) -> dict[str, Any]:
        facts = self._arrange(messages.Join(nccl_id=nccl_id.encode()), START_SECONDS)
        self._devices = [rank.pop("device") for rank in facts]
        return dict(facts[0], peer_atomics=all(rank["peer_atomics"] for rank in facts))

    def measure_links(self, turn: int) -> list[dict[str, float]]:
        return self._arrange(messages.MeasureLink(turn=turn))

    def load(self, binary: bytes, baseline: bytes, setting: Setting) -> None:
        self._baseline, self._setting, self._steps_run = baseline, setting, 0
        self._shelves = Shelves(self._workload, setting.shape, self._seating.ranks, self._seating.bank_bytes)
        self._maker = CaseMaker(self._workload, setting.shape, self._seating.ranks, cupy(), setting.seed)
        self._oracle = Oracle(self._workload, cupy(), remembers=setting.long)
        self._weights: int | None = None  # which are in the bank
        self._prepared: int | None = None  # and which the kernel has seen
        self._weights_place = secrets.randbelow(2)
        self._load("kernel", setting.form, binary, setting.objects)

    def unload(self) -> None:
        self._unload("kernel", self._setting.shape)
        self._forget(everything=self._bytes(self._setting.shape) > LARGE_BYTES)

    def stock(self, batch: Sequence[Turn]) -> None:
        """Make the inputs that `run` then needs."""
        shelves, draws = self._shelves, dict.fromkeys(turn.step.draw for turn in batch)
        if not self._banks or self._banks[0].size < shelves.bytes:
            self._close_banks()
            handles = self._arrange(messages.MakeBank(bytes=shelves.bytes))
            self._banks += (Bank(cupy(), *bank, shelves.bytes) for bank in zip(handles, self._devices, strict=True))
        self._cases = {draw: kept for draw, kept in self._cases.items() if draw in draws}
        if self._previous is not None and self._previous.draw not in draws:
            self._previous.expected = None  # large, and wanted again only to explain a failure
        free = sorted(set(range(shelves.room + 1)) - {slot for slot, _ in self._cases.values()})
        for slot, draw in zip(free, [draw for draw in draws if draw not in self._cases], strict=False):
            self._cases[draw] = slot, (case := self._maker.case(draw))
            new_weights, self._weights = draw.weights != self._weights, draw.weights
            self._weights_place ^= new_weights
            for rank, bank in zip(self._seating.local_ranks(self._node), self._banks, strict=True):
                for name, raw in case.inputs[rank].items():
                    if new_weights or not self._workload.inputs[name].constant:
                        bank.write(shelves.input(name, slot), raw)

    def run(self, batch: Sequence[Turn]) -> Results:
        replies = self._execute(batch)
        cases = [self._cases[turn.step.draw][1] for turn in batch]
        checked = [index for index, turn in enumerate(batch) if turn.checked]
        outputs = {index: self._snapshot(number) for number, index in enumerate(checked)}
        baseline: dict[Case, Outputs] = {}
        if wanted := dict.fromkeys(cases[index] for index in checked if self._oracle.wants_baseline(cases[index])):
            # Only now, when the kernel's outputs are safe, do the baseline's come into being.
            outputs = {index: self._snapshot(number, copy=True) for number, index in enumerate(checked)}
            try:
                self._execute([Turn(Step(case.draw), "baseline") for case in wanted])
            except Trouble as trouble:
                if trouble.of_machine or all(case.draw.values is Values.PLAIN for case in wanted):
                    raise
                raise Trouble(Finding(BASELINE, str(trouble))) from None
            baseline = {case: self._snapshot(number) for number, case in enumerate(wanted)}

        around, checksums = [self._previous, *cases, None], []
        for index, own in outputs.items():
            turn, case = batch[index], cases[index]
            poison = None if turn.step.keep_outputs else turn.poison
            seen = Observed(case, own, poison, baseline.get(case), around[index], around[index + 2])
            if finding := self._oracle.compare(seen):
                raise Trouble(finding.during(self._name(batch, index)), fatal=False)
            checksums.append((case.number, self._oracle.checksums(seen)))
        self._previous = cases[-1]
        self._steps_run += sum(turn.side == "kernel" for turn in batch)

        device_us, host_us = (
            [max(times) for times in zip(*(rank[clock] for rank in replies), strict=True)]
            for clock in ("device_us", "host_us")
        )
        kernels = list({kernel["name"]: kernel for rank in replies for kernel in rank["kernels"]}.values())
        return Results(device_us, host_us, checksums, kernels, any(r["sends"] for r in replies), self._oracle.notes)

    def trace(self, batch: Sequence[Turn]) -> list[dict[str, Any]]:
        """Each rank's timeline of the last turn. Nothing is compared."""
        return [rank["timeline"] for rank in self._execute(batch)]

    def close(self) -> None:
        with self._exits:
            self._forget(everything=bool(self._banks))
            self._close_banks()

    def _forget(self, *, everything: bool) -> None:
        self._cases, self._previous = {}, None
        for holder in ("_maker", "_oracle"):
            vars(self).pop(holder, None)
        if everything:  # CuPy keeps what it has freed, and the runners may need it
            with contextlib.suppress(RuntimeError):
                cupy().get_default_memory_pool().free_all_blocks()

    def _close_banks(self) -> None:
        while self._banks:
            with contextlib.suppress(RuntimeError):  # CuPy's errors; the GPU may be gone
                self._banks.pop().close()

    def _ask(self, request: Structure, patience: float, rounds: int = 1) -> list[Any]:
        """Each local rank's result. `rounds` is how often the request may use up its patience and still get on."""
        for runner in self._runners:
            runner.send(request, patience)
        return gather(self._runners, patience * (rounds + 10))

    def _arrange(self, request: Structure, patience: float = ARRANGE_SECONDS) -> list[Any]:
        """A request in which no kernel has a part."""
        try:
            return self._ask(request, patience)
        except Trouble as trouble:
            raise Trouble.machine(f"The runner failed at {type(request).__name__}. {trouble}") from None

    def _load(self, side: Side, form: Form, binary: bytes, objects: int = 1) -> None:
        shape, patience = self._setting.shape, self._setting.patience
        if (side, shape) in self._instances:
            self._unload(side, shape)
        layout, instance = self._layout(shape, form), next(self._ids)
        path, limit = self._scratch / f"{instance}.so", int(self._job.judge.scratch_gib * 2**30)
        path.write_bytes(binary)
        request = messages.Load(instance=instance, layout=layout, memory_limit=limit, path=bytes(path))
        request.traced = side == "kernel" and self._setting.traced
        self._ask(request, CONSTRUCTOR_PATIENCE * patience)
        path.unlink()
        # The header parts' waits give up first, since they can say what they waited for.
        construct = messages.Construct(instance=instance, wait_limit_ns=int(0.8e9 * patience))
        for _ in range(objects):
            self._ask(construct, CONSTRUCTOR_PATIENCE * patience)
        self._instances[side, shape] = instance, form

    def _unload(self, side: Side, shape: str) -> None:
        instance, _ = self._instances.pop((side, shape))
        self._ask(messages.Unload(instance=instance), CONSTRUCTOR_PATIENCE * self._setting.patience)

    def _bytes(self, shape: str) -> int:
        return self._workload.bytes_per_rank(shape, self._seating.ranks) * self._seating.ranks

    def _layout(self, shape: str, form: Form) -> int:
        if (shape, form) in self._layouts:
            return self._layouts[shape, form]
        if sum(self._bytes(name) for name, _ in [*self._layouts, (shape, form)]) > MAX_KEPT_BYTES:
            for side, other in [key for key in self._instances if key[1] != shape]:
                self._unload(side, other)
            used = {(name, form) for (_, name), (_, form) in self._instances.items()}
            for key in [key for key in self._layouts if key not in used]:
                self._arrange(messages.DropLayout(layout=self._layouts.pop(key)))
        self._layouts[shape, form] = layout = next(self._ids)
        self._arrange(messages.describe(self._workload, shape, self._seating.ranks, layout, form))
        return layout

    def _execute(self, batch: Sequence[Turn]) -> list[Any]:
        setting = self._setting
        _, form = self._instances.get(("baseline", setting.shape), (None, None))
        if form != setting.baseline_form and any(turn.side == "baseline" for turn in batch):
            try:
                self._load("baseline", setting.baseline_form, self._baseline)
            except Trouble as trouble:
                raise trouble.during("Loading the baseline") from None

        request = messages.Run(delay_ns=int(1000 * (400 + 2 * setting.step_us)), count=len(batch))
        unprepared = {"baseline"} | ({"kernel"} if self._prepared != self._weights else set())
        snapshots = itertools.count()
        for index, turn in enumerate(batch):
            request.steps[index] = self._order(turn, turn.side in unprepared, next(snapshots) if turn.checked else None)
            unprepared.discard(turn.side)
        self._prepared = self._weights
        for device in {0, *self._devices}:
            cupy().cuda.Device(device).synchronize()  # the inputs are there, and the GPU is the runner's alone
        try:
            return self._ask(request, setting.patience, rounds=len(batch))
        except Trouble as trouble:
            step = trouble.finding.step
            raise (trouble if step < 0 else trouble.during(self._name(batch, step))) from None

    def _order(self, turn: Turn, prepare: bool, snapshot: int | None) -> messages.StepOrder:
        step, (slot, case) = turn.step, self._cases[turn.step.draw]
        order = messages.StepOrder(
            instance=self._instances[turn.side, self._setting.shape][0],
            object=step.instance,
            timed=step.timed,
            prepare=prepare,
            delay=_DELAYS[step.disturbance],
            victim=step.victim,
            poison=-1 if step.keep_outputs else turn.poison,
            place=turn.place,
            weights_place=self._weights_place,
            dims=tuple(case.dims.values()),
        )
        for use, (name, spec) in zip(order.tensors, self._workload.tensors.items(), strict=False):
            use.bytes = spec.bytes(case.dims)
            use.source = self._shelves.input(name, slot) if name in self._workload.inputs else 0
            wanted = snapshot is not None and name in self._workload.outputs
            use.snapshot = self._shelves.snapshot(name, snapshot or 0) if wanted else -1
        return order

    def _snapshot(self, number: int, *, copy: bool = False) -> Outputs:
        dims = self._workload.largest_dims(self._setting.shape, self._seating.ranks)

        def read(bank: Bank, name: str) -> Any:
            raw = bank.read(self._shelves.snapshot(name, number), self._workload.outputs[name].bytes(dims))
            return raw.copy() if copy else raw

        banks = zip(self._seating.local_ranks(self._node), self._banks, strict=True)
        return {rank: {name: read(bank, name) for name in self._workload.outputs} for rank, bank in banks}

    def _name(self, batch: Sequence[Turn], index: int) -> str:
        turn = batch[index]
        number = self._steps_run + sum(earlier.side == "kernel" for earlier in batch[: index + 1])
        sizes = ", ".join(f"{n} = {size}" for n, size in self._cases[turn.step.draw][1].dims.items() if n != "ranks")
        details = "; ".join(filter(None, [sizes, turn.step.describe(), "a timed one" if turn.step.timed else ""]))
        return f"{'step' if turn.side == 'kernel' else 'the step of the baseline after step'} {number} ({details})"
