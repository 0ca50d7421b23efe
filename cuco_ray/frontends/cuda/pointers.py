"""Whether a pointer is the start of its buffer. Only then does an NCCL count tell the buffer's size."""

import re
from collections.abc import Sequence

from cuco_ray.frontends.cuda.syntax import Assignment, Function, Program, Site, Syntax

_MAX_DEPTH = 16


def is_bare(program: Program, site: Site, pointer: Syntax, callers: Sequence[Site]) -> bool:
    """`pointer` is an argument of `site`, which `callers` lead to. Whatever cannot be followed counts as offset."""
    followed: set[tuple[str, Function]] = set()

    def expression(syntax: Syntax | None, function: Function, callers: Sequence[Site], depth: int) -> bool:
        if syntax is None or depth > _MAX_DEPTH:
            return False
        callee = syntax.get("function")
        match syntax.kind:
            case "identifier":
                return variable(syntax.text, function, callers, depth + 1)
            case "cast_expression":
                inner = syntax.get("value")
            case "parenthesized_expression" | "argument_list" | "initializer_list" if len(syntax.children) == 1:
                inner = syntax.children[0]
            case "field_expression" if syntax.name in ("as", "data"):
                inner = syntax.get("argument")
            case "call_expression" if callee and callee.name == "tensor":
                return True
            case "call_expression" if callee and callee.name.endswith("_cast"):
                inner = syntax.get("arguments")
            case "call_expression" if callee and callee.kind == "field_expression":
                inner = callee
            case _:
                return False
        return expression(inner, function, callers, depth + 1)

    def variable(name: str, function: Function, callers: Sequence[Site], depth: int) -> bool:
        if (name, function) in followed:
            return True
        followed.add((name, function))
        code = program.code[function.syntax.start : function.syntax.end]
        if re.search(rf"\b{re.escape(name)}\s*([-+]=|\+\+|--)|(\+\+|--)\s*{re.escape(name)}\b", code):
            return False
        values = [step.value for step in function.steps if isinstance(step, Assignment) and step.target.name == name]
        if not all(expression(value, function, callers, depth) for value in values):
            return False
        if not callers:
            return True
        *outer, call = callers
        given = dict(zip((parameter.name for parameter in function.parameters), call.arguments, strict=False))
        if name in given:
            return expression(given[name], call.function, outer, depth)
        return bool(values) or variable(name, call.function, outer, depth)

    return expression(pointer, site.function, callers, 0)
