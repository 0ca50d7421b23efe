"""The user's function as the judge's reference."""

import numpy as np
import pytest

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


def test_constant_inputs_vary_alike_on_all_ranks_unless_they_are_to_stay_as_made(written):
    path = written("""
    def step(x, gamma, bias, mask):
        return funcol.reduce_scatter_tensor(x * gamma + bias + mask, "sum", 0, dist.group.WORLD)

    def example_inputs(rank, ranks, *, tokens=4):
        return torch.full((tokens, 8), rank + 1.0), torch.ones(8), torch.zeros(8), torch.zeros(8)

    AS_MADE = ["mask"]
    """)
    workload = workloads.load(path, 2)
    first, second = drawn(Reference(workload), np.random.default_rng(0))
    assert [len(np.unique(first[name])) for name in first] == [32, 8, 8, 1]
    assert all(np.array_equal(first[name], second[name]) for name in ("gamma", "bias"))
    assert not workload.outputs["out"].same_on_all_ranks


def test_each_rank_has_its_own_globals_and_environment(written):
    written("import os\nRANK = int(os.getenv('RANK', 0))", "state.py")
    path = written("""
    import functools, os

    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.set_default_dtype(torch.float64)
    dist.barrier()
    RANK, cached_rank = dist.get_rank(), functools.cache(dist.get_rank)

    def step(x):
        dist.all_reduce(x)
        import state
        return torch.tensor([RANK, cached_rank(), state.RANK, float(os.environ["WORLD_SIZE"])])

    def example_inputs(rank, ranks, *, tokens=4):
        return torch.randn(tokens, generator=torch.Generator("cuda"))
    """)
    workload = workloads.load(path, 2)
    reference = Reference(workload)
    results = reference.call("reference", np, drawn(reference, np.random.default_rng(0)), DIMS)
    assert [each["out"].tolist() for each in results] == [[0, 0, 0, 2], [1, 1, 1, 2]]
    assert workload.outputs["out"].dtype == "float64"
    assert pytest.importorskip("torch").ones(1).itemsize == 4


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": "drawn"}])
def test_attention_in_blocks_and_with_logarithms_is_pytorchs(options, monkeypatch):
    import torch

    from cuco_ray.judge.pytorch import attention

    q, k, v = torch.randn(3, 1, 2, 7, 8, generator=torch.Generator().manual_seed(0))
    options = {"attn_mask": q[0, 0, :, :7]} if "attn_mask" in options else options
    expected = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, **options)
    monkeypatch.setattr(attention, "MAX_SCORES", 2 * 7 * 3)
    torch.testing.assert_close(attention.in_blocks(q, k, v, **options), expected[0])
    if "attn_mask" not in options:
        torch.testing.assert_close(attention.flash(q, k, v, **options)[:2], expected)


def test_a_step_runs_alone_as_pytorch_is_timed(written):
    import torch

    from cuco_ray.judge.pytorch.alone import Alone
    from cuco_ray.judge.pytorch.drawing import draw
    from cuco_ray.judge.pytorch.script import script_of

    path = written("""
    def step(x):
        y = x.exp()
        dist.all_reduce(y)
        return y + dist.get_rank()

    def example_inputs(rank, ranks, *, tokens=4):
        return torch.randn(tokens)
    """)
    script = script_of(workloads.load(path, 2).function, 2)
    arguments = draw(script, 1, DIMS, 0, torch.device("cpu"))
    alone, expected = Alone(script, arguments, 1, 2), [arguments.args[0].exp() + 1]
    torch.testing.assert_close(alone.eager(lambda step: step()), expected)
    torch.testing.assert_close(list(alone.compiled(backend="eager")()), expected)
