"""Facts about sizes, decided at sample points of the shapes that a graph serves, and the index algebra on them."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from cuco_ray.model import expression
from cuco_ray.model.size import Atom, Size
from cuco_ray.model.workload import Range

Point = Mapping[str, int]  # the dimensions, `rank` and `ranks`
Shape = Sequence[Size]
ZERO, ONE = Size.of(0), Size.of(1)


def points_of(shapes: Mapping[str, Mapping[str, int | Range]], counts: Sequence[int], when: str = "1") -> list[Point]:
    """Every rank at the telling sizes of every shape, where `when` holds. Each shape's largest comes first."""
    found: list[Point] = []
    for shape, ranks in itertools.product(shapes.values(), counts):
        choices = [
            (size.max, size.max - size.step, size.min, size.min + size.step) if isinstance(size, Range) else (size,)
            for size in shape.values()
        ]
        for *values, rank in itertools.product(*choices, range(ranks)):
            found.append(dict(zip(shape, values, strict=True)) | {"ranks": ranks, "rank": rank})
    return [point for point in found if expression.evaluate(when, point)]


class Domain:
    """The first point is the typical one, for which choices of speed are made."""

    def __init__(self, points: Sequence[Point]) -> None:
        self._columns = {name: np.array([point[name] for point in points], float) for name in points[0]}
        self._zeros = np.zeros(len(points))
        for name in ("values", "bounds", "floor", "mod"):
            setattr(self, name, cache(getattr(self, name)))

    def values(self, size: Size) -> np.ndarray:
        with np.errstate(all="ignore"):
            return size.evaluate(self._columns) + self._zeros

    def typical(self, size: Size) -> int:
        return int(self.values(size)[0])

    def equal(self, a: Size, b: Size | int) -> bool:
        return a == b or (not (gap := a - b).indices and not self.values(gap).any())

    def vanishes(self, size: Size) -> bool:
        """Whether it is 0 at every index."""
        return all(self.equal(factor, 0) for factor in size.linear().values())

    def same_shape(self, a: Shape, b: Shape) -> bool:
        return len(a) == len(b) and all(map(self.equal, a, b))

    def at_most(self, a: Size | int, b: Size | int) -> bool:
        return bool((self.bounds(Size.of(a) - b)[1] <= 0).all())

    def quotient(self, a: Size, b: Size) -> Size | None:
        """a / b, if that is whole everywhere. Neither uses an index."""
        if self.equal(a, b):
            return ONE
        found = a.quotient(b)
        return found if found is not None and not (self.values(found) % 1).any() else None

    def bounds(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value at each point, over all values of the indices."""
        if not size.indices:
            return self.values(size), self.values(size)
        low = high = self._zeros
        for moving, fixed in size.linear().items():
            ends = [self.values(fixed)]
            for atom, power in next(iter(moving.terms)):
                for _ in range(power):
                    ends = [end * other for end in ends for other in self._atom_bounds(atom)]
            low, high = low + np.min(ends, axis=0), high + np.max(ends, axis=0)
        return low, high

    def _atom_bounds(self, atom: Atom) -> tuple[np.ndarray, np.ndarray]:
        if atom.op in ("index", "%"):
            return self._zeros, self.values(atom.args[-1]) - 1
        a, b = (self.bounds(arg) for arg in atom.args)
        if atom.op == "//":
            return a[0] // np.maximum(b[0], 1), a[1] // np.maximum(b[0], 1)
        if atom.op in ("min", "max"):
            pick = np.minimum if atom.op == "min" else np.maximum
            return pick(a[0], b[0]), pick(a[1], b[1])
        return self._zeros, self._zeros + 1

    def less(self, a: Size, b: Size) -> Size:
        """1 or 0, if it is known."""
        return ONE if self.at_most(a + 1, b) else ZERO if self.at_most(b, a) else Size.call("<", a, b)

    def _split(self, size: Size, divisor: Size) -> tuple[Size, Size]:
        """The q and r of size = q * divisor + r, where q takes every part that divides."""
        whole = rest = ZERO
        for moving, fixed in size.linear().items():
            if (times := self.quotient(fixed, divisor)) is None:
                rest += moving * fixed
            else:
                whole += moving * times
        return whole, rest

    def _is_below(self, size: Size, limit: Size) -> bool:
        return self.at_most(0, size) and self.at_most(size + 1, limit)

    def _coarser(self, size: Size, divisor: Size) -> tuple[Size, Size, Size] | None:
        """The u, a and v of size = u * a + v, where 0 <= v < a and a divides `divisor`."""
        for moving, unit in size.linear().items():
            if moving != 1 and not self.at_most(unit, 1) and self.quotient(divisor, unit) is not None:
                whole, rest = self._split(size, unit)
                if self._is_below(rest, unit):
                    return whole, unit, rest
        return None

    def floor(self, size: Size, divisor: Size) -> Size:
        whole, rest = self._split(size, divisor)
        if self._is_below(rest, divisor):
            return whole
        if found := self._coarser(rest, divisor):
            return whole + self.floor(found[0], divisor / found[1])
        if (atom := rest.atom) and atom.indices and atom.op == "//":
            return whole + self.floor(atom.args[0], atom.args[1] * divisor)
        if atom and atom.indices and atom.op == "%" and (times := self.quotient(atom.args[1], divisor)):
            return whole + self.mod(self.floor(atom.args[0], divisor), times)
        return whole + Size.call("//", rest, divisor)

    def mod(self, size: Size, divisor: Size) -> Size:
        _, rest = self._split(size, divisor)
        if self._is_below(rest, divisor):
            return rest
        if found := self._coarser(rest, divisor):
            return self.mod(found[0], divisor / found[1]) * found[1] + found[2]
        if (atom := rest.atom) and atom.indices and atom.op == "%" and self.quotient(atom.args[1], divisor):
            return self.mod(atom.args[0], divisor)
        return Size.call("%", rest, divisor)

    def substitute(self, size: Size, replace: Callable[[Atom], Size]) -> Size:
        """With every index replaced, and simplified again."""

        def new(atom: Atom) -> Size:
            if atom.op == "index":
                return replace(atom)
            a, b = (self.substitute(arg, replace) for arg in atom.args)
            simplify = {"//": self.floor, "%": self.mod, "<": self.less}.get(atom.op)
            return simplify(a, b) if simplify else Size.call(atom.op, a, b)

        if not size.indices:
            return size
        total = ZERO
        for moving, fixed in size.linear().items():
            atoms = next(iter(moving.terms))
            total += math.prod((new(atom) for atom, power in atoms for _ in range(power)), start=fixed)
        return self._rejoined(total)

    def _rejoined(self, size: Size) -> Size:
        """a // d * d + a % d is a."""
        for moving, fixed in size.linear().items():
            if (atom := moving.atom) and atom.op == "%":
                value, divisor = atom.args
                joined = size + (value - self.floor(value, divisor) * divisor - moving) * fixed
                if _calls(joined) < _calls(size):
                    return self._rejoined(joined)
        return size

    def axes(self, shape: Shape) -> tuple[Size, ...]:
        return tuple(ZERO if self.equal(n, 1) else Size.index(f"_{axis}", n) for axis, n in enumerate(shape))

    def flat(self, index: Shape, shape: Shape) -> Size:
        total = ZERO
        for position, extent in zip(index, shape, strict=True):
            total = total * extent + position
        return self._rejoined(total)

    def unflat(self, position: Size, shape: Shape) -> tuple[Size, ...]:
        index, stride = [], ONE
        for axis in reversed(range(len(shape))):
            outer = self.floor(position, stride)
            index.append(ZERO if self.equal(shape[axis], 1) else self.mod(outer, shape[axis]) if axis else outer)
            stride *= shape[axis]
        return tuple(reversed(index))

    def reshaped(self, index: Shape, shape: Shape, target: Shape) -> tuple[Size, ...]:
        """The index into `target` of the element that has `index` in `shape`. Axes that both have stay apart."""
        if not shape or not target:
            return (ZERO,) * len(target)
        for i, j in itertools.product(range(1, len(shape) + 1), range(1, len(target) + 1)):
            if self.equal(count(shape[:i]), count(target[:j])):
                head = self.unflat(self.flat(index[:i], shape[:i]), target[:j])
                return head + self.reshaped(index[i:], shape[i:], target[j:])
        return self.unflat(self.flat(index, shape), target)


def count(shape: Shape) -> Size:
    return math.prod(shape, start=ONE)


def _calls(size: Size) -> int:
    return sum(bool(atom.indices) and atom.op != "index" for atom in size.atoms())
