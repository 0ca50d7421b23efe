"""One evaluator group, as the driver sees it. Its actors start, and are replaced, as one."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import ray

from cuco_ray.actors.placement import Options, Waiting, outcome
from cuco_ray.actors.workers import evaluator_actor, host_actor
from cuco_ray.backends import cascade
from cuco_ray.backends.interface import Build
from cuco_ray.errors import CucoError, SetupError
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.run.faults import Fault, together
from cuco_ray.run.pool import Say

_CALLS_AT_ONCE = 16
_CLOSE_SECONDS = 3


class Group:
    def __init__(self, name: str, job: Job, seats: list[Options], needs: str, wait_seconds: float, say: Say) -> None:
        self.name = name
        self.hardware: Hardware | None = None  # None while it is not at work
        self.nodes: list[str] = []
        self.waiting = Waiting(seats[0], f"{needs} for {name}", wait_seconds, say)
        self._job, self._seats = job, seats
        self._actors: list[Any] = []
        self._has_worked = False
        self._busy_seconds = 0.0
        self._busy_since: float | None = None

    async def open(self) -> str:
        """Start the actors, and return the architecture of their GPUs. Raises Fault or SetupError."""
        others = [
            host_actor.options(max_concurrency=_CALLS_AT_ONCE, **seat).remote(self._job) for seat in self._seats[1:]
        ]
        self._actors = [evaluator_actor.options(**self._seats[0]).remote(self._job, others), *others]
        self.nodes = await self.waiting.until(together(*(outcome(actor.node.remote()) for actor in self._actors)))
        arch: str = await outcome(self._actors[0].open.remote(cascade.open_evaluator))
        self._actors[0].prepare.remote()  # `start` queues behind it
        return arch

    async def start(self, baseline: Build) -> Hardware:
        try:
            self.hardware = await outcome(self._actors[0].start.remote(baseline))
        except SetupError as error:
            if self._has_worked:  # so nothing is missing, and a GPU may only need a moment to come free
                raise Fault(str(error)) from None
            raise
        self._has_worked = True
        self.failure = asyncio.Future[Fault]()
        return self.hardware

    async def call(self, step: Callable[..., Any], *arguments: Any) -> Any:
        self._busy_since = time.monotonic()
        try:
            return await outcome(self._actors[0].call.remote(step, *arguments))
        except (Fault, CucoError) as fault:
            raise Fault(f"{self.name} failed: {fault}") from None
        finally:
            self._busy_seconds, self._busy_since = self.busy_seconds, None

    def fail(self, fault: Fault) -> None:
        self.hardware = None
        if not self.failure.done():
            self.failure.set_result(fault)

    @property
    def busy_seconds(self) -> float:
        return self._busy_seconds + (0 if self._busy_since is None else time.monotonic() - self._busy_since)

    async def stop(self) -> None:
        """A runner ends with its actor either way. Asking first lets the evaluator remove its files."""
        at_work, self.hardware = self.hardware, None
        try:
            if at_work:
                with contextlib.suppress(Fault, TimeoutError):
                    await asyncio.wait_for(outcome(self._actors[0].close.remote()), _CLOSE_SECONDS)
        finally:
            while self._actors:
                ray.kill(self._actors.pop())
