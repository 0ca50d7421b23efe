"""Finds silu(gate) * up on the two halves of a product, which the GEMM part computes before a tile is rounded.

The loop is evaluated at some numbers, so it may be written in any way.
"""

import math
import operator
from collections.abc import Callable

from cuco_ray.model import graph
from cuco_ray.model.dtypes import ITEM_SIZES, is_float
from cuco_ray.search.fast_path.fusion import indexing, products
from cuco_ray.search.fast_path.fusion.products import Product
from cuco_ray.search.fast_path.fusion.step import Step

_OPS: dict[str, Callable[..., float]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_OPS |= {"div": operator.truediv, "neg": operator.neg, "exp": math.exp, "tanh": math.tanh, "cast": float}
_SAMPLES = ((-3.25, 0.5), (-0.375, -7.0), (0.75, 1.25), (6.5, -0.125))


def gated(step: Step, product: Product, nodes: set[int]) -> tuple[int, graph.View] | None:
    """The loop that does so, and where it stores the result."""
    domain, dtype, shape = step.domain, step.dtype(product.out), (product.m, product.n / 2)
    at = products.only_reader(step, product.at, product.out, nodes)
    if at is None or product.layout != "nt" or dtype != product.dtype or domain.typical(product.n) % 16:
        return None
    loop = step.nodes[at]
    assert isinstance(loop, graph.Loop)
    (store, *others), extents = loop.stores, indexing.sizes(loop.extents)
    if others or loop.row_wise or loop.reads != {product.out.buffer} or step.buffers[store.buffer].dtype != dtype:
        return None
    if not step.fills(at, store.buffer) or not domain.equal(step.elements(store.buffer), shape[0] * shape[1]):
        return None
    if any(store.buffer in step.reads[node] | step.writes[node] for node in nodes):
        return None

    row, column = axes = indexing.axes(shape)
    loop = indexing.reindexed(loop, domain, shape, domain.reshaped(axes, shape, extents))

    def is_at(text: str, pitch: int, half: int) -> bool:
        gap = indexing.parsed(loop, text) - (row * pitch + half) * shape[1] - column
        return domain.vanishes(gap)

    halves = {t.text: half for t in loop.terms if t.buffer and not t.masks for half in (0, 1) if is_at(t.text, 2, half)}
    if not is_at(loop.stores[0].index, 1, 0) or not all(_agrees(loop, halves, *sample) for sample in _SAMPLES):
        return None
    return at, graph.View(buffer=store.buffer, shape=(), strides=())


def _agrees(loop: graph.Loop, halves: dict[str, int], gate: float, up: float) -> bool:
    values: list[float] = []
    try:
        for term in loop.terms:
            if not is_float(term.dtype) or ITEM_SIZES[term.dtype] < 2 or term.masks:
                return False
            if term.op in ("load", "const"):
                values.append((gate, up)[halves[term.text]] if term.buffer else float(term.text))
            else:
                values.append(_OPS[term.op](*(values[arg] for arg in term.args)))
    except (KeyError, ValueError, ArithmeticError):  # another load, operation or constant
        return False
    return math.isclose(values[loop.stores[0].value], gate / (1 + math.exp(-gate)) * up, rel_tol=1e-9)
