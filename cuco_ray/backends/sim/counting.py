"""The simulator's part of a GPU's profile: link traffic at the timed shape, and diagnoses at a miniature of it.

A shape that is too large to run is counted one dimension at a time. The miniature is grown along each, and the factors
are multiplied. That is exact for traffic that is a product of the sizes, and it sees what a tiling reads again.
"""

import contextlib
import functools
import itertools
import math
from dataclasses import replace

import numpy as np

from cuco_ray import wording
from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim import wire
from cuco_ray.backends.sim.compiler import compile_kernel
from cuco_ray.backends.sim.inspection import Setup
from cuco_ray.backends.sim.ladder import MINIATURE_BYTES, Dims, Ladder, with_sim_shape
from cuco_ray.backends.sim.lines import Line, inlined_at
from cuco_ray.backends.sim.machine import GPU_SMS, Machine
from cuco_ray.backends.sim.session import simulate
from cuco_ray.backends.sim.tracing import SCOUTED_BYTES, bare, explained, launches_at, rates_of
from cuco_ray.errors import CucoError
from cuco_ray.judge import plan
from cuco_ray.judge.cases import CaseMaker
from cuco_ray.judge.profile import summary
from cuco_ray.judge.profile.bound import Rates, link_us
from cuco_ray.judge.profile.diagnoses import beside_larger, dearest, diagnose
from cuco_ray.judge.profile.evidence import Evidence
from cuco_ray.judge.profile.projection import COLLECTIVE_US, projected
from cuco_ray.judge.profile.traffic_flaws import excess_traffic, read_by_tiles
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.profile import Diagnosis, Profile, Traffic

_WHOLE_BYTES, _GROWN_BYTES = 1 << 20, 6 << 20  # on a rank
_AIM_SECONDS, _MOST_SECONDS = 0.5, 8  # of work, for each run
_EVEN, _EVENING = 1.1, 16  # a skew that counts as none; times the miniature's bytes, to get there


class _Uncounted(Exception):
    pass


def completed(profile: Profile, job: Job, hardware: Hardware, source: str | None) -> Profile:
    """`source` is the kernel that the profile is of, if any. What the simulator cannot do is left out, with a note."""
    try:
        baseline, theirs = _baseline(job.model_dump_json(), hardware.model_dump_json(), profile.shape)
        kernel = _Counter(baseline.setup, profile.shape, source, hardware.arch) if source else baseline
        ours = kernel.traffic(baseline) if source else theirs
    except (CucoError, _Uncounted) as error:
        note = f"The simulator could not count the traffic: {str(error).splitlines()[0]}"
        return profile.model_copy(update={"notes": (*profile.notes, note)})

    link = link_us(theirs.link_bytes, Rates.of_gpu(hardware), relayed=baseline.broadcasts)
    computing = baseline.arithmetic_share() * (profile.baseline.compute_us or 0) - profile.bound.latency_us
    bound = {"link_us": link, "arithmetic_us": max(profile.bound.arithmetic_us, computing)}
    how = "counted by the simulator" if kernel.exact else "scaled up from smaller shapes on the simulator"
    profile = summary.changed(
        profile,
        baseline=profile.baseline.model_copy(update=dict(theirs)),
        bound=profile.bound.model_copy(update=bound),
        notes=(*profile.notes, f"The traffic is {how}."),
        **dict(ours),
    )
    if kernel is baseline:
        return profile
    profile = projected(profile, job, hardware)
    excess = excess_traffic(profile, Rates.of_gpu(hardware))
    modelled = kernel.diagnoses(baseline, profile.total_us or 0)
    return summary.changed(profile, diagnoses=tuple(dearest([*filter(None, [excess]), *profile.diagnoses, *modelled])))


@functools.lru_cache(maxsize=1)
def _baseline(job_json: str, hardware_json: str, shape: str) -> tuple["_Counter", Traffic]:
    """It serves all the kernels of a run. Records cannot be hashed, but their text can."""
    job, hardware = Job.model_validate_json(job_json), Hardware.model_validate_json(hardware_json)
    home = Machine.like(job, hardware)
    if home.ranks != hardware.ranks:
        raise _Uncounted(f"it runs at most {home.ranks} ranks")
    small = job if "sim" in job.workload.shapes else with_sim_shape(job, home.ranks)
    counter = _Counter(Setup(small, home, None), shape, job.workload.baseline, hardware.arch)
    return counter, counter.traffic()


