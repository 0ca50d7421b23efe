"""What a trace is: each rank's operations at one set of sizes, and the forms of its arguments and results."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Path = tuple[str, ...]  # of a tensor: "argument" or "result", and the keys that lead to it

FUSED_HEAD_DIMS = (32, 64, 128)  # those of attention.cuh

# PyTorch leaves these out, or puts them in, where an extent is 1.
_LAYOUT = frozenset(("view", "expand", "permute", "clone"))


class Unlowered(Exception):
    """No baseline can be generated. The message says why, and the way forward."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@dataclass(frozen=True)
class Ref:
    operation: int
    out: int = 0


@dataclass(frozen=True)
class Operation:
    """`input` and `output` have a Path as their first argument, and then the workload's name for the tensor."""

    name: str
    args: tuple[Any, ...]
    options: dict[str, Any]
    outs: tuple[tuple[str, tuple[Any, ...]], ...]  # dtype and shape
    line: int

    def with_numbers(self, change: Callable[[Any], Any]) -> "Operation":
        """Shapes come first, since arguments often derive from them."""

        def walk(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(walk, value))
            return change(value) if type(value) in (int, float) else value

        outs = walk(self.outs)
        options = {key: walk(value) for key, value in self.options.items()}
        return dataclasses.replace(self, outs=outs, args=walk(self.args), options=options)


def work_among(operations: Iterable[Operation]) -> list[Operation]:
    return [each for each in operations if each.name not in _LAYOUT]


@dataclass(frozen=True)
class Slot:
    """A tensor among the arguments or results."""

    dtype: str
    shape: tuple[int, ...]
    written: bool = False  # an argument that the step updates
    argument: Path | None = None  # a result that is this argument itself


class GroupSlot:
    """The process group among the arguments."""


@dataclass(frozen=True)
class Trace:
    operations: tuple[Operation, ...]
    arguments: dict[str, Any]  # with a Slot for each tensor
    result: Any

    @cached_property
    def _parts(self) -> tuple[str, list[float]]:
        numbers: list[float] = []
        bare = [each.with_numbers(lambda x: numbers.append(x) or type(x)) for each in self.operations]  # type: ignore[func-returns-value]
        return repr(bare), numbers

    @property
    def structure(self) -> str:
        """Equal for traces that differ only in their numbers."""
        return self._parts[0]

    @property
    def numbers(self) -> list[float]:
        return self._parts[1]

    @cached_property
    def work(self) -> list[Operation]:
        return work_among(self.operations)

    @cached_property
    def outline(self) -> tuple[Any, ...]:
        """Equal for traces that took the same way through the user's code."""
        return tuple(
            each.args[0] if each.name in ("input", "output") else (each.line, each.name.replace("bmm", "mm"))
            for each in self.work
        )


@dataclass(frozen=True, eq=False)
class Sample:
    dims: Mapping[str, int]  # with `ranks`
    traces: list[Trace]
    drawn: bool = False  # example_inputs reads values, so it had to make its tensors

    def is_like(self, other: "Sample") -> bool:
        return [each.outline for each in self.traces] == [each.outline for each in other.traces]

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [shape for trace in self.traces for each in trace.operations for _, shape in each.outs]

    @cached_property
    def input_shapes(self) -> list[tuple[int, ...]]:
        return [each.outs[0][1] for trace in self.traces for each in trace.operations if each.name == "input"]

    @property
    def head_dims(self) -> set[int]:
        return {each.outs[0][1][-1] for trace in self.traces for each in trace.operations if each.name == "attention"}

    @property
    def largest(self) -> int:
        return max(map(math.prod, self.shapes), default=0)
