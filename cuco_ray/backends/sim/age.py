"""Checks a kernel across the wrap of its counters, without running that long. runtime/age.cpp moves them forward."""

from dataclasses import replace

from cuco_ray.backends.sim import wire
from cuco_ray.backends.sim.inspection import Inspection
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


def _age(inspection: Inspection, shape: str, edge: int) -> wire.Report:
    job, ranks = inspection.job, inspection.setup.home.ranks
    if inspection.step_work[shape, ranks] * _FEWEST_STEPS > max(_BUDGET * inspection.probe_seconds, 2):
        return wire.Report()
    seconds = max(_BUDGET * job.sim.probe_seconds, 2)  # the same at each depth, so that the final check has the result
    sms = inspection.fewest_sms(ranks) if shape == "sim" else None
    edges = [value for group in inspection.constants for value in group if 50 < value < 1 << 62 and value & (value - 1)]
    # A wait that ends too early shows only if the other side is late.
    same = Cued(Draw(2, edge), Disturbance.PAUSED, ranks - 1, optional=True, ageing=True)
    steps = [*plan.opening(), replace(same, aligned=True), *[same] * _MOST_STEPS]

    def run(ageing: wire.Ageing, *more: plan.Step) -> Result:
        how = inspection.mode(seconds, ageing)
        return inspection.run(shape, ranks, [*steps, *more], how, sms)

    hasty = wire.Ageing(job.sim.lifetime_steps, tuple(edges))
    result = run(hasty)
    if not result.finding and not result.report.turnovers:
        return result.report

    careful = replace(hasty, every_bit=True)
    report = inspection.require(run(careful), _CURE).report
    # Those steps all had the same inputs, which hides stale data. Now fresh, large ones meet each turnover: slots that
    # only they use still hold the flags of the first steps.
    for age in report.turnovers[:_MOST_TURNOVERS]:
        for until in range(age - 3, age + 2):
            fresh = [Cued(Draw(3 + turn, LARGEST), Disturbance.PAUSED, until % ranks) for turn in range(4)]
            inspection.require(run(replace(careful, until=until), *fresh), _CURE)
    return report
