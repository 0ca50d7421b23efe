"""Finds the formula behind a number that was traced at many sizes. A formula must give every sample exactly."""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from cuco_ray.codegen.domain import ONE, Domain, Point
from cuco_ray.frontends.torch.lowering.terms import Formula
from cuco_ray.model.size import Size

_RANK, _RANKS = Size.of("rank"), Size.of("ranks")
_MAX_KNOWN = 48  # earlier formulas that a new one may build on
_MAX_DENOMINATOR = 1 << 24  # a float64 tells fractions near 1 apart up to about here


class Unfit(Exception):
    """No formula was found."""


class Fitter:
    def __init__(self, points: Sequence[Point], tabled: Sequence[str] = ("rank", "ranks")) -> None:
        """Where no formula serves, one is found for each value of the names in `tabled`."""
        self._points, self._tabled, self._domain = points, tabled, Domain(points)
        self._columns = {name: np.array([point[name] for point in points], float) for name in points[0]}
        self._varying = [name for name, column in self._columns.items() if np.ptp(column) and name != "rank"]
        self._known: dict[bytes, Size] = {}
        self._solvers: dict[bytes, tuple[list[str], np.ndarray]] = {}
        self._parts: dict[tuple[str, float], Fitter] = {}
        self._everywhere = np.ones(len(points), bool)

    def number(self, values: Sequence[float]) -> int | float | Size | Formula:
        """Raises Unfit."""
        if all(repr(value) == repr(values[0]) for value in values):
            return values[0]
        column = np.array(values, float)
        if isinstance(values[0], int):
            return self._size(column)
        if not (column % 1).any():
            return Formula(_real_text(self._size(column)))
        return Formula(self._real(column))

    def learn(self, size: Size) -> None:
        """Later numbers with these values get this very formula."""
        if size.number is None:
            self._known.setdefault((self._domain.values(size) + 0.0).tobytes(), size)

    def _size(self, values: np.ndarray) -> Size:
        if not np.ptp(values):
            return Size.of(int(values[0]))
        if (key := (values + 0.0).tobytes()) not in self._known:
            self._known[key] = self._exact(values) or self._table(values)
        return self._known[key]

    def _exact(self, values: np.ndarray) -> Size | None:
        sizes = self._guesses(values) if np.ptp(values) else [Size.of(int(values[0]))]
        return next((size for size in sizes if size and (self._domain.values(size) == values).all()), None)

    def _guesses(self, values: np.ndarray) -> Iterator[Size | None]:
        """The simplest first."""
        yield from map(Size.of, self._varying)  # dimensions that never vary apart could pass for each other's powers
        yield self._product(values)
        known = list(self._known.values())[-_MAX_KNOWN:]
        of_rank = list(self._of_rank()) if np.ptp(self._columns["rank"]) else []
        for factor in of_rank + known:
            yield self._multiple(values, factor)
        yield self._polynomial(values)
        for part in [*known, *of_rank[:1]]:
            for sign in (1, -1):
                rest = values - sign * self._domain.values(part)
                found = self._known.get((rest + 0.0).tobytes()) or self._product(rest)
                yield found and found + part * sign
        if of_rank and (first := self._columns["rank"] == self._columns["rank"].min()).sum() > 1:
            start = self._product(values, first) or self._polynomial(values, first)
            for factor in of_rank if start else ():
                more = start and self._multiple(values - self._domain.values(start), factor)
                yield start and more and start + more
        yield from self._rounded(values, known)

    def _of_rank(self) -> Iterator[Size]:
        yield from (_RANK, _RANK + 1, _RANK - 1, _RANKS - 1 - _RANK, _RANKS - _RANK)
        for distance in range(1, int(self._columns["ranks"].max())):
            yield Size.call("%", _RANK + distance, _RANKS)
            yield Size.call("%", _RANK + _RANKS - distance, _RANKS)
        yield from (_RANKS * 2 - 1 - _RANK, Size.call("%", _RANK, 2), Size.call("//", _RANK, 2))

    def _multiple(self, values: np.ndarray, factor: Size) -> Size | None:
        own = self._domain.values(factor)
        if ((own == 0) != (values == 0)).any():
            return None
        found = self._product(values / np.where(own, own, 1), own != 0)
        return found and found * factor

    def _powers(self, values: np.ndarray, where: np.ndarray) -> dict[str, float] | None:
        """Of the product of powers of the dimensions that comes closest."""
        if not where.any() or not ((values[where] > 0).all() or (values[where] < 0).all()):
            return None
        if (key := where.tobytes()) not in self._solvers:
            names: list[str] = []
            logs = [np.ones(where.sum())]
            for name in self._varying:
                more = [*logs, np.log(np.maximum(self._columns[name][where], 0.5))]
                if np.linalg.matrix_rank(np.array(more)) == len(more):
                    names, logs = [*names, name], more
            self._solvers[key] = names, np.linalg.pinv(np.array(logs).T)
        names, solver = self._solvers[key]
        return dict(zip(names, (solver @ np.log(np.abs(values[where])))[1:], strict=True))

    def _monomial(self, powers: dict[str, float]) -> Size:
        factors = [(Size.of(name), round(power)) for name, power in powers.items() if abs(power) < 4.5]
        above = math.prod((name for name, power in factors for _ in range(power)), start=ONE)
        return above / math.prod((name for name, power in factors for _ in range(-power)), start=ONE)

    def _product(self, values: np.ndarray, where: np.ndarray | None = None) -> Size | None:
        where = self._everywhere if where is None else where
        if not values[where].any():
            return Size.of(0)
        powers = self._powers(values, where)
        if powers is None or any(abs(power - round(power)) > 1e-6 for power in powers.values()):
            return None
        ratios = (values / self._domain.values(monomial := self._monomial(powers)))[where]
        return (
            monomial * Fraction(ratios[0]).limit_denominator(1 << 20)
            if np.allclose(ratios, ratios[0], 1e-12, 0)
            else None
        )

    def _polynomial(self, values: np.ndarray, where: np.ndarray | None = None) -> Size | None:
        """Such as the length of several tensors laid end to end. It must have samples to spare."""
        where = self._everywhere if where is None else where
        names = [name for name in self._varying if name != "ranks" and self._matters(name, values, where)]
        scales = (ONE, _RANKS, ONE / _RANKS) if "ranks" in self._varying else (ONE,)
        distinct = len({tuple(self._columns[name][at] for name in names) for at in np.flatnonzero(where)})
        choices = (itertools.combinations, itertools.combinations_with_replacement)
        for degree, choose in itertools.product((1, 2, 3), choices):
            terms = [math.prod(map(Size.of, each), start=ONE) for n in range(degree + 1) for each in choose(names, n)]
            mixed = [[term * scale for term in terms] for scale in scales]
            for basis in (*mixed, *([*terms, *other] for other in mixed[1:])) if len(terms) < max(distinct, 2) else ():
                matrix = np.array([self._domain.values(term)[where] for term in basis]).T
                norms = np.abs(matrix).max(0)
                factors, _, rank, _ = np.linalg.lstsq(matrix / norms, values[where], rcond=None)
                if rank == len(basis) and np.abs(matrix / norms @ factors - values[where]).max() < 1e-2:
                    exact = (Fraction(factor).limit_denominator(64) for factor in factors / norms)
                    return sum((term * factor for term, factor in zip(basis, exact, strict=True)), Size.of(0))
        return None

    def _matters(self, name: str, values: np.ndarray, where: np.ndarray) -> bool:
        """False if samples that differ in nothing else always agree."""
        seen: dict[tuple[int, ...], dict[int, float]] = {}
        for point, value in itertools.compress(zip(self._points, values, strict=True), where):
            seen.setdefault(tuple(size for key, size in point.items() if key != name), {})[point[name]] = value
        lines = [set(line.values()) for line in seen.values() if len(line) > 1]
        return not lines or any(len(line) > 1 for line in lines)

    def _rounded(self, values: np.ndarray, known: Sequence[Size]) -> Iterator[Size]:
        """Capacities and padded lengths: a rounded quotient, times a unit, and perhaps with a least value."""
        if values.min() < 0:
            return
        common = math.gcd(*map(int, values))
        for unit in dict.fromkeys([ONE, Size.of(common), *map(Size.of, self._varying)]):
            units = values / self._domain.values(unit)
            if (units % 1).any() or not np.ptp(units):
                continue
            above = units > units.min()
            powers = self._powers(units, units >= min(8, np.median(units)))
            inners = [self._monomial(powers)] if powers else []
            inners += [each / divisor for each in known if len(each.terms) > 1 for divisor in (unit, unit * _RANKS)]
            for inner, where in itertools.product(inners, (self._everywhere, above)):
                for rounded in self._roundings(units[where], inner, self._domain.values(inner)[where]):
                    yield unit * (rounded if where.all() else Size.call("max", rounded, int(units.min())))

    def _roundings(self, values: np.ndarray, inner: Size, own: np.ndarray) -> Iterator[Size]:
        for op, shift, added in (("cdiv", -1, 0), ("//", 0, 0), ("//", -1, 1)) if (own > 0).all() else ():
            low, high = ((values + shift) / own).max(), ((values + shift + 1) / own).min()
            for bits in range(13) if low <= high else ():
                factor = Fraction(high if op == "cdiv" else low).limit_denominator(1 << bits)
                if low - 1e-12 <= factor <= high + 1e-12:
                    yield Size.call(op, *(inner * factor).fraction()) + added

    def _split(self, values: np.ndarray) -> Iterator[tuple[Size, "Fitter", np.ndarray]]:
        name = next((name for name in self._tabled if np.ptp(self._columns[name])), None)
        if name is None:
            raise Unfit
        for value in np.unique(self._columns[name]):
            where = self._columns[name] == value
            if (name, value) not in self._parts:
                self._parts[name, value] = Fitter(list(itertools.compress(self._points, where)), self._tabled)
            yield Size.call("==", Size.of(name), int(value)), self._parts[name, value], values[where]

    def _table(self, values: np.ndarray) -> Size:
        return sum((chosen * part._size(own) for chosen, part, own in self._split(values)), Size.of(0))

    def _real(self, values: np.ndarray) -> str:
        if not np.isfinite(values).all():
            raise Unfit
        if powers := self._powers(values, self._everywhere):
            halves = {name: round(2 * power) / 2 for name, power in powers.items() if round(2 * power)}
            ratios = values / math.prod(self._columns[name] ** power for name, power in halves.items())
            if np.allclose(ratios, ratios[0], 1e-12, 0):
                factors = [f"pow({name}, {power})" for name, power in halves.items()]
                return " * ".join([repr(float(f"{ratios[0]:.15g}")), *factors])
        if not np.ptp(values):
            return repr(float(values[0]))
        if quotient := self._quotient(values):
            return quotient
        return " + ".join(f"({chosen}) * ({part._real(own)})" for chosen, part, own in self._split(values))

    def _quotient(self, values: np.ndarray) -> str | None:
        """Of two sizes, such as n - 0.5, 1 / (n + 1) or n / (n - 1). They must have no factor that comes and goes."""
        fractions = [Fraction(value).limit_denominator(_MAX_DENOMINATOR) for value in values]
        if (np.array(fractions, float) != values).any():
            return None
        parts = np.array([fraction.as_integer_ratio() for fraction in fractions], float).T
        above, below = map(self._exact, parts)
        return f"1.0 * ({_real_text(above)}) / ({_real_text(below)})" if above and below else None


