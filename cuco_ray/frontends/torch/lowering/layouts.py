"""Views and changes of layout, as index maps."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from cuco_ray.codegen.domain import ONE, ZERO, Shape
from cuco_ray.frontends.torch.lowering.builder import Builder, Out, Tensor, lowers, replaced
from cuco_ray.frontends.torch.lowering.terms import Expr
from cuco_ray.model.size import Size


@lowers("view")
def _view(b: Builder, out: Out, x: Tensor) -> Tensor:
    return dataclasses.replace(b.reshape(x, out.shape), dtype=out.dtype)


@lowers("expand")
def _expand(b: Builder, out: Out, x: Tensor) -> Tensor:
    return b.expand(x, out.shape)


@lowers("permute")
def _permute(b: Builder, out: Out, x: Tensor, order: Sequence[int]) -> Tensor:
    return b.permute(x, [axis % len(order) for axis in order])


@lowers("slice")
def _slice(b: Builder, out: Out, x: Tensor, dim: int, start: Any, step: Any) -> Tensor:
    axes = b.domain.axes(out.shape)
    return b.view(x, out.shape, replaced(axes, dim, axes[dim] * step + start))


@lowers("select")
def _select(b: Builder, out: Out, x: Tensor, dim: int, position: Any) -> Tensor:
    axes = b.domain.axes(out.shape)
    return b.view(x, out.shape, (*axes[:dim], Size.of(position), *axes[dim:]))


@lowers("diagonal")
def _diagonal(b: Builder, out: Out, x: Tensor, offset: Any = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    *others, along = b.domain.axes(out.shape)
    shifts = {dim1 % len(x.shape): -Size.of(offset), dim2 % len(x.shape): Size.of(offset)}
    index = [
        along + Size.call("max", shifts[dim], 0) if dim in shifts else others.pop(0) for dim in range(len(x.shape))
    ]
    return b.view(x, out.shape, index)


@lowers("unfold")
def _unfold(b: Builder, out: Out, x: Tensor, dim: int, size: Any, step: Any) -> Tensor:
    *axes, within = b.domain.axes(out.shape)
    return b.view(x, out.shape, replaced(axes, dim, axes[dim] * step + within))


@lowers("as_strided")
def _as_strided(b: Builder, out: Out, x: Tensor, strides: Sequence[Any], offset: Any) -> Tensor:
    """The tracer lets only views of a dense tensor through."""
    steps = (axis * stride for axis, stride in zip(b.domain.axes(out.shape), strides, strict=True))
    return Tensor(x.cell, x.dtype, out.shape, b.domain.unflat(sum(steps, Size.of(offset)), x.cell.shape))


@lowers("flip")
def _flip(b: Builder, out: Out, x: Tensor, dims: Sequence[int]) -> Tensor:
    index = b.domain.axes(out.shape)
    for dim in dims if index else ():
        index = replaced(index, dim, out.shape[dim] - 1 - index[dim])
    return b.fresh(out, b.read(x, index))


@lowers("roll")
def _roll(b: Builder, out: Out, x: Tensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Tensor:
    def back(position: Size, shift: Any, extent: Size) -> Size:
        return b.domain.mod(position + Size.call("%", -shift, extent), extent)

    index = b.domain.axes(out.shape)
    if not dims:
        extent = functools.reduce(Size.__mul__, out.shape, ONE)
        index = b.domain.unflat(back(b.position(out.shape), shifts[0], extent), out.shape)
    for shift, dim in zip(shifts, dims, strict=False):
        index = replaced(index, dim, back(index[dim], shift, out.shape[dim]))
    return b.fresh(out, b.read(x, index))


@lowers("repeat")
def _repeat(b: Builder, out: Out, x: Tensor) -> Tensor:
    axes = b.domain.axes(out.shape)[len(out.shape) - len(x.shape) :]
    return b.fresh(out, b.read(x, list(map(b.domain.mod, axes, x.shape))))


def _triangle(upper: bool, b: Builder, out: Out, x: Tensor, diagonal: Any = 0) -> Tensor:
    row, column = b.domain.axes(out.shape)[-2:]
    kept = b.domain.less(row + diagonal, column + 1) if upper else b.domain.less(column, row + diagonal + 1)
    return b.fresh(out, b.terms.scalar(kept, "bool").where(b.read(x), 0))


lowers("triu")(functools.partial(_triangle, True))
lowers("tril")(functools.partial(_triangle, False))


def inside(b: Builder, position: Size, start: Size, end: Size) -> tuple[Size, Size]:
    return b.domain.less(start - 1, position), b.domain.less(position, end)


def padded(b: Builder, x: Tensor, index: Shape, value: Any) -> Expr:
    """`x` at `index`, and `value` beyond its edges."""
    masks = [mask for at, extent in zip(index, x.shape, strict=True) for mask in inside(b, at, ZERO, extent)]
    result = b.read(x, index, masks)
    for mask in masks:
        result = b.terms.scalar(mask, "bool").where(result, value)
    return result


@lowers("constant_pad_nd")
def _pad(b: Builder, out: Out, x: Tensor, widths: Sequence[Any], value: Any = 0) -> Tensor:
    index = b.domain.axes(out.shape)
    for dim, before in enumerate(widths[::2]):
        index = replaced(index, -1 - dim, index[-1 - dim] - before)
    return b.fresh(out, padded(b, x, index, value))


@lowers("cat")
def concatenate(b: Builder, out: Out, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [x for x in tensors if len(x.shape) == len(out.shape) and not b.domain.equal(x.shape[dim], 0)]
    axes = b.domain.axes(out.shape)
    if not parts:
        return b.fresh(out, None)
    if (gathered := _evenly_spaced(b, parts, axes, dim)) is not None:
        return b.fresh(out, gathered)
    starts = [sum((x.shape[dim] for x in parts[:number]), ZERO) for number in range(len(parts) + 1)]
    if len(parts) > 8:
        result = b.fresh(out, None)
        for x, start in zip(parts, starts, strict=False):
            b.write(_slice(b, Out(out.dtype, x.shape), result, dim, start, 1), b.read(x))
        return result
    value = None
    for x, start, end in reversed(list(zip(parts, starts, starts[1:], strict=False))):
        masks = inside(b, axes[dim], start, end)
        part = b.read(x, replaced(axes, dim, axes[dim] - start), masks).to(out.dtype)
        value = b.terms.scalar(masks[1], "bool").where(part, value) if value else part
    return b.fresh(out, value)


def _evenly_spaced(b: Builder, parts: Sequence[Tensor], axes: Shape, dim: int) -> Expr | None:
    """Parts that lie a fixed distance apart in one buffer, as after a gather or a split, are one index map."""
    values = [b.read(x) for x in parts]
    first, shape = values[0], parts[0].shape
    if len(parts) < 2 or not all(x.op == "load" and x.text == first.text and not x.masks for x in values):
        return None
    positions = [value.size or ZERO for value in values]
    gap = positions[1] - positions[0]
    alike = all(b.domain.same_shape(x.shape, shape) for x in parts)
    if (
        gap.indices
        or not alike
        or not all(b.domain.equal(at, positions[0] + gap * n) for n, at in enumerate(positions))
    ):
        return None
    within = b.read(parts[0], replaced(axes, dim, b.domain.mod(axes[dim], shape[dim])))
    position = (within.size or ZERO) + b.domain.floor(axes[dim], shape[dim]) * gap
    return b.terms.load(first.text, first.dtype, b.domain.substitute(position, Size.of))
