"""RMSNorm of queries and keys over all heads, which tensor parallelism has split between the ranks."""

import torch
import torch.distributed as dist


def normalised(x, gamma):
    squares = x.float().pow(2).sum(-1, keepdim=True)
    dist.all_reduce(squares)
    return (x * torch.rsqrt(squares / (x.shape[1] * dist.get_world_size()) + 1e-6)).to(x.dtype) * gamma


def step(q, k, q_gamma, k_gamma):
    return normalised(q, q_gamma), normalised(k, k_gamma)


def example_inputs(rank, ranks, *, tokens=4096, hidden=8192):
    q, k = torch.randn(2, tokens, hidden // ranks).bfloat16()
    return q.clone(), k.clone(), torch.randn(hidden // ranks).bfloat16(), torch.randn(hidden // ranks).bfloat16()
