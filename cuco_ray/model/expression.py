"""Integer expressions over dimensions, such as `m / ranks` or `rank < ranks / 2`."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache

MAX_LENGTH = 2000


def _divide_exactly(a: int, b: int) -> int:
    if a % b:
        raise ValueError(f"{a} is not a multiple of {b}; write // to round down or cdiv(a, b) to round up")
    return a // b


_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide_exactly,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"min": min, "max": max, "cdiv": lambda a, b: -(-a // b)}


@lru_cache(maxsize=1024)
def _parse(text: str) -> ast.expr:
    if len(text) > MAX_LENGTH:
        raise ValueError(f"an expression may have at most {MAX_LENGTH} characters")
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(f"{text!r} is not an integer expression") from None


def evaluate(text: str, names: Mapping[str, int]) -> int:
    """Raise ValueError, with the reason, unless `text` has an integer value."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                if name not in names:
                    raise ValueError(f"{name!r} is not a dimension; there are {', '.join(names)}")
                return names[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return int(_OPERATORS[type(op)](value(left), value(right)))
            case ast.Call(ast.Name(id=name), [a, b], []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](value(a), value(b))
        raise ValueError(f"{text!r} may only use integers, dimensions, + - * / // %, a comparison, min, max and cdiv")

    try:
        return value(_parse(text))
    except ZeroDivisionError:
        raise ValueError(f"{text!r} divides by zero") from None
    except RecursionError:
        raise ValueError(f"{text[:60]!r} is nested too deeply") from None
