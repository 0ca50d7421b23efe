"""Tunes one kernel's knobs and directive, with no LLM. It never repeats a setting, nor takes another island's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from random import Random

from cuco_ray.model.hardware import Hardware
from cuco_ray.search.slow_path.population import Member
from cuco_ray.search.slow_path.space import Point, Space
from cuco_ray.search.slow_path.surrogate import Surrogate

_POOL = 192  # settings that the surrogate compares
_REMEMBERED = 32  # it learns from this many of the best results and as many of the latest, so its cost stays flat
_GAIN = 1.01  # anything less is noise


@dataclass(frozen=True)
class Share:
    """Islands that tune the same kernel split its settings between them, and so need no lock."""

    index: int = 0
    of: int = 1

    def has(self, point: Point) -> bool:
        return hash(point) % self.of == self.index  # integers hash alike in every process


class Tuner:
    def __init__(self, source: str, hardware: Hardware, share: Share) -> None:
        self.best = 0.0
        self.since_gain = 0  # trials, those in flight included
        self.exhausted = False
        self._source, self._hardware, self._share = source, hardware, share
        self._unread: list[Member] = []
        self._scores: dict[int, float] = {}  # by candidate
        self._tried: set[Point] = set()
        self._in_flight: dict[int, Point] = {}
        self._results: dict[Point, float | None] = {}

    # Most kernels that an LLM writes are never tuned, so they are not parsed until they are.
    @cached_property
    def _space(self) -> Space:
        return Space(self._source, self._hardware)

    @cached_property
    def _surrogate(self) -> Surrogate:
        return Surrogate(self._space.choices)

    @cached_property
    def _remaining(self) -> Iterator[Point]:
        return self._space.points()

    def learn(self, member: Member) -> None:
        """A second verdict on a candidate replaces the first."""
        again, self._scores[member.id] = member.id in self._scores, member.score
        if self._in_flight.pop(member.id, None) is None and member.candidate.origin == "knobs" and not again:
            self.since_gain += 1
        if member.score > self.best * _GAIN:
            self.since_gain = len(self._in_flight)
        self.best = max(self._scores.values()) if again else max(self.best, member.score)
        if not self.exhausted:
            self._unread.append(member)
        if len(self._unread) > _REMEMBERED:
            self._read()

    def expect(self, candidate_id: int, source: str) -> None:
        if (point := self._space.point_of(source)) is not None:
            self._claim(candidate_id, point)

    def propose(self, candidate_id: int, parent: str, rng: Random, *, blind: bool) -> tuple[str, str] | None:
        """The parent with another setting, and the change in words. `blind` ignores the results, as a control."""
        self._read()
        pool = self._pool(rng, blind) if self._space.choices else []
        if not pool:
            self.exhausted = True
            return None
        in_flight = list(self._in_flight.values())
        point = pool[0] if blind else self._surrogate.best(self._timely(pool), self._results, in_flight)
        self._claim(candidate_id, point)
        return self._space.source_at(point, parent), self._space.describe(point, self._space.point_of(parent))

    def _timely(self, pool: list[Point]) -> list[Point]:
        """While most trials in flight wait for the compiler, the GPU can judge settings that need none."""
        build_of = self._space.build_of
        built = {build_of(point) for point, result in self._results.items() if result}
        compiling = sum(build_of(point) not in built for point in self._in_flight.values())
        ready = [point for point in pool if build_of(point) in built]
        return ready if ready and 2 * compiling > len(self._in_flight) else pool

    def _claim(self, candidate_id: int, point: Point) -> None:
        self._tried.add(point)
        self._in_flight[candidate_id] = point
        self.since_gain += 1

    def _read(self) -> None:
        for member in self._unread:
            if (point := self._space.point_of(member.candidate.source)) is None:
                continue
            self._tried.add(point)
            if member.verdict.status != "error" and member.verdict.cause != "duplicate":
                self._results[point] = member.verdict.score
        self._unread.clear()
        if len(self._results) > 2 * _REMEMBERED:
            kept = {*self._leaders(_REMEMBERED), *list(self._results)[-_REMEMBERED:]}
            self._results = {point: result for point, result in self._results.items() if point in kept}

    def _leaders(self, count: int) -> list[Point]:
        return sorted(self._results, key=lambda point: -(self._results[point] or 0))[:count]

    def _pool(self, rng: Random, blind: bool) -> list[Point]:
        """Free settings in random order: all of a small space; of a large one, mostly the leaders' neighbours."""
        if self._space.size <= 2 * _POOL:
            drawn = list(self._space.points())
        else:
            leaders = [] if blind else self._leaders(3)
            drawn = [self._space.near(leader, rng) for leader in leaders for _ in range(_POOL // 4)]
            drawn += [self._space.random(rng) for _ in range(_POOL // 4)]
        pool = list(filter(self._free, dict.fromkeys(drawn)))
        rng.shuffle(pool)
        return pool or list(islice(filter(self._free, self._remaining), 1))

    def _free(self, point: Point) -> bool:
        return point not in self._tried and self._share.has(point)
