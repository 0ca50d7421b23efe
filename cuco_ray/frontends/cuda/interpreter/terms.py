"""Numbers that may depend on symbols, with C++'s arithmetic."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from cuco_ray.workloads.c_types import dtype_of

MAX_NODES, MAX_DEPTH = 100_000, 100  # a larger term becomes an unknown

# size     a large constant with a name, which may become a dimension
# counter  a thread's index or a loop's turn, from 0 up to `count`
# name     a constant of a library, such as ncclSum
# data     read from device memory
Kind = Literal["rank", "size", "counter", "name", "data", "unknown"]


class Term:
    def __init__(self, op: str, args: tuple["Number", ...], real: bool) -> None:
        self.op, self.args, self.real = op, args, real
        self.symbols: frozenset[Symbol] = frozenset()
        self.nodes = self.depth = 1
        for arg in args:
            if isinstance(arg, Term):
                self.symbols = self.symbols | arg.symbols if self.symbols else arg.symbols
                self.nodes, self.depth = self.nodes + arg.nodes, max(self.depth, arg.depth + 1)
        self._hash = hash((op, args))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other or type(self) is not Term or type(other) is not Term:
            return self is other
        return self._hash == other._hash and (self.op, self.args) == (other.op, other.args)

    def __repr__(self) -> str:
        return f"({self.op} {' '.join(map(repr, self.args))})"


class Symbol(Term):
    def __init__(
        self,
        kind: Kind = "unknown",
        name: str = "",
        value: "int | float | None" = None,
        *,
        real: bool = False,
        sources: Iterable[object] = (),
        why: str = "",
    ) -> None:
        """`value` is that of a size, or else the likeliest. `sources` are the values that it was computed from."""
        super().__init__("symbol", (), real)
        self.kind, self.name, self.value, self.why = kind, name, value, why
        self.count: Number | None = None
        self._hash = id(self)
        self.symbols = frozenset([self])
        self.sources = frozenset(
            each for source in sources for each in origins(source) if each.kind != "unknown" or each.name
        )

    def __repr__(self) -> str:
        return self.name or f"<{self.kind}>"


Number = int | float | Term

RANK, RANKS = Symbol("rank", "rank", 0), Symbol("rank", "ranks", 2)  # in the step's communicator


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1))
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
COMPARISONS["!="] = operator.ne
_LOGIC: dict[str, Callable[..., Any]] = {
    "&&": lambda a, b: (a != 0) & (b != 0),
    "||": lambda a, b: (a != 0) | (b != 0),
    "!": lambda a: a == 0,
}
MATHS = {name: getattr(math, name) for name in ("sqrt", "pow", "exp", "log", "log2", "sin", "cos", "asin", "acos")}
MATHS |= {"ceil": lambda a: float(math.ceil(a)), "floor": lambda a: float(math.floor(a))}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    **_LOGIC,
    **MATHS,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "/.": operator.truediv,
    "%": lambda a, b: a - b * _divide(a, b),
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda a, b: a << b % 64,
    ">>": operator.rshift,
    "min": lambda a, b: np.minimum(a, b) if np.ndim(a) or np.ndim(b) else min(a, b),
    "max": lambda a, b: np.maximum(a, b) if np.ndim(a) or np.ndim(b) else max(a, b),
    "int": int,
    "float": float,
    "select": lambda c, a, b: np.where(c, a, b) if np.ndim(c) else a if c else b,
}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1, "<<": 0, ">>": 0}


def is_real(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, Term) and value.real)


def is_test(value: object) -> bool:
    return isinstance(value, Term) and (value.op in COMPARISONS or value.op in _LOGIC)


def symbols_of(value: object) -> frozenset[Symbol]:
    return value.symbols if isinstance(value, Term) else frozenset()


def origins(value: object) -> frozenset[Symbol]:
    """Its symbols, and those that they were computed from."""
    symbols = symbols_of(value)
    return symbols.union(*(symbol.sources for symbol in symbols))


def unknown(*sources: object, real: bool | None = None) -> Symbol:
    return Symbol(sources=sources, real=any(map(is_real, sources)) if real is None else real)


def apply(op: str, *args: Number) -> Number:
    if op == "select":
        return select(*args)
    a, b = (args[0], args[-1]) if args else (0, 0)
    real = is_real(a) or is_real(b)
    op = "/." if op == "/" and real else op
    if op not in _OPERATORS:
        return unknown(*args)
    if not (isinstance(a, Term) or isinstance(b, Term)):
        try:
            result = _OPERATORS[op](*args)
        except (ArithmeticError, ValueError, TypeError):
            return unknown(*args)
        return result if isinstance(result, float) else int(result) if abs(result) < 1 << 200 else unknown()
    if op in ("&&", "||") and not (isinstance(a, Term) and isinstance(b, Term)):
        constant, other = (b, a) if isinstance(a, Term) else (a, b)
        return truth(other) if bool(constant) == (op == "&&") else int(bool(constant))
    if op == "!" and isinstance(a, Term) and a.op == "!":
        return truth(a.args[0])
    if not real:
        if len(args) == 2 and b == _NEUTRAL.get(op):
            return a
        if op in ("+", "*") and a == _NEUTRAL[op]:
            return b
        if op == "*" and 0 in args:
            return 0
        if op in ("<<", ">>") and isinstance(b, int) and 0 < b < 63:
            return apply("*" if op == "<<" else "/", a, 1 << b)
        if op in ("==", "!=") and all(isinstance(arg, Symbol) and arg.kind == "name" for arg in args):
            return int((_meaning(a) == _meaning(b)) == (op == "=="))
    is_whole = op in COMPARISONS or op in _LOGIC or op == "int"
    return _bounded(Term(op, args, not is_whole and (real or op in MATHS or op == "float")))


def select(condition: Number, a: Number, b: Number) -> Number:
    if not isinstance(condition, Term):
        return a if condition else b
    if condition.op == "!":
        return select(condition.args[0], b, a)
    a, b = (
        x.args[i] if isinstance(x, Term) and x.args[:1] == (condition,) and x.op == "select" else x
        for i, x in ((1, a), (2, b))
    )
    return a if a == b else _bounded(Term("select", (condition, a, b), is_real(a) or is_real(b)))


def _meaning(constant: Any) -> object:
    """NCCL has two names for most of its types, such as ncclFloat and ncclFloat32."""
    return dtype_of(constant.name) or constant


def _bounded(term: Term) -> Term:
    return term if term.nodes <= MAX_NODES and term.depth <= MAX_DEPTH else unknown(term)


def truth(value: Number) -> Number:
    """0 or 1."""
    return value if is_test(value) else apply("!=", value, 0)


def conjuncts(condition: Number) -> Iterator[Number]:
    match condition:
        case Term(op="&&", args=parts):
            for part in parts:
                yield from conjuncts(part)
        case Term(op="!", args=(Term(op="||", args=parts),)):
            for part in parts:
                yield from conjuncts(apply("!", part))
        case _:
            yield truth(condition)


def fold(op: str, values: Iterable[Number], start: Number) -> Number:
    for value in values:
        start = apply(op, start, value)
    return start


def parts(value: object, *, conditions: bool = True) -> Iterator[Term]:
    """Each distinct term within `value`. Without `conditions`, not those that only choose between two values."""
    seen, pending = set(), [value]
    while pending:
        if isinstance(term := pending.pop(), Term) and term not in seen:
            seen.add(term)
            yield term
            pending += reversed(term.args[term.op == "select" and not conditions :])


def substitute(value: Number, known: Mapping[Term, Number], done: dict[Term, Number] | None = None) -> Number:
    """With the terms that `known` has replaced, and folded again."""
    if not isinstance(value, Term):
        return value
    done = {} if done is None else done
    if value not in done:
        result: Number = value
        if value.args and value not in known:
            result = apply(value.op, *(substitute(arg, known, done) for arg in value.args))
        done[value] = known.get(result, result) if isinstance(result, Term) else result
    return done[value]


def evaluate(value: Number, given: dict[Term, Any]) -> Any:
    """A number, an array if `given` has some, or None. `given` gains the terms that were worked out."""
    if not isinstance(value, Term):
        return value
    if value not in given:
        args = [evaluate(arg, given) for arg in value.args]
        if value.op == "select" and args[0] is not None and not np.ndim(args[0]):
            return args[1 if args[0] else 2]
        try:
            given[value] = _OPERATORS[value.op](*args) if args and all(arg is not None for arg in args) else None
        except (ArithmeticError, ValueError, TypeError):
            given[value] = None
    return given[value]


def estimate(value: object) -> int | float | None:
    """What it is when the program runs with its defaults."""

    @lru_cache(maxsize=None, typed=True)
    def of(term: Number) -> int | float | None:
        if isinstance(term, Symbol) or not isinstance(term, Term):
            return term.value if isinstance(term, Symbol) else term
        if term.op == "select":
            choices = (
                term.args[:0:-1] if (condition := of(term.args[0])) is None else [term.args[1 if condition else 2]]
            )
            return next((found for choice in choices if (found := of(choice)) is not None), None)
        args = [of(arg) for arg in term.args]
        result = None if None in args else apply(term.op, *(arg or 0 for arg in args))
        return None if isinstance(result, Term) else result

    return of(value) if isinstance(value, Term) else value if isinstance(value, int | float) else None


def single(value: float) -> float:
    """Rounded to a C++ float."""
    return float(np.float32(value)) if abs(value) < 3.4e38 else value


def literal(text: str) -> Number:
    text = text.replace("'", "").lower()
    if found := re.fullmatch(r"([-+]?(?:0x[\da-f]+|0b[01]+|\d+))[ulz]*", text):
        return int(found[1], 8 if re.fullmatch(r"[-+]?0[0-7]+", found[1]) else 0 if found[1][:2] != "00" else 10)
    try:
        value = float.fromhex(text.rstrip("fl")) if "x" in text else float(text.rstrip("fl"))
        return single(value) if text.endswith("f") else value
    except ValueError:
        return unknown(real=True)
