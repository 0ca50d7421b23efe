"""Reading sizes out of C++: a count or an allocation as an expression over dimensions."""

import contextlib
import re
from collections.abc import Mapping, Sequence

from cuco_ray.frontends.cuda.syntax import Assignment, Function, Program, Site, Syntax
from cuco_ray.model import dtypes, expression
from cuco_ray.workloads.c_types import dtype_of

_MAX_DEPTH = 16


class Unreadable(Exception):
    """The expression depends on something that only the running program knows."""


class Sizes:
    def __init__(self, program: Program, names: Mapping[str, str]) -> None:
        """`names` maps C++ variables of the outermost function to dimensions, or to `ranks`."""
        self._program, self._names = program, names

    def read(self, syntax: Syntax, function: Function, callers: Sequence[Site] = ()) -> str | None:
        """`syntax` stands in `function`, which `callers` lead to."""
        with contextlib.suppress(Unreadable):
            return self._read(syntax, function, callers, 0)
        return None

    def constant(self, syntax: Syntax, function: Function) -> int | None:
        with contextlib.suppress(ValueError):
            return expression.evaluate(self.read(syntax, function) or "", {})
        return None

    def _read(self, syntax: Syntax | None, function: Function, callers: Sequence[Site], depth: int) -> str:
        if syntax is None or depth > _MAX_DEPTH:
            raise Unreadable

        def inner(part: Syntax | None) -> str:
            return self._read(part, function, callers, depth + 1)

        if dimension := re.fullmatch(r'\w+\.(?:dim\("(\w+)"\)|(ranks))', syntax.text):
            return dimension[1] or dimension[2]
        match syntax.kind:
            case "number_literal" if number := re.fullmatch(r"([1-9][\d']*)[uUlL]*", syntax.text):
                return number[1].replace("'", "")
            case "identifier":
                return self._variable(syntax.text, function, callers, depth + 1)
            case "binary_expression" if operator := syntax.get("operator"):
                return _combined(inner(syntax.get("left")), operator.text, inner(syntax.get("right")))
            case "cast_expression":
                return inner(syntax.get("value"))
            case "parenthesized_expression" | "argument_list" if len(syntax.children) == 1:
                return inner(syntax.children[0])
            case "call_expression" if re.match(r"static_cast|size_t|u?int(64_t)?\(", syntax.text):
                return inner(syntax.get("arguments"))
            case "sizeof_expression" if dtype := dtype_of(syntax.text.removeprefix("sizeof").strip("( )")):
                return str(dtypes.ITEM_SIZES[dtype])
        raise Unreadable

    def _variable(self, name: str, function: Function, callers: Sequence[Site], depth: int) -> str:
        if not callers and name in self._names:
            return self._names[name]
        parameters = [parameter.name for parameter in function.parameters]
        if callers and (name in parameters or function.is_macro):
            *outer, call = callers
            if argument := dict(zip(parameters, call.arguments, strict=False)).get(name):
                return self._read(argument, call.function, outer, depth)
            return self._variable(name, call.function, outer, depth)
        for scope in (function, self._program.top_level):
            values = [step.value for step in scope.steps if isinstance(step, Assignment) and step.target.text == name]
            if len(values) == 1:
                return self._read(values[0], scope, callers, depth)
        for macro in self._program.named.get(name, ()):
            if macro.is_macro and macro.body and (value := macro.syntax.get("value")):
                parts = (part for part in macro.body.descendants() if "statement" not in part.kind)
                whole = next((part for part in parts if part.text == value.text), None)
                return self._read(whole, self._program.top_level, (), depth)
        raise Unreadable


def _combined(left: str, operator: str, right: str) -> str:
    if operator == "<<" and right.isdigit() and int(right) < 63:
        operator, right = "*", str(1 << int(right))
    if operator not in ("+", "-", "*", "/"):
        raise Unreadable
    left = f"({left})" if operator in "*/" and re.search(r"[-+]", left) else left
    right = f"({right})" if " " in right and operator != "+" else right
    return f"{left} {'//' if operator == '/' else operator} {right}"


def elements(size: str, item_size: int) -> str:
    """An allocation's bytes as a count of elements."""
    factor = re.search(rf" \* {item_size}\b|^{item_size} \* ", size)
    if factor and not re.search(r"[-+(]", size):
        return size[: factor.start()] + size[factor.end() :]
    return _combined(size, "/", str(item_size))
