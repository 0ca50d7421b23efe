"""Reductions, running sums and sorting."""

import functools
from collections.abc import Sequence
from typing import Any

from cuco_ray.codegen.domain import ONE, ZERO, Shape, count
from cuco_ray.frontends.torch.lowering.builder import Builder, Out, Store, Tensor, lowers, replaced
from cuco_ray.frontends.torch.lowering.terms import Expr, Substitution, reached, working
from cuco_ray.model import graph
from cuco_ray.model.dtypes import is_float, limits
from cuco_ray.model.size import Size

# A long row is reduced in two passes if there are too few rows to fill a GPU, or if its elements lie apart.
_FEW_ROWS, _LONG_ROW, _CHUNK = 256, 16384, 8192
_LONG_COLUMN, _COLUMN_CHUNK = 128, 32


def _neutral(by: str, dtype: str) -> float:
    low, high = (-float("inf"), float("inf")) if is_float(dtype) else limits(dtype)
    return {"sum": 0, "prod": 1, "max": low, "min": high}[by]


def _rows(b: Builder, by: str, value: Expr, extents: Shape) -> Expr:
    """Over all axes of `extents` but the last."""
    rows = tuple(extents[:-1])
    if b.domain.equal(extents[-1], 1):
        return value
    buffer = b.buffer(Out(value.dtype, rows), by)
    b.loop(extents, Store(buffer, b.position(rows), b.terms.make("reduce", value.dtype, (value,), by), per_row=True))
    return b.loaded(buffer)


def reduced(b: Builder, by: str, value: Expr, shape: Shape, dims: Sequence[int] | int | None) -> Expr:
    """`value` is over `shape`, and so is the result, which does not use the axes `dims`."""
    domain, terms = b.domain, b.terms
    listed = [dims] if isinstance(dims, int) else dims or range(len(shape))
    along = sorted({dim % len(shape) for dim in listed}) if shape else []
    kept = [dim for dim in range(len(shape)) if dim not in along]
    rows, length = [shape[dim] for dim in kept], count([shape[dim] for dim in along])
    value = value.to("int32" if value.dtype == "bool" else working(value.dtype))

    def at(row: Shape, column: Size, masks: Shape = ()) -> Expr:
        index = dict(zip(kept + along, (*row, *domain.unflat(column, [shape[dim] for dim in along])), strict=True))
        return Substitution(terms, [index[dim] for dim in range(len(shape))], masks)(value)

    *row, column = domain.axes([*rows, length])
    plain = at(row, column)
    steps = [term.size.linear().get(column, ZERO) for term in reached([plain]) if term.op == "load" and term.size]
    apart = sum(domain.typical(step) > 1 for step in steps) > len(steps) / 2
    few, long = domain.typical(count(rows)) < _FEW_ROWS, domain.typical(length)
    if long > _LONG_COLUMN if apart else few and long > _LONG_ROW:
        chunk = _COLUMN_CHUNK if apart else _CHUNK
        chunks = Size.call("cdiv", length, chunk)
        number, *row, within = domain.axes(extents := [chunks, *rows, Size.call("min", length, chunk)])
        there = domain.less(position := number * chunk + within, length)
        first = terms.scalar(there, "bool").where(at(row, position, [there]), _neutral(by, value.dtype))
        *row, number = domain.axes([*rows, chunks])
        plain, length = Substitution(terms, [number, *row])(_rows(b, by, first, extents)), chunks
    axes = domain.axes(shape)
    return Substitution(terms, [axes[dim] for dim in kept])(_rows(b, by, plain, [*rows, length]))


def _result(b: Builder, out: Out, value: Expr, shape: Shape, dims: Sequence[int] | int | None) -> Tensor:
    kept = tuple(shape)
    for dim in ([dims] if isinstance(dims, int) else dims or range(len(shape))) if shape else ():
        kept = replaced(kept, dim, ONE)
    index = b.domain.reshaped(b.domain.axes(out.shape), out.shape, kept)
    return b.fresh(out, Substitution(b.terms, index)(value))


def _reduce(by: str, b: Builder, out: Out, x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    dtype = "bool" if out.dtype == "bool" else working(out.dtype)
    return _result(b, out, reduced(b, by, b.read(x).to(dtype), x.shape, dims), x.shape, dims)


for _name, _by in {"sum": "sum", "prod": "prod", "amax": "max", "amin": "min", "any": "max", "all": "min"}.items():
    lowers(_name)(functools.partial(_reduce, _by))


@lowers("mean")
def _mean(b: Builder, out: Out, x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    total = reduced(b, "sum", b.read(x).to(working(out.dtype)), x.shape, dims)
    length = count([x.shape[dim] for dim in dims] if dims and x.shape else x.shape)
    return _result(b, out, total / length, x.shape, dims)


def _first_best(by: str, b: Builder, out: Out, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    best = reduced(b, by, b.read(x), x.shape, dim)
    value = b.read(x).to(best.dtype)
    position = b.position(x.shape) if dim is None or not x.shape else b.domain.axes(x.shape)[dim]
    found = (value("eq", best) + value("ne", value)).where(b.terms.scalar(position, "int64"), 1 << 62)
    return _result(b, out, reduced(b, "min", found, x.shape, dim), x.shape, dim)


lowers("argmax")(functools.partial(_first_best, "max"))
lowers("argmin")(functools.partial(_first_best, "min"))


def _dim_last(b: Builder, x: Tensor, dim: int, dtype: str) -> tuple[graph.View, list[Size], list[int]]:
    """The rows, the shape that counts them, and the order of axes that puts `dim` back."""
    x = x if x.shape else b.reshape(x, [ONE])
    order = [axis for axis in range(len(x.shape)) if axis != dim % len(x.shape)] + [dim % len(x.shape)]
    x = b.permute(x, order)
    x = x if x.dtype == dtype else b.fresh(Out(dtype, x.shape), b.read(x))
    view = b.dense(x, [count(x.shape[:-1]), x.shape[-1]])
    return view, list(x.shape[:-1]), [order.index(axis) for axis in range(len(order))]


def _rows_out(b: Builder, out: Out, dim: int, rows: Shape, back: list[int]) -> tuple[graph.View, Tensor]:
    length = out.shape[dim] if out.shape else ONE
    buffer = b.buffer(Out(out.dtype, (*rows, length)))
    result = b.reshape(b.permute(b.over(buffer, [*rows, length]), back), out.shape)
    return b.whole(buffer, [count(rows), length]), b.fresh(out, b.read(result))


def _scan(by: Any, b: Builder, out: Out, x: Tensor, dim: int) -> Tensor:
    view, rows, back = _dim_last(b, x, dim, out.dtype)
    written, result = _rows_out(b, out, dim, rows, back)
    b.add(graph.Scan(inputs=(view,), outputs=(written,), by=by, lines=b.lines))
    return result


lowers("cumsum")(functools.partial(_scan, "sum"))
lowers("cumprod")(functools.partial(_scan, "prod"))


@lowers("sort")
def _sort(b: Builder, outs: Sequence[Out], x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    """The tracer writes topk as a sort whose results are shorter."""
    view, rows, back = _dim_last(b, x, dim, x.dtype)
    written, results = zip(*(_rows_out(b, out, dim, rows, back) for out in outs), strict=True)
    b.add(graph.Sort(inputs=(view,), outputs=written, descending=descending, lines=b.lines))
    return list(results)
