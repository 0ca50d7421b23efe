"""Only rank 0 has the argument `parts`, and only it gets a second result."""

import torch
import torch.distributed as dist


def step(x, parts):
    own = torch.empty_like(x)
    dist.scatter(own, parts)
    total = own * x
    dist.reduce(total, 0)
    return own + x, total if dist.get_rank() == 0 else None


def example_inputs(rank, ranks, *, count=12):
    return torch.randn(count), [torch.randn(count) for _ in range(ranks)] if rank == 0 else None
