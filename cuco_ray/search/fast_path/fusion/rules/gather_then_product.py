"""An all-gather or an all-to-all and then a product: start on this rank's rows, and take the others as they arrive."""

from cuco_ray.codegen.domain import count
from cuco_ray.model import graph
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion import gating, indexing, products
from cuco_ray.search.fast_path.fusion.rules import on_the_way
from cuco_ray.search.fast_path.fusion.scope import Scope
from cuco_ray.search.fast_path.fusion.step import RANKS, Fusion, Misfit, Step

NAME = "gather_then_product"
_LONG_TERMS, _K_FOR_A_TERM = 10, 200  # a bias has four terms, and an activation a dozen more


def match(step: Step, at: int) -> Fusion | None:
    users = [
        later
        for later, node in enumerate(step.nodes)
        if isinstance(node, graph.Product) and any(step.writer(later, name) == at for name in node.reads)
    ]
    if not users:
        return None
    if not (free := list(filter(step.is_free, users))):
        raise Misfit("another rule has taken the product")
    move, product = step.move(at), products.product_at(step, free[0])
    if not move.receives_shares:
        raise Misfit(f"the product needs all of the {move.op} before it can start")
    weights = product.a.buffer != move.recv.buffer
    gathered, other = (product.b, product.a) if weights else (product.a, product.b)
    whole = step.domain.equal(count(indexing.sizes(gathered.shape)), move.received)
    if not whole or gathered.offset != move.recv.offset or other.buffer == gathered.buffer or product.batch != 1:
        raise Misfit("what arrives is not one whole matrix of the product")
    if product.layout != "nt" if weights else product.layout == "tn":
        raise Misfit("the ranks' shares lie along the axis that the product sums over")
    if weights and move.op != "all_gather":
        raise Misfit("weights can only be gathered")
    what = "weights" if weights else "exchanged" if move.sends_shares else "rows"
    if what != "rows" and step.backend != "lsa":
        raise Misfit(f"over {step.backend}, only the rows of the first matrix can be gathered")
    multiples = [*product.multiples(), (product.n, 8 * RANKS) if weights else (product.m, RANKS)]
    multiples += [(Size.parse(view.offset), Size.of(8)) for view in (move.send, product.out)]
    products.require_multiples(step, multiples)
    nodes = {at, product.at}
    if not step.can_join(nodes):
        raise Misfit("other work has to run between the collective and the product")
    if product.out.buffer in (move.send.buffer, move.recv.buffer) or (
        move.sends_shares and move.send.buffer == move.recv.buffer
    ):
        raise Misfit("the result overwrites what is still being sent")
    sink = products.consumer(step, product.at, product.out, product.shape, nodes)
    if (
        sink
        and (terms := len(sink.loop.terms)) >= _LONG_TERMS
        and step.domain.typical(product.k) < _K_FOR_A_TERM * terms
    ):
        sink = None  # the epilogue's warps also send, and the peers would wait for them
    gate = None if sink or weights else gating.gated(step, product, nodes)
    multiples += [(product.n, Size.of(16))] * bool(gate)

    def write(scope: Scope) -> str:
        for size, divisor in multiples:
            scope.need(size, divisor)
        scope.include("gemm_gather.cuh")
        scope.agree(what)
        return scope.render(
            "gather_then_product.cuh.j2",
            what=what,
            move=move,
            product=product,
            other=other,
            gated=bool(gate),
            result=gate[1] if gate else product.out,
            columns=product.n / 2 if gate else product.n,
            rows=(product.n if weights else product.m) / RANKS,
            kept=step.readers(at, move.recv.buffer) != [product.at],
            gemm=products.gemm(scope, product, step.dtype(product.out), pace=0, pairs=not weights),
            after=sink and sink.called(scope, step.dtype(product.out)),
        )

    joined = nodes | (sink.nodes if sink else {gate[0]} if gate else set())
    few_rows = step.domain.typical(product.m if weights else product.m / RANKS) < products.TILE_ROWS // 2
    return Fusion("gathering", [NAME, *[on_the_way.NAME] * (len(joined) > 2)], frozenset(joined), write, few_rows)
