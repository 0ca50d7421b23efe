"""The step without the library: the user's function, or else the workload's reference."""

import functools
import operator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from .spec import Dims, Numbers, Spec, Tensors


def run_function(spec: Spec, tensors: Tensors, numbers: Numbers, group: Any) -> list[torch.Tensor]:
    """The new outputs, as an operator must give them: contiguous, and sharing memory with nothing."""
    assert spec.function
    result = spec.function.call(tensors, numbers, group)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    outputs: list[torch.Tensor] = []
    for kind in spec.fresh:
        if kind.role(rank, ranks):
            found = functools.reduce(operator.getitem, spec.function.ways[kind.name], result)
            outputs.append(owned(found, [*tensors, *outputs]))
        else:
            dims = spec.fit(tensors, numbers, rank, ranks) if spec.has_dtypes(tensors) else None
            outputs.append(tensors[0].new_zeros(0 if dims is None else kind.shape(dims, ranks), dtype=kind.dtype))
    return outputs


def storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def owned(tensor: torch.Tensor, others: Tensors) -> torch.Tensor:
    tensor = getattr(tensor, "trigger_wait", lambda: tensor)()  # a functional collective's result is a wrapper
    shared = tensor.storage_offset() or storage(tensor) in map(storage, others)
    return tensor.clone(memory_format=torch.contiguous_format) if shared else tensor.contiguous()


def output_dtypes(spec: Spec, tensors: Tensors) -> list[torch.dtype]:
    """The reference's: an output follows the inputs that the workload gives the same dtype."""
    given = {kind.dtype: tensor.dtype for kind, tensor in reversed([*zip(spec.inputs, tensors, strict=True)])}
    return [given.get(kind.dtype, kind.dtype) for kind in spec.fresh]


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """As reference.py takes it."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy()


def gather_inputs(spec: Spec, tensors: Tensors, group: Any) -> list[dict[str, np.ndarray]]:
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    own = {kind.name: as_array(t) for kind, t in zip(spec.inputs, tensors, strict=True) if kind.role(rank, ranks)}
    inputs: list[Any] = [None] * ranks
    dist.all_gather_object(inputs, own, group)
    return inputs


def run_reference(spec: Spec, dims: Dims, tensors: Tensors, group: Any) -> list[torch.Tensor]:
    """Right and slow: every rank gathers all inputs, and computes on the CPU."""
    assert spec.reference
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    inputs = gather_inputs(spec, tensors, group)
    result = spec.reference().reference(np, inputs, spec.named(dims) | {"ranks": ranks})[rank]
    outputs = [
        tensors[0].new_zeros(kind.shape(dims, ranks), dtype=dtype)
        for kind, dtype in zip(spec.fresh, output_dtypes(spec, tensors), strict=True)
    ]
    for kind, tensor in zip(spec.tensors, [*tensors, *outputs], strict=True):
        if kind.output and kind.role(rank, ranks):
            if kind.name not in result:
                raise RuntimeError(f"{spec.name} cannot fall back here: reference.py does not compute {kind.name}.")
            values = torch.from_numpy(np.array(result[kind.name]))
            target = tensor[: len(values)] if kind.valid_rows else tensor
            target.copy_(values.reshape(target.shape))
    return outputs
