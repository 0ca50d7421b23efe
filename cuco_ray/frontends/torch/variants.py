"""From traces at many sizes to a few with symbolic sizes: one for each way that ranks take through the step."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from cuco_ray.codegen.domain import ZERO, Domain, Point, count
from cuco_ray.frontends.torch.fitting import Fitter, Unfit, condition
from cuco_ray.frontends.torch.operations import Operation, Path, Trace, work_among
from cuco_ray.frontends.torch.survey import Plan
from cuco_ray.model.size import Size

Names = Mapping[tuple[int, int], Mapping[Path, str]]  # by (ranks, rank): the workload's name for each tensor


@dataclass(frozen=True)
class Symbolic:
    when: str
    domain: Domain
    operations: list[Operation]


@dataclass
class _Group:
    traces: list[tuple[Point, Trace]] = field(default_factory=list)
    short_cuts: list[tuple[Point, Trace]] = field(default_factory=list)  # that PyTorch took where an extent is 1
    points: list[Point] = field(default_factory=list)  # of both


def generalize(plan: Plan, names: Names) -> list[Symbolic]:
    """Raises Unfit."""
    traced = [({**s.dims, "rank": rank}, trace) for s in plan.samples for rank, trace in enumerate(s.traces)]
    general: dict[object, Trace] = {}
    for point, trace in sorted(traced, key=lambda each: math.prod(each[0][name] for name in plan.shapes["default"])):
        general[point["ranks"], point["rank"], trace.outline] = trace
    groups: dict[object, _Group] = {}
    for point, trace in traced:
        model = general[point["ranks"], point["rank"], trace.outline]
        group = groups.setdefault((model.structure, str(names[point["ranks"], point["rank"]])), _Group())
        group.points.append(point)
        (group.traces if trace.structure == model.structure else group.short_cuts).append((point, trace))

    variants = []
    for group in groups.values():
        others = [point for other in groups.values() if other is not group for point in other.points]
        first, domain = group.points[0], Domain(group.points)
        if first["ranks"] in plan.counts:
            operations = list(_fitted(group, plan, names[first["ranks"], first["rank"]], domain))
            if not all(_agrees(operations, point, trace) for point, trace in group.short_cuts):
                raise Unfit
            variants.append(Symbolic(condition(group.points, others, (*plan.pinned, "ranks")), domain, operations))
    return variants


def _agrees(operations: Sequence[Operation], point: Point, trace: Trace) -> bool:
    """Whether the formulas give the trace's numbers of elements, and the places of its slices."""

    def telling(operation: Operation) -> list[object]:
        counts = [count([Size.of(extent) for extent in shape]) for _, shape in operation.outs]
        places = [Size.of(operation.args[2])] if operation.name in ("slice", "select") else []
        return [size.evaluate(point) for size in counts + places]

    return all(
        telling(ours) == telling(theirs) for ours, theirs in zip(work_among(operations), trace.work, strict=True)
    )


def tabled(plan: Plan) -> tuple[str, ...]:
    return ("rank", "ranks", *(name for name in plan.pinned if name not in plan.ranged))


def _fitted(group: _Group, plan: Plan, names: Mapping[Path, str], domain: Domain) -> Iterator[Operation]:
    fitter = Fitter([point for point, _ in group.traces], tabled(plan))
    numbers = zip(*(trace.numbers for _, trace in group.traces), strict=True)
    shapes: list[list[Size]] = []
    for operation in group.traces[0][1].operations:
        if operation.name == "cat":
            dim = operation.args[1] if operation.args[1:] else 0
            parts = [shapes[ref.operation] for ref in operation.args[0]]
            for end in itertools.accumulate((part[dim] for part in parts if len(part) == len(parts[0])), initial=ZERO):
                fitter.learn(end)
        fitted = operation.with_numbers(lambda _: fitter.number(next(numbers)))
        shapes.append([Size.of(extent) for extent in fitted.outs[0][1]] if fitted.outs else [])
        if any((values % 1).any() or (values < 0).any() for values in map(domain.values, shapes[-1])):
            raise Unfit
        for axis in range(len(shapes[-1])):
            fitter.learn(count(shapes[-1][axis:]))
        if operation.name in ("input", "output"):
            fitted = Operation(fitted.name, (names[operation.args[0]], *fitted.args[1:]), {}, fitted.outs, 0)
        yield fitted
