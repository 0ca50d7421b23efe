"""Its first call computes a table."""

import functools

import torch
import torch.distributed as dist


@functools.cache
def ramp(length):
    return torch.arange(length).float()


def step(x):
    y = x * ramp(len(x))
    dist.all_reduce(y)
    return y


def example_inputs(rank, ranks):
    return torch.randn(4)
