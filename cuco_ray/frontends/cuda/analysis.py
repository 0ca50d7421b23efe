"""The host NCCL calls of a source file that move data, and what surrounds each."""

import re
from collections import defaultdict
from collections.abc import Iterable

from cuco_ray.frontends.cuda.dataflow import Event, Trace, arguments_of, neighbours, operation_of
from cuco_ray.frontends.cuda.operations import OPERATIONS
from cuco_ray.frontends.cuda.syntax import Function, Program, Site, Syntax, as_term
from cuco_ray.model.base import Record

MAX_TRACED_CALLS = 300  # the search for producers and consumers is quadratic
MAX_PASTES = 10_000  # followed through macros


class Place(Record):
    name: str
    line: int

    def __str__(self) -> str:
        return f"{self.name} (line {self.line})"


class Call(Record):
    """Arguments are quoted as written. One that the call does not have is empty."""

    op: str
    line: int
    function: str = ""
    macro: str = ""  # if the call is in the body of one
    send: str = ""
    recv: str = ""
    count: str = ""
    dtype: str = ""
    reduction: str = ""
    peer: str = ""  # or the root
    comm: str = ""
    stream: str = ""
    reads: tuple[str, ...] = ()  # the tensors or variables that `send` points into
    writes: tuple[str, ...] = ()
    group_line: int | None = None  # of its ncclGroupStart
    loops: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    called_from: tuple[Place, ...] = ()
    producers: tuple[Place, ...] = ()
    consumers: tuple[Place, ...] = ()

    def __str__(self) -> str:
        where = f" in {self.function or f'macro {self.macro}'}" if self.function or self.macro else ""
        rows = {
            "sends": _pointing(self.send, self.reads),
            "receives": _pointing(self.recv, self.writes),
            "count": f"{self.count} of {self.dtype}" if self.count else "",
            "reduction": self.reduction,
            "peer" if self.op in ("ncclSend", "ncclRecv", "ncclPutSignal") else "root": self.peer,
            "stream": self.stream,
            "group": f"from line {self.group_line}" if self.group_line else "",
            "loops": "; ".join(self.loops),
            "only if": " and ".join(map(as_term, self.conditions) if self.conditions[1:] else self.conditions),
            "called from": ", ".join(map(str, self.called_from)),
            "produced by": ", ".join(map(str, self.producers)),
            "consumed by": ", ".join(map(str, self.consumers)),
        }
        lines = (f"  {label:<12}{text}" for label, text in rows.items() if text)
        return "\n".join((f"line {self.line}: {self.op}{where}", *lines))


class Analysis(Record):
    calls: tuple[Call, ...] = ()
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        calls = [str(call) for call in self.calls] or ["No host NCCL call moves data."]
        return "\n".join((*calls, *(f"warning: {warning}" for warning in self.warnings)))


def analyze(source: str) -> Analysis:
    """Never raises: source that does not parse gives the calls that can be made out, and warnings."""
    program = Program(source)
    occurrences: dict[Site, list[tuple[list[Event], int]]] = defaultdict(list)
    for run in Trace(program).runs:
        for index, event in enumerate(run):
            if event.operation:
                occurrences[event.site].append((run, index))

    calls, warnings, budget = [], [], MAX_TRACED_CALLS
    if program.errors:
        line = program.line(min(program.errors))
        warnings.append(f"line {line} does not parse without the preprocessor, so details may be missing")
    for site in program.sites:
        if operation := operation_of(program, site):
            traced = occurrences[site][: max(budget, 0)]
            budget -= len(occurrences[site])
            calls.append(_describe(program, site, operation, traced))
            if not arguments_of(site, operation):
                wanted = len(OPERATIONS[operation].parameters)
                warnings.append(f"line {calls[-1].line}: {operation} takes {wanted} arguments")
    if budget < 0:
        warnings.append(f"only the first {MAX_TRACED_CALLS} calls are traced to their producers and consumers")
    for mention in indirect_uses(program):
        line = program.line(mention.start)
        if program.code[mention.end : mention.end + 80].lstrip().startswith("("):  # a call amid broken code
            calls.append(Call(op=mention.text, line=line))
        else:
            warnings.append(f"line {line}: {mention.text} is used as a value; calls through it are not listed")
    for use, name in pasted_uses(program):
        warnings.append(f"line {program.line(use.start)}: {use.text} builds {name} with ##; that call is not listed")
    return Analysis(calls=tuple(sorted(calls, key=lambda call: call.line)), warnings=tuple(warnings))


