"""Inputs for `verify`, and whether the outputs are right."""

import numpy as np
import torch
import torch.distributed as dist

from . import fallback
from .spec import Dims, Numbers, Sample, Spec, TensorKind, Tensors


def make_inputs(
    spec: Spec, dims: Dims, sample: Sample | None, seed: int, device: torch.device
) -> tuple[list[torch.Tensor], Numbers]:
    """A PyTorch step has its example_inputs, and any other the samples of the self-check."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if spec.function:
        torch.manual_seed(seed * ranks + rank)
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


def outputs_by_name(spec: Spec, inputs: Tensors, fresh: Tensors) -> dict[str, torch.Tensor]:
    """Those that count on this rank, cut to their valid rows."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pairs = [(kind, tensor) for kind, tensor in zip(spec.tensors, [*inputs, *fresh], strict=True) if kind.output]
    whole = {kind.name: tensor for kind, tensor in pairs}
    return {
        kind.name: tensor[: int(whole[kind.valid_rows].flatten()[0])] if kind.valid_rows else tensor
        for kind, tensor in pairs
        if kind.role(rank, ranks)
    }


def difference(spec: Spec, got: dict[str, torch.Tensor], wanted: dict[str, torch.Tensor]) -> str:
    """The first value that is too far off, by the rule of src/compare.h, or nothing."""
    kinds = {kind.name: kind for kind in spec.tensors}
    found = (_difference(kinds[name], got[name], wanted[name]) for name in got if name in wanted)
    return next(filter(None, found), "")


def _difference(kind: TensorKind, got: torch.Tensor, wanted: torch.Tensor) -> str:
    if got.numel() != wanted.numel():
        return f"{kind.name} has the shape {list(got.shape)}, not {list(wanted.shape)}"
    got, wanted = got.flatten(), wanted.to(got.device).flatten()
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


def difference_from_reference(spec: Spec, dims: Dims, inputs: Tensors, got: dict[str, torch.Tensor]) -> str:
    """By reference.py's `reference` and `check`."""
    assert spec.reference
    module, rank, named = spec.reference(), dist.get_rank(), spec.named(dims) | {"ranks": dist.get_world_size()}
    everyone = fallback.gather_inputs(spec, inputs, None)
    copies = [{name: array.copy() for name, array in own.items()} for own in everyone]  # a reference may work in place
    wanted = {
        name: torch.from_numpy(np.array(a)) for name, a in module.reference(np, copies, dict(named))[rank].items()
    }
    for kind in spec.tensors:
        if kind.valid_rows and kind.name in got and kind.name in wanted:
            wanted[kind.name] = wanted[kind.name][: len(got[kind.name])]
    if (found := difference(spec, got, wanted)) or not hasattr(module, "check"):
        return found
    answer = module.check(np, everyone, {name: fallback.as_array(t) for name, t in got.items()}, rank, named)
    return answer if isinstance(answer, str) else "" if answer is None or answer else "`check` returned False"
