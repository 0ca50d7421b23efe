"""Ulysses attention: trade a share of the sequence for a share of the heads, attend, and trade back."""

import torch
import torch.distributed as dist
import torch.nn.functional as F


def exchange(x, split, join, group):
    ranks = dist.get_world_size(group)
    sent = torch.stack(x.chunk(ranks, dim=split))
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return torch.cat(received.unbind(), dim=join)


def step(q, k, v, group=None):
    q, k, v = (exchange(x, split=2, join=1, group=group).transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v)
    return exchange(out.transpose(1, 2), split=1, join=2, group=group)


def example_inputs(rank, ranks, *, sequence=4096, heads=32, head_dim=128):
    return tuple(torch.randn(1, sequence // ranks, heads, head_dim, dtype=torch.bfloat16) for _ in "qkv")
