"""Builders as CPU tasks, and evaluator groups as actors that are kept at work."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import ray

from cuco_ray.actors.connection import connect, local_cpus, return_home
from cuco_ray.actors.group import Group
from cuco_ray.actors.islands import RemoteIsland
from cuco_ray.actors.placement import Seats, outcome, reserve
from cuco_ray.actors.vllm import RemoteVllm
from cuco_ray.backends import cascade
from cuco_ray.backends.interface import Build
from cuco_ray.config import Config
from cuco_ray.errors import CucoError, SetupError
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Verdict
from cuco_ray.run.faults import Fault, cancel, insist
from cuco_ray.run.layout import Layout
from cuco_ray.run.pool import Ask, Call, Pool, Say, kind_of
from cuco_ray.store.journal import Journal


@contextlib.contextmanager
def place(job: Job, config: Config, layout: Layout, address: str | None) -> Iterator[Pool]:
    """Connect to Ray and reserve the layout."""
    # A simulator's group idles while its next kernel is built, so a private Ray gives builders every core besides.
    with (
        connect(address, cpus=local_cpus() + layout.cpus) as private,
        reserve(layout, config.cluster, job.ranks, private) as seats,
    ):
        yield RayPool(seats, config)


def builder(step: Callable[..., Any], *arguments: Any) -> Any:
    return_home()
    return step(*arguments)


class RayPool(Pool):
    def __init__(self, seats: Seats, config: Config) -> None:
        self.builders = 0
        self._seats, self._config = seats, config
        self._free_builders = asyncio.Semaphore(0)
        self._baselines: dict[str, Build] = {}  # by architecture
        self._groups: dict[asyncio.Task[None], Group] = {}  # by the task that keeps it at work
        self._idle: list[Group] = []
        self._islands: list[RemoteIsland] = []
        self._changed = asyncio.Event()

    async def open(self, job: Job, say: Say) -> None:
        self._job, self._say = job, say
        self.arch = self._arch = asyncio.Future[str]()
        self._add_builders()
        needs, seconds = self._seats.layout.describe_group(), self._config.cluster.wait_seconds
        for number, nodes in enumerate(self._seats.groups, 1):
            group = Group(f"evaluator group {number}", job, nodes, needs, seconds, say)
            keeper = asyncio.create_task(self._keep(group))
            keeper.add_done_callback(lambda _: self._changed.set())
            self._groups[keeper] = group

    @property
    def at_work(self) -> list[Hardware]:
        return [group.hardware for group in self._groups.values() if group.hardware]

    @property
    def busy_seconds(self) -> float:
        return sum(group.busy_seconds for group in self._groups.values())

    @property
    def waiting(self) -> bool:
        return any(group.waiting.lacking for group in self._groups.values())

    async def hardware(self, like: Hardware | None = None) -> list[Hardware]:
        while not (found := [one for one in self.at_work if like is None or kind_of(one) == kind_of(like)]):
            if self._starting():
                await self._change()
            elif self.at_work:
                return self.at_work
            else:
                next(iter(self._groups)).result()  # raises why it ended
        return found

    def _starting(self) -> bool:
        return any(not (keeper.done() or group.hardware) for keeper, group in self._groups.items())

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    @contextlib.asynccontextmanager
    async def builder(self) -> AsyncIterator[Call]:
        async with self._free_builders:
            yield self._build

    async def _build(self, step: Callable[..., Any], *arguments: Any) -> Any:
        reference = self._task.remote(step, self._job, *arguments)
        try:
            return await outcome(reference)
        except Fault as fault:
            self._say(message := f"A builder failed: {fault}")
            raise Fault(message, Verdict.error("build", "builder lost", message, retry=True)) from None
        except asyncio.CancelledError:
            ray.cancel(reference)  # an interrupt in the task, which then ends its compiler
            raise

    def _add_builders(self) -> None:
        """Use the CPUs that the cluster has gained."""
        options, count = self._seats.builders()
        if count > self.builders:
            self._task = ray.remote(max_retries=0, **options)(builder)  # the run retries, and counts the attempts
            for _ in range(count - self.builders):
                self._free_builders.release()
            self.builders = count

    @contextlib.asynccontextmanager
    async def group(self, like: Hardware) -> AsyncIterator[Call]:
        kind = kind_of(like)
        while not (group := next((one for one in self._idle if one.hardware and kind_of(one.hardware) == kind), None)):
            # A build waits for a group that is being replaced, but not for a kind that will not come back.
            if not self._starting() and kind not in map(kind_of, self.at_work):
                raise Fault("its evaluator group is gone")
            await self._change()
        self._idle.remove(group)
        try:
            yield group.call
        except Fault as fault:
            group.fail(fault)
            raise
        finally:
            if group.hardware:
                self._idle.append(group)
            self._changed.set()

    async def _keep(self, group: Group) -> None:
        """Keep a group at work, until it cannot be started again."""
        try:
            while True:
                await insist(f"Starting {group.name}", self._start, group)
                self._idle.append(group)
                self._changed.set()
                self._say(f"Replacing {group.name}: {await group.failure}")
        except CucoError as error:
            if any(not keeper.done() and other is not group for keeper, other in self._groups.items()):
                self._say(f"Going on without {group.name}. {error}")
            raise
        finally:
            await group.stop()

    async def _start(self, group: Group) -> None:
        await group.stop()
        arch = await group.open()
        self._add_builders()
        if not self._arch.done():
            self._arch.set_result(arch)
        if arch not in self._baselines:
            self._baselines[arch] = await self._build(cascade.build_baseline, arch)
        await group.start(self._baselines[arch])
        if len(self._groups) > 1 or len(group.nodes) > 1:
            self._say(f"Started {group.name} on node {' + '.join(node[:8] for node in group.nodes)}.")

    def island(self, index: int, journal: Journal) -> Ask:
        self._islands.append(RemoteIsland(index, self._seats.island, journal, self._say))
        return self._islands[-1].ask

    def server(self) -> RemoteVllm | None:
        seat = self._seats.llm
        return RemoteVllm(self._config.llm, seat, self._config.cluster.wait_seconds, self._say) if seat else None

    def check(self) -> None:
        if not self._seats.is_alive():
            raise SetupError("Ray was killed, perhaps for lack of memory.")

    async def close(self) -> None:
        for island in self._islands:
            island.close()
        await cancel(self._groups)
