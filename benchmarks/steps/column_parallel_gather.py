"""A column-parallel linear layer whose output is gathered."""

import torch
import torch.distributed as dist
import torch.nn.functional as F


def step(x, w, bias):
    mine = F.linear(x, w, bias)
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, mine)
    return torch.cat(parts, dim=-1)


def example_inputs(rank, ranks, *, tokens=2048, hidden=2048, features=8192):
    w = torch.randn(features // ranks, hidden) / hidden**0.5
    return torch.randn(tokens, hidden).bfloat16(), w.bfloat16(), torch.randn(features // ranks).bfloat16()
