"""Moves a change in the order of rows to a product's other side, so that the product lies beside its collective.

Gathering or scattering [batch, sequence, hidden] along the sequence makes such a change.
"""

from cuco_ray.model import graph
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion import indexing, products
from cuco_ray.search.fast_path.fusion.products import Product
from cuco_ray.search.fast_path.fusion.step import Misfit, Step

Changes = dict[int, list[graph.Node]]  # what takes a node's place


def reordered(step: Step) -> graph.Variant:
    """New buffers are added to the step's."""
    changes: Changes = {}
    for at, node in enumerate(step.nodes):
        if isinstance(node, graph.Loop) and _only_moves(step, at, node):
            try:
                found = _past_products(step, at, node) or _ahead_of_product(step, at, node)
            except Misfit:
                continue
            if not found.keys() & changes.keys():
                changes |= found
    nodes = tuple(new for at, node in enumerate(step.nodes) for new in changes.get(at, [node]))
    return step.variant.model_copy(update={"nodes": nodes, "buffers": dict(step.buffers)})


def _only_moves(step: Step, at: int, loop: graph.Loop) -> bool:
    if len(loop.terms) != 1 or len(loop.stores) != 1 or not loop.terms[0].buffer or loop.terms[0].masks:
        return False
    source, target = loop.terms[0].buffer, loop.stores[0].buffer
    alone = all(sum(name in written for written in step.writes) == 1 for name in (source, target))
    return alone and step.fills(at, target) and step.domain.equal(step.elements(source), step.elements(target))


def _past_products(step: Step, at: int, loop: graph.Loop) -> Changes:
    """They multiply the rows as they arrive, and their results are put in order."""
    source, target = loop.terms[0].buffer, loop.stores[0].buffer
    writer, readers = step.writer(at, source), step.readers(at, target)
    if writer is None or not isinstance(step.nodes[writer], graph.Exchange) or not readers:
        return {}
    changes: Changes = {at: []}
    for reader in readers:
        product = _by_rows(step, reader)
        if product.a.buffer != target or product.b.buffer == target:
            raise Misfit
        result = step.alias(product.out.buffer, f"{product.out.buffer}_by_rank")
        moved = _widened(step, loop, product.k, product.n, result, product.out.buffer)
        changes[reader] = [_between(step, product, source, result), moved]
    return changes


def _ahead_of_product(step: Step, at: int, loop: graph.Loop) -> Changes:
    """It is given its rows in the order in which they leave."""
    source, target = loop.terms[0].buffer, loop.stores[0].buffer
    writer, readers = step.writer(at, source), step.readers(at, target)
    if writer is None or step.readers(writer, source) != [at] or not readers or target in step.tensors:
        return {}
    if not isinstance(step.nodes[readers[0]], graph.Exchange):
        return {}
    product = _by_rows(step, writer)
    rows = step.alias(product.a.buffer, f"{product.a.buffer}_by_rank")
    moved = _widened(step, loop, product.n, product.k, product.a.buffer, rows)
    return {writer: [moved, _between(step, product, rows, target)], at: []}


def _by_rows(step: Step, at: int) -> Product:
    if not isinstance(step.nodes[at], graph.Product):
        raise Misfit
    product = products.product_at(step, at)
    whole = step.is_whole(product.a, product.m * product.k) and step.is_whole(product.out, product.m * product.n)
    if not whole or product.batch != 1 or product.layout == "tn":
        raise Misfit
    return product


def _between(step: Step, product: Product, source: str, target: str) -> graph.Node:
    a, out = product.a.model_copy(update={"buffer": source}), product.out.model_copy(update={"buffer": target})
    return step.nodes[product.at].model_copy(update={"inputs": (a, product.b), "outputs": (out,)})


def _widened(step: Step, loop: graph.Loop, old: Size, new: Size, source: str, target: str) -> graph.Loop:
    """The loop that moves rows of `new` elements as this one moves rows of `old`."""

    def scaled(size: Size) -> Size:
        if (rows := step.domain.quotient(size, old)) is None:
            raise Misfit
        return rows * new

    extents = indexing.sizes(loop.extents)
    column = indexing.axes(extents)[-1]

    def index(text: str) -> str:
        steps = indexing.parsed(loop, text).linear()
        if steps.pop(column, None) != 1 or any(set(part.indices) & set(column.indices) for part in steps):
            raise Misfit
        return str(sum((part * scaled(stride) for part, stride in steps.items()), column))

    (load,), (store,) = loop.terms, loop.stores
    dtype = step.buffers[source].dtype
    return graph.Loop(
        extents=(*loop.extents[:-1], str(scaled(extents[-1]))),
        terms=(graph.Term(op="load", dtype=dtype, text=index(load.text), buffer=source),),
        stores=(graph.Store(buffer=target, index=index(store.index), value=0),),
        lines=loop.lines,
    )
