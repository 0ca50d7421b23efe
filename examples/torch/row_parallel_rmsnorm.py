"""The end of a tensor-parallel block: a row-parallel linear layer, the residual stream, and RMSNorm."""

import torch
import torch.distributed as dist


def step(x, w, residual, gamma, eps=1e-6):
    y = x @ w.T
    dist.all_reduce(y)
    residual += y
    wide = residual.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return gamma * normed.to(x.dtype)


def example_inputs(rank, ranks, *, tokens=2048, hidden=4096):
    x = torch.randn(tokens, hidden // ranks)
    w = torch.randn(hidden, hidden // ranks) / hidden**0.5
    torch.manual_seed(0)  # every rank has the same residual and gamma
    residual, gamma = torch.randn(tokens, hidden), 1 + 0.1 * torch.randn(hidden)
    return x.bfloat16(), w.bfloat16(), residual.bfloat16(), gamma.bfloat16()
