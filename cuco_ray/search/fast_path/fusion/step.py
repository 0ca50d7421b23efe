"""One variant of a step graph while rules claim its nodes: who reads what, and in which order the claims can run."""

import graphlib
import heapq
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cuco_ray.codegen.domain import Domain, Point, count
from cuco_ray.model import expression, graph
from cuco_ray.model.directive import CommBackend
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion import indexing

if TYPE_CHECKING:
    from cuco_ray.search.fast_path.fusion.scope import Scope

RANKS = Size.of("ranks")
AMONG_ALL = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


class Misfit(Exception):
    """A rule has found its pattern, and this is what prevents it."""


@dataclass(frozen=True)
class Move:
    """An exchange in which every rank does the same. A `shift` is a send to `target` and a receive from `source`."""

    op: str
    send: graph.View
    recv: graph.View
    count: Size  # as NCCL means it
    reduction: str = ""
    target: str = ""
    source: str = ""

    @property
    def sends_shares(self) -> bool:
        return self.op in ("reduce_scatter", "all_to_all")

    @property
    def receives_shares(self) -> bool:
        return self.op in ("all_gather", "all_to_all")

    @property
    def sent(self) -> Size:
        return self.count * (RANKS if self.sends_shares else 1)

    @property
    def received(self) -> Size:
        return self.count * (RANKS if self.receives_shares else 1)


@dataclass
class Fusion:
    """Nodes that become one part of the kernel."""

    stem: str  # of its name, and of its knobs' names
    rules: list[str]
    nodes: frozenset[int]
    write: Callable[["Scope"], str]  # its CUDA, once all claims are made
    doubtful: bool = False  # at this size another design is likely to be faster
    one_way: bool = False  # its send and its receive are each a start of their own


