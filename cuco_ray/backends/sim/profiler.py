"""Profiles on the simulator alone."""

from collections.abc import Sequence

from cuco_ray.backends.sim.inspection import Inspection
from cuco_ray.backends.sim.tracing import rates_of, run_traced
from cuco_ray.judge.plan import Step
from cuco_ray.judge.profile import summary
from cuco_ray.judge.profile.bound import bound_of
from cuco_ray.judge.profile.diagnoses import diagnose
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
        self._hardware = hardware
        self.trace = trace = run_traced(baseline, shape, steps, machine.sms)
        dims, link_bytes = job.workload.largest_dims(shape, machine.ranks), summary.traffic_of(trace).link_bytes
        bound = bound_of(job.workload, dims, trace, link_bytes, self._rates)
        self.baseline = summary.of_baseline(hardware, shape, trace, bound, trace.total_us)

    def of(self, kernel: Inspection) -> tuple[Profile, Trace]:
        trace = run_traced(kernel, self._shape, self._steps, self.trace.sms)
        diagnoses = diagnose(Evidence(trace, self.trace, self._rates, roles=bool(kernel.job.workload.roles)))
        profile = summary.of_kernel(self.baseline, trace, diagnoses=tuple(diagnoses))
        return projected(profile, kernel.job, self._hardware), trace
