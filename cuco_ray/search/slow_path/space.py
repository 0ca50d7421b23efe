"""The settings of one kernel: its knobs, and the dimensions of its directive that it honours."""

import itertools
import math
from collections.abc import Iterator
from random import Random

from cuco_ray.model.hardware import Hardware
from cuco_ray.model.source import host_knobs, read_directive, read_knobs, with_directive, with_knobs
from cuco_ray.search import design_space

Point = tuple[int, ...]  # the index of a choice in each dimension


class Space:
    def __init__(self, source: str, hardware: Hardware) -> None:
        knobs: dict[str, set[int]] = {}
        for knob in read_knobs(source):  # knobs of one name are set together
            knobs[knob.name] = knobs.get(knob.name, set(knob.choices)) & set(knob.choices)
        self._knobs = {name: tuple(sorted(values)) for name, values in knobs.items() if len(values) > 1}
        self._fields = design_space.mutable(source, hardware)
        self._names = [*self._knobs, *self._fields]
        self.choices: list[tuple[int | str, ...]] = [*self._knobs.values(), *self._fields.values()]
        self.size = math.prod(map(len, self.choices))
        free = host_knobs(source) if hardware.timing == "measured" else set()  # the simulator compiles every setting
        self._compiled = [name not in free for name in self._names]

    def build_of(self, point: Point) -> Point:
        """Settings that agree in this share one build."""
        return tuple(itertools.compress(point, self._compiled))

    def points(self) -> Iterator[Point]:
        return itertools.product(*(range(len(values)) for values in self.choices))

    def random(self, rng: Random) -> Point:
        return tuple(rng.randrange(len(values)) for values in self.choices)

    def near(self, point: Point, rng: Random) -> Point:
        """With one to three dimensions drawn again."""
        moved = list(point)
        for dimension in rng.choices(range(len(point)), k=rng.randint(1, 3)):
            moved[dimension] = rng.randrange(len(self.choices[dimension]))
        return tuple(moved)

    def point_of(self, source: str) -> Point | None:
        """None if the source has a value that is not among the choices."""
        knobs = {knob.name: knob.value for knob in read_knobs(source)}
        try:
            directive = read_directive(source) if self._fields else None
            values = [*map(knobs.get, self._knobs), *(getattr(directive, name, None) for name in self._fields)]
            return tuple(choices.index(value) for choices, value in zip(self.choices, values, strict=True))
        except ValueError:
            return None

    def source_at(self, point: Point, source: str) -> str:
        values = [choices[index] for choices, index in zip(self.choices, point, strict=True)]
        source = with_knobs(source, {name: int(value) for name, value in zip(self._knobs, values, strict=False)})
        if self._fields and (directive := read_directive(source)):
            fields = dict(zip(self._fields, values[len(self._knobs) :], strict=True))
            source = with_directive(source, directive.model_copy(update=fields))
        return source

    def describe(self, point: Point, before: Point | None) -> str:
        changed = (at for at, index in enumerate(point) if before is None or before[at] != index)
        return ", ".join(f"{self._names[at]} = {self.choices[at][point[at]]}" for at in changed)
