"""The user's step on one rank with no communication, as eager PyTorch and torch.compile run it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from cuco_ray.judge.pytorch.calls import Call
from cuco_ray.judge.pytorch.devices import Placed
from cuco_ray.judge.pytorch.group import RankMode, Work
from cuco_ray.judge.pytorch.nested import leaves, mapped
from cuco_ray.judge.pytorch.script import Script
from cuco_ray.judge.pytorch.world import Rank, World

Result = TypeVar("Result")


@torch.library.custom_op("cuco_ray_timing::exchange", mutates_args=("outputs",))
def _exchange(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Takes no time, but a compiler must give it its inputs, and can fuse nothing across it."""
    for output in outputs:
        if not output.is_floating_point() and output.itemsize > 1:
            output.zero_()  # it may serve as an index


class _Silent(Rank):
    token: Tensor  # keeps a send from being dropped as dead code

    def call(self, call: Call) -> Work:
        read = [x.detach() for x in call.inputs if not any(x is output for output in call.outputs)]
        _exchange(read, [x.detach() for x in call.outputs] or [self.token])
        return Work()

    def meet(self, call: Call) -> list[Call]:
        return [call] * self.ranks


class _Plain(RankMode):
    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class Alone:
    def __init__(self, script: Script, arguments: inspect.BoundArguments, rank: int, ranks: int) -> None:
        self._script, self._arguments, self._world = script, arguments, World(ranks)
        self._tensors = [leaf for _, leaf in leaves(arguments.arguments) if isinstance(leaf, Tensor)]
        self._device = self._tensors[0].device
        self._member = _Silent(self._world, rank)
        self._tensors.append(torch.zeros(1, device=self._device))

    def eager(self, use: Callable[[Callable[[], object]], Result]) -> Result:
        """Calls use(step), where step() runs only while `use` does. Raises InputError."""
        return self._as_rank(lambda: use(lambda: self._step(*self._tensors)))

    def compiled(self, **options: Any) -> Callable[[], object]:
        """It is traced whole first, so no graph break counts against PyTorch."""
        graph = self._as_rank(
            lambda: make_fx(self._step, tracing_mode="fake", _allow_non_fake_inputs=True)(*self._tensors)
        )
        step, tensors = torch.compile(graph, dynamic=False, **options), [x.detach() for x in self._tensors]
        return lambda: step(*tensors)

    def _as_rank(self, action: Callable[[], Result]) -> Result:
        return self._script.run([self._member], lambda _: action(), self._device)[0]

    def _step(self, *tensors: Tensor) -> list[Tensor]:
        self._member.token, given = tensors[-1], iter(tensors)
        bound = inspect.BoundArguments(
            self._arguments.signature, mapped(lambda _: next(given), self._arguments.arguments)
        )
        with Placed(self._device), _Plain():
            result = self._script.call(bound)
        # A kernel's outputs are dense, so a view that the step returns is a copy on both sides.
        return [leaf.contiguous() for _, leaf in leaves(result) if isinstance(leaf, Tensor)]
