import torch
import torch.distributed as dist


def step(x, w):
    y = x @ w.T
    dist.all_reduce(y)
    return y


def example_inputs(rank, ranks, *, tokens=16, hidden=32):
    return torch.randn(tokens, hidden // ranks), torch.randn(hidden, hidden // ranks)
