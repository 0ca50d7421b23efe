"""Puts into random inputs what real tensors hold: zeros, padding, repeats and outliers, each inside its domain."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from cuco_ray.judge.arrays import Array, anywhere, decode, encode, sample
from cuco_ray.judge.plan import Values
from cuco_ray.model.dtypes import ITEM_SIZES, is_float, limits, roundoff
from cuco_ray.model.workload import InputSpec

OUTLIER = 1024  # a power of two, so that an outlier has the digits of an ordinary value
_MOST_PLACES = 4096  # for each kind of value
_RUN = 16  # neighbours that get the same value: a whole vector, for a kernel that tests vectors


def inner_bounds(spec: InputSpec) -> tuple[float, float]:
    """The ends of its range, moved inwards to values that its dtype holds."""
    lowest, highest = limits(spec.dtype)
    low, high = spec.range or (lowest, highest)

    def inwards(bound: float, direction: int) -> float:
        def rounded(value: float) -> float:
            return float(decode(np, encode(np, np.array([value]), spec.dtype), spec.dtype)[0])

        near = rounded(bound)
        if (near - bound) * direction >= 0:
            return near
        return rounded(bound + direction * max(abs(bound), _smallest_normal(spec.dtype)) * 2 * roundoff(spec.dtype))

    low, high = max(low, lowest), min(high, highest)
    return (inwards(low, 1), inwards(high, -1)) if is_float(spec.dtype) else (low, high)


@dataclass(frozen=True)
class Domain:
    low: float
    high: float
    typical: Array  # some of the values that are there, on the CPU
    whole: bool  # only whole numbers, as in counts and indices, or in floats that must add up exactly
    negative_zero: bool

    @property
    def zero(self) -> float:
        return min(max(0, self.low), self.high)


def _domain(xp: ModuleType, spec: InputSpec, raws: Mapping[int, Array], made: bool) -> Domain:
    """Without a range, what make_inputs gives speaks for itself: values of one sign stay within their span."""
    items = [raw.view(f"u{ITEM_SIZES[spec.dtype]}") for raw in raws.values()]
    seen = decode(np, np.concatenate([sample(xp, each) for each in items]).view(np.uint8), spec.dtype)
    seen = seen[np.isfinite(seen)].astype(np.float64)
    seen = seen if seen.size else np.zeros(1)
    low, high = inner_bounds(spec)
    whole = not is_float(spec.dtype) or (made and bool((seen == np.rint(seen)).all()))
    if spec.range is None and made and (whole or seen.min() >= 0 or seen.max() <= 0):
        reaches_zero = np.abs(seen).min() <= 0.05 * np.abs(seen).max()
        low, high = (min(seen.min(), 0), max(seen.max(), 0)) if reaches_zero else (seen.min(), seen.max())
    elif spec.range is None and not is_float(spec.dtype) and spec.dtype not in ("int32", "int64"):
        low, high = seen.min(), seen.max()  # narrow integers would overflow, and unsigned ones may be indices
    return Domain(low, high, seen, whole, is_float(spec.dtype) and low <= 0 <= high and (low < 0 or not spec.range))


def _smallest_normal(dtype: str) -> float:
    exponent = {"float64": -1022, "float16": -14, "float8_e4m3fn": -6, "float8_e5m2": -14}.get(dtype, -126)
    return 2.0**exponent


class _Tensor:
    """One rank's copy of an input, open for changes."""

    def __init__(self, xp: ModuleType, dtype: str, shape: tuple[int, ...], raw: Array, domain: Domain) -> None:
        self.raw, self._xp, self._dtype, self._domain = raw.copy(), xp, dtype, domain
        self._items = self.raw.view(f"u{ITEM_SIZES[dtype]}")
        self._rows = self._items.reshape(-1, shape[-1] if len(shape) > 1 else 1)

    def zeros(self, rng: np.random.Generator) -> None:
        domain, tiny = self._domain, _smallest_normal(self._dtype)
        subnormals = [] if domain.whole else [tiny / 2, -tiny / 4, 2 * tiny * roundoff(self._dtype)]
        kinds = [value for value in subnormals if domain.low <= value <= domain.high]
        for value in [*kinds, domain.zero, *([-0.0] if domain.negative_zero else [])]:
            self._items[self._run(rng)] = self._bits([value])
            self._put(self._places(rng, 64), [value])

    def padding(self, rng: np.random.Generator) -> None:
        """The last rows, as in a padded batch, and one masked row. Inputs with equal rows get the same ones."""
        rows, zero = len(self._rows), self._domain.zero
        self._rows[rows - max(rows // 4, 1) :] = self._bits([zero])
        if rows > 2:
            self._rows[rows // 3] = self._bits([-0.0 if self._domain.negative_zero else zero])

    def repeats(self, rng: np.random.Generator) -> None:
        rows = len(self._rows)
        self._rows[rows // 2 : rows // 2 + max(rows // 4, 1)] = self._rows[0].copy()
        for value in (1, -1, rng.choice(self._domain.typical)):
            if self._domain.typical.min() <= value <= self._domain.typical.max():
                self._items[self._run(rng)] = self._bits([value])

    def outliers(self, rng: np.random.Generator) -> None:
        domain, places = self._domain, self._places(rng, 512)
        large = domain.typical[np.abs(domain.typical) >= np.median(np.abs(domain.typical))]
        # Room is left for a sum over the ranks.
        most = limits(self._dtype)[1] / (1 if ITEM_SIZES[self._dtype] == 1 else 16)
        values = np.clip(OUTLIER * rng.choice(large, places.size), -most, most)
        self._put(places, np.clip(values, domain.low, domain.high))

    def nudge(self, rng: np.random.Generator, by: float) -> None:
        if not self._domain.whole:
            signs = self._xp.asarray(rng.integers(0, 2, self._items.size, np.int8) * 2 - 1)
            values = decode(self._xp, self.raw, self._dtype)
            moved = values * (1 + max(by, 2 * roundoff(self._dtype)) * signs.astype(values.dtype))
            self.raw = encode(self._xp, moved.clip(self._domain.low, self._domain.high), self._dtype)

    def idle(self) -> None:
        self._items[:] = self._bits([self._domain.zero])

    def _bits(self, values: Array) -> Array:
        return self._xp.asarray(encode(np, np.asarray(values), self._dtype).view(self._items.dtype))

    def _put(self, places: Array, values: Array) -> None:
        self._items[self._xp.asarray(places)] = self._bits(np.broadcast_to(values, places.shape))

    def _places(self, rng: np.random.Generator, one_in: int) -> Array:
        return np.unique(rng.integers(0, self._items.size, min(self._items.size // one_in + 1, _MOST_PLACES)))

    def _run(self, rng: np.random.Generator) -> slice:
        """Never a whole row: a row of one value has no variance, and a norm of it magnifies any rounding."""
        width = self._rows.shape[1] if self._rows.shape[1] > 1 else self._items.size
        length = max(min(_RUN, width // 8), 1)
        start = int(rng.integers(0, self._items.size // length)) * length
        return slice(start, start + length)


_CHANGES: dict[Values, Callable[[_Tensor, np.random.Generator], None]] = {
    Values.ZEROS: _Tensor.zeros,
    Values.PADDING: _Tensor.padding,
    Values.REPEATS: _Tensor.repeats,
    Values.OUTLIERS: _Tensor.outliers,
    Values.NUDGED: _Tensor.outliers,
}


def alter(
    xp: ModuleType,
    spec: InputSpec,
    shape: tuple[int, ...],
    raws: Mapping[int, Array],
    values: Values,
    *,
    made: bool,
    seed: list[int],
    ranks: int,
    nudge: float,
) -> dict[int, Array]:
    """One input, by rank, with `values` in it. `made` says that make_inputs gave it.

    An input that is equal on all ranks stays so. Integers from make_inputs stay as they are: they have a structure.
    """
    if not math.prod(shape) or not raws or spec.dtype == "bool" or (made and not is_float(spec.dtype)):
        return dict(raws)
    domain, (first, *others) = _domain(xp, spec, raws, made), raws.values()
    replicated = bool(others) and not any(anywhere(raw != first) for raw in others)
    idle = {Values.FIRST_IDLE: 0, Values.LAST_IDLE: ranks - 1}.get(values)
    altered = {}
    for rank, raw in raws.items():
        tensor = _Tensor(xp, spec.dtype, shape, raw, domain)
        own = np.random.default_rng([*seed, 0 if replicated else rank + 1])
        if change := _CHANGES.get(values):
            if values is Values.ZEROS:  # also at the same places on every rank, so that sums hold them too
                change(tensor, np.random.default_rng([*seed, 0]))
            change(tensor, own)
        if values is Values.NUDGED:
            tensor.nudge(own, nudge)
        if rank == idle and not replicated:
            tensor.idle()
        altered[rank] = tensor.raw
    return altered
