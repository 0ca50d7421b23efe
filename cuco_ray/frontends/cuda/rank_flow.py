"""Which expressions of host code may differ between ranks.

The rank is followed by name through assignments, the conditions around them, parameters, results and macros. Order is
ignored, and members of the same name count as one, so a doubt falls on the side of differing.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from cuco_ray.frontends.cuda.syntax import Assignment, Function, Program, Site, Syntax
from cuco_ray.model.source import code_only

Variable = tuple[Function | None, str]  # no function for a member, a global or a function's result

_SOURCES = ("rank", "local_rank", "has_role")  # of the context
_QUERIES = ("ncclCommUserRank", "ncclCommCuDevice", "cudaGetDevice", "MPI_Comm_rank")  # they fill their last argument
_WORD = re.compile(r"(\.|->)?\s*\b([A-Za-z_]\w*)")


class RankFlow:
    def __init__(self, program: Program) -> None:
        self._code = code_only(program.source)
        self._flows: dict[Variable, set[Variable]] = defaultdict(set)
        host = [f for f in program.functions if f.body and not f.has_specifier("__global__")]
        self._locals = {function: _locals(function) for function in host if function is not program.top_level}
        for function in host:
            self._read(function)
        for site in program.sites:
            self._call(site, program.definitions(site))

        pending = [variable for variable in self._flows if variable[1] in _SOURCES]
        self._varying: set[Variable] = set()
        while pending:
            if (variable := pending.pop()) not in self._varying:
                self._varying.add(variable)
                pending += self._flows[variable]

    def varies(self, expression: Syntax, function: Function) -> bool:
        return any(found in self._varying or found[1] in _SOURCES for found in self._variables(expression, function))

    def _variable(self, name: str, function: Function) -> Variable:
        return function if function.is_macro or name in self._locals.get(function, ()) else None, name

    def _variables(self, syntax: Syntax | None, function: Function) -> set[Variable]:
        words = _WORD.findall(self._code[syntax.start : syntax.end]) if syntax else ()
        return {(None, name) if member else self._variable(name, function) for member, name in words}

    def _target(self, syntax: Syntax, function: Function) -> Variable:
        """What a store to `p`, `*p`, `p[i]` or `s.p` changes."""
        while syntax.kind in ("subscript_expression", "pointer_expression") and (inner := syntax.get("argument")):
            syntax = inner
        is_member = syntax.kind in ("field_expression", "field_identifier")
        return (None, syntax.name) if is_member else self._variable(syntax.name, function)

    def _flow(self, sources: Iterable[Variable], target: Variable) -> None:
        for source in sources:
            self._flows[source].add(target)

    def _read(self, function: Function) -> None:
        if function.is_macro:
            self._flow(self._variables(function.syntax.get("value"), function), (None, function.name))
        parts = [function.body, function.syntax.child("field_initializer_list")]
        stack = [(part, frozenset[Variable]()) for part in parts if part]
        while stack:
            syntax, guards = stack.pop()
            if syntax.kind == "function_definition" and not function.is_macro:
                continue
            if syntax.kind == "return_statement":
                self._flow(guards | self._variables(syntax, function), (None, function.name))
            elif store := _store(syntax):
                # A variable that is declared under a condition has the same value wherever it exists.
                around = guards if syntax.kind.endswith("_expression") else frozenset()
                self._flow(around | self._variables(store[1], function), self._target(store[0], function))
            guards |= self._variables(syntax.get("condition"), function)
            stack += [(child, guards) for child in syntax.children]

    def _call(self, site: Site, definitions: list[Function]) -> None:
        caller = site.function
        if site.name in _QUERIES and site.arguments:
            self._flow([(None, "rank")], self._target(site.arguments[-1], caller))
        if site.callee.kind == "identifier" and not definitions:  # perhaps a lambda
            for parameter, argument in zip(_lambda_parameters(site), site.arguments, strict=False):
                self._flow(self._variables(argument, caller), self._variable(parameter.name, caller))
        for callee in () if site.launch else definitions:
            for parameter, argument in zip(callee.parameters, site.arguments, strict=False):
                inner = self._variable(parameter.name, callee)
                self._flow(self._variables(argument, caller), inner)
                if "&" in parameter.text + argument.text[:1] and not re.match(r"const\b[^*]*$", parameter.text):
                    self._flow([inner], self._target(argument, caller))
            if callee.is_macro:  # its other names are the caller's
                own = {parameter.name for parameter in callee.parameters}
                for inner in self._variables(callee.syntax.get("value"), callee):
                    if inner[1] not in own:
                        self._flow([outer := self._variable(inner[1], caller)], inner)
                        self._flow([inner], outer)


def _store(syntax: Syntax) -> tuple[Syntax, Syntax] | None:
    """The target and the value, if this gives a variable one."""
    match syntax.kind:
        case "init_declarator" | "for_range_loop":
            target, value = syntax.get("declarator"), syntax.get("value") or syntax.get("right")
        case "field_declaration":
            target, value = syntax.get("declarator"), syntax.get("default_value")
        case "assignment_expression":
            target, value = syntax.get("left"), syntax.get("right")
        case "update_expression":
            target = value = syntax.get("argument")
        case "field_initializer":
            target, value = syntax.child("field_identifier"), syntax.child("argument_list", "initializer_list")
        case _:
            return None
    return (target, value) if target and value else None


def _lambda_parameters(site: Site) -> list[Syntax]:
    for step in site.function.steps:
        if isinstance(step, Assignment) and step.value.kind == "lambda_expression" and step.target.name == site.name:
            declarator = step.value.get("declarator")
            return parameters.children if declarator and (parameters := declarator.get("parameters")) else []
    return []


def _locals(function: Function) -> set[str]:
    names = {parameter.name for parameter in function.parameters}
    for syntax in function.body.descendants() if function.body else ():
        if syntax.kind in ("declaration", "init_declarator", "parameter_declaration", "for_range_loop"):
            names.add(syntax.name)
    return names
