"""What the simulator checks at each depth, and in which order: the judge's plan, then its own deeper checks."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

from cuco_ray.backends.sim import age, pauses
from cuco_ray.backends.sim.branches import Branches
from cuco_ray.backends.sim.compiler import compile_kernel
from cuco_ray.backends.sim.inspection import Failed, Inspection, Setup
from cuco_ray.backends.sim.machine import GPU_SMS, simulated_ranks
from cuco_ray.backends.sim.simulation import Cued
from cuco_ray.judge import plan
from cuco_ray.judge.finding import Finding
from cuco_ray.model.verdict import Depth, Verdict

_REST_EVERY = 20  # steps of the long run; at a rest the runtime drops its history, and may stop
_FEWEST_SIZES, _MOST_SIZES = 24, 128
_CHEAP_STEP = 0.005  # seconds of work
_DEAR_SHARE = 0.25  # below it, most rank counts and SMs, untimed shapes and the long run wait for the final check
_MOST_SPARE_CORES = 3


def timed_shapes(setup: Setup) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name if name in setup.small else "sim" for name in setup.job.shapes))


def carry_out(inspection: Inspection, depth: Depth, arch: str) -> None:
    """Raises Failed."""
    setup = inspection.setup
    ranks, timed = setup.home.ranks, timed_shapes(setup)
    if depth == "quick" and not setup.beside_gpu:
        return  # the timed runs were the quick check
    first = inspection.require(inspection.run(timed[0], ranks, plan.quick(ranks)))
    inspection.timed.update(timed)
    # A search has many champions and few finalists. Where steps are dear, a champion gets fewer of the optional ones.
    step_seconds = max(first.report.work, 1) / 1e9 / max(first.steps, 1)
    share = 1 if depth == "final" else min(_CHEAP_STEP / step_seconds, 1)
    inspection.probe_seconds *= share
    checks = _plan(inspection, int(inspection.probe_seconds / step_seconds), share)
    for check in checks:
        if check.ranks == ranks and not check.long and (check.depth == "quick" or depth != "quick"):
            inspection.require(inspection.run(check.shape, ranks, check.steps))
    if depth == "full":
        _check_deeper(inspection, checks, share)
    elif depth == "final":
        with _Final(inspection, arch) as final:
            _check_deeper(inspection, checks, share, final)


class _Final(ThreadPoolExecutor):
    """Nothing else runs beside a final check, so it has the other cores too. One of them makes a second build."""

    def __init__(self, inspection: Inspection, arch: str) -> None:
        super().__init__(min(max(len(os.sched_getaffinity(0)) - 1, 1), _MOST_SPARE_CORES))
        self._passed = inspection
        self._guarded = self.submit(compile_kernel, inspection.job, inspection.build.source, arch, guard_locals=True)

    def __exit__(self, *_: object) -> None:
        self.shutdown(cancel_futures=True)

    def check_locals(self) -> None:
        """At the shapes that have passed. An index beyond a thread's own array shows only in the second build."""
        passed, guarded = self._passed, self._guarded.result()
        if isinstance(guarded, Verdict):
            raise Failed(Finding("machine" if guarded.retry else "unchecked", guarded.message))
        inspection = Inspection(passed.setup, guarded, passed.job.sim.seconds)
        runs = [
            (shape, ranks, plan.opening()[:1], passed.usual_sms(ranks))
            for (shape, ranks), work in passed.step_work.items()
            if shape == "sim" or work < passed.probe_seconds / 4
        ]
        for run in reversed(runs[1:]):
            inspection.foresee(self, *run)
        for run in runs:
            result = inspection.attempt(*run)
            if result.finding and result.finding.cause == "out of bounds":
                inspection.require(result)


