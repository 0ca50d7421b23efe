"""The device work of a program in the order in which it is enqueued, with the buffers that each piece touches.

Helper functions and macros are followed with their arguments. A buffer is named after the tensor or the variable that
a pointer was derived from, so two parts of one array count as the same buffer.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from cuco_ray.frontends.cuda.operations import OPERATIONS
from cuco_ray.frontends.cuda.syntax import Assignment, Function, Program, Site, Syntax

MAX_DEPTH = 12  # of helpers within helpers, and of an expression
MAX_STEPS = 20_000  # followed inside helpers; past that, each function is still read once on its own

Names = frozenset[str]
Scope = dict[str, Names]

_LIBRARY = re.compile(r"(?:cublas|cudnn|cusparse|cufft|curand)(?!Create|Destroy|Set|Get)")
_BOOKKEEPING = re.compile(r"cuda(?!Launch)|cublas|cudnn|nccl|[A-Z_]+$|f?printf")
# Where the kernel is among the arguments, and where the array of its own; without an array, they follow the kernel.
_LAUNCHERS = {
    "cudaLaunchKernel": (0, 3),
    "cudaLaunchCooperativeKernel": (0, 3),
    "cudaLaunchKernelExC": (1, 2),
    "cudaLaunchKernelEx": (1, None),
}
_ACCESSORS = ("as", "data", "get", "window")
_ALLOCATORS = ("scratch", "malloc", "calloc", "side_stream")


@dataclass(frozen=True, eq=False)
class Event:
    site: Site
    operation: str  # the NCCL call, or empty for a kernel or a library call
    reads: Names
    writes: Names
    streams: Names
    callers: tuple[Site, ...]
    group: Site | None
    kernel: str = ""  # if the site launches it through the runtime's API

    @property
    def name(self) -> str:
        return self.operation or self.kernel or self.site.name

    @property
    def loops(self) -> tuple[Syntax, ...]:
        return tuple(loop for site in (*self.callers, self.site) for loop in site.context.loops)


def operation_of(program: Program, site: Site) -> str:
    """The data-moving NCCL call that a site makes, by its own name or by a macro's; else empty."""
    if site.is_method or site.argument_list is None:
        return ""
    macros = (found for found in program.named.get(site.name, ()) if found.is_macro)
    names = (site.name, *(value.text for macro in macros if (value := macro.syntax.get("value"))))
    return next((name for name in names if name in OPERATIONS), "")


def arguments_of(site: Site, operation: str) -> dict[str, Syntax]:
    """By parameter; empty if their number is wrong."""
    parameters = OPERATIONS[operation].parameters
    if len(site.arguments) != len(parameters):
        return {}
    arguments = dict(zip(parameters, site.arguments, strict=True))
    return arguments | ({"send": arguments["data"], "recv": arguments["data"]} if "data" in arguments else {})


def origins(syntax: Syntax | None, scope: Mapping[str, Names], depth: int = 0) -> Names:
    """The tensors or variables that an expression's value comes from. An element of an array ends in []."""
    if syntax is None or depth > MAX_DEPTH:
        return Names()

    def of(part: Syntax | None) -> Names:
        return origins(part, scope, depth + 1)

    match syntax.kind:
        case "identifier":
            return scope.get(syntax.text, Names([syntax.text]))
        case "field_expression":
            base = syntax.get("argument")
            if syntax.name in _ACCESSORS:
                return of(base)
            if base and base.kind == "this":
                return scope.get(syntax.name, Names([syntax.name]))
            return Names(f"{name}.{syntax.name}" for name in of(base))
        case "subscript_expression":
            return Names(f"{name.removesuffix('[]')}[]" for name in of(syntax.get("argument")))
        case "binary_expression":
            return of(syntax.get("left")) or of(syntax.get("right"))
        case "conditional_expression":
            return of(syntax.get("consequence")) | of(syntax.get("alternative"))
        case "cast_expression" | "pointer_expression" | "initializer_pair":
            return of(syntax.get("value") or syntax.get("argument"))
        case "parenthesized_expression" | "initializer_list" | "argument_list":
            return Names().union(*map(of, syntax.children[:MAX_DEPTH]))
        case "call_expression" if (callee := syntax.get("function")) and (arguments := syntax.get("arguments")):
            if callee.name == "tensor" and (literal := arguments.child("string_literal")):
                return Names([literal.text.strip('"')])
            if callee.name.endswith("_cast"):
                return of(arguments)
            return of(callee) if callee.name in _ACCESSORS else Names()
    return Names()


