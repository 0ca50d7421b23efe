"""A chain as one kernel of relay.cuh: where each buffer's piece lies, and which stages come between two meetings."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from cuco_ray.codegen.cxx import c_type
from cuco_ray.codegen.domain import ONE, ZERO, count
from cuco_ray.codegen.functor import BYTES_IN_FLIGHT, Form, Functor, batch_for, functor
from cuco_ray.model import graph
from cuco_ray.model.dtypes import ITEM_SIZES
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion import caching, indexing
from cuco_ray.search.fast_path.fusion.chain import Chain
from cuco_ray.search.fast_path.fusion.rules import needless_barriers
from cuco_ray.search.fast_path.fusion.scope import Scope
from cuco_ray.search.fast_path.fusion.step import RANKS, Fusion, Move

_FLAT_GRAIN = 64  # so that pieces start on a cache line
_MANY_TERMS = 96  # with more, a functor needs more than the 64 registers that 1024 threads leave it


@dataclass(eq=False)
class _Array:
    """A `Whole` or `Cells` of the kernel."""

    name: str
    type: str
    width: str
    shares: str
    bytes: int  # of all units, at the timed size
    memory: str = ""  # none for cells
    uses: list[int] = field(default_factory=list)  # of cells: the levels from the first store to the peers' last load
    sets: int = 1
    held: bool = False  # in shared memory


@dataclass(frozen=True)
class _Span:
    array: _Array
    seen: str = ""  # as a collective delivers it: all_gather, all_to_all or shift
    source: str = ""


@dataclass(frozen=True)
class _Stage:
    level: int  # how many trips between the ranks come before it
    node: int
    kind: str
    reads: set[str]
    writes: set[str]
    values: dict[str, Any]


def fusion(chain: Chain, rules: list[str]) -> Fusion:
    made = Fusion("relaying", rules, frozenset(chain.nodes), lambda scope: _Writer(chain, made, scope).write())
    return made


def is_pulled(chain: Chain, at: int) -> bool:
    """Whether the peers read what is sent where an earlier kernel has left it."""
    step, send = chain.step, chain.moves[at].send
    untouched = not any(send.buffer in step.writes[other] for other in chain.nodes if other != at)
    return step.is_reachable(send) and untouched and not chain.by_mail(at)


class _Writer:
    def __init__(self, chain: Chain, made: Fusion, scope: Scope) -> None:
        self.chain, self.made, self.scope, self.step = chain, made, scope, chain.step
        self.arrays: dict[object, _Array] = {}
        self.stages: list[_Stage] = []
        self.mails: list[dict[str, str]] = []
        self.peers: dict[str, str] = {}
        self.passes: list[dict[str, Any]] = []
        self.multiples: set[Size] = set()
        self.meetings: list[int] = []  # the levels that one precedes, once for each exchange that needs it
        self.pulled: dict[int, _Array] = {}
        self.loaded: dict[int, dict[str, _Span]] = defaultdict(dict)  # by loop and buffer: where it lies instead
        self.stored: dict[int, dict[str, _Span]] = defaultdict(dict)
        self.start: dict[int, int] = {}
        self.end: dict[int, int] = {}
        self.inputs = caching.held_inputs(chain)
        self.letters = caching.held_mail(chain, lambda at: bool(self._usual(chain.members[at].loop).columns))
        for at in chain.nodes:
            self.start[at] = max((self.end[before] for before in self.step.follows[at] & self.end.keys()), default=0)
            self.end[at] = self.start[at] + (self._trips(at) if at in chain.moves else 0)

    def _trips(self, at: int) -> int:
        if self.chain.by_mail(at):
            return 1
        return (self.chain.moves[at].op == "all_reduce") + (not is_pulled(self.chain, at))

    def write(self) -> str:
        chain, scope = self.chain, self.scope
        for at, move in sorted(chain.moves.items()):
            (self._by_mail if chain.by_mail(at) else self._by_cells)(at, move)
        for at in sorted(chain.members):
            self._pass(at)
        for cells in (array for array in self.arrays.values() if not array.memory and array.uses):
            cells.sets = 1 if any(not min(cells.uses) < level <= max(cells.uses) for level in self.meetings) else 2
        still_read = [at for at, array in self.pulled.items() if max(array.uses) >= max(self.meetings, default=0)]
        meet_last = not all(needless_barriers.meets_again(self.step, self.made, chain.moves[at]) for at in still_read)
        shares_a_trip = len({self.end[at] for at in chain.moves if self._trips(at)}) < sum(
            map(bool, map(self._trips, chain.moves))
        )
        if (self.pulled and not meet_last) or shares_a_trip:
            self.made.rules.append(needless_barriers.NAME)

        scope.include("relay_mail.cuh" if self.mails else "relay.cuh")
        stages, footprint = self._in_order(), caching.footprint(chain)
        held = self._held_bytes()
        scope.agree(chain.units, footprint, held, chain.is_flat, meet_last)
        scope.agree(*((a.type, a.width, a.shares, a.sets) for a in self.arrays.values() if not a.memory))
        scope.agree(*((mail["type"], mail["width"]) for mail in self.mails))
        scope.agree(*(stage["kind"] for stage in stages if stage["kind"] not in ("loop", "sync")))
        return scope.render(
            "relay.cuh.j2",
            units=scope.host(chain.units),
            bytes=scope.host(footprint),
            grain=_FLAT_GRAIN if chain.is_flat else 1,
            held=held,
            loaded=[self._held(name).array for name in self.inputs],
            arrays=list(self.arrays.values()),
            passes=self.passes,
            mails=self.mails,
            peers=self.peers,
            stages=stages,
            multiples=sorted(scope.host(size) for size in self.multiples),
            meet_first=bool(self.pulled),
            meet_last=meet_last,
            **self._knobs(),
        )

    def _knobs(self) -> dict[str, str]:
        chain, knob = self.chain, self.scope.knob
        loops = [member.loop for member in chain.members.values()]
        held = sum(caching.unit_bytes(chain, name) for name in self.inputs)
        if self.step.domain.typical(chain.units) <= 128 and chain.widest >= 2048:
            threads, resident = 512, 512
        else:  # small blocks hide each other's waits within a row
            threads = 512 if held > 64 << 10 else 128 if held < 40 << 10 and any(x.row_wise for x in loops) else 256
            keeps_rows = held or any(each["called"].functor.kept > 1 for each in self.passes)
            resident = 512 if any(len(x.terms) > _MANY_TERMS for x in loops) else 768 if keeps_rows else 1024
        cells = sum(array.bytes for array in self.arrays.values() if not array.memory)
        piece_kib = caching.piece_kib(chain, cells, threads)
        self.scope.agree(threads, resident, piece_kib)
        found = {
            "threads": knob("threads", threads, (64, 128, 256, 512, 1024)),
            "resident": knob("resident", resident, (512, 768, 1024, 1280), "threads on an SM"),
            "piece_kib": knob("piece_kib", piece_kib, caching.PIECE_KIB, "what a block touches for a piece"),
        }
        if self.inputs or self.letters:
            found["shared_kib"] = knob("shared_kib", 200, (0, 100, 164, 200, 228), "of an SM, for what it holds")
        return found

    def _held_bytes(self) -> str:
        """Of a unit."""
        step = self.step
        sizes = [step.elements(b) * ITEM_SIZES[step.buffers[b].dtype] for b in (*self.inputs, *self.letters)]
        return self.scope.host(sum(sizes, ZERO) / self.chain.units) if sizes else ""

    def _held(self, buffer: str) -> _Span:
        memory, key = self.scope.pointer(buffer), (buffer, "held")
        array = self._array(key, f"{buffer}_held", buffer, self.step.elements(buffer), False, memory)
        array.held = True
        return _Span(array)

    def _usual(self, loop: graph.Loop) -> Functor:
        """As a kernel of its own would have it."""
        step = self.step
        return functor(loop, step.buffers, step.domain, self.scope.dims, {b: b for b in loop.reads | loop.writes})

    def _array(self, key: object, wish: str, buffer: str, share: Size, in_shares: bool, memory: str = "") -> _Array:
        if key not in self.arrays:
            name, dtype = self.scope.names.new(wish), self.step.buffers[buffer].dtype
            size = self.step.domain.typical(share * (RANKS if in_shares else ONE)) * ITEM_SIZES[dtype]
            width = self.scope.host(self.step.domain.quotient(share, self.chain.units) or ONE)
            self.arrays[key] = _Array(name, c_type(dtype), width, "ranks" if in_shares else "1", size, memory)
        return self.arrays[key]

    def _whole(self, view: graph.View, share: Size, in_shares: bool, *, written: bool = False) -> _Span:
        if view.buffer in self.letters:
            return self._held(view.buffer)
        memory, key = self.scope.pointer(view, written=written), (view.buffer, view.offset, share, in_shares)
        return _Span(self._array(key, f"{view.buffer}_whole", view.buffer, share, in_shares, memory))

    def _cells(self, at: int, view: graph.View, in_shares: bool, side: str) -> _Array:
        return self._array((at, side), f"{view.buffer}_{side}", view.buffer, self.chain.moves[at].count, in_shares)

    def _stage(self, level: int, at: int, kind: str, *, to: _Span | None, source: _Span, **values: Any) -> None:
        move = self.chain.moves[at]
        reads, writes = {source.array.name, move.send.buffer}, {to.array.name} if to else set()
        writes |= {move.recv.buffer} if to and to.array.memory else set()
        self.stages.append(_Stage(level, at, kind, reads, writes, {"to": to, "source": source, "move": move, **values}))

    def _by_mail(self, at: int, move: Move) -> None:
        source = self._whole(move.send, move.count, move.sends_shares)
        to = self._whole(move.recv, move.count, move.receives_shares, written=True)
        name = self.scope.names.new(f"{move.send.buffer}_mail")
        self.mails.append({"name": name, "type": source.array.type, "width": source.array.width})
        peers = {"target": move.target and self._peer(move.target), "sender": move.source and self._peer(move.source)}
        self._stage(self.start[at], at, "post", to=None, source=source, mail=name, **peers)
        self._stage(self.end[at], at, "collect", to=to, source=source, mail=name, **peers)

    def _peer(self, rank: str) -> str:
        """The name of a parameter of the kernel that holds it."""
        name = self.scope.names.new("peer")
        self.peers[name] = self.scope.host(rank)
        return name

    def _by_cells(self, at: int, move: Move) -> None:
        level, users = self.start[at], self._users(at, move)
        if is_pulled(self.chain, at):
            window = self.scope.window(move.send)
            key, wish = (at, "pulled"), f"{move.send.buffer}_shared"
            source = self.pulled[at] = self._array(key, wish, move.send.buffer, move.count, move.sends_shares, window)
        else:
            source, maker = self._cells(at, move.send, move.sends_shares, "cells"), self._maker(at, move)
            if maker is None:
                send = self._whole(move.send, move.count, move.sends_shares)
                streams = "false", self._streams(at, move.send.buffer)
                self._stage(level, at, "copy", to=_Span(source), source=send, streams=streams)
            else:
                self.stored[maker][move.send.buffer] = _Span(source)
            source.uses.append(level if maker is None else self.start[maker])
            self.meetings.append(level := level + 1)
        source.uses.append(level)

        def recv() -> _Span:
            return self._whole(move.recv, move.count, move.receives_shares, written=True)

        last = max((self.start[user] for user in users), default=self.end[at])
        if move.op == "reduce_scatter":
            result = _Span(self._cells(at, move.recv, False, "sums")) if users else recv()
            self._stage(level, at, move.op, to=result, source=_Span(source))
        elif move.op == "all_reduce":
            result = _Span(self._cells(at, move.recv, False, "sums") if source.memory else source)
            result.array.uses += [level, last] if source.memory else []
            self._stage(level, at, move.op, to=result, source=_Span(source))
            self.meetings.append(level + 1)
        else:
            result = _Span(source, move.op, move.source and self._peer(move.source))
            source.uses.append(last)
        for user in users:
            self.loaded[user][move.recv.buffer] = result
        if not users and move.op != "reduce_scatter":
            streams = self._streams(at, move.recv.buffer), "false"
            self._stage(self.end[at], at, "copy", to=recv(), source=result, streams=streams)

    def _maker(self, at: int, move: Move) -> int | None:
        """The loop that can store what is sent straight into the cells."""
        step, buffer = self.step, move.send.buffer
        writer = step.writer(at, buffer)
        if writer is None or writer not in self.chain.members or buffer in self.chain.members[writer].across:
            return None
        return writer if step.fills(writer, buffer) and step.readers(writer, buffer) == [at] else None

    def _users(self, at: int, move: Move) -> list[int]:
        """The loops that use the result, if they are all here and need it in no other place."""
        readers, members = self.step.readers(at, move.recv.buffer) or [], self.chain.members
        here = all(reader in members and move.recv.buffer not in members[reader].across for reader in readers)
        return readers if here else []

    def _pass(self, at: int) -> None:
        member, step, scope = self.chain.members[at], self.step, self.scope
        loaded = {name: step.alias(name, f"{name}_in") for name in self.loaded[at]}
        stored = {name: step.alias(name, f"{name}_out") for name in self.stored[at]}
        spans = {loaded[name]: span for name, span in self.loaded[at].items()}
        spans |= {stored[name]: span for name, span in self.stored[at].items()}
        loop = indexing.renamed(member.loop, loaded=loaded, stored=stored)
        spans |= {name: self._held(name) for name in self.letters if name in loop.reads | loop.writes}
        for name, indices in ((name, loops[at]) for name, loops in self.inputs.items() if at in loops):
            spans[rows := step.alias(name, f"{name}_rows")] = self._held(name)
            loop = indexing.renamed(loop, loaded={name: rows}, only=indices)
        share = count(indexing.outer(loop)) / (RANKS if member.by_share else ONE)
        whole_vectors = share if self.chain.is_flat else share / self.chain.units
        usual = self._usual(loop)
        lanes = usual.lanes[0]
        if not usual.columns and usual.fetched > BYTES_IN_FLIGHT:
            lanes = min(lanes, 4)  # or it runs out of registers
        if not usual.columns and step.domain.typical(whole_vectors) % lanes:
            lanes = 1
        is_minor = 8 * step.domain.typical(count(indexing.sizes(loop.extents))) < self.chain.largest
        if is_minor and any("cdiv" in str(size) for size in usual.needs):
            lanes = 1  # a few partial sums, whose number must not keep the other loops from their vectors
        types = {
            name: f"StreamingIf<{knob}, {'const ' * (name not in loop.writes)}{c_type(step.buffers[name].dtype)}>"
            for name in sorted((loop.reads | loop.writes) - spans.keys())
            if (knob := self._streams(at, name)) != "false"
        }
        called = scope.functor(loop, Form(lanes, split=True, quick=True, types=types), dict.fromkeys(spans, "nullptr"))
        made = called.functor
        if made.lanes[0] > 1:
            # The kernel has one switch for all its loops: whether 8 divides these.
            needs = made.needs | (set() if made.columns else {whole_vectors})
            self.multiples |= {size * (8 // made.lanes[0]) for size in needs if size.number is None}
        name = scope.names.new(f"pass{len(self.passes) + 1}")
        self.passes.append({"name": name, "called": called, "by_share": member.by_share})
        batch = batch_for(made.fetched) if not loop.row_wise else 1
        last, strip = step.domain.typical(count(indexing.sizes(loop.extents[-1:]))), 32 * made.lanes[0] * batch
        along = min(batch, made.lanes[0]) > 1 and (last % strip == 0 or last >= 8 * strip)
        values = {
            "name": name,
            "called": called,
            "batch": batch,
            "flag": made.kept or (along and not caching.is_small(self.chain)),
            "bound": [(called.fields[buffer], span) for buffer, span in spans.items()],
        }
        reads, writes = ({spans[b].array.name if b in spans else b for b in each} for each in (loop.reads, loop.writes))
        reads |= member.loop.reads & self.inputs.keys()  # rows that do not fit in shared memory are read where they lie
        self.stages.append(_Stage(self.start[at], at, "loop", reads, writes, values))

    def _in_order(self) -> list[dict[str, Any]]:
        """With a meeting where the peers must have come as far, and a barrier where the block's own threads must."""
        found: list[dict[str, Any]] = []
        pending, reads, writes = sorted(set(self.meetings)), set[str](), set[str]()
        for stage in sorted(self.stages, key=lambda stage: (stage.level, stage.node)):
            if pending and pending[0] <= stage.level:
                found += [{"kind": "meet"} for level in pending if level <= stage.level]
                pending, reads, writes = [level for level in pending if level > stage.level], set(), set()
            elif stage.writes & (reads | writes) or stage.reads & writes:
                found.append({"kind": "sync"})
                reads, writes = set(), set()
            found.append({"kind": stage.kind, **stage.values})
            reads, writes = reads | stage.reads, writes | stage.writes
        return found

    def _streams(self, at: int, buffer: str) -> str:
        """As a constant of the kernel."""
        if not caching.streams(self.chain, at, buffer):
            return "false"
        return self.scope.knob("streaming", 1, (0, 1), "what is used once leaves L2 first")