@dataclass
class Step:
    variant: graph.Variant
    points: Sequence[Point]
    domain: Domain
    backend: CommBackend
    kept: Collection[str]  # the buffers whose last contents matter
    reachable: Collection[str]  # those that have a window, or can be given one
    # Of CUDA source: under which conditions each node's calls are made. Not all that nodes touch is known then, so
    # none may pass another.
    conditions: Sequence[tuple[tuple[str, ...], ...]] = ()
    tensors: Collection[str] = ()  # the workload's
    siblings: Sequence["Step"] = ()  # the variants that other ranks run beside it
    fusions: list[Fusion] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.nodes, self.buffers = self.variant.nodes, dict(self.variant.buffers)
        self.reads, self.writes = [node.reads for node in self.nodes], [node.writes for node in self.nodes]
        self.follows = [
            {before for before in range(at) if self.conditions or self._conflict(before, at)}
            for at in range(len(self.nodes))
        ]

    def _conflict(self, a: int, b: int) -> bool:
        return bool(self.writes[a] & (self.reads[b] | self.writes[b]) or self.reads[a] & self.writes[b])

    def elements(self, buffer: str) -> Size:
        return count(indexing.sizes(self.buffers[buffer].shape))

    def dtype(self, view: graph.View) -> str:
        return self.buffers[view.buffer].dtype

    def alias(self, buffer: str, wish: str = "") -> str:
        """A new name with that buffer's dtype and shape, for its contents while they lie elsewhere."""
        name = wish or f"{buffer}_part"
        while name in self.buffers:
            name += "_"
        self.buffers[name] = self.buffers[buffer]
        return name

    def is_free(self, at: int) -> bool:
        return not any(at in fusion.nodes for fusion in self.fusions)

    def is_whole(self, view: graph.View, elements: Size) -> bool:
        return view.offset == "0" and self.domain.equal(self.elements(view.buffer), elements)

    def differs(self, *sizes: str) -> bool:
        """Whether any of them does between this variant's ranks."""
        mentioning = [Size.parse(size) for size in sizes if "rank" in size.replace("ranks", "")]
        found = {(*{**p, "rank": 0}.values(), *(size.evaluate(p) for size in mentioning)) for p in self.points}
        return len(found) > len({tuple({**point, "rank": 0}.values()) for point in self.points})

    def is_reachable(self, view: graph.View) -> bool:
        return view.buffer in self.reachable and not self.differs(view.offset)

    def move(self, at: int) -> Move:
        node = self.nodes[at]
        assert isinstance(node, graph.Exchange)
        first, *others = sorted(node.transfers, key=lambda each: each.op != "send")
        if self.differs(*(each.count for each in node.transfers)):
            raise Misfit("its size differs between ranks")
        if first.op in AMONG_ALL and first.send and first.recv:
            return Move(first.op, first.send, first.recv, Size.parse(first.count), first.reduction)
        if first.op not in ("send", "recv"):
            raise Misfit(f"in a {first.op} the ranks have different parts")
        both = not self.siblings and len(others) == 1
        if not both or not first.send or not others[0].recv or not self._are_paired(first, others[0]):
            raise Misfit("the ranks do not each send one message and receive one")
        return Move("shift", first.send, others[0].recv, Size.parse(first.count), "", first.peer, others[0].peer)

    def _are_paired(self, send: graph.Transfer, recv: graph.Transfer) -> bool:
        def answers(point: Point) -> bool:
            peer = expression.evaluate(send.peer, point)
            return expression.evaluate(recv.peer, {**point, "rank": peer}) == point["rank"]

        return self.domain.equal(Size.parse(send.count), Size.parse(recv.count)) and all(map(answers, self.points))

    def writer(self, at: int, buffer: str) -> int | None:
        """The last before that node."""
        return next((before for before in reversed(range(at)) if buffer in self.writes[before]), None)

    def readers(self, at: int, buffer: str) -> list[int] | None:
        """The nodes that use what the node at `at` leaves in the buffer, or None if it must be there."""
        found = []
        for later in range(at + 1, len(self.nodes)):
            if buffer in self.reads[later]:
                found.append(later)
            if buffer in self.writes[later]:
                return found if self.fills(later, buffer) else None
        return None if buffer in self.kept else found

    def fills(self, at: int, buffer: str) -> bool:
        """Whether the node stores each element, once."""
        node, elements = self.nodes[at], self.elements(buffer)
        if isinstance(node, graph.Loop):
            stores = [store for store in node.stores if store.buffer == buffer]
            index = indexing.stores(node, buffer)[0]
            plain = len(stores) == 1 and not stores[0].adds
            return plain and indexing.covers(node, self.domain, index, elements, per_row=stores[0].per_row)
        if isinstance(node, graph.Exchange):
            views = [each.recv for each in node.transfers if each.recv and each.op in (*AMONG_ALL, "recv")]
        else:
            views = list(node.outputs) if not isinstance(node, graph.Opaque) else []
        return any(v.buffer == buffer and self.is_whole(v, count(indexing.sizes(v.shape))) for v in views)

    def can_join(self, nodes: Iterable[int], *, same_conditions: bool = True) -> bool:
        """Whether they are free, and nothing else has to run between them."""
        group = frozenset(nodes)
        if same_conditions and self.conditions and len({each for at in group for each in self.conditions[at]}) > 1:
            raise Misfit("the calls are made under different conditions, or in different loops")
        return all(map(self.is_free, group)) and bool(self.order(group))

    def order(self, extra: frozenset[int] = frozenset()) -> list[frozenset[int]]:
        """Each fusion's nodes and each other node, as near to the user's order as can be. Empty if there is none."""
        groups = {at: frozenset([at]) for at in range(len(self.nodes))}
        groups |= {at: group for group in (extra, *(fusion.nodes for fusion in self.fusions)) for at in group}
        first = {at: min(group) for at, group in groups.items()}
        sorter = graphlib.TopologicalSorter[int]()
        for at, earlier in enumerate(self.follows):
            sorter.add(first[at], *{first[before] for before in earlier} - {first[at]})
        try:
            sorter.prepare()
        except graphlib.CycleError:
            return []
        ready: list[int] = []
        found = []
        while sorter.is_active():
            for at in sorter.get_ready():
                heapq.heappush(ready, at)
            found.append(groups[at := heapq.heappop(ready)])
            sorter.done(at)
        return found
