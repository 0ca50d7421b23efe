import itertools
import math
import random

import pytest

from cuco_ray.codegen.domain import Domain
from cuco_ray.model import expression
from cuco_ray.model.size import Size

POINTS = [{"a": 4 * a, "b": 2 * b, "ranks": ranks} for a, b, ranks in [(1, 1, 2), (3, 2, 4), (2, 5, 2), (5, 3, 4)]]


def random_expression(chance, depth):
    if not depth:
        return chance.choice(["a", "b", "ranks", "(a / ranks)", "(b / 2)", "3"])
    left, right = (random_expression(chance, chance.randrange(depth)) for _ in range(2))
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} // (1 + {1} * {1}))", "({} % (1 + {1} * {1}))", "min({}, {})"]
    return chance.choice([*forms, "({} < {})"]).replace("{}", "{0}", 1).replace("{}", "{1}").format(left, right)


@pytest.mark.parametrize("seed", range(4))
def test_a_size_and_its_text_mean_what_the_expression_did(seed):
    chance = random.Random(seed)
    for text in (random_expression(chance, 3) for _ in range(50)):
        size = Size.parse(text)
        assert Size.parse(str(size)) == size
        for point in POINTS:
            assert expression.evaluate(text, point) == expression.evaluate(str(size), point) == size.evaluate(point)


@pytest.mark.parametrize("seed", range(4))
def test_reshaping_an_index_keeps_its_element(seed):
    chance, domain = random.Random(seed), Domain(POINTS)

    def grouped():
        factors = chance.sample(["a / ranks", "ranks", "b + 1", "2"], 4)
        cuts = [0, *sorted(chance.sample(range(1, 4), chance.randrange(4))), 4]
        return [math.prod(map(Size.parse, factors[start:end])) for start, end in itertools.pairwise(cuts)]

    for _ in range(20):
        shapes = [grouped() for _ in range(3)]
        index = axes = domain.axes(shapes[0])
        for shape, target in itertools.pairwise(shapes):
            index = domain.reshaped(index, shape, target)
        for point in POINTS:
            names = point | {f"_{axis}": chance.randrange(int(n.evaluate(point))) for axis, n in enumerate(shapes[0])}
            assert all(0 <= at.evaluate(names) < n.evaluate(point) for at, n in zip(index, shapes[2], strict=True))
            assert domain.flat(index, shapes[2]).evaluate(names) == domain.flat(axes, shapes[0]).evaluate(names)
