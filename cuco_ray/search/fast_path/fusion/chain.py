"""Collectives and loops that can be cut into the same units, so that a unit depends only on the same unit elsewhere."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cuco_ray.codegen.domain import count
from cuco_ray.model import graph
from cuco_ray.model.dtypes import ITEM_SIZES
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion import indexing
from cuco_ray.search.fast_path.fusion.step import RANKS, Misfit, Move, Step

MAIL_BYTES = 128 << 10  # for each peer: up to this, the mailbox is faster than cells
_ROW_MAIL_BYTES = 32  # for each unit: so little goes by mailbox however many units there are
_FEW_UNITS, _SMALL_UNIT, _LARGE_UNIT = 32, 1 << 14, 1 << 18  # in elements: one block takes a unit
_MAX_MOVES, _MAX_POINTERS = 6, 64  # each move takes scratch buffers, and a kernel's parameters are limited


@dataclass(frozen=True)
class Member:
    """A loop with its axes in the order [shares, units, the rest]."""

    loop: graph.Loop
    by_share: bool
    parts: Size  # the most units that it allows
    across: frozenset[str]  # buffers of which it uses several shares at once


@dataclass(frozen=True)
class Chain:
    step: Step
    units: Size
    moves: dict[int, Move]
    members: dict[int, Member]

    @property
    def nodes(self) -> list[int]:
        return sorted([*self.moves, *self.members])

    def by_mail(self, at: int) -> bool:
        move, typical = self.moves[at], self.step.domain.typical
        size = typical(move.count) * ITEM_SIZES[self.step.dtype(move.send)]
        return size <= MAIL_BYTES or (size <= _ROW_MAIL_BYTES * typical(self.units) and not self.is_flat)

    @property
    def largest(self) -> int:
        """The most elements that a node has in one share."""
        typical = self.step.domain.typical
        found = [typical(move.count) for move in self.moves.values()]
        found += [
            typical(count(indexing.sizes(each.loop.extents))) // (typical(RANKS) if each.by_share else 1)
            for each in self.members.values()
        ]
        return max(found)

    @property
    def widest(self) -> int:
        """The same of a unit."""
        return self.largest // max(self.step.domain.typical(self.units), 1)

    @property
    def is_flat(self) -> bool:
        """Whether a unit is so narrow that vectors span several."""
        return self.widest < 64

    def leads_to(self, first: int, second: int) -> bool:
        nodes = (at for at in self.nodes if first < at and first in self.step.follows[at])
        return any(at == second or (at < second and self.leads_to(at, second)) for at in nodes)


def grown(step: Step, at: int) -> Chain:
    """The exchange with all that can join it."""
    if step.backend != "lsa":
        raise Misfit(f"it needs loads from the peers, which {step.backend} does not have")
    step.move(at)
    order = [at]
    if not (chain := _aligned(step, order)):
        raise Misfit("it works in place on a part of a buffer, or is too large")
    while True:
        for other in sorted(set(range(len(step.nodes))) - set(order), key=lambda other: abs(other - at)):
            if _may_join(step, order, other) and (longer := _aligned(step, [*order, other])):
                order, chain = [*order, other], longer
                break
        else:
            return chain


def _may_join(step: Step, nodes: Sequence[int], other: int) -> bool:
    node = step.nodes[other]
    if isinstance(node, graph.Loop):
        related = any(step.writes[min(at, other)] & step.reads[max(at, other)] for at in nodes)
        return related and not step.differs(*node.extents) and step.can_join([*nodes, other])
    if not isinstance(node, graph.Exchange):
        return False
    try:
        step.move(other)
    except Misfit:
        return False
    return step.can_join([*nodes, other])


def _aligned(step: Step, nodes: Sequence[int]) -> Chain | None:
    """`nodes` are in the order in which they joined, so each loop finds its neighbours' buffers settled."""
    domain = step.domain
    moves = {at: step.move(at) for at in nodes if isinstance(step.nodes[at], graph.Exchange)}
    users = Counter(name for at in nodes for name in step.reads[at] | step.writes[at])
    carried = {name for at in nodes for name in step.writes[at] if users[name] > 1}
    if len(moves) > _MAX_MOVES or users.total() > _MAX_POINTERS:
        return None

    in_shares: dict[str, bool] = {}
    for move in moves.values():
        if move.send.buffer == move.recv.buffer and (move.op != "all_reduce" or move.send.offset != move.recv.offset):
            return None
        sides = ((move.send, move.sent, move.sends_shares), (move.recv, move.received, move.receives_shares))
        for view, elements, shared in sides:
            if view.buffer in carried and (
                not step.is_whole(view, elements) or in_shares.setdefault(view.buffer, shared) != shared
            ):
                return None
    members = {}
    for at in nodes:
        if isinstance(loop := step.nodes[at], graph.Loop):
            touched = sorted((step.reads[at] | step.writes[at]) & carried)
            if not (member := _member(step, loop, touched, in_shares)):
                return None
            members[at] = member
            in_shares |= {name: member.by_share for name in touched if name not in in_shares}

    limits = [move.count for move in moves.values()] + [member.parts for member in members.values()]
    units = min(limits, key=domain.typical)
    if any(domain.quotient(limit, units) is None for limit in limits):
        return None
    chain = Chain(step, units, moves, members)
    return chain if _is_parallel(chain) else None


def _member(step: Step, loop: graph.Loop, touched: Sequence[str], in_shares: dict[str, bool]) -> Member | None:
    domain, known = step.domain, {in_shares[name] for name in touched if name in in_shares}

    def accesses(loop: graph.Loop, across: frozenset[str]) -> list[tuple[Size, Size]]:
        found = []
        for name in touched:
            elements = step.elements(name) / RANKS if name in across else step.elements(name)
            indices = indexing.loads(loop, name) + indexing.stores(loop, name)
            found += [(domain.mod(index, elements) if name in across else index, elements) for index in indices]
        return found

    for by_share in (True, False) if known == {True} else (False,):
        across = frozenset(name for name in touched if in_shares.get(name) and not by_share)
        lead, _ = max(accesses(loop, across), key=lambda access: len(access[0].indices))
        order = indexing.stride_order(loop, domain, lead)
        is_small = domain.typical(count(indexing.sizes(loop.extents))) <= _SMALL_UNIT
        if order and order[-1] != len(order) - 1 and not loop.row_wise and not is_small:
            continue  # neighbouring threads would no longer store side by side
        ordered = indexing.permuted(loop, domain, order)
        found = (indexing.grains(ordered, domain, *access) for access in accesses(ordered, across))
        least = min(found, key=lambda parts: (domain.typical(parts), domain.values(parts).sum()))
        if (parts := domain.quotient(least, RANKS) if by_share else least) is not None:
            return Member(ordered, by_share, parts, across)
    return None


def _is_parallel(chain: Chain) -> bool:
    """A chain must not leave much work to few blocks, unless its rows were as few before."""
    step, units = chain.step, chain.step.domain.typical(chain.units)
    counts = [each for move in chain.moves.values() for each in (move.sent, move.received)]
    counts += [count(indexing.sizes(each.loop.extents)) for each in chain.members.values()]
    rows = [step.domain.typical(count(indexing.outer(m.loop))) for m in chain.members.values() if m.loop.row_wise]
    limit = _LARGE_UNIT if units >= _FEW_UNITS or (units > 1 and units in rows) else _SMALL_UNIT
    return chain.widest <= limit and all(step.domain.at_most(each, 1 << 30) for each in counts)
