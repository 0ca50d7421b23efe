"""Size expressions as code, and the dimensions that a call's shapes give away."""

import ast
from collections.abc import Mapping, Sequence

_CALLS = {ast.Div: "exact_div", ast.FloorDiv: "floor_div", ast.Mod: "floor_mod"}


def as_code(expression: str, dims: Sequence[str], *, widen: bool = False) -> str:
    """Python or C++, over `d[i]`, `rank`, `ranks` and a few functions that both define. C++ needs `widen`."""

    def wide(node: ast.expr) -> ast.expr:
        return ast.Call(ast.Name("wide"), [node], []) if widen else node

    class Rewrite(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.Name(f"d[{dims.index(node.id)}]") if node.id in dims else node

        def visit_Constant(self, node: ast.Constant) -> ast.expr:
            return wide(ast.Constant(int(node.value)))  # type: ignore[arg-type]

        def visit_Call(self, node: ast.Call) -> ast.expr:
            return ast.Call(node.func, [self.visit(argument) for argument in node.args], [])

        def visit_Compare(self, node: ast.Compare) -> ast.expr:
            self.generic_visit(node)
            return wide(node)

        def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
            return ast.BinOp(wide(ast.Constant(0)), ast.Sub(), self.visit(node.operand))  # C++ would misread --x

        def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
            self.generic_visit(node)
            call = _CALLS.get(type(node.op))
            return ast.Call(ast.Name(call), [node.left, node.right], []) if call else node

    return ast.unparse(Rewrite().visit(_parse(expression)))


def solve(
    equations: Mapping[str, str], dims: Sequence[str], known: Sequence[str], *, guess: bool
) -> tuple[str, str] | None:
    """One more dimension, with Python for its value. `equations` has Python for a size, with that size's expression.

    With `guess`, a division that rounds is taken to have left no rest.
    """
    for code, expression in sorted(equations.items(), key=lambda item: len(item[1])):
        node = _parse(expression)
        unknown = [name for name in _names(node) if name in dims and name not in known]
        if len(unknown) == 1 and "rank" not in _names(node) and (found := _invert(node, unknown[0], code, dims, guess)):
            return unknown[0], found
    return None


def _invert(node: ast.expr, name: str, value: str, dims: Sequence[str], guess: bool) -> str | None:
    """Python for `name`, given that `node` has `value`."""
    match node:
        case ast.Name():
            return value
        case ast.BinOp(left, operator, right) if name in _names(left):
            undo = {ast.Add: "-", ast.Sub: "+", ast.Mult: "//", ast.Div: "*", ast.FloorDiv: "*" * guess}
            inner, other, sign = left, right, undo.get(type(operator))
        case ast.BinOp(left, ast.Sub(), right):
            return _invert(right, name, f"({as_code(ast.unparse(left), dims)}) - ({value})", dims, guess)
        case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
            inner, other, sign = right, left, "-" if isinstance(operator, ast.Add) else "//"
        case ast.Call(ast.Name("cdiv"), [left, right]) if guess and name in _names(left):
            inner, other, sign = left, right, "*"
        case _:
            return None
    return (
        _invert(inner, name, f"({value}) {sign} ({as_code(ast.unparse(other), dims)})", dims, guess) if sign else None
    )


def _parse(expression: str) -> ast.expr:
    return ast.parse(expression.strip(), mode="eval").body


def _names(node: ast.expr) -> list[str]:
    return [inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)]
