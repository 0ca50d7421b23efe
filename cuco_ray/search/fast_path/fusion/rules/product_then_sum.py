"""A product and then a reduce-scatter or an all-reduce: the epilogue sends each tile to the rank that sums it."""

from cuco_ray.codegen.functor import Form
from cuco_ray.model import graph
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion import indexing, products
from cuco_ray.search.fast_path.fusion.rules import on_the_way
from cuco_ray.search.fast_path.fusion.scope import Scope
from cuco_ray.search.fast_path.fusion.step import RANKS, Fusion, Misfit, Step

NAME = "product_then_sum"


def match(step: Step, at: int) -> Fusion | None:
    node, source = step.nodes[at], products.fed_by(step, at)
    if source is None or not isinstance(node, graph.Exchange) or not node.transfers[0].reduction:
        return None
    move, product = step.move(at), products.product_at(step, source)
    if move.reduction not in ("sum", "avg"):
        raise Misfit(f"the epilogue adds, and this takes the {move.reduction}")
    if product.batch != 1:
        raise Misfit("the product is batched")
    scatters = move.op == "reduce_scatter"
    multiples = product.multiples(RANKS if scatters else 1)
    multiples += [(Size.parse(move.recv.offset), Size.of(8))]
    products.require_multiples(step, multiples)
    fed = products.feed(step, product, at, move)
    if not fed.in_place:
        raise Misfit("the product changes its layout, or is narrowed, before it is summed")
    products.require_together(step, fed, at, move)

    nodes, sink, reader = {*fed.nodes, at}, None, None
    if scatters:
        form, sink = "scatter", products.consumer(step, at, move.recv, (product.m / RANKS, product.n), nodes)
        reader = sink.at if sink else None
    else:
        # Unless the sums belong in a window, they stay with their owners, and whoever uses them reads them there.
        addressable = step.backend == "lsa" and step.domain.at_most(move.count, 1 << 30)
        reader = products.only_reader(step, at, move.recv, nodes) if addressable else None
        form = "owners" if reader is not None or (addressable and not step.is_reachable(move.recv)) else "all"

    def write(scope: Scope) -> str:
        for size, divisor in multiples:
            scope.need(size, divisor)
        scope.include("gemm_sum.cuh")
        scope.agree(form, move.reduction)
        after = sink.called(scope, fed.dtype) if sink else None
        if form == "owners":
            sums = step.alias(move.recv.buffer, "sums")
            loop = indexing.copying(step.domain, sums, move.recv.buffer, fed.dtype, [move.count], move.recv.offset)
            if reader is not None and isinstance(own := step.nodes[reader], graph.Loop):
                loop = indexing.renamed(own, loaded={move.recv.buffer: sums})
            after = scope.functor(loop, Form(quick=True, types={sums: scope.striped(sums)}), {sums: "striped"})
        return scope.render(
            "product_then_sum.cuh.j2",
            form=form,
            move=move,
            product=product,
            gemm=products.gemm(scope, product, fed.dtype),
            before=fed.between and fed.between.called(scope, fed.dtype),
            after=after,
        )

    joined = nodes | ({reader} if reader is not None else set())
    few_rows = step.domain.typical(product.m) < products.TILE_ROWS * step.domain.typical(RANKS)
    return Fusion("summing", [NAME, *[on_the_way.NAME] * (len(joined) > 2)], frozenset(joined), write, few_rows)
