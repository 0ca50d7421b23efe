"""A product that only some ranks make, and then a send or a broadcast: the others take its rows as they are finished.

The ranks differ here, so each decides from all ranks' work, and they come to the same answer.
"""

from dataclasses import dataclass

from cuco_ray.codegen.domain import count
from cuco_ray.model import expression, graph
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion import products
from cuco_ray.search.fast_path.fusion.products import Feed
from cuco_ray.search.fast_path.fusion.scope import Scope
from cuco_ray.search.fast_path.fusion.step import Fusion, Misfit, Move, Step

NAME = "product_then_send"


@dataclass(frozen=True)
class _Role:
    """What the ranks of one variant do."""

    nodes: frozenset[int]
    send: graph.Transfer | None
    recv: graph.Transfer | None
    fed: Feed | None
    kept: graph.View | None  # where the sender needs the product too


def match(step: Step, at: int) -> Fusion | None:
    steps = [step, *step.siblings]
    sends = ((each, other) for each in steps for other in _exchanges(each) if _sent(each, other))
    if not _is_one_way(step, at) or all(products.fed_by(*send) is None for send in sends):
        return None
    if step.backend != "lsa":
        raise Misfit(f"it needs loads from the peers, which {step.backend} does not have")
    role, *others = map(_role, steps)
    first, *feeds = (each.fed for each in (role, *others) if each.fed)
    product, equal = first.product, step.domain.equal
    counts = [Size.parse(each.recv.count) for each in (role, *others) if each.recv]
    if not counts or not all(equal(each, count(product.shape)) for each in counts):
        raise Misfit("what is received is not the whole product")
    if any((f.product.shape, f.product.k, f.dtype) != (product.shape, product.k, first.dtype) for f in feeds):
        raise Misfit("the ranks' products differ in size")
    multiples = {each: None for fed in (first, *feeds) for each in fed.product.multiples()}
    if role.kept and role.kept.offset != "0":
        raise Misfit("the sender keeps the product in a part of a buffer")
    products.require_multiples(step, multiples)

    def write(scope: Scope) -> str:
        for size, divisor in multiples:
            scope.need(size, divisor)
        scope.include("gemm_stream.cuh")
        fed = role.fed or first
        return scope.render(
            "product_then_send.cuh.j2",
            role=role,
            product=fed.product,
            gemm=products.gemm(scope, fed.product, fed.dtype, band=2),  # the last band is copied with nothing beside it
            before=role.fed and role.fed.between and role.fed.between.called(scope, fed.dtype),
            by_caller=bool(step.conditions),
        )

    few_rows = step.domain.typical(product.m) <= products.TILE_ROWS
    return Fusion("sending", [NAME], role.nodes, write, few_rows, one_way=True)


def _exchanges(step: Step) -> dict[int, graph.Exchange]:
    return {at: node for at, node in enumerate(step.nodes) if isinstance(node, graph.Exchange)}


def _is_one_way(step: Step, at: int) -> bool:
    return all(each.op in ("send", "recv", "broadcast") for each in _exchanges(step)[at].transfers)


def _sent(step: Step, at: int) -> graph.Transfer | None:
    """Unless none of these ranks is a broadcast's root."""
    for each in _exchanges(step)[at].transfers if _is_one_way(step, at) else ():
        is_root = any(expression.evaluate(each.peer, point) == point["rank"] for point in step.points)
        if each.send and (each.op == "send" or is_root):
            return each
    return None


def _role(step: Step) -> _Role:
    found = {at: node for at, node in _exchanges(step).items() if _is_one_way(step, at)}
    transfers = [each for node in found.values() for each in node.transfers]
    ops = sorted(each.op for each in transfers)
    if ops not in (["broadcast"], ["send"], ["recv"], ["recv", "send"]) or (len(found) > 1 and not step.conditions):
        raise Misfit("not every rank has one message to send, one to receive, or both at once")
    recv = next((each for each in transfers if each.recv), None)
    at, send = next(((at, each) for at in found if (each := _sent(step, at))), (0, None))
    if not send or not send.send:
        return _Role(frozenset(found), None, recv, None, None)
    if (source := products.fed_by(step, at)) is None:
        raise Misfit("one of the ranks sends something other than a product")

    product, sent = products.product_at(step, source), send.send
    kept = send.recv if send.op == "broadcast" else None
    straight = step.writer(at, sent.buffer) == source and product.out.offset == sent.offset
    if straight and step.readers(source, sent.buffer) != [at] and (not kept or kept.buffer == sent.buffer):
        fed, kept = Feed(product, None, step.dtype(sent)), product.out
    else:
        fed = products.feed(step, product, at, Move("shift", sent, sent, Size.parse(send.count)))
    if not fed.in_place or product.batch != 1 or not step.domain.equal(Size.parse(send.count), count(product.shape)):
        raise Misfit("the product is batched, or changes its layout or type, before it is sent")
    operands = {product.a.buffer, product.b.buffer}
    if (kept and kept.buffer in operands) or (fed.between and fed.between.loop.writes & operands):
        raise Misfit("the result overwrites what the product still reads")
    if send.op == "broadcast" and fed.between and len(fed.between.loop.stores) > 1:
        raise Misfit("the ranks that receive also need the work on their own product")
    if not step.can_join({*fed.nodes, at}, same_conditions=False):
        raise Misfit("other work has to run between the product and the send")
    return _Role(frozenset({*found, *fed.nodes}), send, recv, fed, kept)
