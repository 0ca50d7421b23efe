"""Inputs for checks, and whether the outputs are right."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from . import fallback
from .engines import Engine, Runner
from .spec import Dims, Numbers, Sample, Spec, TensorKind, Tensors

Named = dict[str, torch.Tensor]


def make_inputs(
    spec: Spec, dims: Dims, sample: Sample | None, seed: int, device: torch.device, group: Any = None
) -> tuple[list[torch.Tensor], Numbers]:
    """A PyTorch step has its example_inputs, and any other the samples of the self-check."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if spec.function:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed * ranks + rank)
            given, numbers = spec.function.example(rank, ranks, **spec.named(dims))
        return [tensor.detach().to(device).contiguous() for tensor in given], numbers
    assert sample
    data, tensors = (spec.folder / "samples.bin").read_bytes(), []
    for kind, (offset, length) in zip(spec.inputs, sample.pieces[rank], strict=True):
        shape, item = torch.Size(kind.shape(dims, ranks)), kind.dtype.itemsize
        piece = np.frombuffer(data[offset : offset + length] or bytes(item), np.uint8)
        piece = np.roll(piece, seed * item) if kind.dtype.is_floating_point else piece
        raw = torch.from_numpy(np.resize(piece, shape.numel() * item))
        tensors.append(raw.view(kind.dtype).view(shape).to(device))
    return tensors, spec.judged_numbers(dims, rank, ranks)


def outputs_by_name(spec: Spec, inputs: Tensors, fresh: Tensors, group: Any = None) -> Named:
    """Those that count on this rank, cut to their valid rows."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    pairs = [(kind, tensor) for kind, tensor in zip(spec.tensors, [*inputs, *fresh], strict=True) if kind.output]
    whole = {kind.name: tensor for kind, tensor in pairs}
    return {
        kind.name: tensor[: int(whole[kind.valid_rows].flatten()[0])] if kind.valid_rows else tensor
        for kind, tensor in pairs
        if kind.role(rank, ranks)
    }


def difference(spec: Spec, got: Named, wanted: Named) -> str:
    """The first value that is too far off, by the rule of src/compare.h, or nothing."""
    any_order = spec.reference is not None and hasattr(spec.reference(), "check")
    for kind in spec.tensors:
        if kind.name in got and kind.name in wanted:
            own, other = got[kind.name].flatten(), wanted[kind.name].to(got[kind.name].device).flatten()
            if len(own) != len(other):
                return f"{kind.name} has {len(own)} values, not {len(other)}"
            found = _difference(kind, own, other)
            if found and (not any_order or _difference(kind, own.double().sort()[0], other.double().sort()[0])):
                return found
    return ""


def _difference(kind: TensorKind, got: torch.Tensor, wanted: torch.Tensor) -> str:
    if kind.relative or kind.absolute or kind.dtype.is_floating_point:
        wide = torch.float64 if kind.dtype.itemsize > 2 else torch.float32
        got, wanted = got.to(wide), wanted.to(wide)
        typical = wanted.nan_to_num(0, 0, 0).square().mean().sqrt()
        allowed = kind.absolute + kind.relative * torch.maximum(wanted.abs(), typical)
        right = ((got - wanted).abs() <= allowed.nan_to_num(0, 0)) | (got == wanted) | (got.isnan() & wanted.isnan())
    else:
        right = got == wanted.to(got.dtype)
    if right.all():
        return ""
    first = int((~right).byte().argmax())
    return f"value {first} of {kind.name} is {got[first].item():g}, not {wanted[first].item():g}"


@torch.no_grad()
def difference_from_function(spec: Spec, engine: Engine, group: Any) -> str:
    inputs, numbers = make_inputs(spec, engine.largest, None, 0, engine.link.device, group)
    copies = [tensor.clone() for tensor in inputs]
    wanted = outputs_by_name(spec, copies, fallback.run_function(spec, copies, numbers, group), group)
    torch.cuda.synchronize(engine.link.device)
    fresh = Runner(engine, engine.largest, lambda *_: None)(inputs)
    return difference(spec, outputs_by_name(spec, inputs, fresh, group), wanted)


def difference_from_reference(spec: Spec, dims: Dims, inputs: Tensors, got: Named) -> str:
    """By reference.py's `reference` and `check`, as far as it has them."""
    assert spec.reference
    module, rank, named = spec.reference(), dist.get_rank(), spec.named(dims) | {"ranks": dist.get_world_size()}
    everyone = fallback.gather_inputs(spec, inputs, None)
    copies = [{name: array.copy() for name, array in own.items()} for own in everyone]  # a reference may work in place
    result = module.reference(np, copies, dict(named))[rank] if spec.has_reference else {}
    for kind in spec.tensors:
        if kind.name in got and kind.name in result:
            wanted = torch.from_numpy(np.array(result[kind.name]))
            wanted = wanted[: len(got[kind.name])] if kind.valid_rows else wanted
            if wanted.numel() != got[kind.name].numel():
                return f"{kind.name} has {got[kind.name].numel()} values, not {wanted.numel()}"
            allowance = kind.absolute + float(np.max(result.get(f"{kind.name}.atol", 0)))
            if found := _difference(
                replace(kind, absolute=allowance), got[kind.name].cpu().flatten(), wanted.flatten()
            ):
                return found
    if not hasattr(module, "check"):
        return ""
    answer = module.check(np, everyone, {name: fallback.as_array(t) for name, t in got.items()}, rank, named)
    return answer if isinstance(answer, str) else "" if answer is None or answer else "`check` returned False"