def _real_text(size: Size) -> str:
    return size.text().replace("//", "/")


def condition(own: Sequence[Point], others: Sequence[Point], pinned: Sequence[str] = ()) -> str:
    """An expression that holds at `own` and not at `others`. It also holds the dimensions `pinned` to their values."""
    names = [name for name in own[0] if name != "rank"]
    fixed = [Size.call("==", Size.of(name), own[0][name]) for name in names if len({p[name] for p in own}) == 1]
    count = max(point["ranks"] for point in own)
    places = [Size.of(0), _RANKS - 1, *map(Size.of, range(1, count))]
    tests = [Size.call(op, _RANK, value) for op in ("==", "!=") for value in places]
    tests += [Size.call("==", Size.call("%", _RANK, 2), value) for value in (0, 1)]
    tests += [Size.call("<", _RANK * 2, _RANKS), Size.call("<", _RANKS, _RANK * 2 + 1), *reversed(fixed)]
    for name in names:
        tests.append(Size.call("<", Size.of(name), max(point[name] for point in own) + 1))
        tests.append(Size.call("<", min(point[name] for point in own) - 1, Size.of(name)))

    inside = Domain(own)
    tests = [test for test in tests if inside.values(test).all()]
    chosen = [test for test in fixed if test.atom and str(test.atom.args[0]) in pinned]
    left = [point for point in others if all(test.evaluate(point) for test in chosen)]
    while left:
        outside = Domain(left)
        best = min(tests, key=lambda test: outside.values(test).sum())
        if outside.values(best).all():
            split = next((name for name in ("ranks", *names, "rank") if len({point[name] for point in own}) > 1), None)
            if split is None:
                raise Unfit
            parts = [[point for point in own if point[split] == value] for value in sorted({p[split] for p in own})]
            return str(sum((Size.parse(condition(part, others, pinned)) for part in parts), Size.of(0)))
        chosen.append(best)
        left = list(itertools.compress(left, outside.values(best)))
    return str(math.prod(chosen, start=ONE))
