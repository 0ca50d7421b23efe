"""Which knob setting to try next, judged by Gaussian processes over the settings tried so far."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cuco_ray.search.slow_path.space import Point

Floats = NDArray[np.float64]

_NOISE = 0.02
_erf = np.vectorize(math.erf, otypes=[float])


class Surrogate:
    def __init__(self, choices: Sequence[Sequence[int | str]]) -> None:
        self._likeness = [_likeness(len(values), ordered=isinstance(values[0], int)) for values in choices]

    def best(self, pool: Sequence[Point], results: dict[Point, float | None], in_flight: Sequence[Point]) -> Point:
        """The greatest expected improvement, times the chance of getting a time at all.

        A result of None (rejected, or not timed) has no score: it only makes its neighbourhood look risky.
        """
        timed = {point: speedup for point, speedup in results.items() if speedup is not None}
        points = [*timed, *(point for point in results if point not in timed), *in_flight]
        known = np.array(points, dtype=int).reshape(len(points), len(self._likeness))
        among = self._kernel(known, known) + _NOISE * np.eye(len(points))
        across = self._kernel(np.array(pool), known)

        def predict(values: Floats) -> Floats:
            """From the first len(values) known points."""
            count = len(values)
            return across[:, :count] @ np.linalg.solve(among[:count, :count], values)

        # Points in flight have no value yet, but they do narrow the uncertainty, which spreads a batch out.
        spread = np.sqrt(np.maximum(1 - np.sum((across @ np.linalg.inv(among)) * across, axis=1), 1e-6))
        promise = spread
        if len(timed) > 1:
            speedups = np.array(list(timed.values()))
            scores = (speedups - speedups.mean()) / (speedups.std() or 1)
            z = (predict(scores) - scores.max()) / spread
            promise = spread * (z * (1 + _erf(z / math.sqrt(2))) / 2 + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
        if timed and len(points) % 2:  # every other trial stays near the leader: an author's setting is seldom far off
            promise = promise * across[:, int(np.argmax(list(timed.values())))]
        risk = predict((np.arange(len(results)) >= len(timed)).astype(float))
        # The floor keeps to safe ground once nothing promises much. The pool's random order decides close calls.
        merit = (promise + 0.003) * np.clip(1 - risk, 0.02, 1) ** 3 * np.linspace(1, 0.8, len(pool))
        return pool[int(np.argmax(merit))]

    def _kernel(self, left: NDArray[np.int_], right: NDArray[np.int_]) -> Floats:
        """Half of it treats knobs as independent, which few trials can learn; half lets them interact."""
        total, product = np.zeros((len(left), len(right))), np.ones((len(left), len(right)))
        for dimension, table in enumerate(self._likeness):
            alike = table[left[:, dimension]][:, right[:, dimension]]
            total += alike
            product *= 0.4 + 0.6 * alike
        return (total / len(self._likeness) + product) / 2


def _likeness(size: int, *, ordered: bool) -> Floats:
    """How much the result of one choice says about each other choice of the same dimension."""
    if not ordered or size <= 2:
        return np.eye(size)
    steps = np.abs(np.subtract.outer(np.arange(size), np.arange(size))) / (0.5 * size)
    return np.exp(-steps * steps)
