"""The arithmetic that sizes are worked out with."""

from hypothesis import given, settings
from hypothesis import strategies as st

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.terms import RANKS, Symbol
from cuco_ray.frontends.cuda.lifting import algebra
from cuco_ray.model import expression

N, M, TURN = Symbol("size", "n"), Symbol("size", "m"), Symbol("counter")
TURN.count = M
NAMES = {N: "n", M: "m", RANKS: "ranks"}


def sizes(*leaves):
    def combined(inner):
        products = st.builds(terms.apply, st.sampled_from(["+", "*", "min"]), inner, inner)
        return products | st.builds(terms.apply, st.sampled_from(["/", "%"]), inner, st.sampled_from([N, RANKS, 2, 4]))

    return st.recursive(st.sampled_from([N, M, RANKS, 1, 2, 12, *leaves]), combined, max_leaves=7)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(sizes(), st.integers(1, 99), st.integers(1, 99), st.integers(1, 8))
def test_a_simplified_size_keeps_its_value_in_yaml(size, n, m, ranks):
    text = algebra.for_yaml(algebra.simplified(size), NAMES, lambda _: False)
    assert expression.evaluate(text, {"n": n, "m": m, "ranks": ranks}) == terms.evaluate(
        size, {N: n, M: m, RANKS: ranks}
    )


@settings(max_examples=150, derandomize=True, deadline=None)
@given(sizes(TURN, terms.RANK))
def test_no_index_passes_its_bound(index):
    bound = algebra.Bounds([N, M], lambda value: value, RANKS).highest(index)
    shape = {N: 64, M: 64, RANKS: 2}
    highest = max(
        terms.evaluate(index, shape | {TURN: turn, terms.RANK: rank}) for turn in range(64) for rank in (0, 1)
    )
    assert highest <= terms.evaluate(bound, dict(shape))
