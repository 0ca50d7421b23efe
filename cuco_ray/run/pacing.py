"""Back-pressure: enough candidates under way to keep the evaluators busy, and no more."""

import contextlib
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator

from cuco_ray.run.pool import Pool

_HEADROOM = 1.25  # replies and builds do not arrive evenly


class Pace:
    def __init__(self, pool: Pool, in_flight: int) -> None:
        self.propose, self.build, self.evaluate = Recent(), Recent(), Recent()
        self._pool, self._in_flight = pool, in_flight

    def skip(self) -> None:
        """A candidate ended before the cascade, so more are needed to keep that busy."""
        self.build.add(0)
        self.evaluate.add(0)

    def window(self) -> int:
        oldest, at_work = self.propose.oldest(), self._pool.at_work
        needed = window(
            propose=max(self.propose.mean(oldest), oldest / 2),  # a reply takes at least as long as it has
            build=self.build.mean(),
            evaluate=self.evaluate.typical(default=1.0),
            builders=self._pool.builders,
            groups=max(1, len(at_work)),
            limit=self._in_flight,
        )
        # nvcc takes far longer than a quick verdict, whatever the first cache hits and full checks suggest.
        on_gpu = any(hardware.timing == "measured" for hardware in at_work)
        return max(needed, min(self._pool.builders + 2, self._in_flight)) if on_gpu else needed


class Recent:
    """The seconds that the last candidates took in one stage."""

    def __init__(self) -> None:
        self._values: deque[float] = deque(maxlen=64)
        self._under_way: list[float] = []  # since when

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        self._under_way.append(start := time.monotonic())
        try:
            yield
            self.add(time.monotonic() - start)
        finally:
            self._under_way.remove(start)

    def oldest(self) -> float:
        return time.monotonic() - self._under_way[0] if self._under_way else 0.0

    def add(self, value: float) -> None:
        self._values.append(value)

    def mean(self, default: float = 0.0) -> float:
        return sum(self._values) / len(self._values) if self._values else default

    def typical(self, default: float) -> float:
        """The mean, had every value above 0 been their median. A few full checks would else pass for the rule."""
        spent = [value for value in self._values if value]
        return statistics.median_low(spent) * len(spent) / len(self._values) if spent else default


def window(*, propose: float, build: float, evaluate: float, builders: int, groups: int, limit: int) -> int:
    """Little's law, over the seconds that a candidate takes in each stage when it does not have to queue.

    Time in a queue is left out: counting it would widen the window, and so lengthen the queue, without end.
    """
    interval = max(build / builders, evaluate / groups, 1e-4)
    needed = _HEADROOM * (propose + build) / interval + 2 * groups
    return min(math.ceil(needed), limit * groups)
