"""The simulator's part of a GPU's profile: link traffic at the timed shape, and diagnoses at a miniature of it.

A shape that is too large to run is counted one dimension at a time. The miniature is grown along each, and the factors
are multiplied. That is exact for traffic that is a product of the sizes, and it sees what a tiling reads again.
"""

import math
from dataclasses import replace

import numpy as np

from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim import wire
from cuco_ray.backends.sim.compiler import compile_kernel
from cuco_ray.backends.sim.inspection import Setup
from cuco_ray.backends.sim.ladder import MINIATURE_BYTES, Dims, Ladder, with_sim_shape
from cuco_ray.backends.sim.machine import Machine
from cuco_ray.backends.sim.session import simulate
from cuco_ray.backends.sim.tracing import bare, explained, rates_of
from cuco_ray.errors import CucoError
from cuco_ray.judge import plan
from cuco_ray.judge.cases import CaseMaker
from cuco_ray.judge.profile import summary
from cuco_ray.judge.profile.bound import Rates, link_us
from cuco_ray.judge.profile.diagnoses import dearest, diagnose
from cuco_ray.judge.profile.evidence import Evidence
from cuco_ray.judge.profile.projection import projected
from cuco_ray.judge.profile.traffic_flaws import excess_traffic
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.profile import Diagnosis, Profile, Traffic

_WHOLE_BYTES, _GROWN_BYTES = 1 << 20, 6 << 20  # on a rank
_AIM_SECONDS, _MOST_SECONDS = 0.5, 8  # of work, for each run


class _Uncounted(Exception):
    pass


def completed(profile: Profile, job: Job, hardware: Hardware, source: str | None) -> Profile:
    """`source` is the kernel that the profile is of, if any. What the simulator cannot do is left out, with a note."""
    try:
        home = Machine.like(job, hardware)
        if home.ranks != hardware.ranks:
            raise _Uncounted(f"it runs at most {home.ranks} ranks")
        small = job if "sim" in job.workload.shapes else with_sim_shape(job, home.ranks)
        setup = Setup(small, home, None)
        baseline = _Counter(setup, profile.shape, job.workload.baseline, hardware.arch)
        kernel = _Counter(setup, profile.shape, source, hardware.arch) if source else baseline
        theirs, ours = baseline.traffic(), kernel.traffic()
    except (CucoError, _Uncounted) as error:
        note = f"The simulator could not count the traffic: {str(error).splitlines()[0]}"
        return profile.model_copy(update={"notes": (*profile.notes, note)})

    link = link_us(theirs.link_bytes, Rates.of_gpu(hardware), relayed=baseline.broadcasts)
    how = "counted by the simulator" if kernel.exact else "scaled up from smaller shapes on the simulator"
    profile = summary.changed(
        profile,
        baseline=profile.baseline.model_copy(update=dict(theirs)),
        bound=profile.bound.model_copy(update={"link_us": link}),
        notes=(*profile.notes, f"The traffic is {how}."),
        **dict(ours),
    )
    if kernel is baseline:
        return profile
    profile = projected(profile, job, hardware)
    excess = excess_traffic(profile, Rates.of_gpu(hardware))
    modelled = kernel.diagnoses(baseline, profile.total_us or 0)
    return summary.changed(profile, diagnoses=tuple(dearest([*filter(None, [excess]), *profile.diagnoses, *modelled])))


def at_miniature(setup: Setup, source: str, arch: str, total_us: float) -> list[Diagnosis] | None:
    """The diagnoses at a miniature of the shape `default`. None if that is no larger than `sim`, or does not run."""
    workload, ranks = setup.job.workload, setup.home.ranks
    if "default" not in setup.listed or "default" in setup.small:
        return None
    try:
        kernel = _Counter(setup, "default", source, arch)
        if kernel.bytes <= workload.bytes_per_rank("sim", ranks):
            return None
        return kernel.diagnoses(_Counter(setup, "default", workload.baseline, arch), total_us)
    except (CucoError, _Uncounted):
        return None


