"""Which sizes of a range to try: its ends, the edges that a kernel's own constants suggest, and an even spread."""

import itertools
import math
import random
import re
from collections.abc import Iterable, Iterator

from cuco_ray.model.source import code_only
from cuco_ray.model.workload import Range, Workload

Sizes = tuple[tuple[str, int], ...]

_NUMBER = r"(?<![\w.])(?:0[xX][0-9a-fA-F]{1,12}|\d{1,12})[uUlL]{0,3}(?![\w.])"
_PRODUCT = re.compile(rf"{_NUMBER}(?:\s*(?:\*|<<)\s*{_NUMBER}){{0,3}}")
_DEFINITION = re.compile(rf"(\w+)\s*[=,\s]\s*\(?({_PRODUCT.pattern})\)?\s*[;,\n]")
_TEST_BEFORE = re.compile(r"(?:[<>=!]=|(?<!<)<|(?<![->])>|%|\bcase)[\s(]*$")
_TEST_AFTER = re.compile(r"[\s)]*(?:[<>=!]=|<(?!<)|>(?!>))")


def choose(workload: Workload, shape: str, source: str, most: int, chance: random.Random) -> list[Sizes]:
    """Up to `most` settings of the shape's ranges: all of them, if there are no more."""
    dims = workload.shapes[shape]
    ranges = {name: size.values for name, size in dims.items() if isinstance(size, Range)}
    if not ranges:
        return []
    if math.prod(map(len, ranges.values())) <= most:
        settings = list(itertools.product(*ranges.values()))
    else:
        tested, others = constants("\n".join([source, *workload.headers.values()]))
        # A threshold may count rows, elements or bytes.
        fixed = [size for size in dims.values() if isinstance(size, int)]
        units = {max(row, 1) * item for row in (1, *fixed) for item in (1, 2, 4)}
        columns = [_of_range(values, tested, others, sorted(units), most, chance) for values in ranges.values()]
        for column in columns:
            chance.shuffle(column)
        settings = list(dict.fromkeys(itertools.islice(zip(*map(itertools.cycle, columns), strict=True), most)))
    chance.shuffle(settings)
    return [tuple(zip(ranges, setting, strict=True)) for setting in settings]


def constants(source: str) -> tuple[list[int], list[int]]:
    """The integers that the code compares with, and its other ones. Named ones and products count."""
    code = code_only(source).replace("'", "")
    named = {name: value for name, value in _DEFINITION.findall(code) if re.match(r"[A-Z]|k[A-Z_]", name)}
    code = re.sub(r"\b[A-Za-z_]\w*", lambda word: named.get(word[0], word[0]), code)
    tested, others = set[int](), set[int]()
    for match in _PRODUCT.finditer(code):
        start, end = match.span()
        is_tested = _TEST_BEFORE.search(code[max(start - 12, 0) : start]) or _TEST_AFTER.match(code, end)
        (tested if is_tested else others).add(_value(match[0]))
    return sorted(tested, reverse=True), sorted(others - tested, reverse=True)


def _value(product: str) -> int:
    value = 1
    for operator, digits in re.findall(r"(\*|<<)?\s*(0[xX][0-9a-fA-F]+|\d+)", product):
        number = int(digits, 16 if digits[:2].lower() == "0x" else 10)
        value = value << min(number, 64) if operator == "<<" else value * number
    return value


def _of_range(
    values: range, tested: list[int], others: list[int], units: list[int], most: int, chance: random.Random
) -> list[int]:
    count = len(values)

    def around(edges: Iterable[int]) -> Iterator[int]:
        """The places in `values` of each edge and of its neighbours."""
        for edge in edges:
            place = (edge - values.start) // values.step
            yield from (near for near in (place, place + 1, place - 1) if 0 <= near < count)

    def spread(parts: int) -> list[int]:
        return [int((part + chance.random()) * count / parts) for part in range(parts)]

    run = chance.randrange(max(count - 8, 1))  # of neighbours, which have every small remainder
    first = itertools.chain([0, count - 1], spread(most // 4))
    # Those with a claim take turns, the tested constants twice as often.
    compared = around(edge // unit for unit in units for edge in tested)
    claims = [
        compared,
        compared,
        around(edge * times for times in (1, 2, 3, 4) for edge in (*others, *tested)),
        iter(range(run, min(run + 8, count))),
        around(1 << power for power in range(values[-1].bit_length(), -1, -1)),
    ]
    turns = (place for turn in itertools.zip_longest(*claims) for place in turn if place is not None)
    places = dict.fromkeys(itertools.chain(first, turns, chance.sample(range(count), min(most, count))))
    return [values[place] for place in itertools.islice(places, most)]
