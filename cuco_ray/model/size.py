"""Algebra on the integer expressions of a step graph: sizes, strides and indices."""

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any

_CALLS = {ast.FloorDiv: "//", ast.Mod: "%", ast.Lt: "<", ast.Eq: "==", ast.NotEq: "!="}
_MEANINGS: dict[str, Callable[[Any, Any], Any]] = {
    "//": lambda a, b: a // b,
    "%": lambda a, b: a % b,
    "cdiv": lambda a, b: -(-a // b),
    "min": lambda a, b: a + (b - a) * (b < a),
    "max": lambda a, b: a + (b - a) * (b > a),
    "<": lambda a, b: (a < b) * 1,
    "==": lambda a, b: (a == b) * 1,
    "!=": lambda a, b: (a != b) * 1,
}
COMPARISONS = ("<", "==", "!=")


class Atom:
    """What does not multiply out: a dimension, an index below `args[0]`, or a call such as `a // b`."""

    __slots__ = ("args", "indices", "key", "name", "op")

    def __init__(self, op: str, name: str = "", args: tuple["Size", ...] = ()) -> None:
        self.op, self.name, self.args = op, name, args
        self.key: str = f"{name or '~' + op}({','.join(arg.key for arg in args)})"
        inner = (arg.indices for arg in args)
        self.indices: frozenset[Atom] = frozenset([self]) if op == "index" else frozenset().union(*inner)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


Monomial = tuple[tuple[Atom, int], ...]
Number = int | Fraction


class Size:
    """A sum of products of atoms, in one canonical form. Exact division gives fractions and negative powers."""

    __slots__ = ("indices", "key", "terms")

    def __init__(self, terms: Mapping[Monomial, Number]) -> None:
        keyed = {"*".join(f"{atom.key}^{power}" for atom, power in each): each for each in terms if terms[each]}
        order = sorted(keyed, key=lambda key: (not key, key))
        self.terms = {keyed[key]: terms[keyed[key]] for key in order}
        self.key: str = "+".join(f"{terms[keyed[key]]}*{key}" for key in order)
        self.indices: frozenset[Atom] = frozenset().union(*(atom.indices for each in self.terms for atom, _ in each))

    @staticmethod
    def of(value: "Size | Atom | Number | str") -> "Size":
        """A string is a dimension's name."""
        if isinstance(value, Size):
            return value
        if isinstance(value, str):
            value = Atom("name", value)
        return Size({((value, 1),): 1} if isinstance(value, Atom) else {(): value})

    @staticmethod
    def index(name: str, extent: "Size") -> "Size":
        return Size.of(Atom("index", name, (extent,)))

    @staticmethod
    def call(op: str, a: "Size | int", b: "Size | int") -> "Size":
        a, b = Size.of(a), Size.of(b)
        if a.number is not None and b.number is not None and (b.number or op not in ("//", "%", "cdiv")):
            return Size.of(_MEANINGS[op](a.number, b.number))
        return Size.of(Atom(op, args=(a, b)))

    @staticmethod
    def parse(text: str, indices: Mapping[str, "Size"] | None = None) -> "Size":
        """`indices` gives the names that are not dimensions."""

        def size(node: ast.expr) -> Size:
            match node:
                case ast.Constant(value=int(number)):
                    return Size.of(number)
                case ast.Name(id=name):
                    return (indices or {}).get(name) or Size.of(name)
                case ast.UnaryOp(ast.USub(), operand):
                    return -size(operand)
                case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
                    return size(left) + size(right) * (1 if isinstance(op, ast.Add) else -1)
                case ast.BinOp(left, ast.Mult() | ast.Div() as op, right):
                    return size(left) * size(right) if isinstance(op, ast.Mult) else size(left) / size(right)
                case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _CALLS:
                    return Size.call(_CALLS[type(op)], size(left), size(right))
                case ast.Call(ast.Name(id="min" | "max" | "cdiv" as name), [a, b]):
                    return Size.call(name, size(a), size(b))
            raise ValueError(f"{text!r} is not a size")

        return size(_tree(text))

    @property
    def number(self) -> int | None:
        value = self.terms.get((), 0)
        return int(value) if self.terms.keys() <= {()} and value == int(value) else None

    @property
    def atom(self) -> Atom | None:
        """If it is nothing else."""
        match list(self.terms.items()):
            case [(((atom, 1),), 1)]:
                return atom
        return None

    def atoms(self) -> Iterator[Atom]:
        """At any depth."""
        for monomial in self.terms:
            for atom, _ in monomial:
                yield atom
                for arg in atom.args if atom.op != "index" else ():
                    yield from arg.atoms()

    def __eq__(self, other: object) -> bool:
        return self.key == other.key if isinstance(other, Size) else self.number is not None and self.number == other

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: "Size | int") -> "Size":
        terms = dict(self.terms)
        for monomial, factor in Size.of(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return Size(terms)

    def __mul__(self, other: "Size | Number") -> "Size":
        terms: dict[Monomial, Number] = {}
        for right, times in Size.of(other).terms.items():
            for left, factor in self.terms.items():
                monomial = _product(left, right)
                terms[monomial] = terms.get(monomial, 0) + factor * times
        return Size(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size | int") -> "Size":
        return self + Size.of(other) * -1

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    def __truediv__(self, other: "Size | int") -> "Size":
        """Where the caller knows that it divides."""
        return self.quotient(Size.of(other)) or Size.call("//", self, other)

    def quotient(self, divisor: "Size") -> "Size | None":
        """The q with q * divisor == self, if algebra finds one. It need not be whole."""
        if len(divisor.terms) <= 1:
            inverses = [(tuple((atom, -power) for atom, power in each), n) for each, n in divisor.terms.items()]
            return self * Size({inverses[0][0]: 1 / Fraction(inverses[0][1])}) if inverses else None
        total, rest, lead = Size({}), self, _leading(divisor)
        for _ in range(len(self.terms)):
            step = _leading(rest) / lead
            total, rest = total + step, rest - step * divisor
            if not rest.terms:
                return total
        return None if self.terms else self

    def linear(self) -> dict["Size", "Size"]:
        """Each product of atoms that use indices, with its factor, which uses none. What is left has the key 1."""
        parts: dict[Monomial, dict[Monomial, Number]] = {}
        for monomial, factor in self.terms.items():
            moving = tuple(each for each in monomial if each[0].indices)
            parts.setdefault(moving, {})[tuple(each for each in monomial if not each[0].indices)] = factor
        return {Size({moving: 1}): Size(fixed) for moving, fixed in parts.items()}

    def fraction(self) -> tuple["Size", "Size"]:
        """A numerator and a denominator with no division in them."""
        powers: dict[Atom, int] = {}
        for monomial in self.terms:
            powers |= {atom: max(-power, powers.get(atom, 0)) for atom, power in monomial if power < 0}
        number = math.lcm(*(factor.denominator for factor in self.terms.values()))
        denominator = Size({_product(tuple(powers.items()), ()): number})
        return self * denominator, denominator

    def evaluate(self, names: Mapping[str, Any]) -> Any:
        """The values may be arrays of floats. The result has a fraction where a division is not exact."""

        def total(size: Size) -> Any:
            return sum(
                math.prod((value(atom) ** power for atom, power in monomial), start=int(factor))
                for monomial, factor in size.terms.items()
            )

        def value(atom: Atom) -> Any:
            return names[atom.name] if atom.name else _MEANINGS[atom.op](*(arg.evaluate(names) for arg in atom.args))

        numerator, denominator = self.fraction()
        return total(numerator) if denominator == 1 else total(numerator) / total(denominator)

    def text(self, spell: Callable[[Atom], str | None] = lambda atom: None) -> str:
        """In the language of `expression`. `spell` may write an atom otherwise, as one operand."""
        if self.atom:
            written = spell(self.atom)
            return written or _atom_text(self.atom, spell, alone=True)
        if self.indices:
            parts = [_scaled_text(moving, fixed, spell) for moving, fixed in self.linear().items()]
            return " + ".join(parts).replace("+ -", "- ")
        numerator, denominator = self.fraction()
        if denominator == 1:
            return _sum_text(self, spell)
        top, bottom = _sum_text(numerator, spell), _sum_text(denominator, spell)
        return f"{f'({top})' if len(numerator.terms) > 1 else top} / {f'({bottom})' if ' * ' in bottom else bottom}"

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__


@lru_cache(maxsize=4096)
def _tree(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body


def _product(left: Monomial, right: Monomial) -> Monomial:
    powers = dict(left)
    for atom, power in right:
        powers[atom] = powers.get(atom, 0) + power
    return tuple(sorted(((atom, power) for atom, power in powers.items() if power), key=lambda each: each[0].key))


def _leading(size: Size) -> Size:
    monomial = max(size.terms, key=lambda each: (sum(power for _, power in each), [atom.key for atom, _ in each]))
    return Size({monomial: size.terms[monomial]})


def _operand(size: Size, spell: Callable[[Atom], str | None]) -> str:
    if size.atom:
        return spell(size.atom) or _atom_text(size.atom, spell)
    return size.text(spell) if (size.number or -1) > 0 or size == 0 else f"({size.text(spell)})"


def _atom_text(atom: Atom, spell: Callable[[Atom], str | None], *, alone: bool = False) -> str:
    if atom.name:
        return atom.name
    if atom.op.isalpha():
        return f"{atom.op}({atom.args[0].text(spell)}, {atom.args[1].text(spell)})"
    bare = atom.op in COMPARISONS
    a, b = (arg.text(spell) if bare and not arg.atom else _operand(arg, spell) for arg in atom.args)
    return f"{a} {atom.op} {b}" if alone else f"({a} {atom.op} {b})"


def _sum_text(size: Size, spell: Callable[[Atom], str | None]) -> str:
    parts = []
    for monomial, factor in sorted(size.terms.items(), key=lambda item: item[1] < 0):
        factors = [spell(atom) or _atom_text(atom, spell) for atom, power in monomial for _ in range(power)]
        number = [str(abs(factor))] if abs(factor) != 1 or not factors else []
        parts.append("-" * (factor < 0) + " * ".join(number + factors))
    return " + ".join(parts).replace("+ -", "- ") or "0"


def _scaled_text(moving: Size, fixed: Size, spell: Callable[[Atom], str | None]) -> str:
    if moving == 1:
        return fixed.text(spell)
    sign = "-" if all(factor < 0 for factor in fixed.terms.values()) else ""
    fixed = -fixed if sign else fixed
    plain = len(fixed.terms) == 1 and fixed.fraction()[1] == 1 and not fixed.atom
    factor = "" if fixed == 1 else f" * {fixed.text(spell) if plain else _operand(fixed, spell)}"
    return f"{sign}{_sum_text(moving, spell)}{factor}"
