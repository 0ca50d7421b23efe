"""Pauses each rank at each of its synchronising accesses in turn, while the others run ahead into the next steps.

Volatile and atomic accesses never race, so a protocol that is made of them can be wrong only by what comes of it.
"""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from cuco_ray.backends.sim.inspection import Inspection, Point, Request
from cuco_ray.backends.sim.simulation import Cued
from cuco_ray.judge import plan
from cuco_ray.judge.plan import Disturbance, Draw
from cuco_ray.judge.sizes import Sizes

_INPUTS = 5  # sets that take turns; data that is stale by up to four steps shows
_BUDGET = 6  # times sim.probe_seconds
_GROUP = 8  # paused steps between two rests

Pause = tuple[Sizes, int, int]  # with the site and the block
Points = Mapping[tuple[int, int], Point]  # by rank and site


def check(inspection: Inspection) -> None:
    """At the points that the earlier checks have reached, each at the first shape that has it."""
    home = inspection.setup.home
    reached, paused = inspection.new_points(), set[tuple[int, int, int]]()
    # What is left for every rank's turn at every point, and for the rounds after that.
    for_turns, for_more = _BUDGET * inspection.probe_seconds, inspection.probe_seconds
    for (shape, ranks), points in sorted(reached.items(), key=lambda item: item[0][1] != home.ranks):
        if not (run := _request(inspection, shape, ranks, points, for_turns, for_more)):
            continue
        report = inspection.require(inspection.run(*run)).report
        for_turns, for_more = for_turns - report.work / 1e9, for_more - min(report.work / 1e9, for_more / 2)
        ran = (run.steps[output.step] for output in report.outputs)
        paused |= {(ranks, step.victim, step.pause_site) for step in ran if isinstance(step, Cued) and step.pause_site}
    if reached_at_home := sum(len(points) for (_, ranks), points in reached.items() if ranks == home.ranks):
        tried = sum(key[0] == home.ranks for key in paused)
        inspection.note(f"ranks paused in turn at {tried} of their {reached_at_home} synchronising accesses")


def foreseen(inspection: Inspection) -> Iterator[Request]:
    """The first run of `check`, unless a check in between reaches further points at its shape."""
    probe = inspection.probe_seconds
    for (shape, ranks), points in itertools.islice(inspection.points.items(), 1):
        if run := _request(inspection, shape, ranks, points, _BUDGET * probe, probe):
            yield run


def _request(
    inspection: Inspection, shape: str, ranks: int, points: Points, for_turns: float, for_more: float
) -> Request | None:
    """None if the budget does not reach."""
    job, at_home = inspection.job, ranks == inspection.setup.home.ranks
    step_work, sites = inspection.step_work[shape, ranks], {site for _, site in points}
    required = at_home and shape in inspection.timed and len(sites) * step_work < job.sim.seconds / 6
    seconds = max(min(2 * len(points) * step_work, for_turns / 2) if at_home else 0, for_more / 2)
    if not required and seconds < _GROUP * step_work:
        return None
    steps = _steps(points, ranks, random.Random(job.sim.seed), required=required)
    sms = inspection.fewest_sms(ranks) if shape == "sim" else None
    return Request(shape, ranks, steps, inspection.mode(seconds), sms)


def between_sizes(inspection: Inspection, sweep: plan.Check) -> None:
    """A sweep of sizes once more, with the ranks taking turns to be paused at every point."""
    opening = len(plan.opening())
    steps = [
        Cued(step.draw, Disturbance.PAUSED, at // _GROUP % sweep.ranks, optional=at >= _GROUP, aligned=at % _GROUP == 0)
        for at, step in enumerate(sweep.steps[opening:])
    ]
    how = inspection.mode(inspection.probe_seconds)
    inspection.require(inspection.run(sweep.shape, sweep.ranks, [*sweep.steps[:opening], *steps], how))


def _steps(points: Points, ranks: int, chance: random.Random, *, required: bool) -> list[Cued]:
    """Each site on one rank; as the budget allows, on the others, and then between other sizes and in single blocks."""
    sites = list(dict.fromkeys(site for _, site in points))
    first, turns, mixed, blocks = (defaultdict[int, list[Pause]](list) for _ in range(4))  # by rank
    for (rank, site), point in sorted(points.items(), key=lambda item: sites.index(item[0][1])):
        ordered = sorted(point.sizes, key=lambda sizes: (math.prod(size for _, size in sizes), sizes))
        small, middling, large = ordered[0], ordered[len(ordered) // 2], ordered[-1]
        reaching = [other for other in range(ranks) if (other, site) in points]
        (first if rank == reaching[-1] else turns)[rank].append((large, site, -1))
        if small != large:
            mixed[rank] += [(large, site, -1), (small, site, -1), (middling, site, -1)]
        if point.in_blocks:
            blocks[rank] += [(large, site, 0), (middling, site, 1)]

    def groups(*rounds: Mapping[int, list[Pause]]) -> list[tuple[int, list[Pause]]]:
        whole = [item for by_rank in rounds for item in by_rank.items()]
        found = [(rank, own[start : start + _GROUP]) for rank, own in whole for start in range(0, len(own), _GROUP)]
        return chance.sample(found, len(found))

    steps, numbers = [Cued(**vars(step)) for step in plan.opening()], itertools.cycle(range(2, 2 + _INPUTS))
    for optional, chosen in ((not required, groups(first)), (True, groups(turns) + groups(mixed, blocks))):
        for rank, pauses in chosen:
            for index, (sizes, site, block) in enumerate(pauses):
                step = Cued(Draw(next(numbers), sizes=sizes), Disturbance.PAUSED, rank, optional=optional)
                steps.append(replace(step, aligned=not index, pause_site=site, pause_block=block))
            # These two are to run ahead into.
            steps += [Cued(Draw(next(numbers), sizes=pauses[0][0]), optional=optional) for _ in range(2)]
    return steps
