"""The step as PyTorch's own symmetric-memory operators would run it.

These are guesses from the shapes. `verify` keeps one only if it gives the step's values.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from . import fallback
from .spec import Numbers, Spec, Tensors

Contender = Callable[[Tensors], Sequence[torch.Tensor]]  # from the inputs to the new outputs


class NotApplicableError(Exception):
    pass


def guesses(spec: Spec, tensors: Tensors, numbers: Numbers, outputs: Tensors) -> Iterator[tuple[str, Contender]]:
    import torch.distributed._symmetric_memory as symmetric

    operators, ranks = torch.ops.symm_mem, dist.get_world_size()
    group = dist.distributed_c10d._get_default_group().group_name
    if len(tensors) == 2 and len(outputs) == 1 and all(tensor.dim() == 2 for tensor in (*tensors, *outputs)):
        (rows, inner), shape = tensors[0].shape, tuple(outputs[0].shape)
        for turn in (torch.t, torch.detach):

            def gathering(inputs: Tensors, turn: Any = turn) -> Tensors:
                return operators.fused_all_gather_matmul(inputs[0], [turn(inputs[1])], 0, group, return_A=False)[1]

            def scattering(inputs: Tensors, turn: Any = turn) -> Tensors:
                return [operators.fused_matmul_reduce_scatter(inputs[0], turn(inputs[1]), "sum", 0, group)]

            right = turn(tensors[1])
            if inner == len(right) and shape == (rows * ranks, right.shape[1]):
                yield "symm_mem.fused_all_gather_matmul", gathering
            if inner == len(right) and (shape[0] * ranks, shape[1]) == (rows, right.shape[1]):
                yield "symm_mem.fused_matmul_reduce_scatter", scattering

    buffers: dict[Any, torch.Tensor] = {}

    def with_all_reduce(name: str, inputs: Tensors) -> Tensors:
        def all_reduce(tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM, *_: Any, **__: Any) -> Any:
            if (key := (tensor.shape, tensor.dtype)) not in buffers:
                buffers[key] = symmetric.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                symmetric.rendezvous(buffers[key], group)
            getattr(operators, name)(buffers[key].copy_(tensor), "sum", group, tensor)
            return SimpleNamespace(wait=lambda: True)

        dist.all_reduce, usual = all_reduce, dist.all_reduce
        try:
            outputs = fallback.run_function(spec, inputs, numbers, None)
        finally:
            dist.all_reduce = usual
        if not buffers:
            raise NotApplicableError
        return outputs

    if spec.function:
        for name in ("one_shot_all_reduce", "two_shot_all_reduce"):
            yield f"symm_mem.{name}", partial(with_all_reduce, f"{name}_out")
