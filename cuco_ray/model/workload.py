"""A workload, with the text of its files, so that it travels without a file system."""

import hashlib
import math
from collections.abc import Mapping
from typing import Literal

from cuco_ray.model import expression
from cuco_ray.model.base import Record
from cuco_ray.model.dtypes import ITEM_SIZES, roundoff
from cuco_ray.model.function import Function
from cuco_ray.model.graph import StepGraph

Dims = Mapping[str, int]  # a value for every dimension, and for `ranks`


class Range(Record):
    """A dimension that changes between steps: any of min, min + step, ... up to max."""

    min: int
    max: int
    step: int = 1

    @property
    def values(self) -> range:
        return range(self.min, self.max + 1, self.step)


class TensorSpec(Record):
    """One tensor of each rank. A name that is both an input and an output is updated in place."""

    dtype: str  # a key of dtypes.ITEM_SIZES
    shape: tuple[str, ...]
    role: str | None = None  # only ranks in this role fill it or have it checked; every rank has the memory
    ordinary: bool = False  # not symmetric: it has no window and may move between steps

    def dimensions(self, dims: Dims) -> tuple[int, ...]:
        return tuple(expression.evaluate(text, dims) for text in self.shape)

    def bytes(self, dims: Dims) -> int:
        return math.prod(self.dimensions(dims)) * ITEM_SIZES[self.dtype]


class InputSpec(TensorSpec):
    constant: bool = False  # a weight: it changes only before `prepare`
    range: tuple[float, float] | None = None  # the lowest and highest value that it may hold, inclusive


class OutputSpec(TensorSpec):
    rtol: float = 0.0
    atol: float = 0.0
    valid_rows: str | None = None  # the output that holds how many leading rows count
    same_on_all_ranks: bool = False  # bit for bit
    deterministic: bool = False  # the same inputs give the same bits
    batch_invariant: bool = False  # a row's bits do not depend on the sizes that vary
    error_vs_baseline: float | None = None  # RMS error may be at most this many times the baseline's
    roundings: dict[str, str] = {}  # dtype: how often a value is rounded to it on its way, as an expression

    def relative_error(self, dims: Dims) -> float:
        """What the roundings add up to, as independent errors do."""
        counts = {dtype: expression.evaluate(text, dims) for dtype, text in self.roundings.items()}
        return math.sqrt(sum(max(count, 0) * roundoff(dtype) ** 2 for dtype, count in counts.items()))


class Workload(Record):
    name: str
    description: str = ""
    kind: Literal["kernel", "mpi"] = "kernel"  # mpi: `baseline` is a standalone program that grades itself
    ranks: tuple[int, ...]  # the first is the default
    shapes: dict[str, dict[str, int | Range]]
    inputs: dict[str, InputSpec] = {}
    outputs: dict[str, OutputSpec] = {}
    roles: dict[str, str] = {}  # name: a condition over `rank` and `ranks`
    graph: bool = False  # steps are captured once and replayed
    baseline: str
    reference: str | None = None
    seeds: dict[str, str] = {}  # file name: source
    headers: dict[str, str] = {}  # file name: source, for `#include "name"`
    function: Function | None = None  # the PyTorch step that it was traced from
    step_graph: StepGraph | None = None

    @property
    def standalone(self) -> bool:
        """A program that checks and times itself."""
        return self.kind == "mpi"

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        return {**self.outputs, **self.inputs}

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    def largest_dims(self, shape: str, ranks: int) -> dict[str, int]:
        """What memory is sized for, and what a kernel's constructor sees."""
        sizes = self.shapes[shape].items()
        return {name: size.values[-1] if isinstance(size, Range) else size for name, size in sizes} | {"ranks": ranks}

    def has_role(self, role: str | None, rank: int, ranks: int) -> bool:
        return role is None or bool(expression.evaluate(self.roles[role], {"rank": rank, "ranks": ranks}))

    def bytes_per_rank(self, shape: str, ranks: int) -> int:
        dims = self.largest_dims(shape, ranks)
        return sum(spec.bytes(dims) for spec in self.tensors.values())
