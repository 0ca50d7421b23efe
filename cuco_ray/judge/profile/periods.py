"""Sets of periods of time."""

from collections.abc import Iterable

from cuco_ray.model.trace import Event, Task

Period = tuple[float, float]


def union(items: Iterable[Event | Task | Period], gap: float = 0) -> list[Period]:
    """In order. Periods that are at most `gap` apart become one."""
    merged: list[Period] = []
    for start, end in sorted(item if isinstance(item, tuple) else (item.start, item.end) for item in items):
        if merged and start <= merged[-1][1] + gap:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged


def length(items: Iterable[Event | Task | Period], without: Iterable[Event | Task | Period] = ()) -> float:
    if excluded := union(without):
        return length([*items, *excluded]) - length(excluded)
    return sum(end - start for start, end in union(items))


def extent(items: Iterable[Event | Task]) -> Period:
    """From the first start to the last end."""
    periods = union(items)
    return (periods[0][0], periods[-1][1]) if periods else (0, 0)
