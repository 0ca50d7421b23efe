"""Writes operators in terms of the few that are lowered, where PyTorch's own decompositions would not do."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


def _split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    length = x.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes or 1)] or [0]
    if sum(sizes) != length:
        raise ValueError(f"the parts of a split add up to {sum(sizes)}, and the tensor has {length}")
    return [aten.slice(x, dim, start := sum(sizes[:part]), start + size) for part, size in enumerate(sizes)]


def _transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


def _best(values: Callable[..., Tensor], positions: Callable[..., Tensor], pairwise: Callable[..., Tensor]) -> Any:
    def best(x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Tensor):
            return pairwise(x, dim)
        return values(x) if dim is None else (values(x, dim, keepdim), positions(x, dim, keepdim))

    return best


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    wide = x if x.dtype == torch.float64 else x.float()
    mean = wide.mean(dim, keepdim=True)
    squares = ((wide - mean) ** 2).sum(dim, keepdim=keepdim)
    variance = squares / (x.numel() // max(mean.numel(), 1) - (1 if correction is None else correction))
    return variance.to(x.dtype), mean.reshape(variance.shape).to(x.dtype)


def _add_product(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """PyTorch's own would multiply in float32."""
    return (a @ b) * alpha if beta == 0 else torch.add(bias if beta == 1 else beta * bias, a @ b, alpha=alpha)


def _masked(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """x[mask] = value keeps every shape."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype != torch.bool or values.numel() != 1:
        return NotImplemented
    dim, mask = given[0]
    value = values.reshape(()).to(x.dtype)
    mask = mask.reshape(*mask.shape, *[1] * (x.ndim - dim - mask.ndim))
    return torch.where(mask, x + value if accumulate else value, x)


def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    """The reference finds out if a value reaches `minlength`."""
    if not minlength:
        return NotImplemented
    counts = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    counts = counts if weights is None or counts.dtype == torch.float32 else counts.double()
    return counts.new_zeros(minlength).index_add(0, x, counts)


def _overwritten(x: Tensor, part: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
    part(result := x.clone()).copy_(source)
    return result


def _scaled_product(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Any = None, _: Any = None, dtype: Any = None, *__: Any
) -> Tensor:
    product = (a.bfloat16() @ b.bfloat16()).float() * a_scale * b_scale
    return (product if bias is None else product + bias).to(dtype or a.dtype)


def _embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Any:
    if padding >= 0 or by_frequency:
        return NotImplemented
    return grad.new_zeros(rows, grad.shape[-1]).index_add(0, indices.flatten(), grad.reshape(indices.numel(), -1))


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    factors: Tensor | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> Any:
    """Sums (mode 0) and means (1). The other results are for a backward, which is not lowered."""
    if mode not in (0, 1):
        return NotImplemented
    starts = offsets.new_zeros(len(indices) + 1).index_add(0, offsets, torch.ones_like(offsets))
    bags, wide = starts.cumsum(0)[:-1] - 1, torch.promote_types(weight.dtype, torch.float32)
    factors = (indices != padding).to(wide) * (1 if factors is None else factors)
    rows = weight[indices].to(wide) * factors[:, None]
    sums = rows.new_zeros(len(offsets), weight.shape[1]).index_add(0, bags, rows)
    counts = factors.new_zeros(len(offsets)).index_add(0, bags, factors)
    result = sums / counts.clamp_min(1)[:, None] if mode else sums
    return result[: len(offsets) - has_end].to(weight.dtype), bags, counts.long(), counts.long()


def equal_bags(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    **_: Any,
) -> Tensor | None:
    """F.embedding_bag with a row of ids for each bag, which needs no search for its bag and no atomics."""
    plain = mode == "sum" or (mode == "mean" and per_sample_weights is None)
    trains = torch.is_grad_enabled() and weight.requires_grad
    if not plain or trains or input.ndim != 2 or (offsets, padding_idx, max_norm) != (None, None, None):
        return None
    rows = weight[input].to(torch.promote_types(weight.dtype, torch.float32))
    rows = rows if per_sample_weights is None else rows * per_sample_weights[..., None]
    return (rows.sum(1) if mode == "sum" else rows.mean(1)).to(weight.dtype)


def _histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    if low == high:
        return NotImplemented
    x = x.flatten()
    places = ((x.float() - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return x.new_zeros(bins, dtype=torch.int32).index_add(0, places, ((x >= low) & (x <= high)).int()).to(x.dtype)


def _search(row: Tensor, x: Any, *, out_int32: bool = False, right: bool = False, side: Any = None, **more: Any) -> Any:
    if not isinstance(x, Tensor) or more.get("sorter") is not None:
        return NotImplemented
    row, x = row[..., None, :] if row.ndim > 1 else row, x[..., None]
    return (row <= x if right or side == "right" else row < x).sum(-1).to(torch.int32 if out_int32 else torch.int64)


def _average_pool(
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Any:
    if ceil_mode or divisor or (any(padding) and not count_include_pad):
        return NotImplemented
    x, stride = F.pad(x, [padding[-1]] * 2 + [padding[0]] * 2), stride or size
    return x.unfold(-2, size[0], stride[0]).unfold(-2, size[-1], stride[-1]).mean((-2, -1))


def _eye(rows: int, columns: int | None = None, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    ones = torch.arange(rows)[:, None] == torch.arange(rows if columns is None else columns)
    return ones.to(dtype or torch.get_default_dtype())


def unscale(grads: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """What a loss scaler does to gradients."""
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.mul_(inv_scale.reshape(()))


# Each may give NotImplemented.
SIMPLER: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"), _split),
    "split_with_sizes_copy": lambda *args, **kwargs: [part.clone() for part in _split(*args, **kwargs)],
    "unbind": lambda x, dim=0: [x.select(dim, position) for position in range(x.shape[dim])],
    "t": _transpose,
    "transpose": _transpose,
    "stack": lambda tensors, dim=0: torch.cat([x.unsqueeze(dim) for x in tensors], dim),
    "max": _best(torch.amax, torch.argmax, torch.maximum),
    "min": _best(torch.amin, torch.argmin, torch.minimum),
    "var_mean": _var_mean,
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0].sqrt(),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_product),
    "mv": lambda a, b: (a @ b[:, None])[:, 0],
    "dot": lambda a, b: (a.float() * b.float()).sum().to(a.dtype) if a.itemsize == 2 else (a * b).sum(),
    "_scaled_mm": _scaled_product,
    "embedding": lambda weight, indices, *_: weight[indices],
    "embedding_dense_backward": _embedding_backward,
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _embedding_bag),
    "index_put": _masked,
    "_index_put_impl": lambda x, indices, values, accumulate=False, *_: aten.index_put(x, indices, values, accumulate),
    "bincount": _bincount,
    "eye": _eye,
    "histc": _histogram,
    "searchsorted": _search,
    "avg_pool2d": _average_pool,
    "slice_scatter": lambda x, source, *where: _overwritten(x, lambda y: aten.slice(y, *where), source),
    "select_scatter": lambda x, source, *where: _overwritten(x, lambda y: y.select(*where), source),
    "_safe_softmax": lambda x, dim, dtype=None: x.softmax(dim, dtype).nan_to_num(0),
    "isinf": lambda x: x.abs() == math.inf,
}
