"""Finds the wrong values in a tensor, and says where they are and what they look like."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from cuco_ray.judge.arrays import Array, count, decode, on_cpu, sample
from cuco_ray.judge.finding import Finding
from cuco_ray.judge.tolerance import Tolerance
from cuco_ray.model.dtypes import ITEM_SIZES, is_float
from cuco_ray.model.workload import OutputSpec

CHUNK = 1 << 25  # elements compared at once, to bound memory

_ADVICE = {
    "unwritten": "They still hold the judge's poison: never written, written after the step ended, "
    "or written by a peer before this rank began its step",
    "not finite": "They are NaN or infinite. Note that a rank's inputs hold NaN outside its own step",
    "stale": "They are the previous step's results: a wait is missing, or a flag is left over from that step",
    "overwritten": "They are the next step's results: a peer wrote them before this rank had begun that step",
    "imprecise": "They are close but outside the tolerance: accumulate in higher precision",
    "wrong values": "They are not stale, unwritten or merely imprecise: check indexing, and that inputs are read "
    "only while their owner is inside the step",
}


@dataclass(frozen=True)
class Comparison:
    xp: ModuleType
    spec: OutputSpec
    shape: tuple[int, ...]
    raw: Array
    expected: Array | None  # flat. Without it, values need only be finite
    tolerance: Tolerance

    def explain(self, poison: int | None, neighbours: Callable[[], dict[str, Array]]) -> Finding | None:
        """`neighbours` gives what the steps before ("stale") and after ("overwritten") should produce."""
        size = self.raw.size // ITEM_SIZES[self.spec.dtype]
        parts = [slice(start, min(start + CHUNK, size)) for start in range(0, size, CHUNK)]
        counts = [count(self._wrong(part, self.expected)) for part in parts]
        if not any(counts):
            return None

        part = next(part for part, found in zip(parts, counts, strict=True) if found)
        wrong = self._wrong(part, self.expected)
        cause = self._classify(part, wrong, poison, neighbours)
        places = np.flatnonzero(on_cpu(self.xp, wrong))
        indices = np.unravel_index(places + part.start, self.shape or (1,))
        region = ", ".join(f"{axis.min()}:{axis.max() + 1}" for axis in indices)
        first = f"[{', '.join(str(axis[0]) for axis in indices)}] is {float(self._values(part)[places[0]]):.6g}"
        if self.expected is not None:
            first += f", not {float(self.expected[part][places[0]]):.6g}"
        extent = "within" if sum(map(bool, counts)) == 1 else "the first of them within"
        why = f" Note that {self.tolerance.why}." if self.tolerance.why else ""
        return Finding(
            cause, f"{sum(counts)} of {size} values are wrong, {extent} [{region}]; {first}. {_ADVICE[cause]}.{why}"
        )

    def _bytes(self, part: slice) -> Array:
        item = ITEM_SIZES[self.spec.dtype]
        return self.raw[part.start * item : part.stop * item]

    def _values(self, part: slice) -> Array:
        return decode(self.xp, self._bytes(part), self.spec.dtype)

    def _wrong(self, part: slice, expected: Array | None) -> Array:
        excused, wrong = self.tolerance.excused, self._differs(part, expected)
        return wrong if excused is None else wrong & ~excused[part]

    def _differs(self, part: slice, expected: Array | None) -> Array:
        xp, values, atol, rtol = self.xp, self._values(part), self.tolerance.atol, self.tolerance.rtol
        if expected is None:
            return ~xp.isfinite(values)
        wanted = expected[part]
        if self.tolerance.each is not None:
            atol = self.tolerance.each[part]
        if not is_float(self.spec.dtype):
            if not (rtol or self.tolerance.each is not None or atol):
                return values != wanted
            values, wanted = values.astype(xp.float64), wanted.astype(xp.float64)
        with np.errstate(all="ignore"):
            # "Not within" rather than "beyond", so that NaN fails.
            return ~(xp.abs(values - wanted) <= atol + rtol * xp.abs(wanted))

    def _classify(
        self, part: slice, wrong: Array, poison: int | None, neighbours: Callable[[], dict[str, Array]]
    ) -> str:
        xp, values = self.xp, self._values(part)

        def mostly(looks: Array) -> bool:
            return 2 * count(looks & wrong) > count(wrong)

        item = ITEM_SIZES[self.spec.dtype]
        if poison is not None and mostly(self._bytes(part).view(f"u{item}") == int.from_bytes([poison] * item)):
            return "unwritten"
        if mostly(~xp.isfinite(values)) or self.expected is None:
            return "not finite"
        for cause, other in neighbours().items():
            if other.size >= part.stop and mostly(~self._wrong(part, other)):
                return cause
        if is_float(self.spec.dtype):
            wanted = self.expected[part]
            with np.errstate(all="ignore"):
                # A median, since a few large values would make any error in the others look small.
                typical = float(np.nanmedian(np.abs(sample(xp, wanted))))
                near = xp.abs(values - wanted) <= 0.1 * (xp.abs(wanted) + typical)
            # The first is the one that the message quotes.
            first = int(np.flatnonzero(on_cpu(xp, wrong))[0])
            if mostly(near & (values != 0)) and near[first] and 10 * count(wrong & ~near) <= count(wrong):
                return "imprecise"
        return "wrong values"
