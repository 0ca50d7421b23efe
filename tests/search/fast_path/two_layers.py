"""A tensor-parallel MLP, whose first product has no collective beside it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F


def step(x, w_up, w_down, w_last):
    gate, up = F.linear(x, w_up).chunk(2, dim=-1)
    y = F.linear(F.gelu(F.linear(F.silu(gate) * up, w_down), approximate="tanh"), w_last)
    dist.all_reduce(y)
    return y


def example_inputs(rank, ranks, *, tokens=1024, hidden=2048):
    weights = (torch.randn(rows, hidden) / hidden**0.5 for rows in (2 * hidden, hidden, hidden))
    return torch.randn(tokens, hidden).bfloat16(), *(each.bfloat16() for each in weights)
