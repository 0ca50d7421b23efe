"""Matrix products, convolutions as products, and attention."""

from collections.abc import Sequence
from typing import Any

from cuco_ray.codegen.domain import ONE, Shape, count
from cuco_ray.frontends.torch.lowering.builder import Builder, Out, Tensor, lowers
from cuco_ray.frontends.torch.lowering.layouts import padded
from cuco_ray.frontends.torch.lowering.terms import reached, working
from cuco_ray.judge.pytorch.faults import Unsupported
from cuco_ray.model import graph
from cuco_ray.model.dtypes import is_float
from cuco_ray.model.size import Size

_MOVING = ("load", "const", "size", "cast", "where")


@lowers("mm", "bmm", "_int_mm")
def _product(b: Builder, out: Out, left: Tensor, right: Tensor, *_: Any) -> Tensor:
    def is_matrix(shape: Shape, strides: Shape) -> bool:
        """One axis is dense and the other steps over it, as cuBLAS needs."""
        steps = [ONE if b.domain.equal(shape[axis], 1) else strides[axis] for axis in (1, 2)]
        return any(
            b.domain.equal(steps[inner], 1)
            and (b.domain.equal(shape[2 - inner], 1) or b.domain.at_most(shape[1 + inner], steps[1 - inner]))
            for inner in (0, 1)
        )

    # Integers are multiplied as floats that hold their sums exactly.
    dtype = left.dtype if is_float(left.dtype) else "float64"
    views = []
    for x in (left, right):
        x = b.reshape(x, (ONE, *x.shape)[-3:])
        views.append(b.in_memory(x if x.dtype == dtype else b.fresh(Out(dtype, x.shape), b.read(x)), is_matrix))
    buffer = b.buffer(Out(out.dtype if is_float(out.dtype) else dtype, out.shape))
    b.add(graph.Product(inputs=tuple(views), outputs=(b.whole(buffer, (ONE, *out.shape)[-3:]),), lines=b.lines))
    return b.fresh(out, b.loaded(buffer))


@lowers("convolution")
def _convolution(
    b: Builder,
    out: Out,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[Any],
    padding: Sequence[Any],
    dilation: Sequence[Any],
    transposed: bool,
    output_padding: Any,
    groups: Any,
) -> Tensor:
    if transposed:
        raise Unsupported("has a transposed convolution. Write it as a product, or leave it outside the step.")
    (batch, channels, *places), (_, inner, *taps) = out.shape, weight.shape
    groups, spatial = Size.of(groups), len(taps)
    value = b.read(x)
    if count(taps) != 1 and any(term.op not in _MOVING for term in reached([value])):  # or each tap would compute it
        x = b.over(b.stored(value, x.shape, x.cell.name), x.shape)
    _, _, _, *rest = axes = b.domain.axes(shape := (groups, inner, *taps, batch, *places))
    tap, image, place = axes[2 : 2 + spatial], rest[spatial - 1], rest[spatial:]
    settings = [list(each) * (spatial // len(each)) for each in (strides, dilation, padding)]
    source = [at * step + t * gap - pad for at, t, step, gap, pad in zip(place, tap, *settings, strict=True)]
    windows = b.fresh(Out(x.dtype, shape), padded(b, x, [image, axes[0] * inner + axes[1], *source], 0))

    depth, width = inner * count(taps), batch * count(places)
    filters = b.reshape(weight, (groups, channels / groups, depth))
    sums = _product(b, Out(x.dtype, (*filters.shape[:2], width)), filters, b.reshape(windows, (groups, depth, width)))
    value = b.read(b.permute(b.reshape(sums, (channels, batch, *places)), [1, 0, *range(2, 2 + spatial)]))
    if bias:
        value = value.to(working(x.dtype)) + b.read(bias, [b.domain.axes(out.shape)[1]]).to(working(x.dtype))
    return b.fresh(out, value)


@lowers("attention")
def _attention(b: Builder, out: Out, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: Any) -> Tensor:
    views = tuple(map(b.dense, (q, k, v)))
    buffer = b.buffer(out)
    outputs, factor = (b.whole(buffer, out.shape),), str(scale or "")
    b.add(graph.Attention(inputs=views, outputs=outputs, causal=causal, scale=factor, lines=b.lines))
    return b.over(buffer, out.shape)
