"""Runs the code that the listed shapes reach, at shapes that are small enough for the simulator.

A miniature keeps a shape's remainders. Scouting, a partial run of the shape itself with no data, shows which code that
leaves out, and the shape is then shrunk for as long as it still reaches that code.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from cuco_ray.backends import headers
from cuco_ray.backends.sim import wire
from cuco_ray.backends.sim.inspection import MAX_BYTES_PER_RANK, Failed, Inspection
from cuco_ray.backends.sim.ladder import MINIATURE_BYTES, Dims, Ladder
from cuco_ray.backends.sim.lines import files_of, inlined_at, nearest_own_lines, own_sites
from cuco_ray.backends.sim.simulation import UNCHECKED
from cuco_ray.errors import InputError
from cuco_ray.judge import plan
from cuco_ray.judge.finding import Finding

_SPARE_BYTES = 8 << 20  # the most for a shape that need not be run
_SCOUTED_BYTES = 900 << 20  # of address space; the runtime has 2 GiB, for scratch too
_MOST_LAUNCHES = 12
_WAVES_BYTES = 2 << 20
_TIMED_SCOUT, _BOUNDS_SCOUT, _OTHER_SCOUT = 0.25, 0.1, 0.03  # seconds of work for each launch
_BUDGET, _SPARE_RUN = 2, 20  # times sim.probe_seconds: for all shapes that are not timed, and for one run of one
_STRETCH, _STRETCH_RUN = 8, 4  # how many times longer a dimension gets, if that takes at most so many sim.probe_seconds
_ASKS_FOR_ROOM = re.compile("MaxSharedMemoryPer|sharedMemPer")


@dataclass(frozen=True)
class Scout:
    sms: int
    seconds: float
    host_only: bool = False
    budget: float = _BUDGET  # times sim.probe_seconds, for a run of what it finds


@dataclass(frozen=True)
class Reached:
    blocks: frozenset[int] = frozenset()
    shared: frozenset[int] = frozenset()  # sites that synchronise or touch a peer, or that the simulator cannot run
    strays: bool = False  # an access was out of bounds

    def has(self, sites: frozenset[int]) -> bool:
        return sites <= self.blocks | self.shared


class Branches:
    def __init__(self, inspection: Inspection) -> None:
        self._inspection, self._setup = inspection, inspection.setup
        self._scouted: dict[object, Reached | None] = {}
        self._settled = set[int]()  # code that has had its chance, and may depend on the data
        self._allowance = inspection.job.sim.seconds / 3
        self._limit = inspection.work + self._allowance
        self._followed: dict[str, None] = {}
        self._stand_ins: dict[str, None] = {}
        self._large = large = [name for name in self._setup.listed if name not in self._setup.small]
        timed = [name for name in inspection.job.shapes if name in large]
        self._timed = timed or [name for name in large if name == "default"]

    def check_timed(self, real_sms: int) -> None:
        for name in self._timed:
            self._cover(name, self._setup.home.ranks, real_sms)

    def check_long_loops(self) -> None:
        """Each dimension in turn far beyond the miniature's: a ring of buffers runs the same lines before it wraps."""
        for name in self._timed:
            ladder = self._ladder(name, self._setup.home.ranks)
            miniature = self._miniature(ladder)
            for dim, size in miniature.items():
                sizes = sorted({rung[dim] for rung in ladder.rungs if size < rung[dim] < 2 * _STRETCH * size})
                cheap = [dims for one in sizes if self._is_cheap(ladder, dims := miniature | {dim: one}, _STRETCH_RUN)]
                if cheap and self._inspection.work < self._limit:
                    self._run(ladder, cheap[-1], timed=False)

    def check_whole_dimensions(self) -> None:
        """Each in turn at its timed size, with the others least, if the kernel asks how much shared memory there is.

        A row that no longer fits there may be read in place by the same lines, so scouting finds nothing new.
        """
        source = self._inspection.build.source
        if not any(map(_ASKS_FOR_ROOM.search, [source, *headers.included(source, self._setup.job).values()])):
            return
        for name in self._timed:
            ladder = self._ladder(name, self._setup.home.ranks)
            miniature = self._miniature(ladder)
            for dim, size in ladder.top.items():
                dims, affordable = ladder.rungs[0] | {dim: size}, self._inspection.work < self._limit
                if affordable and size > miniature[dim] and self._is_cheap(ladder, dims, _STRETCH_RUN):
                    self._run(ladder, dims, timed=False)

    def check_last_waves(self) -> None:
        """Scouting never sees a large launch end. Five tiles along one dimension leave SMs idle in the last wave."""
        inspection, ranks = self._inspection, self._setup.home.ranks
        scout, start = Scout(inspection.usual_sms(ranks), _TIMED_SCOUT, budget=_STRETCH_RUN), inspection.work
        for name in self._timed:
            ladder = self._ladder(name, ranks)
            rung = ladder.within(_WAVES_BYTES)
            for dim, size in rung.items():
                dims = rung | {dim: ladder.size(dim, max((size & -size) // 2, 1), 5 * size // 2)}
                affordable = inspection.work < min(start + _BUDGET * inspection.probe_seconds, self._limit)
                if affordable and dims != rung and ladder.bytes(dims) <= _SPARE_BYTES:
                    self._confirm(self._ladder(name, ranks, dims), scout, timed=False)

    def check_bounds(self) -> None:
        """A stray access of a scout may come from its zeros. It counts if it recurs on real inputs."""
        home, inspection = self._setup.home, self._inspection
        for name in self._timed:
            ladder = self._ladder(name, home.ranks, self._ladder(name, home.ranks).within(_SCOUTED_BYTES))
            scout = Scout(home.sms, _BOUNDS_SCOUT)
            if (reached := self._scout(ladder, ladder.top, scout)) and reached.strays:
                dims = self._shrink(ladder, scout, lambda reached: reached.strays, _BUDGET * inspection.probe_seconds)
                if ladder.bytes(dims) <= MAX_BYTES_PER_RANK:
                    self._run(ladder, dims, timed=False, sms=home.sms)

    def check_others(self, other_ranks: list[int]) -> None:
        """The other shapes, and the timed ones at other rank counts, as far as the budget goes."""
        inspection = self._inspection
        limit = inspection.work + _BUDGET * inspection.probe_seconds
        others = [(name, self._setup.home.ranks) for name in self._large if name not in self._timed]
        for name, ranks in [*others, *((name, ranks) for ranks in other_ranks for name in self._timed)]:
            if inspection.work < limit:
                self._cover(name, ranks)

    def leave_notes(self) -> None:
        inspection, stand_ins = self._inspection, list(self._stand_ins)
        if self._followed:
            shapes = "; ".join(stand_ins[:4]) + ("; and more" if len(stand_ins) > 4 else "")
            inspection.note(f"the branches of {', '.join(self._followed)} ran on the simulator, at {shapes or 'sim'}")
        if rest := [name for name in self._large if name not in self._followed]:
            inspection.note(f"not followed on the simulator, for their size or sim.probe_seconds: {', '.join(rest)}")

    def _cover(self, name: str, ranks: int, real_sms: int | None = None) -> None:
        """`real_sms` is given for a timed shape, whose code must all be checked."""
        inspection, timed = self._inspection, real_sms is not None
        ladder = self._ladder(name, ranks)
        miniature = self._miniature(ladder)
        self._run(ladder, miniature, timed=timed)
        usual, limit = inspection.usual_sms(ranks), inspection.work + inspection.probe_seconds
        for dims in self._past_thresholds(ladder, miniature) if timed or ladder.ranges else ():
            if inspection.work < limit and self._is_cheap(ladder, dims):
                self._run(ladder, dims, timed=False)

        scouted = self._ladder(name, ranks, ladder.within(_SCOUTED_BYTES))
        if (
            self._confirm(scouted, Scout(usual, _TIMED_SCOUT if timed else _OTHER_SCOUT), timed)
            and scouted.top == ladder.top
        ):
            self._followed[name] = None
        if real_sms and real_sms > usual:  # the host may choose its kernel by the number of SMs
            self._confirm(scouted, Scout(real_sms, _TIMED_SCOUT, host_only=True), timed)
        # A range may have a class of sizes in its middle.
        for dim, own in ladder.ranges.items():
            size = ladder.size(dim, 1)
            while (size := size + max(size // own.step, 1) * own.step) < scouted.top[dim]:
                self._confirm(self._ladder(name, ranks, scouted.top | {dim: size}), Scout(usual, _OTHER_SCOUT), timed)

    def _ladder(self, name: str, ranks: int, top: Dims | None = None) -> Ladder:
        return Ladder(self._setup.job.workload, self._setup.listed, name, ranks, top, self._inspection.constants[0])

    def _miniature(self, ladder: Ladder) -> Dims:
        return ladder.within(max(MINIATURE_BYTES, 2 * self._setup.job.workload.bytes_per_rank("sim", ladder.ranks)))

    def _past_thresholds(self, ladder: Ladder, miniature: Dims) -> list[Dims]:
        """One dimension just above a constant that the kernel compares with: a test of it may leave no branch."""
        found = []
        for dim, size in ladder.top.items():
            if own := ladder.ranges.get(dim):  # every class of sizes that `sim` lacks
                passed = [n for n in self._inspection.constants[0] if ladder.size(dim, 1) <= n < size]
                found += [miniature | {dim: own.values[(n - own.min) // own.step + 1]} for n in passed]
            elif passed := [n for n in self._inspection.constants[0] if miniature[dim] <= n < size]:
                power = max(miniature[dim] & -miniature[dim], 1)
                found.append(miniature | {dim: ladder.size(dim, power, max(passed) + 1)})
        return sorted(found, key=ladder.bytes)

    def _is_cheap(self, ladder: Ladder, dims: Dims, budget: float = _BUDGET) -> bool:
        """Supposing that work grows with the bytes."""
        miniature = self._miniature(ladder)
        step_work = self._inspection.step_work.get((self._setup.shape_of(miniature), ladder.ranks), 0)
        seconds = 2 * step_work * ladder.bytes(dims) / max(ladder.bytes(miniature), 1)
        return ladder.bytes(dims) <= _SPARE_BYTES and seconds <= budget * self._inspection.probe_seconds

    def _confirm(self, ladder: Ladder, scout: Scout, timed: bool) -> bool:
        """Sees to it that what the ladder's top reaches has run. False if it cannot be scouted."""
        inspection = self._inspection
        if (reached := self._scout(ladder, ladder.top, scout)) is None:
            return False
        shared = reached.shared - inspection.shared_sites - self._settled
        blocks = own_sites(inspection.job, inspection.build, reached.blocks - inspection.blocks - self._settled)
        self._settled |= reached.blocks
        repeats = self._repeats(shared)
        shared, blocks = shared - repeats, blocks | repeats
        sms = scout.sms if scout.host_only else None
        # The kernel's own code that synchronises or touches a peer must run. The rest runs if that is cheap.
        for wanted in filter(None, dict.fromkeys([shared | blocks, shared])):
            reaches = partial(Reached.has, sites=wanted)
            if timed and wanted == shared and self._has_own(shared):
                ran = self._run_required(ladder, scout, reaches, sms)
            else:
                dims = self._shrink(ladder, scout, reaches, _BUDGET * inspection.probe_seconds)
                budget = _SPARE_RUN / 2 if timed and wanted == shared else scout.budget
                ran = self._is_cheap(ladder, dims, budget) and self._run(ladder, dims, timed=timed, sms=sms)
            if ran:
                self._settled |= shared
                if unrun := shared - inspection.shared_sites:
                    inspection.note(f"not run: {self._lines(unrun)}, which {ladder.name} reaches on inputs of zero")
                return True
        if shared:
            what = f"{self._lines(shared)}, which the shape {ladder.name} reaches"
            cure = "Let a smaller shape take the same path: lower the threshold, or set it on one dimension alone."
            if timed and self._has_own(shared):
                raise Failed(
                    Finding("unchecked", f"The simulator cannot check {what}, at any size that it can run. {cure}")
                )
            inspection.note(f"too dear to run on the simulator: {what}")
        return True

    def _run_required(self, ladder: Ladder, scout: Scout, reaches: Callable[[Reached], bool], sms: int | None) -> bool:
        """Whether it ran. Its work is not counted against the optional checks, which it would crowd out."""
        inspection, dims = self._inspection, self._shrink(ladder, scout, reaches, math.inf)
        if ladder.bytes(dims) > MAX_BYTES_PER_RANK:
            return False
        before = inspection.work
        ran = self._run(ladder, dims, timed=True, sms=sms, must=True)
        if not ran:  # few bytes can be much work, as when each head is padded to a tile
            smaller = self._shrink(ladder, scout, reaches, math.inf, least=ladder.rungs[0])
            ran = smaller != dims and self._run(ladder, smaller, timed=True, sms=sms, must=True)
            if ran:
                too_dear, instead = map(self._setup.shape_of, (dims, smaller))
                inspection.note(f"{too_dear} is too much work for the simulator, so {instead} ran in its place")
        self._limit += inspection.work - before
        return ran

    def _repeats(self, sites: frozenset[int]) -> set[int]:
        """Those in a part's own function whose lines have run in another instance of it, as for another tile width."""
        job, build, ran = self._inspection.job, self._inspection.build, self._inspection.shared_sites
        chains, own = inlined_at(job, build, sorted(sites | ran) if sites else []), files_of(job, build)
        seen = [chain for site in ran if (chain := chains.get(site)) and not any(file in own for file, _ in chain)]
        return {site for site in sites if chains.get(site) in seen}

    def _has_own(self, sites: frozenset[int]) -> bool:
        """False if they are only further paths inside header parts, from calls that have run."""
        inspection = self._inspection
        ran = {*nearest_own_lines(inspection.job, inspection.build, inspection.shared_sites)}
        new_call = not ran.issuperset(nearest_own_lines(inspection.job, inspection.build, sites))
        return new_call or bool(own_sites(inspection.job, inspection.build, sites))

    def _lines(self, sites: frozenset[int]) -> str:
        named = self._inspection.named("\0".join(f"@{site:x}@" for site in sorted(sites))).split("\n")[0]
        return ", ".join(list(dict.fromkeys(named.split("\0")))[:4])

    def _run(self, ladder: Ladder, dims: Dims, *, timed: bool, sms: int | None = None, must: bool = False) -> bool:
        """Whether it ran. A kernel may count on what holds for its listed shapes, so a failure must survive growth."""
        inspection, ranks, failures = self._inspection, ladder.ranks, []
        probe, left = inspection.probe_seconds, self._limit - inspection.work
        seconds = max(self._allowance, probe * _SPARE_RUN) if must else min(left, probe * _SPARE_RUN)
        how = wire.Mode(max(seconds, 1) * 1e9)
        for sizes in self._growing(ladder, dims):
            shape, known = self._setup.shape_of(sizes), len(inspection.shared_sites)
            try:
                result = inspection.run(shape, ranks, plan.opening(), how, sms)
                if len(inspection.shared_sites) > known and inspection.step_work[shape, ranks] < max(probe, 0.1):
                    # New code may be another protocol, with a sentinel of its own.
                    zeros = inspection.run(shape, ranks, plan.opening() + plan.zeros_at([()]), how, sms)
                    result = zeros if zeros.finding else inspection.run(shape, ranks, plan.quick(ranks), how, sms)
            except InputError:  # reference.py need not know this shape
                continue
            cause = result.finding.cause if result.finding else None
            if cause in UNCHECKED:
                if cause == "machine" or (timed and cause != "budget"):
                    inspection.require(result)
                break
            if not cause and result.steps:
                self._stand_ins[shape] = None
                inspection.timed.update([shape] if must or (timed and dims == self._miniature(ladder)) else [])
                return True
            is_listed = all(sizes[dim] == size or dim in ladder.ranges for dim, size in ladder.top.items())
            if cause and (is_listed or not (result.report.refused or self._baseline_fails(shape, ranks, how))):
                failures.append(result)
        if failures:
            stand_in = f"These sizes stand in for the shape {ladder.name}, and take its branches"
            inspection.require(failures[0], f"{stand_in}: if the kernel cannot serve them, it must throw.")
        return False

    def _baseline_fails(self, shape: str, ranks: int, how: wire.Mode) -> bool:
        """Dimensions may depend on each other in ways that the workload does not state."""
        if not (baseline := self._setup.baseline):
            return False
        finding = Inspection(self._setup, baseline, 0).run(shape, ranks, plan.opening(), how).finding
        return finding is not None and finding.cause not in UNCHECKED

    def _growing(self, ladder: Ladder, dims: Dims) -> Iterator[Dims]:
        """`dims`, then with one fixed dimension at a time as listed, and last with all as large as is affordable."""
        fixed = [dim for dim in dims if dim not in ladder.ranges]
        tries = [dims | {dim: ladder.top[dim]} for dim in fixed]
        larger = [dims | {dim: max(rung[dim], dims[dim]) for dim in fixed} for rung in ladder.rungs]
        tries += [sizes for sizes in larger if ladder.bytes(sizes) <= _SPARE_BYTES][-1:]
        yield dims
        for number, sizes in enumerate(tries):
            if sizes not in (dims, *tries[:number]) and ladder.bytes(sizes) <= _SPARE_BYTES:
                yield sizes

    def _scout(self, ladder: Ladder, dims: Dims, scout: Scout) -> Reached | None:
        """A launch that does not end is skipped in the next run. None if no run gets as far as a step."""
        inspection, ranks = self._inspection, ladder.ranks
        if ladder.bytes(dims) == math.inf:
            return None
        shape = self._setup.shape_of(dims)
        if (key := (shape, ranks, scout)) in self._scouted:
            return self._scouted[key]
        reached, stepped, skipped = Reached(), False, 1 << 30 if scout.host_only else 0
        for _ in range(_MOST_LAUNCHES):
            how = wire.Mode(scout.seconds * 1e9, scouting=True, skipped_launches=skipped)
            report = inspection.scout(shape, ranks, scout.sms, how)
            strays = reached.strays or report.cause == "out of bounds"
            reached = Reached(reached.blocks.union(report.blocks), reached.shared.union(report.shared_sites), strays)
            stepped |= not report.cause or report.failed_step == 0 or report.launches > 0
            if (skipped := report.unfinished_launch + 1) in (0, report.launches):
                break
        self._scouted[key] = reached if stepped else None
        return self._scouted[key]

    def _shrink(
        self, ladder: Ladder, scout: Scout, wanted: Callable[[Reached], bool], seconds: float, least: Dims | None = None
    ) -> Dims:
        """No further than the miniature, or than `least`."""
        limit = self._inspection.work + seconds

        def reaches(dims: Dims) -> bool:
            reached = self._scout(ladder, dims, scout)
            return reached is not None and wanted(reached)

        dims, miniature = ladder.top, self._miniature(ladder)
        # Small shapes are scouted soonest, so all dimensions grow together first.
        for rung in ladder.rungs[ladder.rungs.index(miniature) :]:
            if ladder.bytes(rung) > max(_SPARE_BYTES / 4, ladder.bytes(miniature)) or self._inspection.work > limit:
                break
            if reaches(rung):
                dims = rung
                break
        for dim in sorted(dims, key=lambda dim: -dims[dim] / max(miniature[dim], 1)):
            sizes = sorted({rung[dim] for rung in ladder.rungs if (least or miniature)[dim] <= rung[dim] <= dims[dim]})
            low, high = 0, len(sizes) - 1
            while (
                low < high and self._inspection.work < limit
            ):  # most dimensions do not matter, so the smallest size comes first
                middle = (low + high) // 2 if low else 0
                low, high = (low, middle) if reaches(dims | {dim: sizes[middle]}) else (middle + 1, high)
            dims = dims | {dim: sizes[high]}
        return dims
