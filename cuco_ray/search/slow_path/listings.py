"""How a prompt shows source beside the file to change."""

import re
from collections.abc import Iterable

_LEAST_SHARED, _EDGE = 16, 2  # lines of a stretch that is left out, and those that stay at each end
_MOST_NAMED = 12
_NAMED = re.compile(r"\bline (\d{1,6})\b")


def abridged(other: str, shown: str) -> str:
    """Without the long stretches that it shares with `shown`. Kernels of one step have much in common."""
    lines, theirs = other.splitlines(), shown.splitlines()
    windows: dict[tuple[str, ...], int] = {}
    for place in range(len(theirs) - _LEAST_SHARED + 1):
        windows.setdefault(tuple(theirs[place : place + _LEAST_SHARED]), place)
    kept, at = [], 0
    while at < len(lines):
        size, there = 1, windows.get(tuple(lines[at : at + _LEAST_SHARED]))
        if there is None:
            kept.append(lines[at])
        else:
            while at + size < len(lines) and there + size < len(theirs) and lines[at + size] == theirs[there + size]:
                size += 1
            gap = f"// ... {size - 2 * _EDGE} lines as in the file to change"
            kept += [*lines[at : at + _EDGE], gap, *lines[at + size - _EDGE : at + size]]
        at += size
    return "\n".join(kept)


def named(source: str, messages: Iterable[str]) -> dict[int, str]:
    """The lines that the simulator gives by number, since a model cannot count them."""
    lines = source.split("\n")
    numbers = dict.fromkeys(int(number) for message in messages for number in _NAMED.findall(message))
    found = [number for number in numbers if 0 < number <= len(lines)][:_MOST_NAMED]
    return {number: lines[number - 1].strip()[:200] for number in sorted(found)}
