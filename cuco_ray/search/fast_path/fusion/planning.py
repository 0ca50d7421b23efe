"""Which rules fit a workload, and the kernels that they make of it."""

import contextlib
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from cuco_ray.codegen.domain import Domain, Point, points_of
from cuco_ray.frontends.cuda import step_graph
from cuco_ray.frontends.cuda.analysis import analyze
from cuco_ray.frontends.cuda.syntax import Program
from cuco_ray.model import graph
from cuco_ray.model.base import Record
from cuco_ray.model.directive import CommBackend
from cuco_ray.model.size import Size
from cuco_ray.model.workload import Workload
from cuco_ray.search.fast_path.fusion import from_graph, from_source, reordering
from cuco_ray.search.fast_path.fusion.rules import (
    gather_then_product,
    on_the_way,
    product_then_move,
    product_then_send,
    product_then_sum,
    rows_on_chip,
    scatter_work_gather,
)
from cuco_ray.search.fast_path.fusion.step import Fusion, Misfit, Step
from cuco_ray.search.fast_path.members import Unlowerable
from cuco_ray.search.fast_path.rules import lower_by_rules, with_evolve_block, with_headers


class Rule(Protocol):
    NAME: str

    def match(self, step: Step, at: int) -> Fusion | None: ...


# An earlier rule has the first choice of nodes.
ON_PRODUCTS: tuple[Rule, ...] = (product_then_sum, product_then_move, gather_then_product, product_then_send)
ON_LOOPS: tuple[Rule, ...] = (scatter_work_gather, rows_on_chip, on_the_way)
_PRODUCT_RULES = {rule.NAME for rule in ON_PRODUCTS}


class Finding(Record):
    """What a rule makes of one collective."""

    op: str
    line: int | None = None
    rule: str = ""  # empty if it concerns them all
    fits: bool = False
    reason: str = ""  # why not

    def __str__(self) -> str:
        where = f"{self.op} on line {self.line}" if self.line else self.op
        if self.fits:
            return f"{where}: {self.rule} fits"
        return f"{where}: {f'{self.rule} does not fit' if self.rule else 'no rule fits'}, since {self.reason}"


@dataclass(frozen=True)
class Design:
    rules: tuple[str, ...]
    source: str


@dataclass(frozen=True)
class Plan:
    designs: tuple[Design, ...]  # the most promising first
    findings: tuple[Finding, ...]


def plan(workload: Workload, backend: CommBackend, ranks: int | None = None, shape: str = "default") -> Plan:
    """Choices of speed are made for that shape and rank count. The kernels serve all that the workload lists."""
    if workload.standalone:
        return Plan((), (Finding(op="the program", reason="it is not written to the kernel contract"),))
    try:
        return _of_workload(workload, backend, ranks, shape)
    except (ValueError, ArithmeticError, RecursionError) as error:  # the plain lowering needs none of this algebra
        return Plan((), (Finding(op="the step", reason=f"its sizes could not be worked out: {error}"),))


def _of_workload(workload: Workload, backend: CommBackend, ranks: int | None, shape: str) -> Plan:
    shapes = {shape: workload.shapes[shape]} | workload.shapes
    counts = sorted(workload.ranks, key=lambda each: each != (ranks or workload.ranks[0]))
    points, kept = points_of(shapes, counts), workload.outputs.keys()
    reachable = {name for name, spec in workload.tensors.items() if not spec.ordinary}
    if not workload.step_graph:
        program, domain = Program(with_headers(workload)), Domain(points)
        read, dims = step_graph.read(program, workload, domain), list(shapes[shape])
        step = _of_source(read, points, backend, kept, reachable)
        found = _plan(workload, [step], ON_PRODUCTS, lambda steps: from_source.source(program, read, steps[0], dims))
        return Plan(found.designs, _with_unread(read, found.findings))

    steps, tensors = [], workload.tensors.keys()
    for variant in workload.step_graph.variants:
        if own := points_of(shapes, counts, variant.when):
            temporaries = variant.buffers.keys() - tensors
            steps.append(Step(variant, own, Domain(own), backend, kept, reachable | temporaries, (), tensors))
    if not any(points[0] in step.points for step in steps):
        return Plan((), (Finding(op="the step", reason="it was not traced for these sizes and ranks"),))
    steps.sort(key=lambda step: points[0] not in step.points)
    found = _of_steps(workload, steps)
    moved = [replace(step, variant=reordering.reordered(step)) for step in steps]
    if moved[0].nodes != steps[0].nodes:
        for step in moved:
            step.reachable = reachable | (step.buffers.keys() - tensors)
        other = _of_steps(workload, moved)
        if _fused_products(other) > _fused_products(found):
            first = [design for design in other.designs[:1] if design.rules[0] in _PRODUCT_RULES]
            return Plan((*first, *found.designs), other.findings if first else found.findings)
    return found


def _fused_products(found: Plan) -> int:
    return sum(finding.fits and finding.rule in _PRODUCT_RULES for finding in found.findings)


def _of_steps(workload: Workload, steps: list[Step]) -> Plan:
    for step in steps:
        sizes = [{**point, "rank": 0} for point in step.points]
        beside = (other for other in steps if any({**point, "rank": 0} in sizes for point in other.points))
        step.siblings = [other for other in beside if other is not step]
    return _plan(workload, steps, ON_PRODUCTS + ON_LOOPS, lambda steps: from_graph.source(workload, steps))