def _buffers(names: Names) -> Names:
    return Names(name.replace("[]", "") for name in names)


class Trace:
    """`runs` has the events of each function that nothing in the file calls."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._budget = MAX_STEPS
        self._visited: set[Function] = set()
        self._uses: dict[Function, list[tuple[bool, bool]]] = {}
        self._group: list[Site] = []
        self.runs: list[list[Event]] = []

        called = {site.name for site in program.sites if site.name != site.function.name}
        host = [f for f in program.functions if f.body and not f.has_specifier("__global__")]
        for function in sorted(host, key=lambda f: (f.name in called, f.is_macro)):
            if function not in self._visited:
                self._group.clear()
                self.runs.append([])
                self._follow(function, {}, ())

    def _follow(self, function: Function, scope: Scope, callers: tuple[Site, ...]) -> None:
        self._visited.add(function)
        self._budget -= len(function.steps) if callers else 0
        # Order is ignored, so that a pointer that is swapped at the end of a loop has both values at its start.
        for step in function.steps:
            _assign(step, scope)
        for step in function.steps:
            if isinstance(step, Site):
                self._call(step, scope, callers)

    def _call(self, site: Site, scope: Scope, callers: tuple[Site, ...]) -> None:
        values = [origins(argument, scope) for argument in site.arguments]
        definitions = self._program.definitions(site)

        def record(operation: str, reads: Names, writes: Names, streams: Names, *, kernel: str = "") -> None:
            group = self._group[0] if self._group else None
            event = Event(site, operation, _buffers(reads), _buffers(writes), streams, callers, group, kernel)
            self.runs[-1].append(event)

        def record_work(values: list[Names], uses: list[tuple[bool, bool]], kernel: str = "") -> None:
            touched = list(zip(values, uses, strict=False))
            reads, writes = (Names().union(*(value for value, use in touched if use[i])) for i in (0, 1))
            record("", reads, writes, Names(), kernel=kernel)

        if operation := operation_of(self._program, site):
            arguments = arguments_of(site, operation)
            record(operation, *(origins(arguments.get(name), scope) for name in ("send", "recv", "stream")))
        elif site.name == "ncclGroupStart":
            self._group.append(site)
        elif site.name == "ncclGroupEnd":
            del self._group[-1:]
        elif site.name in _LAUNCHERS and not definitions:
            kernel, passed, in_order = _launched(site)
            kernels = (f for f in self._program.named.get(kernel, ()) if f.body and f.has_specifier("__global__"))
            known = next(kernels, None)
            uses = self._uses_by(known) if known and in_order else [(True, True)] * len(passed)
            record_work([origins(value, scope) for value in passed], uses, kernel)
        elif site.launch or not definitions:
            if uses := self._uses_of(site, definitions):
                record_work(values, uses)
        elif len(callers) < MAX_DEPTH:
            for helper in definitions:
                if self._budget > 0 and all(helper is not caller.function for caller in (*callers, site)):
                    names = (parameter.name for parameter in helper.parameters)
                    inner = (dict(scope) if helper.is_macro else {}) | dict(zip(names, values, strict=False))
                    self._follow(helper, inner, (*callers, site))

    def _uses_by(self, kernel: Function) -> list[tuple[bool, bool]]:
        if kernel not in self._uses:
            self._uses[kernel] = _kernel_uses(kernel)
        return self._uses[kernel]

    def _uses_of(self, site: Site, definitions: list[Function]) -> list[tuple[bool, bool]]:
        """Whether device work reads and whether it writes each argument; nothing for any other call."""
        read, written, unknown = (True, False), (False, True), [(True, True)] * len(site.arguments)
        if site.launch and definitions:
            return self._uses_by(definitions[0])
        if site.name.startswith("cudaMemcpy"):
            return [written, (False, False), read] if "2D" in site.name else [written, read]
        if site.name.startswith("cudaMemset"):
            return [written]
        if site.is_method and site.name == "linear":  # blas.cuh
            return [read, read, written]
        is_part = site.is_method and site.name not in (*_ACCESSORS, *_ALLOCATORS, "push_back", "emplace_back")
        takes_stream = any("stream" in argument.text.lower() for argument in site.arguments)
        is_library = _LIBRARY.match(site.name) or (takes_stream and not _BOOKKEEPING.match(site.name))
        return unknown if site.launch or is_part or is_library else []


def _launched(site: Site) -> tuple[str, list[Syntax], bool]:
    """The kernel of a `cudaLaunch...` call, what it is passed, and whether that is in the order of its parameters."""
    position, array = _LAUNCHERS[site.name]
    arguments = site.arguments
    if len(arguments) <= (array or position):
        return "", [], False
    kernel = _bare(arguments[position]).name
    if array is None:
        return kernel, arguments[position + 1 :], True
    name = _bare(arguments[array]).name
    earlier = [
        step for step in site.function.steps if isinstance(step, Assignment) and step.value.end < site.callee.start
    ]
    lists = [step.value for step in earlier if step.target.name == name and step.value.kind == "initializer_list"]
    stored = [step.value for step in earlier if step.target.text.startswith(f"{name}[") and not step.target.name]
    listed = lists[-1].children if lists else [arguments[array]]
    return kernel, listed + stored, bool(lists) and not stored


def _bare(syntax: Syntax) -> Syntax:
    """Without casts, brackets, `&` and `.data()`."""
    while True:
        callee, arguments = syntax.get("function"), syntax.get("arguments")
        if callee and arguments:
            inner = next(iter(arguments.children), None) if callee.name.endswith("_cast") else callee.get("argument")
        elif syntax.kind in ("cast_expression", "pointer_expression", "parenthesized_expression"):
            inner = next(reversed(syntax.children), None)
        else:
            inner = None
        if inner is None:
            return syntax
        syntax = inner


def _assign(step: Site | Assignment, scope: Scope) -> None:
    """A variable may hold any value that it is ever given."""
    if isinstance(step, Assignment):
        targets, values = [step.target], [] if step.compound else [step.value]  # a moved pointer keeps its buffer
    else:
        targets = values = step.arguments if step.name == "swap" else []
    names = Names().union(*(origins(value, scope) for value in values))
    for target in targets:
        if names and target.name and target.kind != "field_expression":
            scope[target.name] = Names(sorted(names | scope.get(target.name, Names()))[:MAX_DEPTH])


def _kernel_uses(kernel: Function) -> list[tuple[bool, bool]]:
    """A parameter is written if it may be, and read unless its only mentions are plain stores."""
    stores: set[int] = set()
    mentions: dict[str, set[int]] = {}
    for syntax in kernel.body.descendants() if kernel.body else ():
        operator, left = syntax.get("operator"), syntax.get("left")
        if syntax.kind == "assignment_expression" and operator and operator.kind == "=" and left:
            stores.add((left.get("argument") or left).start)
        elif syntax.kind == "identifier":
            mentions.setdefault(syntax.text, set()).add(syntax.start)
    return [
        (bool(mentions.get(parameter.name, set()) - stores), not re.match(r"[^*]*\bconst\b", parameter.text))
        for parameter in kernel.parameters
    ]


def neighbours(run: list[Event], index: int, *, forward: bool) -> list[Event]:
    """The work that consumes what a call receives, or that produces what it sends, up to the next call to refill it."""
    call = run[index]
    buffers = call.writes if forward else call.reads
    before, after = run[:index], run[index + 1 :]
    # In a loop, the other side comes round again.
    again = [event for event in (before if forward else after) if call.loops and call.loops[0] in event.loops]
    once = [event for event in (after if forward else before) if not (call.group and event.group is call.group)]
    found = []
    for sequence in (once, again):
        for event in sequence if forward else reversed(sequence):
            if buffers & (event.reads if forward else event.writes):
                found.append(event)
            if event.operation and buffers & event.writes:
                break
    return found
