"""The step to speed up: a linear layer whose inner dimension is split over the ranks, and the sum of their results."""

import torch
import torch.distributed as dist


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        dist.all_reduce(part)
        ctx.mark_dirty(part)
        return part

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def step(x, weight):
    return SumOverRanks.apply(x @ weight.T)


def example_inputs(rank, ranks, *, tokens=256, hidden=512, inner=512):
    return torch.randn(tokens, inner // ranks).bfloat16(), (torch.randn(hidden, inner // ranks) / inner**0.5).bfloat16()


SHAPES = {"mlp": {"inner": 2048}, "sim": {"tokens": 8, "hidden": 32, "inner": 64}}
