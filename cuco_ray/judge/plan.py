"""The check plan: which steps, inputs and disturbances each depth has. The GPU and the simulator both carry it out."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from cuco_ray.judge import sizes
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Depth
from cuco_ray.model.workload import Range, Workload

SMALLEST, LARGEST = 1, 2  # the edges that put every range at one of its ends
_EDGES = 7  # make_inputs sees 0 to 6
_STRETCH = 150  # steps of the long run that share their weights and a few sets of inputs


class Disturbance(Enum):
    """What is done to one rank in a step. The value completes "with rank 0 ..."."""

    NONE = ""
    LATE_START = "starting late"
    SLOWED = "slowed down"
    PARTLY_SLOWED = "slowed down on some of its SMs"
    LATE_END = "still using its outputs afterwards"
    PAUSED = "paused while its peers run ahead"


class Values(Enum):
    """What the inputs hold besides random numbers. values.py puts it there."""

    PLAIN = ""
    ZEROS = "zeros, negative zeros and subnormals among the inputs"
    PADDING = "rows of zeros in the inputs"
    REPEATS = "repeated rows and values in the inputs"
    OUTLIERS = "a few inputs a thousand times the rest"
    NUDGED = "outliers, and every input moved by a rounding error"  # shows how far rounding may move the outputs
    FIRST_IDLE = "zeros for the first rank's inputs"  # these two show what one rank adds to the others' outputs
    LAST_IDLE = "zeros for the last rank's inputs"


@dataclass(frozen=True)
class Draw:
    """The recipe for one step's inputs. Consecutive draws with one number start from the same random values."""

    number: int
    edge: int = 0  # above 0, a corner case: see SMALLEST and LARGEST; make_inputs may make more of it
    sizes: tuple[tuple[str, int], ...] = ()  # of ranges; the others follow the edge, or are random
    values: Values = Values.PLAIN
    weights: int = 0  # consecutive draws with one number here share their constant inputs
    cut: tuple[str, int] | None = None  # keeps only so many rows along this dimension


@dataclass(frozen=True)
class Step:
    draw: Draw
    disturbance: Disturbance = Disturbance.NONE
    victim: int = -1
    timed: bool = False
    keep_outputs: bool = False  # the last step's results stay, in place of poison
    instance: int = 0  # which of two Kernel objects steps

    def describe(self) -> str:
        facts = [
            f"rank {self.victim} {self.disturbance.value}" if self.disturbance.value else "",
            self.draw.values.value,
            "the last step's inputs and outputs" if self.keep_outputs else "",
            "a second Kernel object" if self.instance else "",
        ]
        return "; ".join(filter(None, facts))


@dataclass(frozen=True)
class Check:
    """Steps that run back to back on one load of the kernel. `prepare` runs whenever the weights change."""

    purpose: str  # completes "12 steps ..."
    depth: Depth
    shape: str
    ranks: int
    steps: tuple[Step, ...]
    long: bool = False  # a back end whose steps are dear may stop early


@dataclass(frozen=True)
class Reach:
    """What a back end can afford."""

    ranks: int
    timed: tuple[str, ...]  # shapes
    others: tuple[str, ...]  # the further shapes that it can run
    small: str  # the shape for checks of many steps
    other_ranks: Mapping[int, str]  # further rank counts, each with its shape
    sweep: Mapping[str, int]  # the most sizes to try, by shape
    cheap_steps: bool = False  # every candidate gets every disturbance


def checks(job: Job, source: str, reach: Reach, chance: random.Random) -> Iterator[Check]:
    """The whole plan: the quick checks, and then those that the full depth adds."""
    workload, ranks, small = job.workload, reach.ranks, reach.small

    def basic(count: int) -> list[Step]:
        return quick(count) + (thorough(count) if reach.cheap_steps else [])

    def full(purpose: str, shape: str, steps: Iterable[Step], count: int = ranks) -> Check:
        return Check(purpose, "full", shape, count, tuple(steps))

    in_turn, special = "with each rank in turn delayed", "on zeros, padding, repeated values and outliers"
    for shape in reach.timed:
        yield Check(in_turn, "quick", shape, ranks, tuple(basic(ranks)))
    # Special values follow plain ones at the same sizes, or any fault there would be blamed on them.
    for shape in reach.timed:
        yield full(special, shape, special_values(ranks))
    for shape in reach.others:
        yield full(in_turn, shape, basic(ranks))
    for count, shape in reach.other_ranks.items():
        yield full(in_turn, shape, basic(count), count)
    if not reach.cheap_steps:
        yield full("with each rank in turn slowed", small, opening() + thorough(ranks))
    yield full("with two Kernel objects taking turns", small, two_objects(ranks))
    for shape in dict.fromkeys((*reach.timed, *reach.others, small)):
        swept = sweep(workload, shape, source, reach.sweep[shape], chance)
        if swept:
            yield full("across its sizes", shape, swept)
        # A kernel may have another protocol for each class of sizes.
        at_sizes = zeros_at(sorted(step.draw.sizes for step in swept if step.draw.sizes))
        if shape == small and shape not in reach.timed:
            yield full(special, shape, special_values(ranks) + at_sizes)
        elif at_sizes or shape not in reach.timed:
            yield full("on zeros and padding", shape, opening() + (at_sizes or zeros_at([()])))
        if steps := batch_invariance(workload, shape):
            yield full("on parts of one batch", shape, steps)
    yield replace(full("in one long run", small, long_run(ranks, job.judge.long_run_steps, chance)), long=True)


