"""The size of each buffer over the dimensions, the rank counts, and the `default` and `sim` shapes."""

import itertools
from collections.abc import Iterable

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import as_number
from cuco_ray.frontends.cuda.interpreter.interpreter import Interpreter
from cuco_ray.frontends.cuda.interpreter.state import Access
from cuco_ray.frontends.cuda.interpreter.terms import RANKS, Number, Symbol, Term
from cuco_ray.frontends.cuda.interpreter.values import Buffer
from cuco_ray.frontends.cuda.lifting import algebra
from cuco_ray.frontends.cuda.lifting.symbols import RunAgain, Symbols
from cuco_ray.model import dtypes

SIM_ELEMENTS, DEFAULT_ELEMENTS = 1024, 1 << 26  # that the largest buffer is shrunk to

Shape = dict[Symbol, int]


def dtype_of(buffer: Buffer) -> str:
    """Structs are bytes."""
    return buffer.element.dtype or ("float32" if buffer.element.name in ("", "void") else "uint8")


class Sizes:
    def __init__(self, machine: Interpreter, symbols: Symbols, buffers: Iterable[Buffer]) -> None:
        self._machine, self._symbols = machine, symbols
        self.bounds = algebra.Bounds(symbols.dims, symbols.resolve, machine.ranks)
        self.unknown = [dim for dim in symbols.dims if not dim.value]
        self.default: Shape = {
            dim: int(dim.value or (1024 if len(symbols.dims) > 1 else 1 << 20)) for dim in symbols.dims
        }
        self._facts = self._required()
        self.ranks = self._rank_counts()
        self._exact: set[Term] = set()
        self._take_divisions_as_exact()

        self._accesses: dict[Buffer, list[Access]] = {buffer: [] for buffer in buffers}
        for access in symbols.accesses:
            self._accesses.setdefault(access.buffer, []).append(access)
        self.guessed: set[Buffer] = set()
        found = {buffer: self._count(buffer) for buffer in self._accesses}
        guess = terms.fold("*", list(symbols.dims)[:2], 1) if symbols.dims else 1024
        for count in found.values():
            guess = self.bounds.larger(guess, count or 0)
        self.counts = {buffer: guess if count is None else count for buffer, count in found.items()}
        self.guessed.update(buffer for buffer, count in found.items() if count is None)
        self.default = self._shrunk(self.default, self.unknown, DEFAULT_ELEMENTS)
        self.sim = self._shrunk(self.default, list(self.default), SIM_ELEMENTS)

    def text(self, value: Number) -> str | None:
        """For workload.yaml."""
        names: dict[Term, str] = {RANKS: "ranks", **self._symbols.dims}  # type: ignore[dict-item]
        return algebra.for_yaml(value, names, lambda division: terms.apply("%", *division.args) in self._exact)

    def at(self, value: Number, shape: Shape, ranks: int) -> int | None:
        return terms.evaluate(value, {**shape, RANKS: ranks})  # type: ignore[dict-item]

    def _is_steady(self, value: Number) -> bool:
        return all(symbol is RANKS or symbol in self.default for symbol in terms.symbols_of(value))

    def _required(self) -> list[Number]:
        """What the program checks of its sizes and its rank count."""
        facts = [self._symbols.resolve_sizes(each) for each in self._symbols.conditions]
        for guards in self._machine.exits:
            tests = [self._symbols.resolve_sizes(guard) for guard in guards]
            if tests and self._is_steady(tests[-1]):
                facts.append(terms.apply("!", terms.fold("&&", filter(self._is_steady, tests), 1)))
        for access in self._symbols.accesses:  # a gather may fit its buffer only with few ranks
            if access.buffer.size is not None and RANKS in terms.symbols_of(access.size):
                fits = terms.apply("<=", terms.apply("+", access.offset, access.size), access.buffer.size)
                facts.append(self._symbols.resolve(fits))
        return [fact for fact in dict.fromkeys(facts) if isinstance(fact, Term) and self._is_steady(fact)]

    def _rank_counts(self) -> tuple[int, ...]:
        if isinstance(self._machine.ranks, int):
            return (self._machine.ranks,)
        decisive = [fact for fact in self._facts if any(self.at(fact, self.default, count) for count in range(2, 65))]
        allowed = [count for count in range(2, 65) if all(self.at(fact, self.default, count) for fact in decisive)]
        counts = tuple(count for count in allowed if count in (2, 4)) or tuple(allowed[:1]) or (2, 4)
        if len(counts) == 1:
            raise RunAgain(ranks=counts[0])
        return counts

    def _take_divisions_as_exact(self) -> None:
        """One that comes out even at the program's sizes does so at `sim` too, and a test of it is decided."""
        numbers = [self._symbols.resolve(number) for number in dict.fromkeys(self._symbols.numbers())]
        parts = {part for number in numbers for part in terms.parts(number)}
        for division in (part for part in parts if part.op in ("/", "%") and self._is_steady(part)):
            remainder = terms.apply("%", *division.args)
            if isinstance(remainder, Term) and not any(self.at(remainder, self.default, count) for count in self.ranks):
                self._facts.append(terms.apply("==", remainder, 0))
                if division.op == "%":
                    self._symbols.assume(remainder, 0)
                    self._exact.add(terms.Term("%", tuple(map(algebra.simplified, division.args)), False))

    def _count(self, buffer: Buffer) -> Number | None:
        """In elements: its allocation if that follows the dimensions, or else as far as the step reaches into it."""
        resolve, item = self._symbols.resolve, dtypes.ITEM_SIZES[dtype_of(buffer)]
        size = None if buffer.size is None else self.bounds.highest(as_number(self._symbols.settle(buffer.size)[0]))
        allocated = None if size is None else algebra.simplified(terms.apply("/", size, item))
        allocated = allocated if allocated is not None and self.text(allocated) else None
        if terms.symbols_of(allocated) & self.default.keys():
            return allocated
        reach: Number = 0
        for access in self._accesses[buffer]:
            end, guards = resolve(terms.apply("+", access.offset, access.size)), [resolve(g) for g in access.guards]
            for case in self._cases(end):
                highest = self.bounds.highest(terms.substitute(end, case), (terms.substitute(g, case) for g in guards))
                if highest is None and allocated is not None:
                    return allocated
                if highest is None:
                    self.guessed.add(buffer)
                reach = self.bounds.larger(reach, highest or 0)
        count = algebra.rounded_up(algebra.in_units(reach, item))
        return (
            count if reach != 0 and self.text(count) and (allocated is None or isinstance(count, Term)) else allocated
        )

    def _cases(self, value: Number) -> list[dict[Term, Number]]:
        """An offset and a count that one option chooses belong together."""
        choices = (part.args[0] for part in terms.parts(value) if part.op == "select")
        tests = [
            test
            for test in dict.fromkeys(choices)
            if isinstance(test, Term) and all(s.kind == "unknown" and s not in self.default for s in test.symbols)
        ][:3]
        return [dict(zip(tests, bits, strict=True)) for bits in itertools.product((0, 1), repeat=len(tests))]

    def _shrunk(self, shape: Shape, free: list[Symbol], elements: int) -> Shape:
        """Shrinks the largest dimension that can be, until the buffers are small.

        The program's own sizes keep their order, since it may count on one being at most another.
        """
        facts = [(fact, count) for fact in self._facts for count in self.ranks if self.at(fact, shape, count)]
        sizes = list(dict.fromkeys(self.counts.values()))
        own = [dim for dim in shape if dim not in self.unknown]

        def largest(trial: Shape) -> int:
            return max((self.at(size, trial, self.ranks[0]) or 0 for size in sizes), default=0)

        def is_sound(trial: Shape) -> bool:
            positive = all((self.at(size, trial, count) or 0) > 0 for size in sizes for count in self.ranks)
            return positive and all(self.at(fact, trial, count) for fact, count in facts)

        def lowered(dim: Symbol, value: int) -> Shape | None:
            trial, above = current | {dim: value}, dim
            for each in sorted(own, key=lambda each: -shape[each]) if dim in own else ():
                if shape[each] == shape[above]:
                    trial[each] = trial[above]
                elif shape[each] < shape[above]:
                    if trial[each] >= trial[above]:
                        trial[each] = next(iter(_smaller(shape[each], trial[above], 2)), 0)
                    above = each
            return trial if all(trial.values()) and is_sound(trial) else None

        current, floor = dict(shape), 16  # every dimension comes down to the floor before that is lowered
        while floor >= 2 and largest(current) > elements:
            biggest_first = sorted(free, key=lambda dim: -current[dim])
            trials = (
                lowered(dim, value) for dim in biggest_first for value in _smaller(shape[dim], current[dim], floor)
            )
            trial = next(filter(None, trials), None)
            current, floor = trial or current, floor if trial else floor // 2
        return current


def _smaller(original: int, current: int, floor: int) -> list[int]:
    """Values to try, from about half of `current` downwards."""
    odd = original // (original & -original)
    values = {factor << shift for factor in (1, 3, odd) for shift in range(48)}
    return sorted((value for value in values if floor <= value < current), reverse=True)
