"""Element-wise or row-wise work, or a change of layout, beside a collective: do it on the way in or out.

The rules on products take such a loop into their epilogue, and then name this rule too. A product that they leave may
still take the loop that follows it.
"""

from cuco_ray.model import graph
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion import chain, gating, products, relay
from cuco_ray.search.fast_path.fusion.scope import Scope
from cuco_ray.search.fast_path.fusion.step import Fusion, Misfit, Step

NAME = "on_the_way"
_K_FOR_A_TERM = 40  # with a shorter sum, the epilogue takes longer than the next tile


def match(step: Step, at: int) -> Fusion | None:
    found = chain.grown(step, at)
    move = found.moves[at]
    # Alone, it still spares a copy: the plain lowering stages both sides if the result has no window.
    spares_a_copy = relay.is_pulled(found, at) and not step.is_reachable(move.recv) and move.op != "reduce_scatter"
    if len(found.nodes) == 1 and not (spares_a_copy and move.send.buffer != move.recv.buffer):
        raise Misfit("no loop beside it keeps to its rows or elements")
    return relay.fusion(found, [NAME])


def after_product(step: Step, at: int) -> Fusion | None:
    """Only where it pays: cuBLAS is better at small products."""
    product, typical = products.product_at(step, at), step.domain.typical
    sink = products.consumer(step, at, product.out, product.shape, {at})
    gate = None if sink or product.batch != 1 else gating.gated(step, product, {at})
    reader = sink.at if sink else gate[0] if gate else None
    if reader is None or step.siblings or min(typical(product.m), typical(product.n)) < 4 * products.TILE_ROWS:
        return None
    loop = step.nodes[reader]
    assert isinstance(loop, graph.Loop)
    if typical(product.k) < _K_FOR_A_TERM * len(loop.terms):
        return None
    multiples = product.multiples() + [(product.n, Size.of(16))] * bool(gate)
    products.require_multiples(step, multiples)

    def write(scope: Scope) -> str:
        for size, divisor in multiples:
            scope.need(size, divisor)
        return scope.render(
            "product_then_work.cuh.j2",
            product=product,
            gated=bool(gate),
            result=gate and gate[1],
            gemm=products.gemm(scope, product, step.dtype(product.out)),
            after=sink and sink.called(scope, step.dtype(product.out)),
        )

    return Fusion("finishing", [NAME], frozenset({at, reader}), write)
