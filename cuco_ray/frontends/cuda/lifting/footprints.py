"""What a step does to each element of its buffers, worked out at the `sim` shape for every rank.

That tells inputs from outputs, and what the baseline guarantees of an output. Where an index or a condition is not
known, the step may touch the whole buffer and surely writes none of it, so a doubt never yields a guarantee.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import as_number
from cuco_ray.frontends.cuda.interpreter.state import WORLD_RANK, Access, Effect
from cuco_ray.frontends.cuda.interpreter.terms import RANK, RANKS, Number, Symbol, Term
from cuco_ray.frontends.cuda.interpreter.values import Buffer, Handle
from cuco_ray.frontends.cuda.lifting import algebra
from cuco_ray.frontends.cuda.lifting.sizes import Sizes, dtype_of
from cuco_ray.frontends.cuda.lifting.symbols import Symbols
from cuco_ray.frontends.cuda.lifting.trimming import handles
from cuco_ray.frontends.cuda.operations import OPERATIONS
from cuco_ray.model import dtypes

MAX_POINTS = 1 << 21  # elements of a buffer, or threads and turns of an access, that are looked at one by one
KERNEL_ROUNDINGS = 1024  # allowed for a kernel's own arithmetic: its functions, its cancellations and its short sums


@dataclass(frozen=True)
class Quality:
    """Of the values in some elements."""

    roundings: tuple[tuple[str, Number], ...] = ()  # for each dtype
    repeats: bool = True  # bit for bit, from run to run


@dataclass
class Usage:
    is_written: bool = False
    is_whole: bool = True  # every element is written, on every rank
    reads_old: bool = False  # what it held before the step
    carries: bool = False  # it reads old values that it then replaces
    is_consumed: bool = True  # the step itself reads all that it writes
    is_consumed_somewhere: bool = True  # on one rank at least
    is_same: bool = True  # on all ranks
    is_received: bool = False  # NCCL wrote it last
    is_summand: bool = False  # NCCL reduces it
    quality: Quality = field(default_factory=Quality)


@dataclass(frozen=True)
class Cover:
    """The elements of an access, a row for each rank."""

    may: np.ndarray
    must: np.ndarray


class Footprints:
    def __init__(self, effects: list[Effect], symbols: Symbols, sizes: Sizes) -> None:
        self._effects, self._symbols, self._sizes = effects, symbols, sizes
        self._live = set(map(id, symbols.accesses))
        self.usage = {buffer: Usage() for buffer in sizes.counts}
        self._rows: dict[object, tuple[np.ndarray, bool]] = {}
        for ranks in sizes.ranks:
            self._lengths = {buffer: sizes.at(count, sizes.sim, ranks) or 1 for buffer, count in sizes.counts.items()}
            self._covers = [
                [(a, self._cover(a, ranks)) for a in effect.accesses if id(a) in self._live] for effect in effects
            ]
            self._follow_writes(ranks)
        self.race = self._find_race()
        sent = self._follow_values(Quality())
        if any(effect.name == "ncclRecv" for effect in effects):  # a receive may be written before its send
            self._follow_values(sent)

    def _blank(self, buffer: Buffer, *rows: int, dtype: type = bool) -> np.ndarray:
        length = self._lengths[buffer]
        return np.zeros((*rows, length if length <= MAX_POINTS else 1), dtype)

    def _cover(self, access: Access, ranks: int) -> Cover:
        numbers = tuple(map(self._symbols.resolve, (access.offset, access.size, *access.guards)))
        symbols = frozenset().union(*map(terms.symbols_of, numbers))
        counters = {symbol for symbol in symbols - self._symbols.turns if symbol.kind == "counter"}
        symbols = symbols.union(*(terms.symbols_of(self._symbols.resolve(counter.count or 0)) for counter in counters))
        rows = []
        for rank in range(ranks):
            # Most accesses are the same on every rank, and many at every rank count.
            key = (
                access.buffer,
                self._lengths[access.buffer],
                numbers,
                RANK in symbols and rank,
                RANKS in symbols and ranks,
            )
            if key not in self._rows:
                given = self._grid(counters, {**self._sizes.sim, RANK: rank, RANKS: ranks})  # type: ignore[dict-item]
                self._rows[key] = self._row(access.buffer, numbers, given)
            rows.append(self._rows[key])
        may = np.array([row for row, _ in rows])
        return Cover(may, may & np.array([[is_sure and access.is_certain] for _, is_sure in rows]))

    def _row(self, buffer: Buffer, numbers: tuple[Number, ...], given: dict[Term, Any]) -> tuple[np.ndarray, bool]:
        """The elements that one rank may touch, and whether it surely does."""
        start, length, *tests = (terms.evaluate(number, given) for number in numbers)
        row, item = self._blank(buffer), dtypes.ITEM_SIZES[dtype_of(buffer)]
        taken: Any = np.True_
        for test in (test for test in tests if test is not None):
            taken = taken & (test != 0)
        is_sure = not any(test is None for test in tests)
        if start is None or length is None or len(row) != self._lengths[buffer]:
            is_whole = numbers[0] == 0 and length is not None and np.all(length >= self._lengths[buffer] * item)
            return row | np.any(taken), bool(is_sure and is_whole and np.all(taken))
        start, length, taken = np.broadcast_arrays(start, length, taken)
        start, length = start[taken], length[taken]
        first, last = (
            np.minimum(np.maximum(at, 0), len(row)).astype(int) for at in (start // item, -(-(start + length) // item))
        )
        edges = np.bincount(first, minlength=len(row) + 1) - np.bincount(last, minlength=len(row) + 1)
        return np.cumsum(edges)[:-1] > 0, is_sure

    def _grid(self, counters: set[Symbol], given: dict[Term, Any]) -> dict[Term, Any]:
        """Each counter runs along an axis of its own. One whose count needs another's comes after it."""
        points = 1
        for axis, counter in enumerate(sorted(counters, key=lambda each: len(terms.symbols_of(each.count) & counters))):
            count = None if counter.count is None else terms.evaluate(self._symbols.resolve(counter.count), dict(given))
            if count is not None and points * (count := max(int(np.max(count, initial=0)), 1)) <= MAX_POINTS:
                points *= count
                given[counter] = np.arange(count).reshape((-1, *[1] * axis))
        return given

    def _follow_writes(self, ranks: int) -> None:
        written, unread, stale = ({buffer: self._blank(buffer, ranks) for buffer in self.usage} for _ in range(3))
        for effect, covers in self._in_order():
            for access, cover in covers:
                buffer, usage = access.buffer, self.usage[access.buffer]
                if access.writes:
                    usage.is_written |= bool(cover.may.any())
                    usage.is_received = effect.kind == "nccl"
                    usage.carries |= bool((stale[buffer] & cover.may).any())
                    written[buffer] |= cover.must
                    continue
                stale[buffer] |= cover.may & ~written[buffer]
                unread[buffer] &= ~cover.must
                usage.is_summand |= "reduction" in effect.arguments
            for access, cover in ((access, cover) for access, cover in covers if access.writes):
                unread[access.buffer] |= cover.may
        for buffer, usage in self.usage.items():
            usage.is_whole &= bool(written[buffer].all())
            usage.reads_old |= bool(stale[buffer].any())
            usage.is_consumed &= not unread[buffer].any()
            usage.is_consumed_somewhere &= bool((written[buffer].any(1) & ~unread[buffer].any(1)).any())

    def _find_race(self) -> tuple[Effect, Effect] | None:
        """A write, and a read of it on another stream with no wait in between. One of the two must be sure."""
        pending: dict[Handle, list[tuple[Effect, Buffer, Cover]]] = defaultdict(list)
        for effect, covers in self._in_order():
            if effect.kind in ("wait", "sync"):
                pending.clear()
            for stream in (each for each in handles(effect, "stream")[:1] if not each.is_default):
                plain = [(access, cover) for access, cover in covers if access.is_certain and not access.is_atomic]
                others = (write for each, writes in pending.items() if each is not stream for write in writes)
                for earlier, buffer, written in others:
                    for read in (cover for access, cover in plain if access.buffer is buffer and not access.writes):
                        if ((written.may & read.must) | (written.must & read.may)).any():
                            return earlier, effect
                pending[stream] += [(effect, access.buffer, cover) for access, cover in plain if access.writes]
        return None

    def _in_order(self) -> Iterable[tuple[Effect, list[tuple[Access, Cover]]]]:
        """Within a group, what is sent was there before anything is received."""
        held, depth = [], 0
        for effect, covers in zip(self._effects, self._covers, strict=True):
            depth += {"ncclGroupStart": 1, "ncclGroupEnd": -1}.get(effect.name, 0)
            if depth > 0 and effect.name == "ncclRecv":
                held.append((effect, covers))
                continue
            yield effect, covers
            if depth <= 0:
                yield from held
                held = []
        yield from held

    def _follow_values(self, received: Quality) -> Quality:
        """Returns the quality of what is sent to single peers."""
        qualities = [Quality()]
        levels = {buffer: self._blank(buffer, dtype=int) for buffer in self.usage}  # indices into `qualities`
        same = {buffer: self._blank(buffer) for buffer in self.usage}
        sent = on_host = Quality()
        is_same_on_host = True  # of what the host has read, on which all later work may depend
        for effect, covers in self._in_order():
            reads = [
                (access, cover.may.any(0)) for access, cover in covers if not access.writes and not access.is_atomic
            ]
            found = {level for access, mask in reads for level in np.unique(levels[access.buffer][mask])}
            given = received if effect.name == "ncclRecv" else self._worst(qualities[level] for level in found)
            given = self._worst([given, on_host])
            sent = self._worst([sent, given]) if effect.name == "ncclSend" else sent
            is_same = all(same[access.buffer][mask].all() for access, mask in reads) and self._is_uniform(effect)
            is_same &= is_same_on_host
            if effect.kind == "to_host":
                on_host, is_same_on_host = given, is_same
            if effect.kind == "nccl":
                is_same = OPERATIONS[effect.name].is_shared
            for access, cover in ((access, cover) for access, cover in covers if access.writes):
                may, must, level = cover.may.any(0), cover.must.all(0), levels[access.buffer]
                quality = self._after(effect, access, given, [each.buffer for each, _ in reads])
                must = must & (not access.is_atomic)
                for old in np.unique(level[may & ~must]):
                    qualities.append(self._worst([quality, qualities[old]]))
                    level[may & ~must & (level == old)] = len(qualities) - 1
                qualities.append(quality)
                level[must] = len(qualities) - 1
                kept = same[access.buffer] & (cover.may.all(0) == may)
                same[access.buffer][may] = ((must | kept) & (is_same and not _is_racy(access)))[may]
        for buffer, usage in self.usage.items():
            usage.quality = self._worst(qualities[level] for level in np.unique(levels[buffer]))
            usage.is_same = bool(same[buffer].all())
        return sent

    def _is_uniform(self, effect: Effect) -> bool:
        """Whether every rank does the same to the same values."""
        numbers = [*effect.symbols, *(as_number(value) for value in effect.arguments.values())]
        numbers += [term for access in effect.accesses for term in (access.offset, access.size, *access.guards)]
        varies = any(terms.origins(self._symbols.resolve(number)) & {RANK, WORLD_RANK} for number in numbers)
        return (
            not varies
            and effect.kind != "from_host"
            and not effect.symbols & self._symbols.doubtful
            and _repeats(effect)
        )

    def _worst(self, qualities: Iterable[Quality]) -> Quality:
        roundings: dict[str, Number] = {}
        distinct = list(dict.fromkeys(qualities))
        for dtype, count in (pair for quality in distinct for pair in quality.roundings):
            roundings[dtype] = self._sizes.bounds.larger(roundings.get(dtype, 0), count)
        return Quality(tuple(roundings.items()), all(quality.repeats for quality in distinct))

    def _after(self, effect: Effect, store: Access, given: Quality, sources: list[Buffer]) -> Quality:
        dtype = dtype_of(store.buffer)
        own: list[tuple[str, Number]] = []
        if effect.kind == "nccl":
            reduction = effect.arguments.get("reduction")
            if reduction is not None and repr(reduction) not in ("ncclMax", "ncclMin") and dtypes.is_float(dtype):
                own.append((dtype, RANKS))
        elif effect.computes and not _is_copy(store.value):
            wide = (
                "float64"
                if {dtype, *map(dtype_of, sources)}.isdisjoint(("float32", "float16", "bfloat16"))
                and dtype == "float64"
                else "float32"
            )
            own.append((wide, KERNEL_ROUNDINGS))
            if dtypes.is_float(dtype) and dtypes.ITEM_SIZES[dtype] < 4:
                own.append((dtype, dtypes.ITEM_SIZES[dtype]))
            largest: Number = 1
            for source in sources:
                largest = self._sizes.bounds.larger(largest, self._sizes.counts[source])
            longest: dict[str, Number] = {}
            for cell, length in effect.sums.items():
                bound, kind = self._sizes.bounds.highest(self._symbols.resolve(length)), cell.type.dtype or wide
                longest[kind] = self._sizes.bounds.larger(longest.get(kind, 0), largest if bound is None else bound)
            own += longest.items()
            if store.is_atomic and dtypes.is_float(dtype):
                own.append((dtype, terms.apply("/", largest, self._sizes.counts[store.buffer])))
        roundings = dict(given.roundings)
        for kind, count in own:
            roundings[kind] = algebra.simplified(terms.apply("+", roundings.get(kind, 0), count))
        return Quality(tuple(roundings.items()), given.repeats and _repeats(effect) and not _is_racy(store))


def _repeats(effect: Effect) -> bool:
    """Atomics take effect in any order, and nothing is known of a library."""
    if effect.kind == "library":
        return "repeats" in effect.arguments
    return "atomic" not in effect.arguments


def _is_racy(store: Access) -> bool:
    """Where the data says where to store, two threads may store to one place."""
    return store.is_atomic or any(symbol.kind == "data" for symbol in terms.origins(store.offset))


def _is_copy(value: Number | None) -> bool:
    leaves = terms.parts(value, conditions=False)
    return value is not None and all(
        part.op == "select" or (isinstance(part, Symbol) and part.kind == "data") for part in leaves
    )
