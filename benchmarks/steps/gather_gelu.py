"""The first half of a sequence-parallel MLP: gather the tokens, multiply, and apply the bias and GELU."""

import torch
import torch.distributed as dist
import torch.nn.functional as F


def step(x, w, bias):
    tokens = x.new_empty(dist.get_world_size() * len(x), x.shape[1])
    dist.all_gather_into_tensor(tokens, x)
    return F.gelu(F.linear(tokens, w, bias), approximate="tanh")


def example_inputs(rank, ranks, *, tokens=4096, hidden=2048, inner=8192):
    w = torch.randn(inner // ranks, hidden) / hidden**0.5
    return torch.randn(tokens // ranks, hidden).bfloat16(), w.bfloat16(), torch.randn(inner // ranks).bfloat16()
