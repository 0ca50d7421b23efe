"""Ulysses' way into attention: project a share of the sequence, and trade it for a share of the heads."""

import torch
import torch.distributed as dist


def step(x, w):
    ranks = dist.get_world_size()
    sent = (x @ w.T).view(len(x), ranks, -1).transpose(0, 1).contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    return received.flatten(0, 1)


def example_inputs(rank, ranks, *, sequence=8192, hidden=2048, features=6144):
    return torch.randn(sequence // ranks, hidden).bfloat16(), (torch.randn(features, hidden) / hidden**0.5).bfloat16()
