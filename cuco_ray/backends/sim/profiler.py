"""Profiles on the simulator alone."""

from collections.abc import Sequence

from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim.counting import at_full_size, at_miniature
from cuco_ray.backends.sim.inspection import MAX_BYTES_PER_RANK, Failed, Inspection
from cuco_ray.backends.sim.machine import ARCH
from cuco_ray.backends.sim.simulation import UNCHECKED
from cuco_ray.backends.sim.tracing import rates_of, run_traced
from cuco_ray.errors import InputError
from cuco_ray.judge.plan import Step, quick
from cuco_ray.judge.profile import summary
from cuco_ray.judge.profile.bound import bound_of
from cuco_ray.judge.profile.diagnoses import beside_larger, diagnose
from cuco_ray.judge.profile.evidence import Evidence
from cuco_ray.judge.profile.projection import projected
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.profile import Profile
from cuco_ray.model.trace import Trace


class Profiler:
    """For one shape. It raises Failed if the baseline or a kernel does not get through `steps`."""

    def __init__(self, baseline: Inspection, hardware: Hardware, shape: str, steps: Sequence[Step]) -> None:
        job, machine = baseline.job, baseline.setup.home
        self._shape, self._steps, self._rates = shape, steps, rates_of(job, machine)
        self.inspection, self.hardware = baseline, hardware
        self.trace = trace = run_traced(baseline, shape, steps, machine.sms)
        dims, link_bytes = job.workload.largest_dims(shape, machine.ranks), summary.traffic_of(trace).link_bytes
        bound = bound_of(job.workload, dims, trace, link_bytes, self._rates)
        self.baseline = summary.of_baseline(hardware, shape, trace, bound, trace.total_us)

    def of(self, kernel: Inspection) -> tuple[Profile, Trace]:
        trace = run_traced(kernel, self._shape, self._steps, self.trace.sms)
        diagnoses = diagnose(Evidence(trace, self.trace, self._rates, roles=bool(kernel.job.workload.roles)))
        profile = summary.of_kernel(self.baseline, trace, diagnoses=tuple(diagnoses))
        return projected(profile, kernel.job, self.hardware), trace


def in_depth(timed: Profiler, build: Build | None) -> tuple[Profile, Trace]:
    """For the command, which can afford more than a search: the shape that was asked for, and a look beyond `sim`."""
    setup = timed.inspection.setup
    job, ranks, shape = setup.job, setup.home.ranks, setup.job.shapes[0]

    def by(profiler: Profiler) -> tuple[Profile, Trace]:
        return profiler.of(Inspection(setup, build, job.sim.seconds)) if build else (profiler.baseline, profiler.trace)

    if shape not in setup.small and job.workload.bytes_per_rank(shape, ranks) <= MAX_BYTES_PER_RANK:
        try:
            return by(Profiler(timed.inspection, timed.hardware, shape, quick(ranks)[:3]))
        except Failed as failed:
            if failed.finding.cause not in UNCHECKED:
                raise InputError(f"It fails at shape {shape}. {failed.finding.message}") from None
    profile, trace = by(timed)
    notes = [f"Shape sim stands in for {shape}, which is too large for the simulator."] * (shape not in setup.small)
    diagnoses, real = list(profile.diagnoses), "default" if shape == "sim" else shape
    if real in setup.listed and real not in setup.small:
        if not build:
            notes += filter(None, [at_full_size(setup, real, ARCH)])
        elif (larger := at_miniature(setup, real, build.source, ARCH, trace.total_us)) is not None:
            diagnoses = beside_larger(diagnoses, larger)
    return profile.model_copy(update={"notes": tuple(notes), "diagnoses": tuple(diagnoses)}), trace
