"""Finds the tensors of a step that cannot be traced, by running it at small sizes. A model then writes its baseline."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cuco_ray.errors import InputError
from cuco_ray.frontends.torch.operations import Operation, Path, Sample, Slot, Trace
from cuco_ray.frontends.torch.tracing import Tracer, check_constants, slots
from cuco_ray.judge.pytorch.devices import CPU
from cuco_ray.judge.pytorch.drawing import draw
from cuco_ray.judge.pytorch.nested import leaves, mapped
from cuco_ray.judge.pytorch.script import Script
from cuco_ray.judge.pytorch.widened import Outcome, run_widened
from cuco_ray.judge.pytorch.world import Rank, World


def _trace(arguments: dict[str, Any], result: Any) -> Trace:
    """With no operations but its inputs and outputs."""
    found = [(path, leaf) for path, leaf in leaves({"argument": arguments, "result": result}) if isinstance(leaf, Slot)]
    operations = [
        Operation("input" if path[0] == "argument" else "output", (path,), {}, ((slot.dtype, slot.shape),), 0)
        for path, slot in found
        if slot.argument is None and (path[0] == "argument" or all(slot.shape))
    ]
    return Trace(tuple(operations), arguments, result)


class Observer:
    def __init__(self, script: Script) -> None:
        self._script, self._tracer = script, Tracer(script)

    def inputs(self, dims: Mapping[str, int]) -> Sample:
        """The arguments alone, which costs nothing at any size. Raises InputError."""
        world = World(dims["ranks"])

        def body(member: Rank) -> Trace:
            arguments = dict(self._tracer.arguments(member.rank, dims, world.group).arguments)
            check_constants(arguments, world.group)
            return _trace(slots(arguments, world.group, lambda _: {}), None)

        return Sample(dict(dims), self._script.run([Rank(world, rank) for rank in range(world.ranks)], body))

    def __call__(self, dims: Mapping[str, int]) -> Sample:
        """Raises InputError."""
        try:
            first, second = (self._run(dims, seed, CPU) for seed in (1, 2))
        except InputError:
            if not torch.cuda.is_available():
                raise
            first, second = (self._run(dims, seed, torch.device("cuda", 0)) for seed in (1, 2))
        if first != second:
            raise InputError(
                f"{self._script.place()}: the shapes of its arguments or results depend on data, and a workload's are "
                "fixed. Pad them to a capacity, and return the count in a tensor."
            )
        return Sample(dict(dims), first)

    def _run(self, dims: Mapping[str, int], seed: int, device: torch.device) -> list[Trace]:
        arguments = [draw(self._script, rank, dims, seed, device) for rank in range(dims["ranks"])]
        before = [mapped(lambda x: x.detach().clone(), dict(each.arguments)) for each in arguments]
        outcomes = run_widened(self._script, arguments, device)
        with self._script.running():
            return [
                _observed(old, outcome, World(dims["ranks"]).group)
                for old, outcome in zip(before, outcomes, strict=True)
            ]


def _observed(before: dict[str, Any], outcome: Outcome, group: object) -> Trace:
    old = dict(leaves({"argument": before}))
    given = {path: x for path, x in leaves({"argument": outcome.arguments}) if isinstance(x, Tensor)}

    def path_of(x: Tensor) -> Path | None:
        return next((path for path, other in given.items() if other is x), None)

    def written(x: Tensor) -> dict[str, bool]:
        return {"written": not torch.equal(x.detach().double(), old[path_of(x) or ()].double())}

    check_constants({"the result": outcome.result}, None)
    return _trace(
        slots(outcome.arguments, group, written), slots(outcome.result, None, lambda x: {"argument": path_of(x)})
    )
