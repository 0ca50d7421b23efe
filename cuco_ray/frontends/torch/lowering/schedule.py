"""From one loop for each stored tensor to few kernels: needless copies go, and loops over the same elements merge."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

from cuco_ray.codegen.domain import ZERO, Shape, count
from cuco_ray.frontends.torch.lowering.builder import Builder, Loop, Node, Store
from cuco_ray.frontends.torch.lowering.terms import Expr, Substitution
from cuco_ray.model import graph
from cuco_ray.model.size import Size

MAX_MERGED_TERMS, MAX_MERGED_BUFFERS = 256, 24
_WINDOW = 32  # how far back a loop looks for another to merge with


@dataclasses.dataclass(frozen=True)
class _Entry:
    node: Node
    reads: set[str]
    writes: set[str]

    @staticmethod
    def of(node: Node) -> "_Entry":
        return _Entry(node, node.reads, node.writes)

    def touches(self, buffer: str) -> bool:
        return buffer in self.reads or buffer in self.writes

    def conflicts(self, other: "_Entry") -> bool:
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)


class Scheduler:
    def __init__(self, builder: Builder, inputs: Collection[str], outputs: Collection[str]) -> None:
        self._b, self._domain = builder, builder.domain
        self._tensors, self._outputs = {*inputs, *outputs}, set(outputs)
        self._entries = [_Entry.of(node) for node in builder.nodes]

    def run(self) -> list[Node]:
        self._drop_unused()
        self._drop_copies()
        self._merge()
        self._drop_unused()
        self._drop_copies()
        self._reduce_in_place()
        return [self._straightened(e.node) if isinstance(e.node, Loop) else e.node for e in self._entries]

    def _drop_unused(self) -> None:
        needed, kept = set(self._outputs), []
        for entry in reversed(self._entries):
            if isinstance(loop := entry.node, Loop) and not entry.writes <= needed:
                stores = [store for store in loop.stores if store.buffer in needed]
                entry = _Entry.of(self._without_rows(Loop(loop.extents, stores, loop.lines)))
            if isinstance(entry.node, graph.Exchange) or entry.writes & needed:  # peers count on every exchange
                needed |= entry.reads
                kept.append(entry)
        self._entries = kept[::-1]

    def _without_rows(self, loop: Loop) -> Loop:
        """A loop may lose its last reduction. What is stored once a row then needs no columns."""
        if loop.row_wise or not loop.stores or not all(store.per_row for store in loop.stores):
            return loop
        return Loop(loop.extents[:-1], [dataclasses.replace(s, per_row=False) for s in loop.stores], loop.lines)

    def _copied(self, node: Node) -> tuple[str, str] | None:
        """The source and the target, if the node only copies a whole buffer."""
        if not isinstance(node, Loop) or len(node.stores) != 1:
            return None
        (store,) = node.stores
        value = store.value
        if not store.whole or value.op != "load" or value.masks or value.size != store.index:
            return None
        sizes = (count(self._b.buffers[name].shape) for name in (value.text, store.buffer))
        return (value.text, store.buffer) if self._domain.equal(*sizes) else None

    def _drop_copies(self) -> None:
        at = 0
        while at < len(self._entries):
            pair = self._copied(self._entries[at].node)
            if pair and (pair[0] == pair[1] or self._can_continue(at, *pair)):
                del self._entries[at]
                self._rename(pair[1], pair[0])
            elif pair and self._can_begin(at, *pair):
                del self._entries[at]
                self._rename(*pair)
            else:
                at += 1

    def _can_continue(self, at: int, source: str, target: str) -> bool:
        """Whether the target can be the source's memory, which nobody needs any more."""
        later = self._entries[at + 1 :]
        if target in self._tensors or any(entry.touches(target) for entry in self._entries[:at]):
            return False
        uses = [number for number, entry in enumerate(later) if entry.touches(source)]
        if source not in self._tensors:
            return not uses
        # An input that is updated in place is free until its last copy.
        if len(uses) != 1 or source in later[uses[0]].reads or not self._copied(later[uses[0]].node):
            return False
        return not any(entry.touches(target) for entry in later[uses[0] + 1 :])

    def _can_begin(self, at: int, source: str, target: str) -> bool:
        """Whether the source can be the target's memory, which nobody needs yet."""
        earlier, later = self._entries[:at], self._entries[at + 1 :]
        if source in self._tensors or any(source in entry.writes for entry in later):
            return False
        if any(target in entry.writes for entry in later) and any(source in entry.reads for entry in later):
            return False
        first, *others = earlier[next(number for number, entry in enumerate(earlier) if entry.touches(source)) :]
        if any(entry.touches(target) for entry in others) or target in first.writes:
            return False
        return target not in first.reads or self._works_in_place(first.node, source, target)

    def _works_in_place(self, node: Node, written: str, read: str) -> bool:
        if isinstance(node, Loop):
            return all(self._reads_own_element(node, s, read) for s in node.stores if s.buffer == written)
        if not isinstance(node, graph.Exchange) or node.transfers[0].op not in ("all_reduce", "broadcast"):
            return False
        send, recv = node.transfers[0].send, node.transfers[0].recv
        return bool(send and recv and send.offset == recv.offset)

    def _reads_own_element(self, loop: Loop, store: Store, buffer: str) -> bool:
        """Whether the thread that stores an element is the only one to load it."""
        loads = [term.size for term in loop.terms if term.op == "load" and term.text == buffer]
        return store.whole and not store.per_row and all(index == store.index for index in loads)

    def _reduce_in_place(self) -> None:
        """As the user's all_reduce does, which leaves more of the cache to what follows."""
        for at in range(len(self._entries)):
            node = self._entries[at].node
            if isinstance(node, graph.Exchange) and node.transfers[0].op == "all_reduce":
                (source,), (target,) = node.reads, node.writes
                sizes = [count(self._b.buffers[name].shape) for name in (source, target)]
                whole = all(self._domain.equal(size, Size.parse(node.transfers[0].count)) for size in sizes)
                if whole and source not in self._tensors and self._can_continue(at, source, target):
                    self._rename(target, source)

    def _rename(self, old: str, new: str) -> None:
        for at, entry in enumerate(self._entries):
            if entry.touches(old) and old != new:
                self._entries[at] = _Entry.of(self._renamed(entry.node, old, new))

    def _renamed(self, node: Node, old: str, new: str) -> Node:
        def view(each: graph.View | None) -> graph.View | None:
            return each.model_copy(update={"buffer": new}) if each and each.buffer == old else each

        if isinstance(node, Loop):
            change = Substitution(self._b.terms, self._domain.axes(node.extents), renamed={old: new})
            stores = [dataclasses.replace(s, buffer=new) if s.buffer == old else s for s in node.stores]
            return Loop(node.extents, _changed(stores, change), node.lines)
        if isinstance(node, graph.Exchange):
            transfers = (t.model_copy(update={"send": view(t.send), "recv": view(t.recv)}) for t in node.transfers)
            return node.model_copy(update={"transfers": tuple(transfers)})
        views = {"inputs": tuple(map(view, node.inputs)), "outputs": tuple(map(view, node.outputs))}
        return node.model_copy(update=views)

    def _merge(self) -> None:
        done: list[_Entry] = []
        for entry in self._entries:
            done.append(entry)
            at: int | None = len(done) - 1
            while at is not None and isinstance(done[at].node, Loop):
                at = self._merge_back(done, at)
        self._entries = done

    def _merge_back(self, entries: list[_Entry], at: int) -> int | None:
        """Merge the loop at `at` with an earlier one, and say where the result is."""
        second = entries[at]
        for before in range(at - 1, max(at - _WINDOW, -1), -1):
            first, between = entries[before], entries[before + 1 : at]
            related = (first.reads | first.writes) & second.reads
            if not related or not isinstance(first.node, Loop) or not isinstance(second.node, Loop):
                continue
            rises = not any(second.conflicts(entry) for entry in between)
            if (rises or not any(first.conflicts(entry) for entry in between)) and (
                merged := self._merged(first.node, second.node)
            ):
                entries[before if rises else at] = _Entry.of(merged)
                del entries[at if rises else before]
                return before if rises else at - 1
        return None

    def _merged(self, first: Loop, second: Loop) -> Loop | None:
        if first.writes & second.writes:
            return None
        rows = first if first.row_wise else second if second.row_wise else None
        extents = rows.extents if rows else max(first.extents, second.extents, key=len)
        early = self._over(first, extents, bool(rows), {})
        forwarded = {(s.buffer, s.index): s.value for s in early or () if s.whole}
        late = early and self._over(second, extents, bool(rows), forwarded)
        if not early or not late:
            return None
        before, after = Loop(extents, early), Loop(extents, late)
        merged = Loop(extents, early + late, first.lines | second.lines)
        # What `second` took from `first` may load a buffer that `first` updates in place. That is no new load.
        own = [term for term in self._own_terms(second, extents, bool(rows)) if term.op == "load"]
        if any(term.text in first.writes and (term.text, term.size) not in forwarded for term in own):
            return None
        if not all(self._reads_own_element(merged, s, s.buffer) for s in merged.stores if s.buffer in merged.reads):
            return None
        shares = any(term.op == "load" for term in set(before.terms) & set(after.terms)) or first.writes & second.reads
        small = len(merged.terms) <= MAX_MERGED_TERMS and len(merged.reads | merged.writes) <= MAX_MERGED_BUFFERS
        return merged if shares and small else None

    def _own_terms(self, loop: Loop, extents: Shape, row_wise: bool) -> list[Expr]:
        return Loop(tuple(extents), self._over(loop, extents, row_wise, {}) or []).terms

    def _over(
        self, loop: Loop, extents: Shape, row_wise: bool, forwarded: dict[tuple[str, Size], Expr]
    ) -> list[Store] | None:
        """The loop's stores over the axes of `extents`, if it can run there."""
        domain, axes, stores = self._domain, self._domain.axes(extents), loop.stores
        if loop.row_wise:
            if not domain.equal(loop.extents[-1], extents[-1]) or not self._as_many(loop.extents[:-1], extents[:-1]):
                return None
            index = (*domain.reshaped(axes[:-1], extents[:-1], loop.extents[:-1]), axes[-1])
        elif self._as_many(loop.extents, extents):
            index = domain.reshaped(axes, extents, loop.extents)
        elif row_wise and self._as_many(loop.extents, extents[:-1]):
            index = domain.reshaped(axes[:-1], extents[:-1], loop.extents)
            stores = [dataclasses.replace(store, per_row=True) for store in stores]
        else:
            return None
        return _changed(stores, Substitution(self._b.terms, index, forwarded=forwarded))

    def _as_many(self, a: Shape, b: Shape) -> bool:
        return self._domain.equal(count(a), count(b))

    def _straightened(self, loop: Loop) -> Loop:
        """With axes split where an index divides them, and joined where no index tells them apart."""
        loop = self._regrouped(loop, lambda extents: [n for n in extents if not self._domain.equal(n, 1)])
        for _ in range(8):
            if not (change := self._split(loop)):
                break
            loop = self._regrouped(loop, change)
        for axis in reversed(range(1, len(loop.extents) - loop.row_wise)):
            joined = self._regrouped(loop, lambda n, at=axis: [*n[: at - 1], n[at - 1] * n[at], *n[at + 1 :]])  # type: ignore[misc]
            loop = joined if _divisions(joined) <= _divisions(loop) else loop
        return loop

    def _split(self, loop: Loop) -> Callable[[Shape], Shape] | None:
        free = len(loop.extents) - loop.row_wise
        for atom in (atom for size in _sizes(loop) for atom in size.atoms() if atom.op in ("//", "%")):
            if (axis := atom.args[0].atom) and axis.op == "index" and axis.name[1:].isdigit():
                at, inner = int(axis.name[1:]), atom.args[1]
                if at < free and (outer := self._domain.quotient(loop.extents[at], inner)):
                    return lambda extents: [*extents[:at], outer, inner, *extents[at + 1 :]]
        return None

    def _regrouped(self, loop: Loop, change: Callable[[Shape], Shape]) -> Loop:
        """`change` leaves a row's own axis alone."""
        kept = loop.extents[-1:] if loop.row_wise else ()
        old = loop.extents[: len(loop.extents) - len(kept)]
        extents = (*(new := tuple(change(old))), *kept)
        axes = self._domain.axes(extents)
        index = (*self._domain.reshaped(axes[: len(new)], new, old), *axes[len(new) :])
        return Loop(extents, _changed(loop.stores, Substitution(self._b.terms, index)), loop.lines)


def _changed(stores: Sequence[Store], change: Substitution) -> list[Store]:
    return [dataclasses.replace(s, index=change.size(s.index), value=change(s.value)) for s in stores]


def _sizes(loop: Loop) -> list[Size]:
    return [s.index for s in loop.stores] + [size for term in loop.terms for size in (term.size or ZERO, *term.masks)]


def _divisions(loop: Loop) -> int:
    return len({atom for size in _sizes(loop) for atom in size.atoms() if atom.indices and atom.op in ("//", "%")})
