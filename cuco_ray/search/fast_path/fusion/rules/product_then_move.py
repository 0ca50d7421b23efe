"""A product and then an all-gather, an all-to-all or a ring of sends: each tile leaves from the epilogue."""

from cuco_ray.codegen.domain import ONE
from cuco_ray.model import graph
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion import indexing, products
from cuco_ray.search.fast_path.fusion.products import Epilogue, Feed
from cuco_ray.search.fast_path.fusion.rules import on_the_way
from cuco_ray.search.fast_path.fusion.scope import Scope
from cuco_ray.search.fast_path.fusion.step import RANKS, Fusion, Misfit, Move, Step

NAME = "product_then_move"


def match(step: Step, at: int) -> Fusion | None:
    node, source = step.nodes[at], products.fed_by(step, at)
    if source is None or not isinstance(node, graph.Exchange) or node.transfers[0].reduction:
        return None
    if node.transfers[0].op in ("send", "broadcast") and len(node.transfers) == 1:
        return None  # that is for product_then_send
    move, product = step.move(at), products.product_at(step, source)
    if step.backend != "lsa" and move.op != "all_gather":
        raise Misfit(f"over {step.backend}, the epilogue can only gather")
    fed = products.feed(step, product, at, move)
    products.require_together(step, fed, at, move)
    by_columns = _by_columns(step, fed, move)
    fed = by_columns or fed
    form, nodes = "swap" if by_columns else _form(step, fed, move), {*fed.nodes, at}
    by_rows = form == "swap" and move.sends_shares and not by_columns
    multiples = product.multiples(RANKS if by_rows else 1) + [(product.n, 8 * RANKS)] * bool(by_columns)
    multiples += [(Size.parse(move.recv.offset), Size.of(8)), *[(move.count, Size.of(8))] * (form == "deal")]
    products.require_multiples(step, multiples)

    sink = None
    if form == "swap":
        rows, columns = product.m / (RANKS if by_rows else ONE), product.n / (RANKS if by_columns else ONE)
        shape = (RANKS if move.receives_shares else ONE, rows, columns)
        sink = products.consumer(step, at, move.recv, shape, nodes) if step.backend == "lsa" else None
        if not sink and move.op == "all_gather" and (step.is_reachable(move.recv) or step.backend != "lsa"):
            form = "push"
        else:
            sink = sink or products.stored(step, move.recv, shape)

    def write(scope: Scope) -> str:
        for size, divisor in multiples:
            scope.need(size, divisor)
        scope.include("channel.cuh")
        scope.agree(form, by_rows, move.op, product.batch)
        last, sent = _dealer(step, fed, move) if form == "deal" else (sink, "")
        works = fed.between and form != "deal" and len(fed.between.loop.terms) + len(fed.between.loop.stores) > 2
        before = fed.between.called(scope, fed.dtype) if fed.between and works else None
        after = last.called(scope, fed.dtype, striped=sent) if last else None
        paced = step.backend == "lsa" and not before
        gemm = products.gemm(scope, product, fed.dtype, pace=70 if form == "push" and paced else 0)
        takes = max(each for each in (1, 2, 3, 7) if each == 1 or 1024 * (each + 1) <= step.domain.typical(product.k))
        values = {"form": form, "move": move, "product": product, "gemm": gemm, "takes": takes}
        values |= {"by_rows": by_rows, "by_columns": bool(by_columns)}
        return scope.render("product_then_move.cuh.j2", before=before, after=after, **values)

    joined = nodes | (sink.nodes if sink else set())
    few_rows = step.domain.typical(product.shape[0]) < products.TILE_ROWS
    return Fusion("moving", [NAME, *[on_the_way.NAME] * (len(joined) > 2)], frozenset(joined), write, few_rows)


def _by_columns(step: Step, fed: Feed, move: Move) -> Feed | None:
    """The same with its elements left in the tile, if each rank is sent a share of the columns, as of the heads."""
    product, between, domain = fed.product, fed.between, step.domain
    if move.op != "all_to_all" or fed.in_place or not between or product.batch != 1 or product.layout != "nt":
        return None
    if step.dtype(move.send) != fed.dtype or domain.quotient(product.n, RANKS) is None:
        return None
    if domain.typical(product.n / RANKS) % 8:
        return None
    shape = product.m, RANKS, product.n / RANKS
    sent, (row, share, column) = step.alias(move.send.buffer), (axes := indexing.axes(shape))
    loop = indexing.renamed(between.loop, stored={move.send.buffer: sent})
    split = indexing.reindexed(loop, domain, shape, domain.reshaped(axes, shape, product.shape))
    gap = indexing.stores(split, sent)[0] - (share * product.m + row) * shape[2] - column
    if not domain.vanishes(gap):
        return None
    return Feed(product, Epilogue(between.at, loop, between.given, sent), fed.dtype)


def _form(step: Step, fed: Feed, move: Move) -> str:
    """Ranks `swap` whole tiles, or `deal` out the elements of each to the windows where they belong."""
    whole_rows = not move.sends_shares or step.domain.typical(fed.product.m) % step.domain.typical(RANKS) == 0
    if fed.in_place and fed.product.batch == 1 and whole_rows:
        return "swap"
    if move.op != "all_to_all":
        raise Misfit("the product is batched, or changes its layout or type, before it is sent")
    if not step.domain.at_most(move.sent, 1 << 30):
        raise Misfit("the product has more than 2^30 elements")
    return "deal"


def _dealer(step: Step, fed: Feed, move: Move) -> tuple[Epilogue, str]:
    """The loop that would fill what is sent, and its name for that."""
    between = fed.between or products.stored(step, move.send.model_copy(update={"offset": "0"}), fed.product.shape)
    sent = step.alias(move.send.buffer, "sent")
    loop = indexing.renamed(between.loop, stored={between.returned or move.send.buffer: sent})
    return Epilogue(between.at, loop, between.given), sent
