"""A decode step's all-reduce, with the bias, the residual stream and LayerNorm."""

import torch
import torch.distributed as dist
import torch.nn.functional as F


def step(partial, bias, residual, gamma, beta):
    total = partial.clone()
    dist.all_reduce(total)
    residual = residual + total + bias
    return F.layer_norm(residual, gamma.shape, gamma, beta), residual


def example_inputs(rank, ranks, *, tokens=8, hidden=4096):
    partial = torch.randn(tokens, hidden).bfloat16()
    torch.manual_seed(0)
    bias, gamma, beta = (torch.randn(hidden).bfloat16() for _ in range(3))
    return partial, bias, torch.randn(tokens, hidden).bfloat16(), gamma, beta
