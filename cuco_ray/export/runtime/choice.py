"""One rank's opinion on what may run a call: the kernel, the baseline, or only Python."""

import math
from enum import IntEnum
from typing import NamedTuple

import torch

from .engines import Options
from .spec import Dims, Numbers, Spec, Tensors


class Way(IntEnum):
    """The ranks take the highest that any of them names."""

    KERNEL = 0
    BASELINE = 1  # the user's function, if there is one
    PYTHON = 2  # the user's function, or else the workload's reference


class Opinion(NamedTuple):
    way: int
    topic: str = ""  # each is told once
    reason: str = ""


def signature(spec: Spec, tensors: Tensors) -> str:
    """What must be the same on all ranks."""
    pairs = zip(spec.inputs, tensors, strict=True)
    return ", ".join(
        f"{kind.name}: {t.dtype} {list(t.shape)} on {t.device.type}" for kind, t in pairs if not kind.optional
    )


def autocast_changes(tensors: Tensors) -> bool:
    """Whether the user's function would compute in another dtype than its inputs have."""
    if not torch.is_autocast_enabled():
        return False
    return any(tensor.is_floating_point() and tensor.dtype != torch.get_autocast_dtype("cuda") for tensor in tensors)


def on_tensors(spec: Spec, tensors: Tensors, dims: Dims | None) -> Opinion | None:
    devices = {tensor.device for tensor in tensors}
    if [device.type for device in devices] != ["cuda"]:
        return Opinion(Way.PYTHON, "device", f"the tensors are on {' and '.join(sorted(map(str, devices)))}")
    for kind, tensor in zip(spec.inputs, tensors, strict=True):
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return Opinion(Way.PYTHON, "class", f"{kind.name} is a {type(tensor).__name__}")
        if tensor.dtype != kind.dtype:
            return Opinion(Way.PYTHON, "dtype", f"{kind.name} is {tensor.dtype}, and was verified as {kind.dtype}")
    if dims is None:
        return Opinion(Way.PYTHON, "size", f"it was not verified with {signature(spec, tensors)}")
    if spec.function and autocast_changes(tensors):
        return Opinion(Way.PYTHON, "autocast", "autocast asks for another dtype than was verified")
    return None


def on_sizes(spec: Spec, dims: Dims, numbers: Numbers | None, rank: int, ranks: int, options: Options) -> Opinion:
    holding = [shape for shape in spec.shapes if shape.ranks == ranks and shape.holds(dims)]
    if not options.allow_unverified:
        if spec.doubt:
            return Opinion(Way.BASELINE, "doubt", f"the kernel is not verified: {spec.doubt}")
        if not holding:
            return Opinion(Way.BASELINE, "size", f"it was not verified with {spec.describe(dims)} on {ranks} ranks")
        if not spec.graph and torch.cuda.is_current_stream_capturing():
            return Opinion(Way.BASELINE, "graph", "it was not verified in a CUDA graph (`graph` in workload.yaml)")
    if numbers is not None:
        for kind, given, judged in zip(spec.numbers, numbers, spec.judged_numbers(dims, rank, ranks), strict=True):
            if given != judged:
                return Opinion(Way.PYTHON, "number", f"{kind.name} is {given}, and the kernel was made for {judged}")
    timed = [(math.prod(map(len, shape.sizes)), shape.speedup) for shape in holding if shape.speedup is not None]
    if timed and (speedup := min(timed)[1]) < 1:  # the narrowest shape knows best
        return Opinion(Way.BASELINE, "speed", f"the kernel lost with {spec.describe(dims)}, at {speedup:.2f}×")
    return Opinion(Way.KERNEL)


def widest_shape(spec: Spec, dims: Dims, ranks: int) -> int:
    """The place of the judged shape whose engine serves these sizes, or -1."""
    places = [place for place, shape in enumerate(spec.shapes) if shape.ranks == ranks and shape.holds(dims)]
    return max(places, key=lambda place: math.prod(map(len, spec.shapes[place].sizes)), default=-1)
