"""The nodes of an evaluator group, which start, step and die as one."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

from cuco_ray.backends.cuda.batches import Turn
from cuco_ray.backends.cuda.machine import Machine, Seating
from cuco_ray.backends.cuda.node import Node, Ranks, Results
from cuco_ray.backends.cuda.trouble import Trouble, root_cause
from cuco_ray.backends.cuda.turns import turn_on
from cuco_ray.errors import SetupError
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job

T = TypeVar("T")


class Nodes:
    def __init__(self, job: Job, nodes: Sequence[Node]) -> None:
        self.running: dict[Seating, Hardware] = {}  # those whose runners are up
        self.have_timed: set[Seating] = set()  # any candidate, in the processes that they have now
        self._job, self._nodes, self._ended = job, nodes, False

    @cached_property
    def machine(self) -> Machine:
        try:
            return Machine(self._job, self.each(lambda node: node.enlist(self._nodes.index(node))))
        except Trouble as trouble:
            raise SetupError(str(trouble)) from None

    def open(self, seating: Seating) -> Hardware:
        if self._ended:
            raise Trouble.machine("The evaluator is closed.")
        if seating not in self.running:
            try:
                nccl_id = self.do(seating, Ranks.start, self.machine.gpu.arch)[0]
                self.running[seating] = self.machine.hardware(seating, self.do(seating, Ranks.join, nccl_id))
            except BaseException:
                self.close(seating)
                raise
        return self.running[seating]

    def close(self, seating: Seating) -> None:
        self.running.pop(seating, None)
        self.have_timed.discard(seating)
        for node in self._nodes:
            with contextlib.suppress(Trouble):  # it is gone
                node.close(seating)

    def end(self) -> None:
        """For good: after an interrupt, a thread that is still judging must not start new runners."""
        self._ended = True
        for seating in list(self.running):
            self.close(seating)

    def run(self, seating: Seating, batch: Sequence[Turn]) -> Results:
        """Each time is the slowest rank's, on whichever node."""
        self.do(seating, Ranks.stock, batch)  # apart, or a node that is slow at it would look like a hang
        nodes = self.do(seating, Ranks.run, batch)
        return Results(
            device_us=[max(times) for times in zip(*(node.device_us for node in nodes), strict=True)],
            host_us=[max(times) for times in zip(*(node.host_us for node in nodes), strict=True)],
            checksums=[
                (parts[0][0], {key: value for _, part in parts for key, value in part.items()})
                for parts in zip(*(node.checksums for node in nodes), strict=True)
            ],
            kernels=nodes[0].kernels,
            sends=any(node.sends for node in nodes),
            notes=[note for node in nodes for note in node.notes],
        )

    def do(self, seating: Seating, work: Callable[..., T], *arguments: Any) -> list[T]:
        """Have each node's ranks of that seating do it."""
        return self.each(lambda node: node.do(seating, work, *arguments))

    def each(self, call: Callable[[Node], T]) -> list[T]:
        if len(self._nodes) == 1:
            return [call(self._nodes[0])]
        with ThreadPoolExecutor(len(self._nodes)) as pool:
            futures = [pool.submit(call, node) for node in self._nodes]
        if troubles := [error for future in futures if isinstance(error := future.exception(), Trouble)]:
            raise root_cause(troubles)
        return [future.result() for future in futures]

    def turn(self) -> contextlib.AbstractContextManager[None]:
        return turn_on(self.machine.own_gpus)
