"""Simplifying sizes, bounding indices, and writing terms out for workload.yaml and for C++."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.terms import RANK, RANKS, Number, Symbol, Term

Polynomial = dict[frozenset[tuple[Term, int]], int]  # factors with their powers: coefficient

_BINDING = {"*": 1, "/": 1, "/.": 1, "%": 1, "+": 2, "-": 2}


def simplified(value: Number) -> Number:
    return _term(_polynomial(value), value)


def _term(polynomial: Polynomial, value: Number) -> Number:
    """Its factors come in the order that they have in `value`."""
    result: Number = 0
    ordered = sorted(polynomial.items(), key=lambda item: (item[1] < 0, -len(item[0])))
    order = {part: index for index, part in enumerate(terms.parts(value))}
    for factors, coefficient in ordered:
        listed = sorted(
            factors, key=lambda factor: (factor[0] is not RANKS, order.get(factor[0], len(order)), repr(factor))
        )
        product = terms.fold("*", (factor for factor, power in listed for _ in range(power)), abs(coefficient))
        result = terms.apply("-" if coefficient < 0 else "+", result, product)
    return result


def _polynomial(value: Number) -> Polynomial:
    if not isinstance(value, Term):
        return {frozenset(): int(value)} if value else {}
    if value.real or not value.args:
        return {frozenset([(value, 1)]): 1}
    result: Polynomial = defaultdict(int)
    a, b = (_polynomial(value.args[index]) if value.op in _BINDING else {} for index in (0, -1))
    if value.op in ("+", "-"):
        for sign, part in ((1, a), (1 if value.op == "+" else -1, b)):
            for factors, coefficient in part.items():
                result[factors] += sign * coefficient
    elif value.op == "*":
        for (left, x), (right, y) in ((left, right) for left in a.items() for right in b.items()):
            result[frozenset((Counter(dict(left)) + Counter(dict(right))).items())] += x * y
    elif value.op == "/" and (quotient := _exactly(a, b)) is not None:
        result = quotient
    elif (
        value.op == "/"
        and isinstance(inner := simplified(value.args[0]), Term)
        and inner.op == "/"
        and (quotient := _exactly(_polynomial(inner.args[0]), b)) is not None
    ):
        return _polynomial(terms.apply("/", _term(quotient, value), inner.args[1]))  # 4 * n / ranks / 4
    else:
        whole = terms.apply(value.op, *map(simplified, value.args))
        return {frozenset([(whole, 1)]): 1} if isinstance(whole, Term) and whole.op == value.op else _polynomial(whole)
    return {factors: coefficient for factors, coefficient in result.items() if coefficient}


def _exactly(a: Polynomial, b: Polynomial) -> Polynomial | None:
    if len(b) != 1:
        return None
    ((divisor, by),) = ((Counter(dict(factors)), coefficient) for factors, coefficient in b.items())
    if any(coefficient % by or divisor - Counter(dict(factors)) for factors, coefficient in a.items()):
        return None
    return {frozenset((Counter(dict(factors)) - divisor).items()): x // by for factors, x in a.items()}


def in_units(size: Number, unit: int) -> Number:
    """Bytes as elements, rounded up."""
    if _exactly(_polynomial(size), _polynomial(unit)) is None:
        size = terms.apply("+", size, unit - 1)
    return simplified(terms.apply("/", size, unit))


def rounded_up(size: Number) -> Number:
    """`n - 1` becomes `n`."""
    return simplified(terms.apply("-", size, min(_polynomial(size).get(frozenset(), 0), 0)))


class Bounds:
    """The highest value of an index, in terms of the dimensions. Factors are taken not to be negative."""

    def __init__(self, dims: Iterable[Symbol], resolve: Callable[[Number], Number], ranks: Number) -> None:
        self._steady, self._resolve, self._ranks = {*dims, RANKS}, resolve, ranks
        # The sizes that are tried: each dimension in turn is the large one, with few ranks and with many.
        turns = np.arange(2 * len(self._steady))
        self._probes: dict[Term, Any] = {dim: np.where(turns // 2 == i, 4096, 64) for i, dim in enumerate(self._steady)}
        self._probes[RANKS] = np.where(turns % 2, 8, 2)

    def larger(self, a: Number, b: Number, op: str = "max") -> Number:
        """Without a `max` if one is the larger at every size that is tried."""
        x, y = (terms.evaluate(each, self._probes) for each in (a, b))
        if x is not None and y is not None and (np.all(x >= y) or np.all(x <= y)):
            return a if np.all(x >= y) == (op == "max") else b
        return terms.apply(op, a, b)

    def highest(self, value: Number, guards: Iterable[Number] = ()) -> Number | None:
        limits: dict[Number, Number] = {}
        for guard in (test for each in guards for test in terms.conjuncts(each)):
            is_negated = isinstance(guard, Term) and guard.op == "!"
            test = guard.args[0] if isinstance(guard, Term) and is_negated else guard
            if isinstance(test, Term) and test.op in ("<", "<=", ">", ">="):
                low, high = test.args if (test.op[0] == "<") != is_negated else test.args[::-1]
                limits.setdefault(low, terms.apply("-", high, int((len(test.op) == 1) != is_negated)))
        return self._bound(value, limits, True)

    def _bound(self, value: Number | None, limits: Mapping[Number, Number], up: bool) -> Number | None:
        if not isinstance(value, Term) or value.symbols <= self._steady:
            return value
        if up and value in limits:
            others = {key: limit for key, limit in limits.items() if key != value}
            if (limit := self._bound(limits[value], others, True)) is not None:
                return limit
        if isinstance(value, Symbol):
            count = self._ranks if value is RANK else value.count
            count = self._bound(self._resolve(count), {}, True) if count is not None else None
            return None if count is None else terms.apply("-", count, 1) if up else 0
        if value.op in ("%", "&"):
            limit = self._bound(value.args[1], limits, True)
            return 0 if not up else None if limit is None else terms.apply("-", limit, int(value.op == "%"))
        a, b = value.args[-2:] if value.args[1:] else (None, None)
        flips = value.op in ("-", "/"), value.op == "*" and isinstance(b, int) and b < 0
        a, b = self._bound(a, limits, up != flips[1]), self._bound(b, limits, up != flips[0])
        b = 1 if up and value.op == "/" and b is None else b
        if value.op == ("min" if up else "max") and None in (a, b):
            return b if a is None else a
        if a is None or b is None or value.op not in ("+", "-", "*", "/", "min", "max", "select"):
            return None
        if value.op in _BINDING:
            return terms.apply(value.op, a, b)
        return self.larger(a, b, value.op if value.op != "select" else "max" if up else "min")


def for_yaml(value: Number, names: Mapping[Term, str], exact: Callable[[Term], bool]) -> str | None:
    """None if workload.yaml has no way to say it."""
    allowed = (*_BINDING, "min", "max", "symbol")
    if any(part.real or part.op not in allowed or (not part.args and part not in names) for part in terms.parts(value)):
        return None
    return _written(value, names, lambda term: "//" if term.op == "/" and not exact(term) else term.op)


def for_cpp(value: Number, names: Mapping[Term, str]) -> str:
    def word(term: Term) -> str:
        if term.op in ("min", "max"):
            return f"std::{term.op}<{'double' if term.real else 'int64_t'}>"
        return {"/.": "/", "int": "int64_t", "float": "double"}.get(
            term.op, f"std::{term.op}" if term.op in terms.MATHS else term.op
        )

    return _written(value, names, word)


def _written(value: Number, names: Mapping[Term, str], word: Callable[[Term], str]) -> str:
    if not isinstance(value, Term):
        return repr(value) if math.isfinite(value) else "INFINITY" if value > 0 else "-INFINITY"
    if isinstance(value, Symbol):
        return names.get(value, value.name)

    def operand(index: int) -> str:
        inner = value.args[index]
        text = _written(inner, names, word)
        if not isinstance(inner, Term) or (inner.op.isalnum() and inner.op != "select") or inner.op == "!":
            return text
        tighter = _BINDING.get(inner.op, 9) - _BINDING.get(
            value.op, 3 if inner.op in _BINDING and value.op in terms.COMPARISONS else 0
        )
        return text if tighter < 0 or (tighter == 0 and index == 0) else f"({text})"

    if value.op == "select":
        return f"{operand(0)} ? {operand(1)} : {operand(2)}"
    if value.op.isalnum():
        return f"{word(value)}({', '.join(_written(arg, names, word) for arg in value.args)})"
    return f"!{operand(0)}" if value.op == "!" else f"{operand(0)} {word(value)} {operand(1)}"
