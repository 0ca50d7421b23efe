"""How a prompt shows source beside the file to change."""

import difflib
import re
from collections.abc import Iterable

_LEAST_SHARED, _EDGE = 16, 2  # lines of a stretch that is left out, and those that stay at each end
_MOST_NAMED = 12
_NAMED = re.compile(r"(?:\bline |\bkernel\.cu[:(])(\d{1,6})\b")


def abridged(other: str, shown: str) -> str:
    """Without the long stretches that it shares with `shown`. Kernels of one step have much in common."""
    lines, kept, end = other.splitlines(), [], 0
    for start, _, size in difflib.SequenceMatcher(None, lines, shown.splitlines()).get_matching_blocks():
        if size >= _LEAST_SHARED:
            kept += [*lines[end : start + _EDGE], f"// ... {size - 2 * _EDGE} lines as in the file to change"]
            end = start + size - _EDGE
    return "\n".join([*kept, *lines[end:]])


def named(source: str, messages: Iterable[str]) -> dict[int, str]:
    """The lines that the judge's messages give by number, since a model cannot count them."""
    lines = source.split("\n")
    numbers = dict.fromkeys(int(number) for message in messages for number in _NAMED.findall(message))
    found = [number for number in numbers if 0 < number <= len(lines)][:_MOST_NAMED]
    return {number: lines[number - 1].strip()[:200] for number in sorted(found)}