def findings_of(source: str) -> tuple[Finding, ...]:
    """For CUDA with no workload. Every size is taken to be a large power of two, and there are four ranks."""
    read = step_graph.read(Program(source))
    names = set(re.findall(r"[A-Za-z_]\w*", read.variant.model_dump_json()))
    points = points_of({"default": dict.fromkeys(names, 4096)}, [4])
    return _with_unread(read, claim(_of_source(read, points, "lsa", (), ()), ON_PRODUCTS))


def _of_source(
    read: step_graph.SourceGraph,
    points: list[Point],
    backend: CommBackend,
    kept: Collection[str],
    reachable: Collection[str],
) -> Step:
    conditions = [tuple(call.conditions for call in calls) for calls in read.calls]
    return Step(read.variant, points, Domain(points), backend, kept, reachable, conditions)


def _with_unread(read: step_graph.SourceGraph, findings: Sequence[Finding]) -> tuple[Finding, ...]:
    unread = [Finding(op=op, line=line, reason=reason) for op, line, reason in read.unread]
    return tuple(sorted([*unread, *findings], key=lambda finding: finding.line or 0))


def _plan(workload: Workload, steps: list[Step], rules: Sequence[Rule], write: Callable[[list[Step]], str]) -> Plan:
    """The first step is the one that is timed."""
    findings: list[Finding] = []
    designs: dict[str, tuple[bool, Design]] = {}
    tried = set()
    for chosen in _choices(rules):
        timed, *others = (replace(step, fusions=[]) for step in steps)
        found = claim(timed, chosen)
        findings = findings or found
        if not timed.fusions or (claims := frozenset((f.stem, f.nodes) for f in timed.fusions)) in tried:
            continue
        tried.add(claims)
        for step in others:
            claim(step, chosen)
        try:
            source = _lowered(workload, timed.backend, write([timed, *others]))
        except Unlowerable as error:
            return Plan((), (Finding(op="the step", reason=str(error)),))
        except Misfit as misfit:
            if not designs:
                findings = [f.model_copy(update={"fits": False, "reason": f.reason or str(misfit)}) for f in findings]
            continue
        findings = findings if designs else found
        names = tuple(dict.fromkeys(name for fusion in timed.fusions for name in fusion.rules))
        designs[source] = any(fusion.doubtful for fusion in timed.fusions), Design(names, source)
    return Plan(tuple(design for _, design in sorted(designs.values(), key=lambda each: each[0])), tuple(findings))


def _choices(rules: Sequence[Rule]) -> list[Sequence[Rule]]:
    """All rules, then those that leave the products to cuBLAS, and then each of the others beside these."""
    others = [rule for rule in rules if rule not in ON_PRODUCTS]
    return [rules, others, *([rule, *others] for rule in ON_PRODUCTS)]


def claim(step: Step, rules: Sequence[Rule]) -> list[Finding]:
    """Adds to the step's fusions. Every exchange gets the rules that took it, or else what prevents each."""
    exchanges = {at: node for at, node in enumerate(step.nodes) if isinstance(node, graph.Exchange)}
    reasons: dict[int, dict[str, str]] = {at: {} for at in exchanges}
    alike = not step.differs(*(extent for buffer in step.buffers.values() for extent in buffer.shape))
    # As floats: where the sizes are only guessed, a count such as n / (end - begin) is infinite.
    sent = {at: step.domain.values(Size.parse(node.transfers[0].count))[0] for at, node in exchanges.items()}
    largest_first = sorted(exchanges, key=lambda at: -sent[at])  # it gains most from a loop that lies between two
    for rule in rules if alike else ():
        for at in filter(step.is_free, largest_first):
            try:
                step.fusions += filter(None, [rule.match(step, at)])
            except Misfit as misfit:
                reasons[at][rule.NAME] = str(misfit)
    for at, node in enumerate(step.nodes) if alike and tuple(rules) == ON_PRODUCTS + ON_LOOPS else ():
        if isinstance(node, graph.Product) and step.is_free(at):
            with contextlib.suppress(Misfit):
                step.fusions += filter(None, [on_the_way.after_product(step, at)])

    findings = []
    for at, node in exchanges.items():
        op, line = node.transfers[0].op, next(iter(node.lines), None)
        fitting = [name for fusion in step.fusions if at in fusion.nodes for name in fusion.rules]
        findings += [Finding(op=op, line=line, rule=name, fits=True) for name in fitting]
        findings += [
            Finding(op=op, line=line, rule=n, reason=why) for n, why in reasons[at].items() if n not in fitting
        ]
        if not fitting and not reasons[at]:
            reason = "no cuBLAS product lies beside it" if alike else "the ranks differ in their sizes"
            findings.append(Finding(op=op, line=line, reason=reason))
    return findings


def _lowered(workload: Workload, backend: CommBackend, source: str) -> str:
    """The plain lowering takes the calls that are left."""
    if analyze(source).calls:
        return lower_by_rules(workload.model_copy(update={"baseline": source}), backend)
    return with_evolve_block(source)
