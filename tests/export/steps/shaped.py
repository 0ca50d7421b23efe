"""Every form that an argument and a result may have."""

import helpers
import torch
import torch.distributed as dist

EPSILON = 1e-3


def step(x, state, gains, eps=EPSILON, mode="sum", *, group=None):
    y = helpers.scale(x, gains[0]) + gains[1]
    dist.all_reduce(y, group=group)
    state += y
    if mode != "sum":
        y = y / dist.get_world_size(group)
    return torch.rsqrt(y * y + eps), state, None


def example_inputs(rank, ranks, *, tokens=6, hidden=8):
    return torch.randn(tokens, hidden), torch.randn(tokens, hidden), [torch.randn(hidden), torch.randn(hidden)]
