"""The final check's second build, in which g++ checks the indices into a thread's own arrays and into the host's."""

from concurrent.futures import Executor
from functools import cached_property

from cuco_ray.backends.sim.branches import Branches
from cuco_ray.backends.sim.compiler import compile_kernel
from cuco_ray.backends.sim.inspection import Failed, Inspection, Request
from cuco_ray.judge import plan
from cuco_ray.judge.finding import Finding
from cuco_ray.model.verdict import Verdict


class Guards:
    def __init__(self, passed: Inspection, arch: str, pool: Executor) -> None:
        self._passed, self._pool = passed, pool
        self._build = pool.submit(compile_kernel, passed.job, passed.build.source, arch, guarded=True)

    @cached_property
    def _inspection(self) -> Inspection:
        if isinstance(build := self._build.result(), Verdict):
            raise Failed(Finding("machine" if build.retry else "unchecked", build.message))
        return Inspection(self._passed.setup, build, self._passed.job.sim.seconds)

    def check_passed(self) -> None:
        """One step at each shape that the first build has passed."""
        passed, inspection, steps = self._passed, self._inspection, plan.opening()[:1]
        runs = [key for key, work in passed.step_work.items() if key[0] == "sim" or work < passed.probe_seconds / 4]
        for shape, ranks in reversed(runs[1:]):
            inspection.foresee(self._pool, Request(shape, ranks, steps, sms=passed.usual_sms(ranks)))
        for shape, ranks in runs:
            result = inspection.attempt(shape, ranks, steps, passed.usual_sms(ranks))
            if result.finding and result.finding.cause == "out of bounds":
                inspection.require(result)

    def check_timed(self) -> None:
        """Small shapes leave most of a thread's array unused."""
        Branches(self._inspection).check_bounds()
