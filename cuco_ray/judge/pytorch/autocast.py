"""CUDA's autocast for tensors on the CPU, whose own leaves norms, sums and powers in the narrow type."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from cuco_ray.judge.pytorch.nested import leaves, mapped

# Of the operators that only CUDA's autocast has, all others run in float32.
_NARROWED = ("addmv", "addr", "mv", "einsum", "chain_matmul", "linalg_multi_dot")
_PROMOTED = ("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "index_put", "tensordot", "scatter_add")


@cache
def _lacking() -> list[Any]:
    cuda, cpu = (set(torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{on}")) for on in ("CUDA", "CPU"))
    names = (name.removeprefix("aten::").partition(".") for name in sorted(cuda - cpu) if name.startswith("aten::"))
    plain = ((name, form) for name, _, form in names if not name.startswith(("_", "cudnn", "miopen")))
    return [getattr(getattr(torch.ops.aten, name), form or "default") for name, form in plain]


def _cast(operator: Any, *args: Any, **kwargs: Any) -> Any:
    name, dtype = operator.overloadpacket.__name__, torch.float32
    given = {x.dtype for _, x in leaves(args) if isinstance(x, Tensor)}
    if name in _NARROWED or name.endswith("_cell") or (name in _PROMOTED and dtype not in given):
        dtype = torch.get_autocast_dtype("cpu")
    with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.AutocastCPU)):
        args = mapped(lambda x: x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x, args)
        return operator(*args, **kwargs)


def as_on_cuda(library: torch.library.Library) -> None:
    """For as long as the library lives."""
    for operator in _lacking():
        library.impl(operator, partial(_cast, operator), "AutocastCPU")
