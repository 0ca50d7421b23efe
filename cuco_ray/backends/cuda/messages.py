"""The requests that a runner takes. Each is sent as the bytes of its struct; replies are lines of JSON.

`python -m cuco_ray.backends.cuda.messages` writes their C++ side, runner/messages.h.
"""

import ctypes
from ctypes import Array, Structure, c_bool, c_char, c_int64
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING

from cuco_ray.errors import InputError

if TYPE_CHECKING:
    from cuco_ray.model.workload import Workload

HEADER = Path(__file__).parent / "runner" / "messages.h"

MAX_RANKS = 256
MAX_TENSORS = 64
MAX_DIMS = 64
MAX_ROLES = 16
MAX_STEPS = 128

Name = c_char * 256
Members = c_bool * MAX_RANKS


class Form(IntEnum):
    """The ways to run a baseline. Candidates get the first."""

    SYMMETRIC = 0
    PLAIN = 1
    COPY_ENGINES = 2
    DIRECT_SENDS = 3

    def __str__(self) -> str:
        besides = (" and NCCL's copy-engine policy", " and sends that copy on up to 32 SMs")
        return ("symmetric windows", "plain buffers", *(f"symmetric windows{more}" for more in besides))[self]


class Delay(IntEnum):
    """What the runner does to a step's victim."""

    NONE = 0
    LATE_START = 1
    SLOWED = 2
    PARTLY_SLOWED = 3
    LATE_END = 4


def _numbers(names: str) -> list[tuple[str, type]]:
    return [(name, c_int64) for name in names.split()]


class Envelope(Structure):
    """Comes before each request. The runner reports a hang after `patience_ms` without progress."""

    _fields_ = _numbers("request bytes patience_ms")


class Start(Structure):
    """Of `ranks` in all, this process has `count` from `first`. Its node has `gpus`, and `first` sits on `device`."""

    _fields_ = _numbers("ranks first count device gpus shared_gpu sms")


class NewId(Structure):
    _fields_ = _numbers("unused")


class Join(Structure):
    _fields_ = (("nccl_id", c_char * 1024),)


class MeasureLink(Structure):
    """Each rank exchanges data with the one whose number adds up to `turn` with its own, modulo the ranks."""

    _fields_ = _numbers("turn")


class MakeBank(Structure):
    _fields_ = _numbers("bytes")


class Dim(Structure):
    _fields_ = (("name", Name), ("largest", c_int64))


class Role(Structure):
    _fields_ = (("name", Name), ("on", Members))


class TensorSpec(Structure):
    _fields_ = (("name", Name), ("input_on", Members), ("output_on", Members), *_numbers("constant ordinary bytes"))


class MakeLayout(Structure):
    _fields_ = (
        *_numbers("layout form graph dim_count role_count tensor_count"),
        ("dims", Dim * MAX_DIMS),
        ("roles", Role * MAX_ROLES),
        ("tensors", TensorSpec * MAX_TENSORS),
    )


class DropLayout(Structure):
    _fields_ = _numbers("layout")


class Load(Structure):
    """A `traced` kernel never runs as a graph, and each Run replies with the timeline of its last step."""

    _fields_ = (*_numbers("instance layout memory_limit traced"), ("path", c_char * 4096))


class Construct(Structure):
    _fields_ = _numbers("instance wait_limit_ns")


class Unload(Structure):
    _fields_ = _numbers("instance")


class TensorUse(Structure):
    """`source` and `snapshot` are offsets in the bank; -1 asks for no snapshot."""

    _fields_ = _numbers("bytes source snapshot")


class StepOrder(Structure):
    """`poison` is -1 to keep the outputs. Ordinary tensors are at `place`, and constant ones at `weights_place`."""

    _fields_ = (
        *_numbers("instance object timed prepare delay victim poison place weights_place"),
        ("dims", c_int64 * MAX_DIMS),
        ("tensors", TensorUse * MAX_TENSORS),
    )


class Run(Structure):
    _fields_ = (*_numbers("delay_ns count"), ("steps", StepOrder * MAX_STEPS))


REQUESTS = (Start, NewId, Join, MeasureLink, MakeBank, MakeLayout, DropLayout, Load, Construct, Unload, Run)


def describe(workload: "Workload", shape: str, ranks: int, layout: int, form: Form) -> MakeLayout:
    dims, tensors = workload.largest_dims(shape, ranks), workload.tensors
    if len(tensors) > MAX_TENSORS or len(dims) > MAX_DIMS or max(map(len, [*tensors, *dims, *workload.roles])) > 255:
        limits = f"{MAX_TENSORS} tensors and {MAX_DIMS - 1} dimensions, with names of up to 255 characters"
        raise InputError(f"{workload.name}: on a GPU, a workload may have at most {limits}.")

    def members(role: str | None) -> tuple[bool, ...]:
        return tuple(workload.has_role(role, rank, ranks) for rank in range(ranks))

    def tensor(name: str) -> TensorSpec:
        given, wanted = workload.inputs.get(name), workload.outputs.get(name)
        return TensorSpec(
            name=name.encode(),
            input_on=members(given.role) if given else (),
            output_on=members(wanted.role) if wanted else (),
            constant=bool(given and given.constant),
            ordinary=tensors[name].ordinary,
            bytes=tensors[name].bytes(dims),
        )

    return MakeLayout(
        layout=layout,
        form=form,
        graph=workload.graph,
        dim_count=len(dims),
        dims=tuple(Dim(name=name.encode(), largest=size) for name, size in dims.items()),
        role_count=len(workload.roles),
        roles=tuple(Role(name=name.encode(), on=members(name)) for name in workload.roles),
        tensor_count=len(tensors),
        tensors=tuple(map(tensor, tensors)),
    )


def pack(request: Structure, patience: float) -> bytes:
    number = REQUESTS.index(type(request))
    envelope = Envelope(request=number, bytes=ctypes.sizeof(request), patience_ms=round(1000 * patience))
    return bytes(envelope) + bytes(request)


def header() -> str:
    def member(name: str, kind: type) -> str:
        if issubclass(kind, Array):
            return member(f"{name}[{kind._length_}]", kind._type_)  # type: ignore[arg-type]
        return f"  { {c_int64: 'int64_t', c_bool: 'bool', c_char: 'char'}.get(kind, kind.__name__) } {name};"

    lines = ["// Generated from messages.py, which explains the fields.", "#pragma once", "#include <cstdint>", ""]
    lines += [f"enum class {enum.__name__} {{ {', '.join(enum.__members__).lower()} }};" for enum in (Form, Delay)]
    lines += ["", "namespace request {"]
    for struct in (Envelope, Dim, Role, TensorSpec, TensorUse, StepOrder, *REQUESTS):
        number = [f"  static constexpr int number = {REQUESTS.index(struct)};"] if struct in REQUESTS else []
        lines += [f"struct {struct.__name__} {{", *number, *(member(*field[:2]) for field in struct._fields_), "};"]
    return "\n".join([*lines, "}  // namespace request", ""])


if __name__ == "__main__":
    HEADER.write_text(header())
