"""Finding the function that is the step in the user's file."""

import re
from dataclasses import dataclass

from cuco_ray.frontends.cuda.dataflow import Event, Trace
from cuco_ray.frontends.cuda.syntax import Function, Program, Site

_SCOPES = ("translation_unit", "declaration_list")
_SET_UP = re.compile(r"cudaMalloc|ncclMemAlloc|ncclCommInit|MPI_")


@dataclass(frozen=True)
class Step:
    function: Function
    call: Site | None  # where the file itself calls it
    code: str  # the source that it needs
    events: list[Event]  # its device work, with buffers named as its parameters or tensors are
    is_kernel: bool  # the file keeps the kernel contract already

    @property
    def qualified_name(self) -> str:
        name, node = self.function.name, self.function.syntax.node.parent
        while node:
            if node.type == "namespace_definition" and (scope := node.child_by_field_name("name")) and scope.text:
                name = f"{scope.text.decode()}::{name}"
            node = node.parent
        return "::step" if name == "step" else name  # Kernel has a step of its own

    @property
    def is_callable(self) -> bool:
        """Whether a Kernel can call it: a free function that is given its communicator and sets nothing up."""
        sites = (step for step in self.function.steps if isinstance(step, Site))
        return (
            not self.function.owner
            and any(re.match(r"[^*]*\bncclComm_t\b[^*\[]*$", parameter.text) for parameter in self.function.parameters)
            and not any(_SET_UP.match(site.name) for site in sites)
        )


def _callers(event: Event) -> list[Function]:
    """The functions that an event runs within, the outermost first."""
    return [site.function for site in (*event.callers, event.site) if not site.function.is_macro]


def find_step(program: Program) -> Step | None:
    """The innermost function that makes all the NCCL calls of the busiest entry point, and computes too if any does."""
    run = max(Trace(program).runs, key=lambda run: sum(bool(event.operation) for event in run), default=[])
    transfers = [event for event in run if event.operation and _callers(event)]
    if not transfers:
        return None
    if re.search(r"\bCUCO_KERNEL\s*\(", program.code):
        return Step(_callers(transfers[0])[0], None, program.source, run, is_kernel=True)

    around = [f for f in reversed(_callers(transfers[0])) if all(f in _callers(event) for event in transfers)]
    steps = [_step(program, function) for function in around or _callers(transfers[0])[:1]]
    computing = (step for step in steps if step.is_callable and not all(event.operation for event in step.events))
    return next(computing, steps[0])


def _step(program: Program, function: Function) -> Step:
    call = next((site for site in program.sites if site.name == function.name and site.function is not function), None)
    code = _only(function, program)
    runs = (run for run in Trace(Program(code)).runs if run and _callers(run[0]))
    events = next((run for run in runs if _callers(run[0])[0].name == function.name), [])
    return Step(function, call, code, events, is_kernel=False)


def _only(step: Function, program: Program) -> str:
    """The source without main(), and without any other host function that the step does not reach."""
    reached: set[Function] = set()
    pending = [step]
    while pending:
        if (function := pending.pop()) not in reached:
            reached.add(function)
            names = set(re.findall(r"\w+", program.code[function.syntax.start : function.syntax.end]))
            pending += [found for name in names for found in program.named.get(name, ())]

    source = program.source
    for function in sorted(program.functions, key=lambda function: -function.syntax.start):
        parent = function.syntax.node.parent
        is_free = function.body and not function.is_macro and parent and parent.type in _SCOPES
        if is_free and function not in reached and not function.has_specifier("__device__"):
            source = source[: function.syntax.start] + source[function.syntax.end :]
    return re.sub(r"\n{3,}", "\n\n", source)