class _Counter:
    def __init__(self, setup: Setup, shape: str, source: str, arch: str) -> None:
        build, home = compile_kernel(setup.job, source, arch), setup.home
        if not isinstance(build, Build):
            raise _Uncounted(build.message)
        self._setup, self._build = setup, build
        self._ladder = ladder = Ladder(setup.job.workload, setup.listed, shape, home.ranks)
        self._runs: dict[object, wire.Report | None] = {}
        whole = ladder.bytes(ladder.top) <= _WHOLE_BYTES
        smaller = [ladder.within(MINIATURE_BYTES), ladder.rungs[0]]
        for self._dims in [ladder.top] * whole + smaller:
            for self._sms in sorted({min(setup.job.sim.sms, home.sms), home.sms}):  # it may need all of them
                if report := self._run(self._dims, self._sms):
                    self._report, self.exact = report, self._dims == ladder.top
                    self.bytes = ladder.bytes(self._dims)
                    self.broadcasts = any("cast" in task.name for task in report.tasks)
                    return
        raise _Uncounted("no small shape runs")

    def traffic(self) -> Traffic:
        top, base = self._ladder.top, self._totals(self._report)
        if self.exact and (report := self._run(top, self._setup.home.sms)):
            return self._traffic(report)
        self.exact = False
        totals = base * math.prod((self._growth(dim, base) for dim in top if top[dim] > self._dims[dim]), start=1.0)
        if report := self._run(self._dims, self._setup.home.sms):  # as when every block reads the same data
            totals = totals * _ratio(self._totals(report), base)
        # With more tiles, their owners are spread as at the real size.
        pattern = self._traffic(max(filter(None, self._runs.values()), key=lambda run: self._totals(run)[0]))
        matrices = {name: np.array(matrix) for name, matrix in pattern}
        scaled = (
            np.rint(each * total / max(each.sum(), 1)) for each, total in zip(matrices.values(), totals, strict=True)
        )
        return Traffic.model_validate(
            {name: each.astype(int).tolist() for name, each in zip(matrices, scaled, strict=True)}
        )

    def diagnoses(self, baseline: "_Counter", total_us: float) -> list[Diagnosis]:
        """Each costs the same share of the measured step as of the modelled one."""
        job, machine = self._setup.job, self._machine(self._sms)
        if not (theirs := baseline._run(self._dims, self._sms)):
            return []
        trace = explained(job, self._build, machine, self._report)
        evidence = Evidence(
            trace, bare(machine, theirs), rates_of(job, machine), bool(job.workload.roles), miniature=True
        )
        where = f"Modelled at {', '.join(f'{dim} = {size}' for dim, size in self._dims.items())} on {self._sms} SMs"
        return [
            one.model_copy(
                update={"evidence": f"{where}: {one.evidence}", "cost_us": total_us * one.cost_us / trace.total_us}
            )
            for one in diagnose(evidence)
        ]

    def _growth(self, dim: str, base: np.ndarray) -> np.ndarray:
        """If the dimension cannot reach its full size, traffic goes on growing with the power that it has shown."""
        ladder, full, start = self._ladder, self._ladder.top[dim], self._dims[dim]
        affordable = max(_AIM_SECONDS * 1e9 / max(self._report.work / 2, 1), 4) * ladder.bytes(self._dims)
        # Tiles that read a peer do so again only once a row has several, which may be near the full size.
        if any(flow.reads for flow in self._report.flows) and any(task.tensor_flops for task in self._report.tasks):
            affordable = math.inf
        sizes = sorted({rung[dim] for rung in ladder.rungs if rung[dim] > start}, reverse=True)
        fitting = [size for size in sizes if ladder.bytes(self._dims | {dim: size}) <= min(affordable, _GROWN_BYTES)]
        for size in fitting[:6:2] or sizes[-1:]:
            if not (report := self._run(self._dims | {dim: size}, self._sms)):
                continue
            grown = self._totals(report)
            if size == full:
                return _ratio(grown, base)
            before = max((other for other in sizes if other < size), default=start)
            earlier = self._run(self._dims | {dim: before}, self._sms)
            before, lower = (before, self._totals(earlier)) if earlier else (start, base)
            power = np.clip(np.rint(np.log(_ratio(grown, lower)) / math.log(size / before)), 0, 2)
            power = np.maximum(power, _ratio(grown, base) > 1.5)  # it may grow in steps
            return np.asarray(_ratio(grown, base) * (full / size) ** power)
        raise _Uncounted(f"no shape with a larger {dim} runs")

    def _traffic(self, report: wire.Report) -> Traffic:
        return summary.traffic_of(bare(self._machine(self._sms), report))

    def _totals(self, report: wire.Report) -> np.ndarray:
        return np.array([sum(map(sum, matrix)) for _, matrix in self._traffic(report)], float)

    def _machine(self, sms: int) -> Machine:
        return replace(self._setup.home, sms=sms)

    def _run(self, dims: Dims, sms: int) -> wire.Report | None:
        """One step on real inputs, since they may choose where data goes. None if it does not get through."""
        setup, shape = self._setup, self._setup.shape_of(dims)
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
