"""An optimizer's step, with named tuples on both sides."""

from typing import NamedTuple

import torch
import torch.distributed as dist


class Shard(NamedTuple):
    weight: torch.Tensor
    grad: torch.Tensor


class Statistics(NamedTuple):
    norm: torch.Tensor
    mean: torch.Tensor


@torch.no_grad()
def step(shard, lr=0.1):
    total = shard.grad.clone()
    dist.all_reduce(total)
    shard.weight.sub_(total, alpha=lr)
    return Statistics(total.norm(), shard.weight.mean())


def example_inputs(rank, ranks):
    return (Shard(torch.randn(4), torch.randn(4)),)