def at_miniature(setup: Setup, shape: str, source: str, arch: str, total_us: float) -> list[Diagnosis] | None:
    """The diagnoses at a miniature of the shape. None if that is no larger than `sim`, or does not run."""
    workload, ranks = setup.job.workload, setup.home.ranks
    try:
        kernel = _Counter(setup, shape, source, arch)
        if kernel.bytes <= workload.bytes_per_rank("sim", ranks):
            return None
        baseline = _Counter(setup, shape, workload.baseline, arch)
        found = kernel.diagnoses(baseline, total_us)
        if kernel.reads_by_tiles and baseline.multiplies:
            theirs = baseline.traffic()
            found[:0] = filter(None, [read_by_tiles(shape, kernel.traffic(baseline), theirs, total_us)])
        return found
    except (CucoError, _Uncounted):
        return None


def at_full_size(setup: Setup, shape: str, arch: str) -> str | None:
    """In words, what the baseline's operations and bytes come to at a shape that is too large to run, on whole GPUs."""
    job, ranks = setup.job, setup.home.ranks
    try:
        baseline = _Counter(setup, shape, job.workload.baseline, arch)
        link_bytes = baseline.traffic().link_bytes
    except (CucoError, _Uncounted):
        return None
    rates = rates_of(job, replace(setup.home, sms=GPU_SMS))
    compute = max(baseline.flops / rates.tensor_flops, job.workload.bytes_per_rank(shape, ranks) / rates.memory)
    comm = link_us(link_bytes, rates, relayed=baseline.broadcasts) + COLLECTIVE_US
    gain = (compute + comm) / max(compute, comm)
    return (
        f"At shape {shape} on whole H100s at their peak rates, compute takes roughly {wording.step_time(compute)} and "
        f"communication {wording.step_time(comm)}, so overlapping them gains about {gain:.2f}×."
    )


