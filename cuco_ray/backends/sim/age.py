"""Checks a kernel across the wrap of its counters, without running that long. runtime/age.cpp moves them forward."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from cuco_ray.backends.sim import wire
from cuco_ray.backends.sim.inspection import Inspection, Request
from cuco_ray.backends.sim.lines import Line, nearest_own_lines
from cuco_ray.backends.sim.simulation import Cued, Result
from cuco_ray.judge import plan
from cuco_ray.judge.plan import LARGEST, SMALLEST, Disturbance, Draw
from cuco_ray.model.workload import Range

_FEWEST_STEPS, _MOST_STEPS = 15, 400
_MOST_TURNOVERS = 4
_BUDGET = 8  # times sim.probe_seconds; most kernels need about 30 steps
_CURE = (
    "The simulator reached this step by moving the kernel's counters forward, and one of them wraps or changes its "
    "sign about here. Give it 64 bits, or compare modulo its width, as in int32_t(seen - want) < 0, and make sure that "
    "no flag that an earlier lap left behind can match."
)


def check(inspection: Inspection) -> None:
    """At the small shape, at both ends of its ranges, and at shapes that synchronise from other lines of the kernel."""
    reports, seen, limit = [], set[Line](), inspection.work + 2 * inspection.probe_seconds
    for (shape, ranks), points in inspection.new_points().items():
        if ranks != inspection.setup.home.ranks:
            continue
        lines = nearest_own_lines(inspection.job, inspection.build, {site for _, site in points})
        if shape in inspection.timed or (lines - seen and inspection.work < limit):
            seen |= lines
            ranged = any(isinstance(size, Range) for size in inspection.job.workload.shapes[shape].values())
            reports += [_age(inspection, shape, edge) for edge in ((LARGEST, SMALLEST) if ranged else (LARGEST,))]
    if not all(report.aged for report in reports):
        inspection.note(
            "not checked to a great age: the kernel's state does not grow evenly enough, or its steps are dear"
        )
    elif any(report.counters for report in reports):
        inspection.note(
            f"its counters moved forward across their wraps, up to step {inspection.job.sim.lifetime_steps:,}"
        )


def foreseen(inspection: Inspection) -> Iterator[Request]:
    """The first run of `check`."""
    ranks = inspection.setup.home.ranks
    if ("sim", ranks) in inspection.points and _is_affordable(inspection, "sim"):
        yield _request(inspection, "sim", LARGEST, inspection.fewest_sms(ranks), _hasty(inspection))


def _hasty(inspection: Inspection) -> wire.Ageing:
    edges = [value for group in inspection.constants for value in group if 50 < value < 1 << 62 and value & (value - 1)]
    return wire.Ageing(inspection.job.sim.lifetime_steps, tuple(edges))


def _age(inspection: Inspection, shape: str, edge: int) -> wire.Report:
    ranks = inspection.setup.home.ranks
    if not _is_affordable(inspection, shape):
        return wire.Report()
    sms = inspection.fewest_sms(ranks) if shape == "sim" else inspection.usual_sms(ranks)
    run = partial(_run, inspection, shape, edge, sms)
    hasty = _hasty(inspection)
    result = run(hasty)
    report = result.report
    if result.finding or report.turnovers:
        careful = replace(hasty, every_bit=True)
        report = inspection.require(run(careful), _CURE).report
        # Those steps all had the same inputs, which hides stale data. Now fresh, large ones meet each turnover: slots
        # that only they use still hold the flags of the first steps.
        for age in report.turnovers[:_MOST_TURNOVERS]:
            for until in range(age - 3, age + 2):
                fresh = [Cued(Draw(3 + turn, LARGEST), Disturbance.PAUSED, until % ranks) for turn in range(4)]
                inspection.require(run(replace(careful, until=until), *fresh), _CURE)
    if (shape, edge) == ("sim", LARGEST) and report.narrow_paces and hasty.horizon:
        _age_faster_counters(inspection, 2 * sms, set(report.narrow_paces))
    return report


def _age_faster_counters(inspection: Inspection, sms: int, known: set[int]) -> None:
    """A counter of blocks or elements grows far faster on a GPU than here. With 32 bits it must survive its wrap."""
    job, ranks = inspection.job, inspection.setup.home.ranks
    shapes = sorted(name for name in inspection.timed if _is_affordable(inspection, name))
    shape = max(shapes, key=lambda name: job.workload.bytes_per_rank(name, ranks))
    run = partial(_run, inspection, shape, LARGEST, sms)
    if faster := set(run(wire.Ageing()).report.narrow_paces) - known:
        hasty = wire.Ageing(2**32 // min(faster) + _MOST_STEPS)
        if run(hasty).finding:
            cure = "It grows with the sizes or the SMs, so a real job gets there much sooner."
            inspection.require(run(replace(hasty, every_bit=True)), f"{_CURE} {cure}")


def _is_affordable(inspection: Inspection, shape: str) -> bool:
    step_work = inspection.step_work.get((shape, inspection.setup.home.ranks), math.inf)
    return step_work * _FEWEST_STEPS <= max(_BUDGET * inspection.probe_seconds, 2)


def _run(inspection: Inspection, shape: str, edge: int, sms: int, ageing: wire.Ageing, *more: plan.Step) -> Result:
    return inspection.run(*_request(inspection, shape, edge, sms, ageing, *more))


def _request(inspection: Inspection, shape: str, edge: int, sms: int, ageing: wire.Ageing, *more: plan.Step) -> Request:
    ranks = inspection.setup.home.ranks
    # A wait that ends too early shows only if the other side is late.
    same = Cued(Draw(2, edge), Disturbance.PAUSED, ranks - 1, optional=True, ageing=True)
    steps = [*plan.opening(), replace(same, aligned=True), *[same] * _MOST_STEPS, *more]
    seconds = max(_BUDGET * inspection.job.sim.probe_seconds, 2)  # the same at each depth, so results are shared
    return Request(shape, ranks, steps, inspection.mode(seconds, ageing), sms)
