"""A workload in the terms of the generated C and Python code."""

import keyword
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from cuco_ray.errors import InputError
from cuco_ray.export.sizes import as_code
from cuco_ray.model.dtypes import ITEM_SIZES, is_float, roundoff
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Verdict
from cuco_ray.model.workload import OutputSpec, Range, Workload

_RESERVED = frozenset((Path(__file__).parent / "reserved.txt").read_text().split()) | frozenset(keyword.kwlist)
# Modules that the package needs, operator namespaces of PyTorch, and targets of the export's CMake project.
_TAKEN = {
    "torch",
    "numpy",
    "cuco_ray",
    "aten",
    "c10d",
    "prim",
    "prims",
    "inductor",
    "quantized",
    "symm_mem",
    "profiler",
}
_TAKEN |= {"example", "all", "install", "clean", "build_wheel", "nccl", "cuda", "cudart", *sys.stdlib_module_names}
_EXPONENT_BITS = {"float64": 11, "float32": 8, "float16": 5, "bfloat16": 8, "float8_e4m3fn": 4, "float8_e5m2": 5}


@dataclass(frozen=True)
class Dim:
    name: str
    field: str
    varies: bool


@dataclass(frozen=True)
class Tensor:
    name: str
    field: str
    dtype: str
    item_bytes: int
    exponent_bits: int
    shape: tuple[str, ...]  # as the workload has it
    extents: tuple[str, ...]  # as C++
    is_input: bool
    is_output: bool
    ordinary: bool
    constant: bool
    role: str | None
    valid_rows: str | None
    relative: float  # how far two right results may be apart: absolute + relative × the larger of the value and the RMS
    absolute: float

    @property
    def use(self) -> str:
        direction = "in place" if self.is_input and self.is_output else "input" if self.is_input else "output"
        words = ["constant input" if self.constant else direction, "ordinary" if self.ordinary else "symmetric"]
        return ", ".join([*words, f"role {self.role}"] if self.role else words)


@dataclass(frozen=True)
class Shape:
    name: str
    ranks: int
    sizes: tuple[Range, ...]  # in the order of the dimensions
    speedup: float | None  # as measured on a GPU


@dataclass(frozen=True)
class Interface:
    dims: tuple[Dim, ...]
    tensors: tuple[Tensor, ...]  # the inputs come first
    roles: dict[str, str]  # name: condition, as C++
    shapes: tuple[Shape, ...]  # what was judged; the first was timed
    any_order: bool  # the workload has a `check`, so an output's order may depend on timing

    def place(self, tensor: str) -> int:
        return [each.name for each in self.tensors].index(tensor)


def package_name(workload: Workload, name: str | None) -> str:
    """Of the Python package, its operators' namespace and the library, and the prefix of every C name."""
    if name is None:
        name = "cuco_" + (re.sub(r"[^a-z0-9]+", "_", workload.name.lower()).strip("_") or "step")
        return f"{name}_step" if name in _TAKEN else name
    if not re.fullmatch(r"(?=.{1,100}$)[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", name):
        raise InputError(
            f"--name cannot be {name!r}. Give letters, digits and underscores between them, as in fused_mlp."
        )
    if name in _RESERVED or name.lower() in _TAKEN:
        raise InputError(f"--name cannot be {name}, which Python, PyTorch or the build uses already. Try my_{name}.")
    return name


def describe(job: Job, verdict: Verdict) -> Interface:
    workload = job.workload
    names = list(workload.shapes[job.shapes[0]])
    varying = {name for sizes in workload.shapes.values() for name, size in sizes.items() if isinstance(size, Range)}
    covered = dict.fromkeys([*((shape, job.ranks) for shape in job.shapes), *verdict.covered])
    measured = {(time.shape, job.ranks): time.speedup for time in verdict.shapes if verdict.timing == "measured"}
    points = [workload.largest_dims(shape, ranks) for shape, ranks in covered]
    return Interface(
        dims=tuple(Dim(name, _field(name), name in varying) for name in names),
        tensors=tuple(_tensor(workload, name, names, points) for name in {**workload.inputs, **workload.outputs}),
        roles={name: as_code(condition, [], widen=True) for name, condition in workload.roles.items()},
        shapes=tuple(
            Shape(
                shape, ranks, tuple(_as_range(workload.shapes[shape][n]) for n in names), measured.get((shape, ranks))
            )
            for shape, ranks in covered
        ),
        any_order=not workload.function and bool(re.search(r"^(def )?check\b", workload.reference or "", re.M)),
    )


def _field(name: str) -> str:
    return f"{name}_" if name in _RESERVED else name


def _as_range(size: int | Range) -> Range:
    return (
        Range(min=size.min, max=size.values[-1], step=size.step)
        if isinstance(size, Range)
        else Range(min=size, max=size)
    )


def _tensor(workload: Workload, name: str, dims: list[str], points: list[dict[str, int]]) -> Tensor:
    spec, output = workload.tensors[name], workload.outputs.get(name)
    return Tensor(
        name=name,
        field=_field(name),
        dtype=spec.dtype,
        item_bytes=ITEM_SIZES[spec.dtype],
        exponent_bits=_EXPONENT_BITS.get(spec.dtype, 0),
        shape=tuple(" ".join(text.partition("#")[0].split()) for text in spec.shape),
        extents=tuple(as_code(text, dims, widen=True) for text in spec.shape),
        is_input=name in workload.inputs,
        is_output=output is not None,
        ordinary=spec.ordinary,
        constant=name in workload.inputs and workload.inputs[name].constant,
        role=spec.role,
        valid_rows=output.valid_rows if output else None,
        relative=_relative(workload, output, points) if output else 0.0,
        absolute=2 * output.atol if output else 0.0,
    )


def _relative(workload: Workload, output: OutputSpec, points: list[dict[str, int]]) -> float:
    """Either result may be off by the tolerance. Precision was the judge's business: the checks that use this look for
    data that is stale, torn or missing, and must not fail for a rounding."""
    if not is_float(output.dtype) or not (output.rtol or output.atol or output.roundings):
        return 2 * output.rtol
    coarsest = max(
        (roundoff(spec.dtype) for spec in workload.tensors.values() if ITEM_SIZES[spec.dtype] > 1), default=0
    )
    stated = 2 * output.rtol + 8 * max(map(output.relative_error, points))
    return max(stated, 8 * coarsest, 2 * roundoff(output.dtype), 1e-3)