class _Counter:
    """Of one source at one shape. Its miniature is the smallest that launches what the shape itself does."""

    def __init__(self, setup: Setup, shape: str, source: str, arch: str) -> None:
        build, home = compile_kernel(setup.job, source, arch), setup.home
        if not isinstance(build, Build):
            raise _Uncounted(build.message)
        self.setup, self._build = setup, build
        self._ladder = ladder = Ladder(setup.job.workload, setup.listed, shape, home.ranks)
        self._runs: dict[object, wire.Report | None] = {}
        self._factors: dict[str, np.ndarray] = {}  # by dimension, as is the next
        self._scaling: dict[str, wire.Report] = {}  # the grown runs in which the bytes kept up with the size
        least, wanted = ladder.bytes(ladder.within(MINIATURE_BYTES)), self._launches(ladder.within(SCOUTED_BYTES))
        rungs = [rung for rung in ladder.rungs if least <= ladder.bytes(rung) <= max(_GROWN_BYTES, least)]
        alike = (rung for rung in [*rungs, ladder.rungs[0]] if self._launches(rung) == wanted)
        whole = [ladder.top] * (ladder.bytes(ladder.top) <= _WHOLE_BYTES)
        for self._dims in itertools.chain(whole, itertools.islice(alike, 2)):
            for self._sms in sorted({min(setup.job.sim.sms, home.sms), home.sms}):  # it may need all of them
                if report := self._run(self._dims, self._sms):
                    self._report, self.exact = report, self._dims == ladder.top
                    self.bytes, self._largest = ladder.bytes(self._dims), self._dims
                    tiled = any(task.tensor_flops for task in report.tasks)
                    self.reads_by_tiles = tiled and any(flow.reads for flow in report.flows)
                    self.multiplies = any(task.kind == "library" for task in report.tasks)
                    self.flops = float(self._totals(report)[3])
                    self.broadcasts = any("cast" in task.name for task in report.tasks)
                    return
        raise _Uncounted("no small shape runs its kernels")

    def traffic(self, baseline: "_Counter | None" = None) -> Traffic:
        top, base = self._ladder.top, self._totals(self._report)
        if self.exact and (report := self._run(top, self.setup.home.sms)):
            return self._traffic(report)
        self.exact = False
        for dim in (dim for dim in top if top[dim] > self._dims[dim]):
            factor = self._growth(dim, base, thorough=bool(baseline and self._may_surprise(dim, baseline)))
            if baseline and factor[0] < baseline._factors.get(dim, [1])[0] / 2:  # padding is flat until a tile is full
                with contextlib.suppress(_Uncounted):
                    factor = self._growth(dim, base, thorough=True)
            self._factors[dim] = factor
        totals = math.prod(self._factors.values(), start=base)
        if report := self._run(self._dims, self.setup.home.sms):  # as when every block reads the same data
            totals = totals * _ratio(self._totals(report), base)
        self.flops = float(totals[3])
        pattern = self._traffic(self._most_like_real(baseline))
        scaled = {
            name: np.rint(np.array(matrix) * total / max(np.sum(matrix), 1)).astype(int).tolist()
            for (name, matrix), total in zip(pattern, totals[:3], strict=True)
        }
        return Traffic.model_validate(scaled)

    def arithmetic_share(self) -> float:
        """Of its compute, where kernels of its own are held up by arithmetic. A GPU's trace cannot tell that."""
        rates = rates_of(self.setup.job, self._machine(self._sms))
        tasks = [task for task in self._report.tasks if task.kind in ("launch", "library")]
        busy = [
            t for t in tasks if t.tensor_flops or t.instructions / rates.instructions > t.memory_bytes / rates.memory
        ]
        if all(task.kind == "library" for task in busy):
            return 0
        return sum(task.end - task.start for task in busy) / sum(task.end - task.start for task in tasks)

    def diagnoses(self, baseline: "_Counter", total_us: float) -> list[Diagnosis]:
        """Each costs the same share of the measured step as of the modelled one."""
        found = self._diagnoses(self._dims, baseline, total_us)
        if self._largest != self._dims:
            return beside_larger(found, self._diagnoses(self._largest, baseline, total_us))
        return found

    def _diagnoses(self, dims: Dims, baseline: "_Counter", total_us: float) -> list[Diagnosis]:
        job, machine = self.setup.job, self._machine(self._sms)
        if not (ours := self._run(dims, self._sms)) or not (theirs := baseline._run(dims, self._sms)):
            return []
        trace, roles = explained(job, self._build, machine, ours), bool(job.workload.roles)
        evidence = Evidence(trace, bare(machine, theirs), rates_of(job, machine), roles, miniature=True)
        where = f"Modelled at {', '.join(f'{dim} = {size}' for dim, size in dims.items())} on {self._sms} SMs"
        scale = total_us / trace.total_us
        return [
            one.model_copy(update={"evidence": f"{where}: {one.evidence}", "cost_us": scale * one.cost_us})
            for one in diagnose(evidence)
        ]

    def _most_like_real(self, baseline: "_Counter | None") -> wire.Report:
        """For the share of each pair. With few tiles some ranks own none, so it follows a dimension that evens them.

        All the traffic must grow with that dimension. Any other would only dilute an uneven part with an even one.
        """
        most = max(filter(None, self._runs.values()), key=lambda run: self._totals(run)[0])
        if not baseline or self._skew(most) < _EVEN * baseline._skew(baseline._report):
            return most
        # A dimension that has only grown within one tile shows no change yet.
        for dim in sorted(self._scaling, key=lambda dim: self._skew(self._scaling[dim])):
            report, fitting = self._scaling[dim], self._sizes(dim, min(_EVENING * self.bytes, _GROWN_BYTES))
            if self._skew(report) >= _EVEN and fitting:
                report = self._run(self._dims | {dim: fitting[0]}, self._sms) or report
            if self._skew(report) < 0.9 * self._skew(self._report):
                return min(most, report, key=self._skew)
        return most

    def _skew(self, report: wire.Report) -> float:
        """The busiest rank's bytes, out or in, over the mean."""
        moved = np.array(self._traffic(report).link_bytes)
        return float(max(moved.sum(0).max(), moved.sum(1).max(), 1) / max(moved.sum() / len(moved), 1))

    def _sizes(self, dim: str, most_bytes: float = math.inf) -> list[int]:
        """Those above the miniature's, the largest first."""
        sizes = sorted({rung[dim] for rung in self._ladder.rungs if rung[dim] > self._dims[dim]}, reverse=True)
        return [size for size in sizes if self._ladder.bytes(self._dims | {dim: size}) <= most_bytes]

    def _may_surprise(self, dim: str, baseline: "_Counter") -> bool:
        """Tiles read a peer again only once a row has several, and a way for small sizes may end at any size."""
        if any(task.tensor_flops for task in self._report.tasks):
            return self.reads_by_tiles and baseline._factors.get(dim, [1])[0] < 1.5
        theirs = baseline._run(self._dims, self._sms)
        return bool(theirs and self._totals(self._report)[0] > 1.2 * self._totals(theirs)[0])

    def _growth(self, dim: str, base: np.ndarray, *, thorough: bool) -> np.ndarray:
        """If the dimension cannot reach its full size, traffic goes on growing with the power that it has shown."""
        full, start = self._ladder.top[dim], self._dims[dim]
        times = math.inf if thorough else max(_AIM_SECONDS * 1e9 / max(self._report.work / 2, 1), 2)
        sizes, fitting = self._sizes(dim), self._sizes(dim, min(times * self.bytes, _GROWN_BYTES))
        for size in fitting[:6:2] or sizes[-1:]:
            if not (report := self._run(self._dims | {dim: size}, self._sms)):
                continue
            grown = self._totals(report)
            if grown[0] >= 0.9 * base[0] * size / start:
                self._scaling[dim] = report
            if grown[0] > self._totals(self._run(self._largest, self._sms) or report)[0]:
                self._largest = self._dims | {dim: size}
            power = np.log(factor := _ratio(grown, base)) / math.log(size / start)
            before = max((other for other in sizes if other < size), default=start)
            unclear = size < full and abs(power[0] - round(power[0])) > 0.05
            if unclear and (earlier := self._run(self._dims | {dim: before}, self._sms)):
                power = np.log(_ratio(grown, self._totals(earlier))) / math.log(size / before)
            power = np.clip(np.rint(power), factor > 1.5, 2)  # it may grow in steps
            return np.asarray(factor * (full / size) ** power)
        raise _Uncounted(f"no shape with a larger {dim} runs")

    def _launches(self, dims: Dims) -> set[Line]:
        """Their lines, which the instances of a template share."""
        shape, job = self.setup.shape_of(dims), self.setup.job
        sites = {
            site for one in launches_at(job, self._build, self.setup.home, shape) for site in (one.site, one.entry)
        }
        chains = inlined_at(job, self._build, sorted(sites - {0}))
        return {line for chain in chains.values() for line in chain}

    def _traffic(self, report: wire.Report) -> Traffic:
        return summary.traffic_of(bare(self._machine(self._sms), report))

    def _totals(self, report: wire.Report) -> np.ndarray:
        """Bytes, messages, signals, and the busiest rank's tensor-core operations."""
        trace = bare(self._machine(self._sms), report)
        totals = [sum(map(sum, matrix)) for _, matrix in summary.traffic_of(trace)]
        flops = max(sum(task.tensor_flops for task in trace.tasks if task.rank == rank) for rank in range(trace.ranks))
        return np.array([*totals, flops], float) - (summary.padding(trace), 0, 0, 0)

    def _machine(self, sms: int) -> Machine:
        return replace(self.setup.home, sms=sms)

    def _run(self, dims: Dims, sms: int) -> wire.Report | None:
        """One step on real inputs, since they may choose where data goes. None if it does not get through."""
        if self._ladder.bytes(dims) == math.inf:  # the workload's expressions refuse these sizes
            return None
        setup, shape = self.setup, self.setup.shape_of(dims)
        if (shape, sms) not in self._runs:
            self._runs[shape, sms] = None
            try:
                case = CaseMaker(setup.job.workload, shape, setup.home.ranks, np, 0).case(plan.Draw(0, plan.LARGEST))
            except CucoError:  # reference.py need not know this shape
                return None
            cue = wire.Cue(0, 0, timed=True, new_weights=True, prepare=True)
            how = wire.Mode(_MOST_SECONDS * 1e9, counting=True, tracing=True)
            late = [wire.Cue(1, 0, late=0)] * (dims == self._dims and sms == self._sms)  # shows how it polls
            report = simulate(setup.job, self._machine(sms), shape, [case], [cue, *late], self._build, how).report
            self._runs[shape, sms] = None if report.cause else report
        return self._runs[shape, sms]


def _ratio(grown: np.ndarray, base: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(grown, 1) / np.maximum(base, 1))
