"""Runs the code that the listed shapes reach, at shapes that are small enough for the simulator.

A miniature keeps a shape's remainders. Scouting, a partial run of the shape itself with no data, shows which code that
leaves out, and the shape is then shrunk for as long as it still reaches that code.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cuco_ray.backends.sim import wire
from cuco_ray.backends.sim.inspection import MAX_BYTES_PER_RANK, Failed, Inspection
from cuco_ray.backends.sim.lines import own_sites
from cuco_ray.backends.sim.session import simulate
from cuco_ray.backends.sim.simulation import UNCHECKED
from cuco_ray.errors import InputError
from cuco_ray.judge import plan
from cuco_ray.judge.cases import Case
from cuco_ray.judge.finding import Finding
from cuco_ray.model.workload import Range

_MINIATURE_BYTES = 192 << 10  # or twice those of `sim`
_SPARE_BYTES = 8 << 20  # the most for a shape that need not be run
_MOST_LAUNCHES = 12
_TIMED_SCOUT, _OTHER_SCOUT = 0.25, 0.03  # seconds of work for each launch
_BUDGET = 2  # times sim.probe_seconds, for all but the timed shapes

Dims = dict[str, int]


@dataclass(frozen=True)
class Scout:
    sms: int
    seconds: float
    host_only: bool = False


@dataclass(frozen=True)
class Target:
    """A listed shape, at one setting of its ranges."""

    name: str
    dims: Dims
    ranks: int
    timed: bool


def check(inspection: Inspection, rank_counts: list[int], real_sms: int) -> None:
    setup, job = inspection.setup, inspection.job
    timed = [name for name in job.shapes if name not in setup.small] or ["default"]
    large = [name for name in dict.fromkeys([*timed, *setup.listed]) if name not in setup.small]
    search, limit, left_out = _Search(inspection), math.inf, []
    for ranks in rank_counts:
        for name in large:
            dims = job.workload.largest_dims(name, ranks)
            del dims["ranks"]
            target = Target(name, dims, ranks, timed=name in timed and ranks == rank_counts[0])
            if not target.timed:
                limit = min(limit, inspection.work + _BUDGET * job.sim.probe_seconds)
            if inspection.work < limit:
                search.cover(target, real_sms)
            elif ranks == rank_counts[0]:
                left_out.append(name)
    if covered := [name for name in large if name not in left_out]:
        stand_ins = "; ".join(dict.fromkeys(search.stand_ins))
        inspection.note(f"the branches of {', '.join(covered)} ran on the simulator, at {stand_ins or 'no shape'}")
    if left_out:
        inspection.note(f"not followed on the simulator, for want of sim.probe_seconds: {', '.join(left_out)}")


class _Search:
    def __init__(self, inspection: Inspection) -> None:
        self._inspection, self._setup = inspection, inspection.setup
        self._tested = inspection.constants[0]
        self._scouted: dict[object, tuple[set[int], set[int]]] = {}
        self._settled = set[int]()  # code that has had its chance, and may depend on the data
        self.stand_ins: list[str] = []

    def cover(self, target: Target, real_sms: int) -> None:
        inspection = self._inspection
        miniature = self._miniature(target)
        self._run(target, miniature)
        limit = inspection.work + inspection.job.sim.probe_seconds
        for dims in self._past_thresholds(target, miniature):
            if inspection.work < limit:
                self._run(target, dims)
        usual = inspection.usual_sms(target.ranks)
        self._confirm(target, miniature, Scout(usual, _TIMED_SCOUT if target.timed else _OTHER_SCOUT))
        if target.timed and real_sms > usual:  # the host may choose its kernel by the number of SMs
            self._confirm(target, miniature, Scout(real_sms, _TIMED_SCOUT, host_only=True))

    def _confirm(self, target: Target, miniature: Dims, scout: Scout) -> None:
        inspection = self._inspection
        blocks, shared = self._scout(target, target.dims, scout)
        shared = shared - inspection.shared_sites - self._settled
        blocks = own_sites(inspection.job, inspection.build, blocks - inspection.blocks - self._settled)
        # Code that synchronises or touches a peer must run. The kernel's other code runs if that is cheap.
        for wanted in (shared | blocks, shared):
            if not wanted:
                return
            dims = self._shrink(target, miniature, scout, wanted)
            must = target.timed and wanted == shared
            if self._bytes(dims, target.ranks) <= (MAX_BYTES_PER_RANK if must else _SPARE_BYTES):
                if self._run(target, dims, scout.sms if scout.host_only else None, must=must):
                    self._settled |= wanted
                    if unrun := shared - inspection.shared_sites:
                        inspection.note(f"not run: {self._lines(unrun)}, which {target.name} reaches on inputs of zero")
                    return
                if must:
                    break
        if not shared:
            return
        what = f"{self._lines(shared)}, which the shape {target.name} reaches and no shape that is small enough does"
        if not target.timed:
            return inspection.note(f"not run on the simulator: {what}")
        cure = "Let a smaller shape take the same path: lower the threshold, or set it on one dimension alone."
        raise Failed(Finding("unchecked", f"The simulator cannot check {what}. {cure}"))

    def _lines(self, sites: set[int]) -> str:
        named = self._inspection.named("\0".join(f"@{site:x}@" for site in sorted(sites))).split("\n")[0]
        return ", ".join(list(dict.fromkeys(named.split("\0")))[:4])

    def _run(self, target: Target, dims: Dims, sms: int | None = None, *, must: bool = False) -> bool:
        """Whether it ran. A kernel may count on what holds for its listed shapes, so a failure must survive growth."""
        inspection, failures = self._inspection, []
        for trial in self._growing(target, dims):
            shape = self._setup.shape_of(trial)
            small = self._bytes(trial, target.ranks) <= self._room(target.ranks) and not sms
            seconds = inspection.job.sim.probe_seconds * 20
            how = None if must or (small and target.timed) else wire.Mode(seconds * 1e9)
            try:
                known = len(inspection.shared_sites)
                result = inspection.run(shape, target.ranks, plan.opening(), how, sms)
                if small and len(inspection.shared_sites) > known:
                    result = inspection.run(shape, target.ranks, plan.quick(target.ranks), how)
            except InputError:  # reference.py need not know this shape
                continue
            if result.finding and result.finding.cause in UNCHECKED:
                if result.finding.cause != "budget" and (target.timed or result.finding.cause == "machine"):
                    inspection.require(result)
                break
            if result.finding:
                failures += [result] if result.finding.cause != "crash" or trial == target.dims else []
            elif result.steps:
                self.stand_ins.append(shape)
                return True
        if failures:
            inspection.require(failures[0], f"These sizes stand in for the shape {target.name}, and take its branches.")
        return False

    def _growing(self, target: Target, dims: Dims) -> Iterator[Dims]:
        """`dims`, then one dimension at a time as listed, and last the largest shape on the way that is affordable."""
        tries = [dims, *(dims | {name: size} for name, size in target.dims.items())]
        ladder = [{name: max(size, dims[name]) for name, size in rung.items()} for rung in self._ladder(target)]
        tries += [rung for rung in ladder if self._bytes(rung, target.ranks) <= _SPARE_BYTES][-1:]
        for number, trial in enumerate(tries):
            limit = _SPARE_BYTES if number else MAX_BYTES_PER_RANK
            if trial not in tries[:number] and self._bytes(trial, target.ranks) <= limit:
                yield trial

    def _scout(self, target: Target, dims: Dims, scout: Scout) -> tuple[set[int], set[int]]:
        """The blocks and the shared sites that it reaches. A launch that does not end is skipped in the next run."""
        inspection, ranks = self._inspection, target.ranks
        shape = self._setup.shape_of(dims)
        if (key := (shape, ranks, scout)) not in self._scouted:
            blocks, shared = self._scouted[key] = set(), set()
            case = Case(1, shape, dims | {"ranks": ranks}, [{}] * ranks, plan.Draw(0))
            machine, skipped = self._setup.machine(ranks, scout.sms), 1 << 30 if scout.host_only else 0
            for _ in range(_MOST_LAUNCHES):
                how = wire.Mode(scout.seconds * 1e9, scouting=True, skipped_launches=skipped)
                cues = [wire.Cue(0, 0, prepare=True)]
                report = simulate(inspection.job, machine, shape, [case], cues, inspection.build, how).report
                if report.cause == "machine" or (report.cause == "unsupported" and target.timed and not skipped):
                    self._unless_of_the_data(report)
                inspection.work += report.work / 1e9 + 0.01
                blocks.update(report.blocks)
                shared.update(report.shared_sites)
                if not (skipped := report.unfinished_launch + 1):
                    break
        return self._scouted[key]

    def _unless_of_the_data(self, report: wire.Report) -> None:
        if "division by zero" not in report.message:
            raise Failed(Finding(report.cause, self._inspection.named(report.message)))

    def _shrink(self, target: Target, miniature: Dims, scout: Scout, wanted: set[int]) -> Dims:
        def reaches(dims: Dims) -> bool:
            valid = self._bytes(dims, target.ranks) < math.inf
            return valid and wanted <= set().union(*self._scout(target, dims, scout))

        if reaches(miniature):
            return miniature
        dims, ladder = target.dims, list(self._ladder(target))
        for name in sorted(dims, key=lambda name: -dims[name] / max(miniature[name], 1)):
            rungs = sorted({rung[name] for rung in ladder if rung[name] >= miniature[name]})
            low, high = 0, len(rungs) - 1
            while low < high:  # most dimensions do not matter, so the smallest comes first
                middle = (low + high) // 2 if low else 0
                low, high = (low, middle) if reaches(dims | {name: rungs[middle]}) else (middle + 1, high)
            dims = dims | {name: rungs[high]}
        return dims

    def _miniature(self, target: Target) -> Dims:
        ladder = [rung for rung in self._ladder(target) if self._bytes(rung, target.ranks) < math.inf]
        return [ladder[0], *(rung for rung in ladder if self._bytes(rung, target.ranks) <= self._room(target.ranks))][
            -1
        ]

    def _ladder(self, target: Target) -> Iterator[Dims]:
        """Shapes from about `sim` up to the target, with its remainders by ever higher powers of two."""
        for power in range(max(target.dims.values(), default=0).bit_length() + 1):
            yield {name: self._like(target, name, 1 << power) for name in target.dims}

    def _like(self, target: Target, name: str, power: int, least: int = 0) -> int:
        """The smallest size, not below that of `sim`, that shares the target's remainders."""
        size, own = target.dims[name], self._setup.listed[target.name][name]
        listed = [shape[name] for shape in self._setup.listed.values()]
        values = [value for one in listed for value in (one.values[:2] if isinstance(one, Range) else [one])]
        small = self._setup.listed["sim"][name]
        least = max(least, small.max if isinstance(small, Range) else small, own.min if isinstance(own, Range) else 0)
        # A kernel may count on any factor that all listed sizes share, and may test for its own constants.
        factors = [math.gcd(*values), own.step if isinstance(own, Range) else 1, math.gcd(size, target.ranks)]
        factors += [math.gcd(size, constant) for constant in self._tested if 0 < constant <= power]
        modulus = math.lcm(power, *filter(None, factors))
        return min(size, least + (size - least) % modulus)

    def _past_thresholds(self, target: Target, miniature: Dims) -> list[Dims]:
        """One dimension just above a constant that the kernel compares with, where the miniature is below it."""
        found = []
        for name, size in target.dims.items():
            own, power = self._setup.listed[target.name][name], miniature[name] & -miniature[name]
            passed = [constant for constant in self._tested if miniature[name] <= constant < size]
            if isinstance(own, Range):  # every class of sizes
                above = [own.values[max(constant - own.min, -1) // own.step + 1] for constant in passed]
            else:
                above = [self._like(target, name, max(power, 1), constant + 1) for constant in passed[:1]]
            found += [miniature | {name: value} for value in above]
        found = [dims for dims in found if self._bytes(dims, target.ranks) <= _SPARE_BYTES]
        return sorted(found, key=lambda dims: self._bytes(dims, target.ranks))

    def _room(self, ranks: int) -> float:
        return max(_MINIATURE_BYTES, 2 * self._inspection.job.workload.bytes_per_rank("sim", ranks))

    def _bytes(self, dims: Dims, ranks: int) -> float:
        """Infinite if the workload's expressions refuse the sizes."""
        try:
            shapes = [
                (spec, spec.dimensions(dims | {"ranks": ranks}))
                for spec in self._inspection.job.workload.tensors.values()
            ]
        except ValueError:
            return math.inf
        valid = all(size >= 0 for _, shape in shapes for size in shape)
        return sum(spec.bytes(dims | {"ranks": ranks}) for spec, _ in shapes) if valid else math.inf