def _plan(inspection: Inspection, affordable_steps: int, share: float) -> list[plan.Check]:
    setup, job = inspection.setup, inspection.job
    shapes, timed = setup.listed, timed_shapes(setup)
    others = {repr(shapes[name]): name for name in setup.small if all(shapes[name] != shapes[t] for t in timed)}
    other_ranks = _other_ranks(setup) if share > _DEAR_SHARE else sorted(_other_ranks(setup))[:1]
    reach = plan.Reach(
        setup.home.ranks,
        timed,
        tuple(others.values()),
        small="sim",
        other_ranks=dict.fromkeys(other_ranks, "sim"),
        sweep=dict.fromkeys(setup.small, min(max(affordable_steps, _FEWEST_SIZES), _MOST_SIZES)),
    )
    return list(plan.checks(job, inspection.build.source, reach, random.Random(job.sim.seed)))


def _other_ranks(setup: Setup) -> list[int]:
    """Those that the nodes divide."""
    home, workload = setup.home, setup.job.workload
    counts = dict.fromkeys(simulated_ranks(workload, ranks) for ranks in workload.ranks)
    return [ranks for ranks in counts if ranks != home.ranks and ranks % (home.ranks // home.team_size) == 0]


def _check_deeper(inspection: Inspection, checks: list[plan.Check], share: float, final: _Final | None = None) -> None:
    setup, job, ranks = inspection.setup, inspection.job, inspection.setup.home.ranks
    elsewhere = sorted((check for check in checks if check.ranks != ranks), key=lambda check: check.ranks)
    other_ranks, dear = [check.ranks for check in elsewhere], share <= _DEAR_SHARE
    long = next(check for check in checks if check.long)
    steps = [Cued(**vars(one), optional=at >= 2, aligned=at % _REST_EVERY == 2) for at, one in enumerate(long.steps)]
    how, sms = inspection.mode(job.sim.long_run_seconds * share), inspection.fewest_sms(ranks)
    if final:
        for check in elsewhere[1:]:
            inspection.foresee(final, check.shape, check.ranks, check.steps, inspection.usual_sms(check.ranks))
        inspection.foresee(final, long.shape, ranks, steps, sms, how)

    for check in elsewhere[:1]:
        inspection.require(inspection.run(check.shape, check.ranks, check.steps))
    real_sms = setup.home.sms if setup.beside_gpu or job.sms else GPU_SMS
    fewest_ranks = min([ranks, *(count for count in other_ranks if count > 1)])
    _with_real_sms(inspection, fewest_ranks, min(real_sms, GPU_SMS // 4) if dear else real_sms)
    branches = Branches(inspection)
    branches.check_timed(real_sms)
    if final:
        branches.check_long_loops()
        final.check_locals()
    for check in elsewhere[1:]:
        inspection.require(inspection.run(check.shape, check.ranks, check.steps))
    if not dear:
        branches.check_others(other_ranks)
    branches.leave_notes()
    if final:
        final.check_locals()
    pauses.check(inspection)
    for check in (check for check in checks if (last := check.steps[-1].draw).sizes and not last.values.value):
        pauses.between_sizes(inspection, check)
    age.check(inspection)
    if not dear:
        inspection.require(inspection.run(long.shape, ranks, steps, how, sms))


def _with_real_sms(inspection: Inspection, ranks: int, sms: int) -> None:
    """If the GPU's threads are too many for the simulator, half of them still show much."""
    for some in (sms, sms // 2, sms // 4):
        if some <= inspection.usual_sms(ranks):
            return
        result = inspection.attempt("sim", ranks, plan.opening()[:1], some)
        if not result.finding or result.finding.cause != "budget":
            if result.finding:  # the SMs are to blame only if these ranks pass with fewer
                inspection.require(inspection.run("sim", ranks, plan.quick(ranks)))
            inspection.require(result, f"It passes with {inspection.usual_sms(ranks)} SMs. Size everything by ctx.sms.")
            return inspection.note(f"a step with {some} SMs a rank")
        inspection.note(f"not run with {some} SMs, whose threads are too many for the simulator")
