"""Runs the user's function in its own types and in float64 at once. The difference is its own rounding error."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cuco_ray.judge.pytorch import attention
from cuco_ray.judge.pytorch.devices import Placed
from cuco_ray.judge.pytorch.group import RankMode
from cuco_ray.judge.pytorch.nested import leaves, mapped
from cuco_ray.judge.pytorch.script import Script
from cuco_ray.judge.pytorch.world import Rank, World

aten = torch.ops.aten


def _wider(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype


def wide(tensor: Tensor) -> Tensor:
    """The same view of its storage's shadow. The shadow starts as a copy, and then follows every operation."""
    if tensor.layout != torch.strided:
        return tensor.to(_wider(tensor.dtype))
    if tensor.is_complex():  # so that it shares the shadow of the pairs that it views
        plain = torch.view_as_complex(wide(torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)))
        return plain.conj() if tensor.is_conj() else plain
    storage: Any = tensor.untyped_storage()
    if not hasattr(storage, "shadow"):
        whole = tensor.detach().as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
        storage.shadow, storage.shadowed = whole.to(_wider(tensor.dtype), copy=True), tensor.dtype
    if storage.shadowed != tensor.dtype:  # a view of the bits, which may also be written
        del storage.shadow
        return tensor.detach().to(_wider(tensor.dtype), copy=True)
    return storage.shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _Widened(RankMode):
    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (plainer := _PLAINER.get(func)) and (result := plainer(self, *args, **kwargs)) is not None:
            return result
        if func.is_view or torch.Tag.inplace_view in func.tags or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        if func.overloadpacket in (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided):
            return func(*args, **kwargs).zero_()
        wide_args, wide_kwargs = mapped(_widened, (args, kwargs), (Tensor, torch.dtype))
        results = func(*args, **kwargs)
        try:
            wide_results = func(*wide_args, **wide_kwargs)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):  # it takes no float64
            wide_results = None
            written = [arg for arg, spec in zip(args, func._schema.arguments, strict=False) if spec.is_write]
            for _, tensor in leaves(written):
                vars(tensor.untyped_storage()).pop("shadow", None)
        if not func._schema.is_mutable:
            for (_, result), (_, widened) in zip(leaves(results), leaves(wide_results), strict=False):
                _attach(result, widened)
        return results


class _Addressing(Placed):
    """A kernel that is given a tensor's address may write it unseen, so its shadow is made afresh."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.data_ptr:
            vars(args[0].untyped_storage()).pop("shadow", None)
        if func is F.scaled_dot_product_attention or func in attention.FLASH:
            func = attention.flash if func in attention.FLASH else attention.in_blocks
        return super().__torch_function__(func, types, args, kwargs)


def _widened(value: Tensor | torch.dtype) -> Tensor | torch.dtype:
    return wide(value) if isinstance(value, Tensor) else _wider(value)


def _attach(result: Any, widened: Any) -> None:
    dense = all(isinstance(each, Tensor) and each.layout == torch.strided for each in (result, widened))
    if not dense or result.shape != widened.shape or hasattr(storage := result.untyped_storage(), "shadow"):
        return
    if result.is_complex():
        return _attach(*(torch.view_as_real(each.resolve_conj()) for each in (result, widened)))
    storage.shadow = widened.new_empty(storage.nbytes() // result.itemsize, dtype=_wider(result.dtype))
    storage.shadowed = result.dtype
    wide(result).copy_(widened)


# Where PyTorch's result differs between devices or between eager and compiled code, these choose one that it allows.


def _topk(mode: RankMode, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    with mode:
        return tuple(each.narrow(dim, 0, k).contiguous() for each in _sort(mode, x, dim, largest))


def _sort(mode: RankMode, x: Tensor, dim: int = -1, descending: bool = False) -> Any:
    return mode.operate(aten.sort.stable, (x,), {"stable": True, "dim": dim, "descending": descending})


def _addmm(mode: RankMode, bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    with mode:
        return None if beta == 0 else torch.add(bias if beta == 1 else beta * bias, a @ b, alpha=alpha)


def _divide(mode: RankMode, x: Tensor, divisor: Any) -> Any:
    """CUDA would multiply by the reciprocal."""
    if isinstance(divisor, Tensor) or not x.is_cuda or x.dtype != torch.float32:
        return None
    with mode:
        return x / torch.full((), divisor, dtype=x.dtype, device=x.device)


def _softmax(operator: Any, mode: RankMode, x: Tensor, dim: int, half_to_float: bool) -> Any:
    """That form, which only CUDA has, takes no float64."""
    with mode:
        return operator(x.float(), dim, False) if half_to_float else None


def _product(mode: RankMode, a: Tensor, b: Tensor, dtype: torch.dtype) -> Any:
    """With `out_dtype`, which only CUDA has."""
    with mode:
        return (a.float() @ b.float()).to(dtype)


def _histogram(mode: RankMode, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Only CUDA's takes integers, as routers give it."""
    with mode:
        return None if x.is_floating_point() else aten.histc(x.double(), *args, **kwargs).to(x.dtype)


_PLAINER: dict[Any, Any] = {
    aten.topk.default: _topk,
    aten.sort.default: _sort,
    aten.addmm.default: _addmm,
    aten.mm.dtype: _product,
    aten.bmm.dtype: _product,
    aten.histc.default: _histogram,
    aten.div.Tensor: _divide,
    **{each: partial(_softmax, each) for each in (aten._softmax.default, aten._log_softmax.default)},
}


@dataclass(frozen=True)
class Outcome:
    """One rank's step. `wide` gives any of its tensors in float64."""

    arguments: dict[str, Any]  # as the step left them
    result: Any


def run_widened(script: Script, arguments: Sequence[inspect.BoundArguments], device: torch.device) -> list[Outcome]:
    """The arguments are updated as the function does. Raises InputError."""
    world = World(len(arguments))

    def body(member: Rank) -> Outcome:
        bound = arguments[member.rank]
        kept = mapped(lambda tensor: tensor, dict(bound.arguments))  # the step may change its lists
        with _Addressing(device), _Widened():
            result = script.call(bound)
        return Outcome(kept, result)

    # Only the plain form of attention takes float64.
    with sdpa_kernel(SDPBackend.MATH):
        return script.run([Rank(world, rank) for rank in range(world.ranks)], body, device)
