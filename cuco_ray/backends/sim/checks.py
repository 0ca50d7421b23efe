"""What the simulator checks at each depth, and in which order: the judge's plan, then its own deeper checks."""

import os
import random
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from cuco_ray.backends.sim import age, pauses
from cuco_ray.backends.sim.branches import Branches
from cuco_ray.backends.sim.guards import Guards
from cuco_ray.backends.sim.inspection import Inspection, Request, Setup
from cuco_ray.backends.sim.machine import GPU_SMS, simulated_ranks
from cuco_ray.backends.sim.simulation import Cued
from cuco_ray.judge import plan
from cuco_ray.model.verdict import Depth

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
    if depth == "quick":
        return _run_all(inspection, [check for check in checks if check.depth == "quick"])
    # What runs ahead is wasted on a kernel that fails, and cheap steps leave little to gain.
    with _SpareCores(wanted=step_seconds > _CHEAP_STEP or depth == "final") as spare:
        _check_deeper(inspection, checks, share, spare, Guards(inspection, arch, spare) if depth == "final" else None)


class _SpareCores(ThreadPoolExecutor):
    """They start the runs that the check will ask for, which changes no result."""

    def __init__(self, *, wanted: bool) -> None:
        cores = min(len(os.sched_getaffinity(0)) - 1, _MOST_SPARE_CORES)
        super().__init__(max(cores, 1))
        self._wanted = wanted and cores > 0

    def __exit__(self, *_: object) -> None:
        self.shutdown(cancel_futures=True)

    def foresee(self, inspection: Inspection, runs: Iterable[Request]) -> None:
        for run in runs if self._wanted else ():
            inspection.foresee(self, run)


def _run_all(inspection: Inspection, checks: list[plan.Check]) -> None:
    for check in checks:
        inspection.require(inspection.run(check.shape, check.ranks, check.steps))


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


def _check_deeper(
    inspection: Inspection, checks: list[plan.Check], share: float, spare: _SpareCores, guards: Guards | None
) -> None:
    """Only the final check has `guards`."""
    setup, job, ranks = inspection.setup, inspection.job, inspection.setup.home.ranks
    elsewhere = sorted((check for check in checks if check.ranks != ranks), key=lambda check: check.ranks)
    early = [check for check in checks if check.ranks == ranks and not check.long] + elsewhere[:1]
    other_ranks, dear = [check.ranks for check in elsewhere], share <= _DEAR_SHARE
    real_sms = setup.home.sms if setup.beside_gpu or job.sms else GPU_SMS
    many_sms = min(real_sms, GPU_SMS // 4) if dear else real_sms
    fewest_ranks = min([ranks, *(count for count in other_ranks if count > 1)])

    def requests(some: list[plan.Check]) -> list[Request]:
        return [Request(check.shape, check.ranks, check.steps) for check in some]

    # The spare cores work from the end of each stretch, and this one from its start.
    if many_sms > inspection.usual_sms(fewest_ranks):
        spare.foresee(inspection, [Request("sim", fewest_ranks, plan.opening()[:1], sms=many_sms)])
    spare.foresee(inspection, requests(early[:1:-1]))
    _run_all(inspection, early)

    long = next(check for check in checks if check.long)
    steps = [Cued(**vars(one), optional=at >= 2, aligned=at % _REST_EVERY == 2) for at, one in enumerate(long.steps)]
    how, sms = inspection.mode(job.sim.long_run_seconds * share), inspection.fewest_sms(ranks)
    long_run = [] if dear else [Request(long.shape, ranks, steps, how, sms)]
    spare.foresee(inspection, [*requests(elsewhere[1:]), *long_run])
    spare.foresee(inspection, chain(age.foreseen(inspection), pauses.foreseen(inspection)))

    _with_real_sms(inspection, fewest_ranks, many_sms)
    branches = Branches(inspection)
    branches.check_timed(real_sms)
    if guards:
        branches.check_long_loops()
        branches.check_last_waves()
        branches.check_whole_dimensions()
        guards.check_passed()
        guards.check_timed()
    _run_all(inspection, elsewhere[1:])
    if not dear:
        branches.check_others(other_ranks)
    branches.leave_notes()
    if guards:
        guards.check_passed()
    pauses.check(inspection)
    for check in (check for check in checks if (last := check.steps[-1].draw).sizes and not last.values.value):
        pauses.between_sizes(inspection, check)
    age.check(inspection)
    for run in long_run:
        inspection.require(inspection.run(*run))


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
