"""What an export knows about its step. NAME._workload fills it in."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

Dims = tuple[int, ...]  # in the order of Spec.dims
Tensors = Sequence[torch.Tensor]
Numbers = tuple[Any, ...]

# What the generated size expressions call, as the C++ ones do.
floor_div, floor_mod, minimum, maximum = operator.floordiv, operator.mod, torch.sym_min, torch.sym_max


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def exact_div(a: int, b: int) -> int:
    return a // b if a % b == 0 else -1  # no tensor has this size


@dataclass(frozen=True)
class TensorKind:
    name: str
    dtype: torch.dtype
    shape: Callable[[Dims, int], tuple[int, ...]]  # of the dimensions and the rank count
    input: bool
    output: bool
    ordinary: bool
    constant: bool
    optional: bool  # a rank outside its role does not pass it
    role: Callable[[int, int], bool]  # of the rank and the rank count: whether this rank's values count
    valid_rows: str | None
    relative: float  # how far two right results may be apart
    absolute: float


@dataclass(frozen=True)
class NumberKind:
    name: str
    judged: Callable[[Dims, int, int], Any] | None  # of the dimensions, rank and rank count; None: see example_inputs


@dataclass(frozen=True)
class Sample:
    """Inputs for checks, as pieces of samples.bin. A piece that is shorter than its tensor repeats."""

    dims: Dims
    pieces: Sequence[Sequence[tuple[int, int]]]  # offset and length, by rank, then by tensor


@dataclass(frozen=True)
class Shape:
    """Sizes and a rank count that the kernel was judged at."""

    name: str
    ranks: int
    sizes: tuple[range, ...]
    speedup: float | None  # as measured on a GPU
    samples: tuple[Sample, ...]

    def holds(self, dims: Dims) -> bool:
        return all(size in sizes for size, sizes in zip(dims, self.sizes, strict=True))

    @property
    def largest(self) -> Dims:
        return tuple(sizes[-1] for sizes in self.sizes)


@dataclass(frozen=True)
class Function:
    """The user's PyTorch function."""

    call: Callable[[Tensors, Numbers, Any], Any]  # with the operator's arguments and a process group
    example: Callable[..., tuple[Tensors, Numbers]]  # example_inputs, as the operator's arguments
    ways: dict[str, tuple[int | str, ...]]  # the indices and keys that lead to each output in its result
    caches: bool  # its calls differ in their operations, so none can be left out by an earlier call's example


@dataclass(frozen=True)
class Spec:
    name: str
    folder: Path
    dims: tuple[str, ...]
    varying: tuple[bool, ...]
    tensors: tuple[TensorKind, ...]  # the inputs come first
    numbers: tuple[NumberKind, ...]
    parameters: tuple[tuple[str, str, str], ...]  # the operator's: type, name, and default or nothing
    tensor_places: tuple[int, ...]  # of the inputs among those
    solve: Callable[[list[int], Tensors, Numbers, int, int], None]
    shapes: tuple[Shape, ...]
    doubt: str  # why the kernel is not verified at all; empty if it is
    graph: bool  # it was judged in CUDA graphs
    prepares: bool  # it does work whenever its constant inputs change
    function: Function | None
    reference: Callable[[], ModuleType] | None  # imports the workload's reference.py

    @cached_property
    def inputs(self) -> tuple[TensorKind, ...]:
        return tuple(kind for kind in self.tensors if kind.input)

    @cached_property
    def fresh(self) -> tuple[TensorKind, ...]:
        """The outputs that are new tensors, and so the operator's results."""
        return tuple(kind for kind in self.tensors if not kind.input)

    @cached_property
    def in_place(self) -> tuple[int, ...]:
        return tuple(place for place, kind in enumerate(self.inputs) if kind.output)

    def fit(self, tensors: Tensors, numbers: Numbers, rank: int, ranks: int) -> Dims | None:
        """The dimensions at which the inputs have these shapes, if there are any."""
        absent = self.absent(rank, ranks)
        for start in self.shapes:  # for the dimensions that no argument gives away
            solved = list(start.largest)
            try:
                self.solve(solved, tensors, numbers, rank, ranks)
                shapes = [kind.shape(tuple(solved), ranks) for kind in self.tensors]
            except (IndexError, ZeroDivisionError):
                return None
            fits = all(place in absent or tuple(t.shape) == shapes[place] for place, t in enumerate(tensors))
            if fits and all(size >= 0 for shape in shapes for size in shape):
                return tuple(solved)
        return None

    def absent(self, rank: int, ranks: int) -> list[int]:
        """The places of the inputs for which this rank has only a placeholder."""
        return [place for place, kind in enumerate(self.inputs) if kind.optional and not kind.role(rank, ranks)]

    @cached_property
    def has_reference(self) -> bool:
        return self.reference is not None and hasattr(self.reference(), "reference")

    def has_dtypes(self, tensors: Tensors) -> bool:
        return all(tensor.dtype == kind.dtype for tensor, kind in zip(tensors, self.inputs, strict=True))

    def named(self, dims: Dims) -> dict[str, int]:
        return dict(zip(self.dims, dims, strict=True))

    def describe(self, dims: Dims) -> str:
        return ", ".join(f"{name}={size}" for name, size in self.named(dims).items())

    def judged_numbers(self, dims: Dims, rank: int, ranks: int) -> Numbers:
        """What the kernel has built in for the arguments that are no tensors."""
        if all(kind.judged for kind in self.numbers):
            return tuple(kind.judged(dims, rank, ranks) for kind in self.numbers if kind.judged)
        assert self.function
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            return self.function.example(rank, ranks, **self.named(dims))[1]
