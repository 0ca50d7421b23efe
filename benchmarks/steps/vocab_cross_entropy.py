"""Megatron's cross entropy over a vocabulary that is split between the ranks, with its gradient."""

import torch
import torch.distributed as dist


def step(logits, target):
    first = dist.get_rank() * logits.shape[1]
    wide = logits.float()
    top = wide.amax(-1)
    dist.all_reduce(top, op=dist.ReduceOp.MAX)
    shifted = wide - top[:, None]
    here = (target >= first) & (target < first + logits.shape[1])
    picked = shifted.gather(1, torch.where(here, target - first, 0)[:, None]).squeeze(1) * here
    total = shifted.exp().sum(-1)
    dist.all_reduce(picked)
    dist.all_reduce(total)
    return total.log() - picked, (shifted.exp() / total[:, None]).to(logits.dtype)


def example_inputs(rank, ranks, *, tokens=2048, vocabulary=65536):
    logits = torch.randn(tokens, vocabulary // ranks).bfloat16()
    torch.manual_seed(0)
    return logits, torch.randint(0, vocabulary, (tokens,))