def indirect_uses(program: Program) -> list[Syntax]:
    """Where a data-moving function is named other than in a call that parses, or as the whole of a macro."""
    values = (f.syntax.get("value") for f in program.functions if f.is_macro and not f.parameter_list)
    aliases = {value.start for value in values if value and value.text in OPERATIONS}
    return [mention for mention in program.mentions if mention.text in OPERATIONS and mention.start not in aliases]


def pasted_uses(program: Program) -> list[tuple[Syntax, str]]:
    """The uses of macros that put a data-moving function's name together with `##`, each with that name."""
    pending: list[tuple[Function, tuple[str, ...]]] = []
    for macro in program.functions:
        if macro.is_macro and (value := macro.syntax.get("value")):
            text = program.code[value.start : value.end].replace("\\", " ")
            chains = re.findall(r"\b\w+(?:\s*##\s*\w+)+", text)
            pending += [(macro, tuple(re.findall(r"\w+", chain))) for chain in chains]
    found, seen = {}, set(pending)
    while pending and len(seen) < MAX_PASTES:
        macro, pieces = pending.pop()
        for use in (site for site in program.sites if site.name == macro.name):
            given = {p.name: a.text for p, a in zip(macro.parameters, use.arguments, strict=False)}
            filled = tuple(given.get(piece, piece) for piece in pieces)
            if (name := "".join(filled)) in OPERATIONS:
                found[use.callee.start, name] = use.callee, name
            elif use.function.is_macro and (outer := (use.function, filled)) not in seen:
                seen.add(outer)
                pending.append(outer)
    return [found[place] for place in sorted(found)]


def _describe(program: Program, site: Site, operation: str, occurrences: list[tuple[list[Event], int]]) -> Call:
    events = [run[index] for run, index in occurrences]
    paths = [(*event.callers, site) for event in events] or [(site,)]
    group = next((event.group for event in events if event.group), None)

    def places(named: Iterable[tuple[str, Site]]) -> tuple[Place, ...]:
        found = {(program.line(at.callee.start), name) for name, at in named}
        return tuple(Place(name=name, line=line) for line, name in sorted(found))

    def work(*, forward: bool) -> tuple[Place, ...]:
        found = (event for run, index in occurrences for event in neighbours(run, index, forward=forward))
        return places((event.name, event.site) for event in found)

    quoted = {name: value.text for name, value in arguments_of(site, operation).items() if name in Call.model_fields}
    return Call.model_validate(
        quoted
        | {
            "op": operation,
            "line": program.line(site.callee.start),
            "macro" if site.function.is_macro else "function": site.function.name,
            "reads": sorted({name for event in events for name in event.reads}),
            "writes": sorted({name for event in events for name in event.writes}),
            "group_line": group and program.line(group.callee.start),
            "loops": list(
                dict.fromkeys(
                    head for path in paths for step in path for loop in step.context.loops if (head := _loop_head(loop))
                )
            ),
            "conditions": _either([[each for step in path for each in step.context.conditions] for path in paths]),
            "called_from": places((caller.function.name, caller) for event in events for caller in event.callers[-1:]),
            "producers": work(forward=False),
            "consumers": work(forward=True),
        }
    )


def _either(paths: list[list[str]]) -> list[str]:
    """The conditions that all callers share, and then one that holds for any of them."""
    shared = [condition for condition in paths[0] if all(condition in path for path in paths)]
    rests = [" && ".join(as_term(each) for each in path if each not in shared) for path in paths]
    return [*shared, " || ".join(dict.fromkeys(rests))] if all(rests) else shared


def _loop_head(loop: Syntax) -> str:
    """Empty for the `do ... while (0)` of a macro."""
    body, condition = loop.get("body"), loop.get("condition")
    if loop.kind == "do_statement":
        return "" if not condition or condition.text in ("(0)", "(false)") else f"do ... while {condition.text}"
    return loop.text[: len(" ".join(loop.code[loop.start : body.start].split()))] if body else loop.text


def _pointing(expression: str, buffers: tuple[str, ...]) -> str:
    return expression if not buffers or buffers == (expression,) else f"{expression} (in {', '.join(buffers)})"
