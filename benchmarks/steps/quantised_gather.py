"""ZeRO++'s gather of weights: quantise each row to int8, gather the rows and their scales, and restore them."""

import torch
import torch.distributed as dist


def step(shard):
    ranks = dist.get_world_size()
    scale = shard.float().abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
    codes = (shard / scale).round().to(torch.int8)
    all_codes, all_scales = codes.new_empty(ranks * len(shard), shard.shape[1]), scale.new_empty(ranks * len(shard), 1)
    dist.all_gather_into_tensor(all_codes, codes)
    dist.all_gather_into_tensor(all_scales, scale)
    return (all_codes * all_scales).to(shard.dtype)


def example_inputs(rank, ranks, *, rows=8192, hidden=4096):
    return (torch.randn(rows // ranks, hidden).bfloat16(),)
