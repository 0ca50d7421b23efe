"""Pauses each rank at each of its synchronising accesses in turn, while the others run ahead into the next steps.

Volatile and atomic accesses never race, so a protocol that is made of them can be wrong only by what comes of it.
"""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace

from cuco_ray.backends.sim.inspection import Inspection, Point
from cuco_ray.backends.sim.simulation import Cued
from cuco_ray.judge import plan
from cuco_ray.judge.plan import Disturbance, Draw
from cuco_ray.judge.sizes import Sizes

_INPUTS = 5  # sets that take turns; data that is stale by up to four steps shows
_GROUP = 8  # paused steps between two rests

Pause = tuple[Sizes, int, int]  # with the site and the block


def check(inspection: Inspection) -> None:
    """At every point that the earlier checks have reached. Each is paused at the first shape that has it."""
    job, home = inspection.job, inspection.setup.home
    done, count, spare = set[tuple[int, int, int]](), 0, job.sim.probe_seconds
    for (shape, ranks), reached in sorted(inspection.points.items(), key=lambda item: item[0][1] != home.ranks):
        points = {key: point for key, point in reached.items() if (ranks, *key) not in done}
        done |= {(ranks, *key) for key in points}
        if points and (ranks == home.ranks or spare > 0):
            steps = _steps(points, ranks, random.Random(job.sim.seed), required=ranks == home.ranks)
            sms = inspection.fewest_sms(ranks) if shape == "sim" else None
            report = inspection.require(inspection.run(shape, ranks, steps, inspection.mode(spare / 2), sms)).report
            spare -= min(report.work / 1e9, spare / 2) if ranks == home.ranks else report.work / 1e9
            ran = (steps[output.step] for output in report.outputs)
            count += len({(step.victim, step.pause_site) for step in ran if step.pause_site})
    if count:
        inspection.note(f"a rank paused at each of {count} synchronising accesses in turn, while the others ran ahead")


def between_sizes(inspection: Inspection, sweep: plan.Check) -> None:
    """A sweep of sizes once more, with the ranks taking turns to be paused at every point."""
    opening = len(plan.opening())
    steps = [
        Cued(step.draw, Disturbance.PAUSED, at // _GROUP % sweep.ranks, optional=at >= _GROUP, aligned=at % _GROUP == 0)
        for at, step in enumerate(sweep.steps[opening:])
    ]
    how = inspection.mode(inspection.job.sim.probe_seconds)
    inspection.require(inspection.run(sweep.shape, sweep.ranks, [*sweep.steps[:opening], *steps], how))


def _steps(points: Mapping[tuple[int, int], Point], ranks: int, chance: random.Random, *, required: bool) -> list[Cued]:
    """Each point at its largest sizes; then, as the budget allows, between other sizes and in single blocks."""

    def by_volume(sizes: Sizes) -> tuple[int, Sizes]:
        return math.prod(size for _, size in sizes), sizes

    first: list[tuple[int, list[Pause]]] = []
    mixed, blocks = first.copy(), first.copy()
    for rank in range(ranks):
        whole: list[Pause] = []
        between, single = whole.copy(), whole.copy()
        for (_, site), point in (item for item in points.items() if item[0][0] == rank):
            ordered = sorted(point.sizes, key=by_volume)
            small, middling, large = ordered[0], ordered[len(ordered) // 2], ordered[-1]
            whole.append((large, site, -1))
            if small != large:
                between += [(large, site, -1), (small, site, -1), (middling, site, -1)]
            if point.in_blocks:
                single += [(large, site, 0), (middling, site, 1)]
        for groups, pauses in ((first, whole), (mixed, between), (blocks, single)):
            groups += [(rank, pauses[start : start + _GROUP]) for start in range(0, len(pauses), _GROUP)]
    for groups in (mixed, blocks):
        chance.shuffle(groups)
    further = [group for pair in itertools.zip_longest(mixed, blocks) for group in pair if group]

    numbers = itertools.cycle(range(2, 2 + _INPUTS))

    def group(rank: int, pauses: list[Pause]) -> Iterator[Cued]:
        for index, (sizes, site, block) in enumerate(pauses):
            draw = Draw(next(numbers), sizes=sizes)
            yield Cued(draw, Disturbance.PAUSED, rank, aligned=not index, pause_site=site, pause_block=block)
        for _ in range(2):  # to run ahead into
            yield Cued(Draw(next(numbers), sizes=pauses[0][0]))

    steps = [Cued(**vars(step)) for step in plan.opening()]
    for number, (rank, pauses) in enumerate(first + further):
        optional = not required or number >= len(first)
        steps += [replace(step, optional=optional) for step in group(rank, pauses)]
    return steps
