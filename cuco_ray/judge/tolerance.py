"""How far an output may be from the expected one in a given step: the workload's tolerance, fitted to the values."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from types import ModuleType

import numpy as np

from cuco_ray.judge.arrays import Array, count, sample
from cuco_ray.judge.cases import Case
from cuco_ray.judge.plan import LARGEST, Draw, Values
from cuco_ray.model.dtypes import is_float, limits, roundoff
from cuco_ray.model.workload import Dims, OutputSpec, Workload

_MARGIN = 4  # on an error that was seen once, for a kernel that rounds elsewhere
_FINER = 16  # a tightened tolerance is this much below what a wrong result is off by
_ENOUGH_VALUES, _ENOUGH_STEPS = 64, 4  # to tell small outputs from a chance cancellation
_SIGMAS, _RMS_SIGMAS = 6, 1.5  # times the error that `roundings` add up to: for one value, and for their RMS
_STEADY_VALUES = 256
_FLUSHED = 1e-15  # a GPU may take a subnormal for zero, also before a square root

_ZEROS, _STALE, _ALONE = "zeros", "the last step's results", "a result without one rank's share"


@dataclass(frozen=True)
class Tolerance:
    atol: float
    rtol: float
    excused: Array | None = None  # a mask of the values that may be anything
    why: str = ""  # it is not the workload's own
    each: Array | None = None  # in place of atol, one for each value
    rms: float | None = None  # the most for all values' errors together


@dataclass(frozen=True)
class _Seen:
    draw: Draw
    dims: Dims
    size: int
    values: Array  # a sample of the expected ones; all of them after a NUDGED step


Memory = dict[tuple[int, str], _Seen]  # of the last step, by rank and output


def _rms(values: Array) -> float:
    return math.sqrt(np.mean(np.square(values))) if values.size else 0.0


class Tolerances:
    """It learns from each step for the next, so it must see them in order."""

    def __init__(self, workload: Workload, xp: ModuleType) -> None:
        self._xp = xp
        self.notes: dict[str, str] = {}  # by output: what the user should know
        # Rounding to the coarsest type that the step handles is never an error.
        self._rounding = 8 * max(roundoff(spec.dtype) for spec in workload.tensors.values())
        self._last: Memory = {}
        self._scales: dict[tuple[int, str], dict[int, float]] = defaultdict(dict)  # by case
        self._gaps: dict[tuple[int, str, str], dict[int, tuple[float, float]]] = defaultdict(dict)

    def of(
        self, case: Case, rank: int, name: str, spec: OutputSpec, expected: Array, baseline: Array | None
    ) -> Tolerance:
        if error := spec.relative_error(case.dims):
            # Errors in a sum go with the size of its terms, and the other sums tell that size.
            scale = self._scale(case, rank, name, expected)
            own, wide = spec, {"atol": spec.atol + _SIGMAS * error * scale, "rtol": spec.rtol + _SIGMAS * error}
            tolerance = self._fitted(case, rank, name, spec.model_copy(update=wide), expected, baseline)
            if case.draw.values is Values.PLAIN and expected.size >= _STEADY_VALUES:
                return replace(tolerance, rms=own.atol + (own.rtol + _RMS_SIGMAS * error) * scale)
            return tolerance
        return self._fitted(case, rank, name, spec, expected, baseline)

    def memory(self, rank: int) -> Memory:
        return {key: seen for key, seen in self._last.items() if key[0] == rank}

    def recall(self, memory: Memory) -> None:
        """That step has come again."""
        self._last |= memory

    def _scale(self, case: Case, rank: int, name: str, expected: Array) -> float:
        xp, scales = self._xp, self._scales[rank, name]
        sizes = xp.abs(xp.where(xp.isfinite(expected), expected, 0).astype(xp.float64))
        nonzero = count(sizes > 0)
        if not nonzero or case.draw.values in (Values.OUTLIERS, Values.NUDGED):
            return float(sizes.max()) if nonzero else 0.0
        scales[case.number] = math.sqrt(float((sizes * sizes).sum()) / nonzero)
        if nonzero >= _ENOUGH_VALUES:
            return scales[case.number]
        return max(scales.values()) * (1 if len(scales) >= _ENOUGH_STEPS else _FINER)  # these few may have cancelled

    def _fitted(
        self, case: Case, rank: int, name: str, spec: OutputSpec, expected: Array, baseline: Array | None
    ) -> Tolerance:
        if not (spec.atol or spec.rtol) and case.draw.values is Values.PLAIN:
            return Tolerance(0, 0)
        values = expected.copy() if case.draw.values is Values.NUDGED else sample(self._xp, expected).astype(float)
        last = self._last.get((rank, name))
        if last and (last.dims != case.dims or last.size != expected.size or last.draw == case.draw):
            last = None
        self._last[rank, name] = _Seen(case.draw, case.dims, expected.size, values)
        if case.draw.values is not Values.PLAIN:
            nudged = last.values if last and last.draw == replace(case.draw, values=Values.NUDGED) else None
            return self._widened(spec, expected, baseline, nudged)
        if not is_float(spec.dtype):
            return Tolerance(spec.atol, spec.rtol)

        wrong = {_ZEROS: np.zeros_like(values)}
        if last and last.draw.values is Values.PLAIN:
            wrong[_STALE] = last.values
        elif last and last.draw.values in (Values.FIRST_IDLE, Values.LAST_IDLE):
            wrong[_ALONE] = last.values
        tolerance = Tolerance(spec.atol, spec.rtol)
        for kind, other in wrong.items():
            if gap := self._passing_gap((rank, name, kind), case, spec, values, other):
                before, tolerance = tolerance, self._tightened(tolerance, name, kind, gap, _rms(values))
                if case.draw.edge == LARGEST:  # other steps may be small by chance or on purpose
                    hidden = tolerance is before or self._rounding * _rms(values) >= gap
                    outcome = (
                        "and rounding allows no tighter one" if hidden else "so it was tightened to the outputs' scale"
                    )
                    self.notes.setdefault(name, f"{kind} would pass the tolerance of {name}, {outcome}")
        return tolerance

    def _passing_gap(
        self, key: tuple[int, str, str], case: Case, spec: OutputSpec, values: Array, wrong: Array
    ) -> float | None:
        """How far off a wrong result is, if the workload's tolerance would let it pass."""
        with np.errstate(all="ignore"):
            gaps = np.abs(values - wrong)
            differ = np.isfinite(gaps) & (gaps > 0)
            seen = _rms(gaps[differ]), _rms(gaps[differ] / (spec.atol + spec.rtol * np.abs(values[differ])))
        steps = self._gaps[key]
        steps[case.number] = seen
        if differ.sum() < _ENOUGH_VALUES:
            if len(steps) < _ENOUGH_STEPS:
                return None
            seen = max(gap for gap, _ in steps.values()), max(ratio for _, ratio in steps.values())
        return seen[0] if seen[1] < 1 else None

    def _tightened(self, tolerance: Tolerance, name: str, kind: str, gap: float, scale: float) -> Tolerance:
        allowed = max(gap / _FINER, self._rounding * scale)
        atol, rtol = min(tolerance.atol, allowed), min(tolerance.rtol, allowed / scale if scale else math.inf)
        if (atol, rtol) == (tolerance.atol, tolerance.rtol):
            return tolerance
        why = f"{kind} would pass the tolerance of {name}, so it was tightened to atol {atol:.2g}, rtol {rtol:.2g}"
        return Tolerance(atol, rtol, why=why)

    def _widened(self, spec: OutputSpec, expected: Array, baseline: Array | None, nudged: Array | None) -> Tolerance:
        """The workload's tolerance is meant for plain values. On special ones a kernel need be no better than the
        baseline, nor than the exact result for inputs that are off by a rounding error."""
        xp, tolerance = self._xp, Tolerance(spec.atol, spec.rtol)
        if baseline is not None and baseline.size != expected.size:
            baseline = None
        wanted = expected.astype(xp.float64)
        # Near its largest value a type overflows or not by the order of a sum.
        largest = limits(spec.dtype)[1] / (4 if is_float(spec.dtype) and limits(spec.dtype)[1] > 6e4 else 1)
        with np.errstate(all="ignore"):
            usable = xp.abs(wanted) <= largest
            if baseline is not None:
                usable &= xp.isfinite(baseline) if spec.atol or spec.rtol else baseline == expected
            if not (spec.atol or spec.rtol) or not expected.size:
                return replace(tolerance, excused=~usable)
            errors = [xp.abs(other - wanted) for other in (baseline, nudged) if other is not None]
            slack = sum(float(xp.where(usable & xp.isfinite(error), error, 0).max()) for error in errors)
        return Tolerance(spec.atol + _MARGIN * slack + _FLUSHED, spec.rtol, ~usable)
