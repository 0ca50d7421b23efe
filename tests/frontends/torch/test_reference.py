"""The user's function as the judge's reference."""

import numpy as np

from cuco_ray import workloads
from cuco_ray.judge.reference import Reference

DIMS = {"tokens": 4, "ranks": 2}


def drawn(reference, rng):
    return [reference.call("make_inputs", np, rng, rank, DIMS) for rank in range(2)]


def test_inputs_are_fresh_even_if_the_user_seeds_and_replicas_stay_equal(written):
    path = written("""
    def step(own, shared, fixed):
        return funcol.all_reduce(own + shared + fixed, "sum", dist.group.WORLD)

    def example_inputs(rank, ranks, *, tokens=4):
        own = torch.randn(tokens)
        torch.manual_seed(0)
        return own, torch.randn(tokens), torch.rand(tokens, generator=torch.Generator().manual_seed(rank))
    """)
    reference, rng = Reference(workloads.load(path, 2)), np.random.default_rng(0)
    first, second = drawn(reference, rng), drawn(reference, rng)
    assert [np.array_equal(first[0][name], first[1][name]) for name in first[0]] == [False, True, False]
    assert not any(np.array_equal(first[0][name], second[0][name]) for name in first[0])
    assert np.array_equal(drawn(reference, np.random.default_rng(0))[1]["own"], first[1]["own"])


def test_the_tolerance_is_the_functions_own_rounding_error(written):
    path = written("""
    def step(x):
        assert x.dtype == torch.bfloat16 and x.is_cuda
        moved = torch.empty_like(x)
        dist.all_to_all_single(moved, x)
        return moved, (x + 64) - 64

    def example_inputs(rank, ranks, *, tokens=4):
        return torch.randn(tokens, 64).bfloat16()
    """)
    workload = workloads.load(path, 2)
    assert (workload.outputs["moved"].rtol, workload.outputs["out_1"].rtol) == (0, 0.016)
    reference = Reference(workload)
    inputs = drawn(reference, np.random.default_rng(0))
    result = reference.call("reference", np, inputs, DIMS)[1]
    assert np.array_equal(result["moved"], np.concatenate([each["x"][2:] for each in inputs]))
    assert not result["moved.atol"].any()
    assert np.array_equal(result["out_1"], inputs[1]["x"])  # as float64 computes it
    assert np.all((result["out_1.atol"] > 0.5) & (result["out_1.atol"] <= 1))  # 4 times half of bfloat16's step at 64
