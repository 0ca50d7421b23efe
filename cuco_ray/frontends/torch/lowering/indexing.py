"""Gathers and scatters: loads and stores whose index is data."""

from collections.abc import Sequence
from typing import Any

from cuco_ray.codegen.domain import ONE, Shape
from cuco_ray.frontends.torch.lowering.builder import Builder, Out, Store, Tensor, lowers, replaced
from cuco_ray.frontends.torch.lowering.terms import Expr, working
from cuco_ray.judge.pytorch.faults import Unsupported
from cuco_ray.model.size import Size

_ADDABLE = ("float64", "float32", "float16", "bfloat16", "int64", "int32")


@lowers("gather")
def _gather(b: Builder, out: Out, x: Tensor, dim: int, index: Tensor) -> Tensor:
    position = b.terms.as_index(b.read(index), x.shape[dim])
    return b.fresh(out, b.read(x, replaced(b.domain.axes(out.shape), dim, position)))


def _along(b: Builder, shape: Shape, dim: int, index: Tensor, extent: Size) -> tuple[Size, ...]:
    axes = b.domain.axes(shape)
    return replaced(axes, dim, b.terms.as_index(b.read(index, [axes[dim]][: len(index.shape)]), extent))


@lowers("index_select")
def _index_select(b: Builder, out: Out, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return b.fresh(out, b.read(x, _along(b, out.shape, dim, index, x.shape[dim])))


def _advanced(b: Builder, x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[Size], list[Size]]:
    """The shape of x[indices], and the index into `x` over its axes."""
    given = {dim: index for dim, index in enumerate(indices) if index}
    common = [ONE] * max(len(index.shape) for index in given.values())
    for index in given.values():
        for back, extent in enumerate(reversed(index.shape), 1):
            common[-back] = common[-back] if b.domain.equal(extent, 1) else extent
    others = [dim for dim in range(len(x.shape)) if dim not in given]
    first = min(given) if max(given) - min(given) < len(given) else 0  # as in NumPy, scattered indices go in front
    shape = [x.shape[dim] for dim in others]
    shape[first:first] = common
    axes = list(b.domain.axes(shape))
    inner, axes[first : first + len(common)] = axes[first : first + len(common)], []
    source = dict(zip(others, axes, strict=True))
    for dim, tensor in given.items():
        value = b.read(b.expand(tensor, common), inner)
        if not (value.op == "size" and value.size and b.domain.at_most(0, value.size)):
            value = value("lt", 0).where(value + x.shape[dim], value)
        source[dim] = b.terms.as_index(value, x.shape[dim])
    return shape, [source[dim] for dim in range(len(x.shape))]


@lowers("index")
def _index(b: Builder, out: Out, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return b.fresh(out, b.read(x, _advanced(b, x, indices)[1]))


def _scattered(b: Builder, x: Tensor, extents: Shape, index: Shape, value: Expr, *, adds: bool) -> Tensor:
    if adds and x.dtype not in _ADDABLE:
        raise Unsupported(f"adds into a tensor of {x.dtype} by index. Convert it to int32 or float32 first.")
    result = b.fresh(Out(x.dtype, x.shape), b.read(x))
    store = Store(b.writable(result.cell), b.domain.flat(index, x.shape), value.to(x.dtype), whole=False, adds=adds)
    b.loop(extents, store)
    return result


@lowers("index_put")
def _index_put(
    b: Builder, out: Out, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    shape, index = _advanced(b, x, indices)
    values = b.reshape(values, values.shape[max(len(values.shape) - len(shape), 0) :])
    return _scattered(b, x, shape, index, b.operand(values, shape, x.dtype), adds=accumulate)


@lowers("scatter")
def _scatter(b: Builder, out: Out, x: Tensor, dim: int, index: Tensor, source: Any, reduce: str = "") -> Tensor:
    if reduce not in ("", "add", "sum"):
        raise Unsupported(f"scatters with the reduction {reduce!r}. Use a sum, or reduce over a one-hot mask.")
    axes = b.domain.axes(index.shape)
    value = b.read(source, axes) if isinstance(source, Tensor) else b.terms.scalar(source, x.dtype)
    position = b.terms.as_index(b.read(index), x.shape[dim])
    return _scattered(b, x, index.shape, replaced(axes, dim, position), value, adds=bool(reduce))


@lowers("scatter_add")
def _scatter_add(b: Builder, out: Out, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(b, out, x, dim, index, source, "add")


@lowers("scatter_reduce")
def _scatter_reduce(b: Builder, out: Out, *args: Any, include_self: bool = True) -> Tensor:
    if not include_self:
        raise Unsupported("scatters with include_self=False. Start from zeros, and use scatter_add.")
    return _scatter(b, out, *args)


@lowers("index_add")
def _index_add(b: Builder, out: Out, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    value = b.read(source).to(working(x.dtype)) * alpha
    return _scattered(b, x, source.shape, _along(b, source.shape, dim, index, x.shape[dim]), value, adds=True)


@lowers("index_copy")
def _index_copy(b: Builder, out: Out, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scattered(b, x, source.shape, _along(b, source.shape, dim, index, x.shape[dim]), b.read(source), adds=False)