def opening() -> list[Step]:
    """At the largest sizes. The second step's time tells how long a delay must be."""
    return [Step(Draw(0, LARGEST)), Step(Draw(1, LARGEST), timed=True)]


def quick(ranks: int) -> list[Step]:
    late = [Step(Draw(2 + rank), Disturbance.LATE_START, rank) for rank in range(ranks)]
    return [*opening(), *late, Step(late[-1].draw, Disturbance.PARTLY_SLOWED, 0)]


def thorough(ranks: int) -> list[Step]:
    """What `quick` leaves out: new weights, corner cases, the other disturbances, and outputs that stay."""
    draws = [Draw(100 + edge, edge, weights=1) for edge in (SMALLEST, LARGEST, 3, 0)]
    # A late end matters only if the peers can run on into an undisturbed step.
    kinds = [Disturbance.SLOWED, Disturbance.PARTLY_SLOWED, Disturbance.LATE_END, Disturbance.NONE, Disturbance.PAUSED]
    pairs = zip(itertools.cycle(draws), itertools.product(range(ranks), kinds), strict=False)
    steps = [Step(draw, kind, victim) for draw, (victim, kind) in pairs]
    again = Step(draws[1], Disturbance.LATE_START, 0, keep_outputs=True)
    return [*steps, Step(draws[1]), Step(draws[1]), again, Step(draws[3])]


def two_objects(ranks: int) -> list[Step]:
    turns = [Step(Draw(2 + turn), Disturbance.LATE_START, turn % ranks, instance=turn % 3 % 2) for turn in range(1, 6)]
    return [*opening(), *turns, Step(Draw(8, LARGEST), Disturbance.PARTLY_SLOWED, 0, instance=1)]


def special_values(ranks: int) -> list[Step]:
    """The oracle learns from a NUDGED or an IDLE step how to judge the next, which has the same random values."""
    groups = [[Values.ZEROS], [Values.PADDING]]
    groups += [[Values.FIRST_IDLE, Values.PLAIN], [Values.LAST_IDLE, Values.PLAIN]] if ranks > 1 else []
    groups += [[Values.REPEATS], [Values.NUDGED, Values.OUTLIERS]]
    draws = [Draw(2 + number, LARGEST, values=values) for number, group in enumerate(groups) for values in group]
    return opening() + [Step(draw) for draw in (*draws, Draw(20, LARGEST, values=Values.ZEROS, weights=1))]


def zeros_at(ordered: Sequence[sizes.Sizes]) -> list[Step]:
    """At the first few of these sizes, and then at ever rarer ones."""
    places = [place for place in range(len(ordered)) if place & (place + 1) == 0 or place == len(ordered) - 1]
    kinds = itertools.product(places, (Values.ZEROS, Values.PADDING))
    return [Step(Draw(30 + place, sizes=ordered[place], values=values, weights=2)) for place, values in kinds]


def sweep(workload: Workload, shape: str, source: str, most: int, chance: random.Random) -> list[Step]:
    """A step at each of up to `most` sizes, in mixed order. None if the shape has no range."""
    chosen = sizes.choose(workload, shape, source, most, chance)
    return opening() + [Step(Draw(2 + number, sizes=at)) for number, at in enumerate(chosen)] if chosen else []


def batch_invariance(workload: Workload, shape: str) -> list[Step]:
    """The largest batch, and then parts of it. The batch is the shape's first range."""
    ranges = [(name, size.values) for name, size in workload.shapes[shape].items() if isinstance(size, Range)]
    if not ranges or not any(spec.batch_invariant for spec in workload.outputs.values()):
        return []
    (name, values), steps = ranges[0], opening()
    last = len(values) - 1
    places = {0, 1, 2, last // 16, last // 8, last // 4, last // 3, last // 2, last - 1} & set(range(last))
    return steps + [Step(replace(steps[-1].draw, cut=(name, values[place]))) for place in sorted(places)]


def long_run(ranks: int, count: int, chance: random.Random) -> list[Step]:
    steps = opening()
    kinds = [kind for kind in Disturbance if kind not in (Disturbance.NONE, Disturbance.PAUSED)]
    for number in range(count):
        stretch = number // _STRETCH
        edges = (SMALLEST, LARGEST, 3 + stretch % (_EDGES - 3), 0, 0, 0)
        draws = [Draw(10 * (stretch + 1) + place, edge, weights=stretch) for place, edge in enumerate(edges)]
        draw = chance.choice([draw for draw in draws if draw != steps[-1].draw])
        steps.append(Step(draw, chance.choice(kinds), chance.randrange(ranks)) if number % 3 == 2 else Step(draw))
    return steps


def draws_of(steps: Sequence[Step]) -> list[Draw]:
    """Each once, in the order in which a CaseMaker must make them."""
    return list(dict.fromkeys(step.draw for step in steps))
